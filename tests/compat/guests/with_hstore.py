"""hstore values come back as dicts from both servers. Without their loader they would be strings."""

import sys

from django.contrib.postgres.fields import HStoreField
from sqlalchemy.dialects.postgresql import HSTORE

import rig
import shops

rig.need_extension("hstore")
if sys.argv[1] == "django":
    wsgi, *_ = shops.on_django(["django.contrib.postgres"], HStoreField, show=dict)
else:
    wsgi, *_ = shops.on_flask(HSTORE, show=dict)

VALUE = {"colour": 'sea "green"', "size": None}
with rig.recording():
    _, items = rig.exercise(wsgi, value=VALUE)
    rig.note("value", items[0]["value"], VALUE)
