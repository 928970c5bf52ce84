"""A Django project for real servers to load. It queries as it is imported, so before any fork."""

import os
import threading

from django.core.asgi import get_asgi_application
from django.core.exceptions import SynchronousOnlyOperation
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import JsonResponse
from django.urls import path


def backend(echo=""):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid(), %s, pg_sleep(0.01)", [echo])
        return cursor.fetchone()[:2]


def who(echo):
    pid, echoed = backend(echo)
    return {"process": os.getpid(), "backend": pid, "echo": echoed, "at_import": AT_IMPORT}


@transaction.atomic
def write(request, name):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO item (name) VALUES (%s)", [name])
    return JsonResponse(who(name))


urlpatterns = [path("who/<echo>", lambda request, echo: JsonResponse(who(echo))), path("write/<name>", write)]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
AT_IMPORT = {"process": os.getpid()}


def _query_at_import():
    AT_IMPORT["backend"] = backend()[0]


try:
    _query_at_import()
except SynchronousOnlyOperation:  # uvicorn imports the app inside its event loop.
    (thread := threading.Thread(target=_query_at_import)).start()
    thread.join()
