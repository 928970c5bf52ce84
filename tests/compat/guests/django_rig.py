"""A one-file Django site: the running script is its app and its URLconf."""

import json
import sys

import django
from django.conf import settings
from django.core import checks
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import JsonResponse
from django.urls import path

import rig

CONTRIB = [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions", "messages", "staticfiles")]
LOGIN_MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
CONTEXT = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]


def configure(apps=(), engine="django.db.backends.postgresql", **more):
    sys.modules["__main__"].urlpatterns = []
    templates = {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
    own = {
        "ALLOWED_HOSTS": ["*"],
        "DEFAULT_AUTO_FIELD": "django.db.models.BigAutoField",
        "ROOT_URLCONF": "__main__",
        "SECRET_KEY": "compat",
        "STATIC_URL": "/static/",
        "TEMPLATES": [{**templates, "OPTIONS": {"context_processors": CONTEXT}}],
        "INSTALLED_APPS": [*apps, "__main__"],
    }
    start(own | more, engine)


def start(own, engine="django.db.backends.postgresql"):
    writer = rig.cluster.writer
    database = {"ENGINE": engine, "NAME": "app", "USER": "postgres", "HOST": writer.host, "PORT": writer.port}
    own |= {
        "DATABASES": {"default": database},
        "DEBUG_PROPAGATE_EXCEPTIONS": True,
        "PASSWORD_HASHERS": ["django.contrib.auth.hashers.MD5PasswordHasher"],
    }
    if rig.IS_POOLED:
        own |= {"INSTALLED_APPS": [*own["INSTALLED_APPS"], "pool_integrations"], "DATABASE_POOL": rig.POOL}
    settings.configure(**own)
    django.setup()


def create_tables(*models):
    with connection.schema_editor() as editor:
        for model in models:
            editor.create_model(model)


def migrate():
    call_command("migrate", verbosity=0)


def serve(*urls):
    """The WSGI application."""
    if urls:
        sys.modules["__main__"].urlpatterns += urls
    if rig.IS_POOLED:
        rig.warnings += [str(message) for message in checks.run_checks(tags=["database_pool"])]
    connection.close()
    return get_wsgi_application()


def items_url(model, show=lambda item: {}):
    def items(request):
        if request.method == "POST":
            with transaction.atomic():
                model.objects.create(**json.loads(request.body))
        found = model.objects.order_by("id")
        found = found.iterator(1) if "stream" in request.GET else found
        return JsonResponse([{"name": item.name, **show(item)} for item in found], safe=False)

    return path("items", items)


def submit(client, url, **fields):
    """Load a form's page and post it, as a browser does."""
    client.get(url).raise_for_status()
    return client.post(url, data={"csrfmiddlewaretoken": client.cookies["csrftoken"], **fields}).raise_for_status()
