"""The Django app that every Django contender runs."""

import time
from types import ModuleType

import django
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection, connections, models, transaction
from django.http import HttpResponse
from django.urls import path

from tests.benchmarks import answers
from tests.benchmarks.answers import keys
from tests.benchmarks.contenders import django_database, pool_settings


def build(contender, url, options):
    urls = ModuleType("urls")
    settings.configure(
        SECRET_KEY="benchmark",
        ALLOWED_HOSTS=["localhost"],
        ROOT_URLCONF=urls,
        TIME_ZONE="UTC",
        DEBUG_PROPAGATE_EXCEPTIONS=True,
        INSTALLED_APPS=["pool_integrations"] if contender.is_ours else [],
        DATABASES={"default": django_database(contender, url)},
        DATABASE_POOL=pool_settings(options),
    )
    django.setup()
    views = _views()

    def dispatch(request, name):
        return HttpResponse(views[name](int(request.META["QUERY_STRING"])))

    # One route, as the time to try many would hide part of the contenders' differences.
    urls.urlpatterns = [path("<path:name>", dispatch)]
    return WSGIHandler()


def set_atomic_requests(is_on):
    """The handler looks this up for each request."""
    connections.settings["default"]["ATOMIC_REQUESTS"] = is_on


def _model(table, **fields):
    meta = type("Meta", (), {"app_label": "benchmark", "db_table": table})
    common = {"__module__": __name__, "Meta": meta, "id": models.AutoField(primary_key=True)}
    return type(table, (models.Model,), common | fields)


def _value(sql, params=None):
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchone()[0]


def _views():
    Item = _model("item", name=models.TextField())
    LocatedItem = _model("located_item", name=models.TextField())
    Note = _model("note", number=models.IntegerField())

    def read(number, count=1, model=Item):
        return " ".join(model.objects.get(pk=key).name for key in keys(number, count))

    def wait_between(number, count):
        before = read(number, count)
        time.sleep(answers.PAUSE)
        return f"{before} {read(number + count)}"

    def one_write(number):
        with transaction.atomic():
            Note.objects.create(number=number)
        return "done"

    def bulk(number):
        Note.objects.bulk_create(Note(number=each) for each in range(answers.BULK_ROWS))
        return "done"

    def pinned(number):
        with connection.cursor() as cursor:
            cursor.execute(f"SET shop.tenant = '{number}'")
        return _value("SELECT name || ' ' || current_setting('shop.tenant') FROM item WHERE id = %s", keys(number, 1))

    def health(number):
        """For the peers. pool-integrations answers this URL itself."""
        _value("SELECT 1")
        return '{"status": "ok"}'

    return {
        "one_read": read,
        "ten_reads": lambda number: read(number, 10),
        "read_wait_read": lambda number: wait_between(number, 1),
        "reads_wait_read": lambda number: wait_between(number, 10),
        "one_write": one_write,
        "routed": lambda number: read(number, model=LocatedItem),
        "raw": lambda number: _value("SELECT name FROM item WHERE id = %s", keys(number, 1)),
        "pinned": pinned,
        "fetch": lambda number: answers.digest(list(Item.objects.values_list("id", "name"))),
        "iterate": lambda number: answers.digest(Item.objects.values_list("id", "name").iterator(2000)),
        "bulk": bulk,
        "megabyte": lambda number: _value(answers.megabyte_statement(number)),
        "distinct": lambda number: " ".join(map(_value, answers.distinct_statements(number))),
        "no_database": lambda number: "done",
        "health/pool": health,
    }
