"""GeoDjango's ENGINE keeps its geometry adapters on every borrowed connection."""

from django.http import JsonResponse
from django.urls import path

import django_rig
import rig
import shops

rig.need_extension("postgis")  # First: GeoDjango cannot be imported without GDAL, which comes with PostGIS.

from django.contrib.gis.db.models import PointField
from django.contrib.gis.db.models.functions import Distance
from django.contrib.gis.geos import Point

_, Item = shops.on_django(["django.contrib.gis"], PointField, engine="django.contrib.gis.db.backends.postgis")


def near(request):
    here = Point(1, 2.001, srid=4326)
    found = Item.objects.filter(value__dwithin=(here, 1)).annotate(far=Distance("value", here))
    return JsonResponse([round(item.far.m) for item in found], safe=False)


wsgi = django_rig.serve(path("near", near))
with rig.recording():
    client, items = rig.exercise(wsgi, value="POINT (1 2)")
    rig.note("point", items[0]["value"], "SRID=4326;POINT (1 2)")
    rig.note("metres", client.get("/near").json(), [111])
