"""django-debug-toolbar's SQL panel sees the same queries."""

import re

import django_rig
import rig
import shops

_, Item = shops.on_django(
    [*django_rig.CONTRIB, "debug_toolbar"],
    DEBUG=True,
    MIDDLEWARE=["debug_toolbar.middleware.DebugToolbarMiddleware"],
    # The default callback looks a Docker host name up.
    DEBUG_TOOLBAR_CONFIG={"SHOW_TOOLBAR_CALLBACK": lambda request: True},
)

from debug_toolbar.store import get_store
from debug_toolbar.toolbar import debug_toolbar_urls

wsgi = django_rig.serve(*debug_toolbar_urls())
with rig.recording():
    rig.exercise(wsgi)
    panels = [get_store().panel(request, "SQLPanel") for request in get_store().request_ids()]
    queries = [
        [re.sub(r"curs_\d+", "curs", query["sql"]), bool(query.get("trans_id"))]
        for panel in panels
        for query in panel["queries"]
    ]
    rig.note("queries", queries)
    assert queries
