"""django-pglock: an advisory lock excludes other requests while it is held, and no longer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import django_rig
import rig
import shops

_, Item = shops.on_django(["pgactivity", "pglock"])

import pglock
from django.db import connection, transaction
from django.http import JsonResponse
from django.urls import path

held, done = threading.Event(), threading.Event()


def hold(request):
    with pglock.advisory("job"):
        Item.objects.count()
        held.set()
        done.wait(30)
    return JsonResponse(True, safe=False)


def attempt(request):
    with pglock.advisory("job", timeout=float(request.GET["timeout"])) as is_acquired:
        return JsonResponse(is_acquired, safe=False)


def lock_table(request):
    with pglock.timeout(1), transaction.atomic():
        return JsonResponse([pglock.model(Item), lock_timeout()], safe=False)


def lock_timeout():
    with connection.cursor() as cursor:
        return cursor.execute("SHOW lock_timeout").fetchone()[0]


setting = path("setting", lambda request: JsonResponse(lock_timeout(), safe=False))
wsgi = django_rig.serve(path("hold", hold), path("attempt", attempt), path("table", lock_table), setting)
with rig.recording(), ThreadPoolExecutor() as threads:
    client, _ = rig.exercise(wsgi)
    holder = threads.submit(rig.browser(wsgi).get, "/hold")
    assert held.wait(30)
    for timeout in (0, 0.1):
        rig.note(f"while held, waiting {timeout}", client.get(f"/attempt?timeout={timeout}").json(), False)
    done.set()
    holder.result()
    rig.note("afterwards", client.get("/attempt?timeout=5").json(), True)
    rig.note("table", client.get("/table").json(), [True, "1s"])
    rig.note("the next request's lock_timeout", client.get("/setting").json(), "0")
