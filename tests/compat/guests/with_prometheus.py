"""django-prometheus's ENGINE is pooled and goes on counting."""

from prometheus_client import REGISTRY

import rig
import shops

wsgi, _ = shops.on_django(["django_prometheus"], engine="django_prometheus.db.backends.postgresql")


def count(name):
    return REGISTRY.get_sample_value(f"django_db_{name}_total", {"alias": "default", "vendor": "postgresql"}) or 0


with rig.recording():
    before = {name: count(name) for name in ("execute", "new_connections", "errors")}
    rig.exercise(wsgi)
    for name, earlier in before.items():
        rig.note(name, count(name) - earlier)
    assert rig.notes["execute"]
