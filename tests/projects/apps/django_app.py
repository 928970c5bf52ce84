"""A Django project in one file. Run as a script, it is manage.py."""

import json
import os
import sys

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.management import execute_from_command_line
from django.core.wsgi import get_wsgi_application

DATABASE = {
    "ENGINE": "django.db.backends.postgresql",
    "HOST": "127.0.0.1",
    "PORT": os.environ["DB_PORT"],
    "NAME": os.environ["DB_NAME"],
    "USER": "postgres",
}
settings.configure(
    SECRET_KEY="tests",
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["pool_integrations", "health_check"],
    MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
    DATABASES={"default": DATABASE}
    | {alias: DATABASE | own for alias, own in json.loads(os.environ.get("ALIASES", "{}")).items()},
    DATABASE_POOL=json.loads(os.environ["POOL"]),
)
app, asgi = get_wsgi_application(), get_asgi_application()

from django.db import connection  # noqa: E402
from django.http import HttpResponse  # noqa: E402
from django.urls import path  # noqa: E402
from health_check.views import HealthCheckView  # noqa: E402


def sleep(request):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(%s)", [float(request.GET.get("for", 0))])
    return HttpResponse(os.getpid())


urlpatterns = [
    path("sleep", sleep),
    path("ht/", HealthCheckView.as_view(checks=["pool_integrations.django.health.DatabasePool"])),
]

if __name__ == "__main__":
    execute_from_command_line(sys.argv)
