"""What every with_*.py stands on: its own cluster, a browser, and the record that it leaves in RESULTS."""

import json
import os
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
from pool_integrations import pool_stats
from pool_integrations.testing import LocalCluster

IS_POOLED = os.environ["MODE"] == "pool"
cluster = LocalCluster().start()
cluster.create_database("app")
POOL = {"MAX_OPEN": 2, "READER": cluster.reader.address}
notes = {}
warnings = []


def sql(statement):
    return cluster.primary.execute(statement, dbname="app")


def need_extension(name):
    if not sql(f"SELECT 1 FROM pg_available_extensions WHERE name = '{name}'"):
        _save({"lacks": f"the {name} extension"})
        sys.exit()
    sql(f"CREATE EXTENSION {name}")


def note(name, value, *expected):
    """Compared with the other run's note of that name."""
    assert all(value == each for each in expected), f"{name}: {value!r} is not {expected[0]!r}"
    notes[name] = value


def browser(wsgi, host="localhost"):
    """Keeps cookies and follows redirects, through the app's real WSGI handler."""
    return httpx.Client(
        transport=httpx.WSGITransport(wsgi),
        base_url=f"http://{host}",
        follow_redirects=True,
        event_hooks={"response": [_refuse_server_errors]},
        trust_env=False,
    )


def _refuse_server_errors(response):
    assert response.status_code < 500, response.read()[:2000]


@contextmanager
def stale_reader():
    """Inside, a client that read its own writes from the reader would miss them."""
    cluster.wait_for_replay()
    cluster.standby.pause_replay()
    yield
    cluster.standby.resume_replay()
    cluster.wait_for_replay()


@contextmanager
def recording():
    """Goes round the requests, so that the set-up's pins are not counted."""
    cluster.wait_for_replay()
    pins, reader_reads, loans = _counts()
    yield
    after = _counts()
    print(*pool_stats(), sep="\n")
    assert not any(stats.in_use for stats in pool_stats()), "a connection was not given back"
    counts = {"pins": after[0] - pins, "reader_reads": after[1] - reader_reads, "loans": after[2] - loans}
    _save({"notes": notes, "warnings": warnings, **counts})


def _counts():
    pools = pool_stats()
    pins = sum((Counter(stats.pins) for stats in pools), Counter())
    return pins, sum(stats.reads for stats in pools if stats.role == "reader"), sum(stats.loans for stats in pools)


def _save(record):
    Path(os.environ["RESULTS"]).write_text(json.dumps(record))


def exercise(wsgi, **fields):
    """Drives the /items views of django_rig or flask_rig. Gives the client, and what it saw at the end."""
    client = browser(wsgi)
    note("empty", client.get("/items").json(), [])
    with stale_reader():
        client.post("/items", json={"name": "first", **fields}).raise_for_status()
        note("own write", [item["name"] for item in client.get("/items").json()], ["first"])
    items = client.get("/items").json()
    note("items", items)
    note("streamed", client.get("/items?stream=1").json(), items)
    return client, items
