"""Sentry records the same database spans, into a list."""

import sys

import sentry_sdk
from sentry_sdk.integrations.django import DjangoIntegration
from sentry_sdk.integrations.flask import FlaskIntegration
from sentry_sdk.integrations.sqlalchemy import SqlalchemyIntegration

import rig
import shops

spans = []


class InMemory(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        spans.extend(span for item in envelope if item.type == "span" for span in item.payload.json["items"])


is_django = sys.argv[1] == "django"
sentry_sdk.init(
    transport=InMemory(),
    traces_sample_rate=1,
    auto_enabling_integrations=False,
    integrations=[DjangoIntegration()] if is_django else [FlaskIntegration(), SqlalchemyIntegration()],
)
wsgi, *_ = shops.on_django() if is_django else shops.on_flask()
with rig.recording():
    rig.exercise(wsgi)
    sentry_sdk.flush()
    spans.sort(key=lambda span: span["start_timestamp"])
    queries = [(span["name"], span["attributes"]) for span in spans if "server.address" in span["attributes"]]
    queries = [[sql, seen["db.namespace"], seen["server.address"]] for sql, seen in queries if "db.namespace" in seen]
    rig.note("queries", queries)
    assert queries
