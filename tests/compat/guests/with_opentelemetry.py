"""OpenTelemetry's psycopg instrumentation records the same spans, into memory."""

import sys

from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import rig
import shops

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
PsycopgInstrumentor().instrument(tracer_provider=provider, enable_commenter=True)
wsgi, *_ = shops.on_django() if sys.argv[1] == "django" else shops.on_flask()
with rig.recording():
    exporter.clear()
    rig.exercise(wsgi)
    spans = [span.attributes for span in exporter.get_finished_spans()]
    queries = [[span["db.statement"], span["db.name"]] for span in spans if "item" in span["db.statement"]]
    rig.note("queries", queries)
    assert queries
