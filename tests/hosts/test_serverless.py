"""Lambda's ways: small pools, an app that is built again and again, and a process that is frozen."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from django.core.wsgi import get_wsgi_application

from pool_integrations import pool_stats
from pool_integrations.pool.bounded import PING_AFTER


def backend(store):
    return store.read("pg_backend_pid()")


@pytest.mark.parametrize(
    ("markers", "pool", "max_open"),
    [
        (["AWS_LAMBDA_FUNCTION_NAME"], {}, 2),
        (["AWS_LAMBDA_FUNCTION_NAME"], {"MAX_OPEN": 5}, 5),
        (["AWS_LAMBDA_FUNCTION_NAME", "VERCEL"], {}, 10),
        (["AWS_EXECUTION_ENV"], {}, 10),
    ],
)
def test_pools_are_small_on_lambda(make_site, monkeypatch, markers, pool, max_open):
    for name in markers:
        monkeypatch.setenv(name, "1")
    site = make_site(reader=True, **pool)
    assert (site.stats().max_open, site.stats("reader").max_open) == (max_open, max_open)


@pytest.mark.parametrize("reader", [False, True], ids=["alone", "reader"])
def test_an_app_that_is_rebuilt_in_each_invocation_keeps_one_pool(make_site, cluster, dbname, framework, reader):
    create_app = partial(make_site, reader=reader, CONSISTENCY="eventual", MAX_LAG=60, MAX_OPEN=1)
    site, seen = create_app(), set()

    def invoke():
        return {site.post(lambda store: (store.add("invoked"), backend(store))[1]), site.get(backend)}

    for _ in range(8):
        if framework == "django":
            site.wsgi = get_wsgi_application()
        else:
            site = create_app()
        with ThreadPoolExecutor() as new_thread:
            seen |= new_thread.submit(invoke).result()
    pools = [stats for stats in pool_stats() if stats.address.endswith(dbname)]
    assert (len(pools), len(seen)) == (1 + reader, (1 + reader) * (1 if framework == "django" else 8))
    assert cluster.writer.peak_connections == 1


@pytest.mark.parametrize("reader", [False, True], ids=["alone", "reader"])
@pytest.mark.parametrize("death", ["closed", "dropped in silence"])
def test_a_process_frozen_while_its_connection_dies_serves_its_next_request(
    make_site, fork, cluster, admin, reader, death
):
    site = make_site(reader=reader, TIMEOUT=3)
    child = fork(lambda: (site.get(backend), site.post(lambda store: store.add("invoked"))))
    before, _ = child.ask()
    os.kill(child.process.pid, signal.SIGSTOP)
    for endpoint, node in ((cluster.writer, cluster.primary), (cluster.reader, cluster.standby)):
        endpoint.cut() if death == "closed" else (endpoint.stall(), endpoint.move(node))
    time.sleep(0 if death == "closed" else PING_AFTER)
    os.kill(child.process.pid, signal.SIGCONT)
    assert child.ask()[0] != before
    assert admin("SELECT count(*) FROM item") == [(2,)]
