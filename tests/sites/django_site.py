import contextlib
import inspect

import django
from django.conf import settings

if not settings.configured:
    settings.configure(
        SECRET_KEY="tests",
        ALLOWED_HOSTS=["localhost", "127.0.0.1"],
        ROOT_URLCONF=__name__,
        INSTALLED_APPS=["pool_integrations"],
        MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "not_set_yet"}},
        DEFAULT_AUTO_FIELD="django.db.models.AutoField",
        LOGGING_CONFIG=None,
    )
    django.setup()

from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db import OperationalError, connection, connections, models, transaction
from django.db.models.expressions import RawSQL
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from pool_integrations.django import install

from . import Site, calls, run_view


class Shelf(models.Model):
    name = models.TextField()

    class Meta:
        app_label, db_table = "pool_integrations", "shelf"


class Item(models.Model):
    name = models.TextField()
    stock = models.IntegerField(default=0)
    shelf = models.ForeignKey(Shelf, models.CASCADE, null=True, related_name="items")

    class Meta:
        app_label, db_table = "pool_integrations", "item"


class One(models.Model):
    class Meta:
        app_label, db_table = "pool_integrations", "one"


class Store:
    Item, Shelf = Item, Shelf

    def read(self, expression):
        """An SQL expression's value, by an ORM read."""
        query = One.objects.annotate(value=RawSQL(expression.replace("%", "%%"), [], models.Field()))
        return query.values_list("value", flat=True)[0]

    def names(self):
        return list(Item.objects.order_by("id").values_list("name", flat=True))

    def iterate_names(self):
        """Through a server-side cursor."""
        return Item.objects.order_by("id").values_list("name", flat=True).iterator(chunk_size=2)

    def add(self, name):
        """Committed, unless in `transaction()`."""
        return Item.objects.create(name=name).id

    def sql(self, text):
        """Raw SQL, committed unless in `transaction()`. Gives the rows, if any."""
        with connection.cursor() as cursor:
            cursor.execute(text)
            return cursor.fetchall() if cursor.description else None

    def transaction(self):
        return transaction.atomic()

    def close(self):
        connection.close()

    def driver(self):
        connection.cursor().close()
        return connection.connection


store = Store()


def respond(value):
    return (
        StreamingHttpResponse(value) if inspect.isgenerator(value) or inspect.isasyncgen(value) else HttpResponse("ok")
    )


def sync_view(request, number):
    return respond(run_view(number, store))


async def async_view(request, number):
    calls[number].value = await calls[number].view(store)
    return respond(calls[number].value)


urlpatterns = [path("run/<int:number>", sync_view), path("run-async/<int:number>", async_view)]


class DjangoSite(Site):
    """One at a time, as Django's settings are global."""

    OperationalError = OperationalError
    store = store

    def __init__(self, host, port, dbname, pool, user="postgres", password="", connect=None, alias=None):
        connections.close_all()
        with contextlib.suppress(AttributeError):
            del connections["default"]
        own = {"ENGINE": "django.db.backends.postgresql", "HOST": host, "PORT": port, "NAME": dbname, "USER": user}
        connections.settings["default"] = own | {"PASSWORD": password, "OPTIONS": dict(connect or {})} | (alias or {})
        connections.configure_settings(connections.settings)
        settings.DATABASE_POOL = pool
        install.options.cache_clear()
        install.install()
        install.check_settings()
        self.wsgi, self.asgi = WSGIHandler(), ASGIHandler()
        [self.database] = install.databases()

    @contextlib.contextmanager
    def background(self):
        """Work outside a request, as in a command."""
        try:
            yield store
        finally:
            connection.close()

    def close(self):
        connections.close_all()
        super().close()
