"""django-pghistory: each event gets its own request's context, and none leaks into the next."""

import sys

import django_rig
import rig

django_rig.configure(["pghistory", "pgtrigger"], MIDDLEWARE=["pghistory.middleware.HistoryMiddleware"])

import pghistory
import pgtrigger
from django.db import models
from django.http import JsonResponse
from django.urls import path
from pghistory.models import Events

sys.modules["__main__.models"] = sys.modules[__name__]  # Where pghistory puts its event model.


@pghistory.track()
class Item(models.Model):
    name = models.TextField()


def rename(request, name):
    with pghistory.context(reason=name):
        return JsonResponse(Item.objects.update(name=name), safe=False)


def history(request):
    events = Events.objects.order_by("pgh_created_at")
    return JsonResponse([[event.pgh_data["name"], event.pgh_context] for event in events], safe=False)


django_rig.migrate()
django_rig.create_tables(Item, Item.pgh_event_model)
pgtrigger.install()
wsgi = django_rig.serve(django_rig.items_url(Item), path("rename/<name>", rename), path("history", history))
with rig.recording():
    client, _ = rig.exercise(wsgi)
    client.post("/rename/second")
    Item.objects.update(name="outside a request")
    client.post("/rename/third")
    events = client.get("/history").json()
    rig.note("events", events)
    rig.note("reasons", [context and context.get("reason") for _, context in events], [None, "second", None, "third"])
