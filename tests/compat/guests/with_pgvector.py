"""pgvector's Django field, and its SQLAlchemy type with the `connect` listener that its README gives."""

import sys

import rig
import shops

rig.need_extension("vector")


def floats(vector):
    return [float(number) for number in vector]


if sys.argv[1] == "django":
    from django.http import JsonResponse
    from django.urls import path
    from pgvector.django import L2Distance, VectorField

    import django_rig

    _, Item = shops.on_django(["django.contrib.postgres"], lambda: VectorField(dimensions=2), floats)
    distances = Item.objects.values_list(L2Distance("value", [0, 0]), flat=True)
    wsgi = django_rig.serve(path("distances", lambda request: JsonResponse(list(distances.all()), safe=False)))
else:
    from pgvector.psycopg import register_vector
    from pgvector.sqlalchemy import VECTOR
    from sqlalchemy import event

    def register(engine):
        event.listen(engine, "connect", lambda connection, record: register_vector(connection))

    wsgi, Item, db = shops.on_flask(VECTOR(2), floats, register)
    wsgi.get("/distances")(lambda: db.session.scalars(db.select(Item.value.l2_distance([0, 0]))).all())

with rig.recording():
    client, items = rig.exercise(wsgi, value=[3, 4])
    rig.note("value", items[0]["value"], [3, 4])
    rig.note("distances", client.get("/distances").json(), [5])
