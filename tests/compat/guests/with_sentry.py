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
        spans.extend((envelope.get_transaction_event() or {}).get("spans", []))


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
    queries = [span for span in spans if span["op"] == "db" and "item" in span["description"]]
    rig.note("queries", [[span["description"], span["data"].get("db.name")] for span in queries])
    rig.note("have an address", {"server.address" in span["data"] for span in queries} == {True}, True)
