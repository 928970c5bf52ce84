"""Each symptom, from real requests on a real server, on both frameworks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from pool_integrations import BoundedPool, use_pool, use_reader
from pool_integrations.metrics.totals import growth, own_pools, summed
from pool_integrations.poolcheck.findings.symptoms import symptoms
from tests.projects.helpers import pool
from tests.servers import wait_until


def diagnose(dbname, site=None, ceiling=50):
    pools = summed(pool for pool in own_pools() if pool.address.endswith(f"/{dbname}"))
    for each in pools:
        each.recent = growth(each, None)
    settings = {"default": site.database.options} if site else {}
    return {finding.id: finding for finding in symptoms(pools, settings, ceiling)}


def at_once(site, view, times):
    site.get(lambda store: store.names())
    with ThreadPoolExecutor(times) as threads:
        list(threads.map(lambda _: site.get(view), range(times)))


@contextmanager
def transaction_left_open(site):
    done = threading.Event()

    def view(store):
        with store.transaction():
            store.add("forgotten")
            done.wait()

    with ThreadPoolExecutor() as threads:
        threads.submit(site.post, view)
        try:
            wait_until(lambda: any(held.kind == "transaction" for held in site.stats().holders))
            yield threads
        finally:
            done.set()


def test_with_no_waiting_the_pool_is_cleared_of_slowness(make_site, dbname):
    site = make_site()
    at_once(site, lambda store: store.sql("SELECT pg_sleep(0.3)"), 3)
    assert list(diagnose(dbname, site)) == ["not_the_pool"]


def test_waiting_behind_short_loans_is_too_small_a_pool(make_site, dbname):
    site = make_site(MAX_OPEN=1)
    at_once(site, lambda store: store.sql("SELECT pg_sleep(0.02)"), 10)
    assert list(diagnose(dbname, site)) == ["waiting_pool_small"]
    assert "Up to 50 fits" in diagnose(dbname, site)["waiting_pool_small"].remedy
    assert "no room" in diagnose(dbname, site, ceiling=1)["waiting_pool_small"].remedy


def test_waiting_behind_slow_queries(make_site, dbname):
    site = make_site(MAX_OPEN=2)
    at_once(site, lambda store: store.read("pg_sleep(0.5)::text"), 4)
    assert list(diagnose(dbname, site)) == ["waiting_slow_queries"]


def test_waiting_behind_long_transactions(make_site, dbname):
    def view(store):
        with store.transaction():
            store.add("order")
            time.sleep(0.4)

    site = make_site(MAX_OPEN=1)
    at_once(site, view, 2)
    assert list(diagnose(dbname, site)) == ["waiting_long_transactions"]


def test_a_loan_that_is_still_out_is_first_a_long_transaction_and_then_a_leak(make_site, dbname):
    site = make_site(MAX_OPEN=1, LEAK_AFTER=2)
    with transaction_left_open(site) as threads:
        threads.submit(site.get, lambda store: store.names())
        long = wait_until(lambda: diagnose(dbname, site).get("waiting_long_transactions"))
        findings = wait_until(lambda: "waiting_leak" in (now := diagnose(dbname, site)) and now)
    assert list(findings) == ["waiting_leak", "leak"]
    assert all("_site.py:" in finding.message for finding in (long, *findings.values()))


def test_timeouts(make_site, dbname):
    site = make_site(MAX_OPEN=1, TIMEOUT=0.5)
    with transaction_left_open(site):
        assert site.request(lambda store: store.names()).status == 503
    assert "1 caller" in diagnose(dbname, site)["timeouts"].message


def test_pins_are_listed_by_reason_and_call_site(make_site, dbname):
    site = make_site()
    site.get(lambda store: store.sql("SET work_mem = '8MB'"))
    assert diagnose(dbname, site)["pinned"].level == "info"
    for _ in range(10):
        site.get(lambda store: store.sql("SET work_mem = '8MB'"))
    finding = diagnose(dbname, site)["pinned"]
    assert finding.level == "warning" and "SET LOCAL" in finding.remedy
    assert "set at " in finding.message and "_site.py:" in finding.message


def test_a_lease_for_the_request_is_no_finding(make_site, dbname):
    site = make_site(LEASE="request")
    site.get(lambda store: store.names())
    assert list(diagnose(dbname, site)) == ["not_the_pool"]


def test_churn(make_site, dbname):
    site = make_site(MAX_IDLE=0)
    site.get(lambda store: [store.names() for _ in range(12)])
    assert "idle_churn" in diagnose(dbname, site)


def test_an_idle_reader_is_explained_and_a_used_one_is_not(make_site, dbname):
    def view(store):
        with store.transaction():
            store.add("order")
            return [store.names() for _ in range(12)]

    site = make_site(reader=True, CONSISTENCY="eventual")
    site.get(view)
    finding = diagnose(dbname, site)["reader_idle"]
    assert finding.level == "warning" and "transaction (12)" in finding.message
    site.get(lambda store: [store.names() for _ in range(12)])
    assert list(diagnose(dbname, site)) == ["not_the_pool"]


def test_lag(make_site, dbname, cluster, admin):
    site = make_site(reader=True, MAX_LAG=0.3, CONSISTENCY="eventual")
    site.get(lambda store: store.names())
    cluster.standby.pause_replay()
    admin("INSERT INTO item (name) VALUES ('new')")

    def lag():
        site.get(use_reader()(lambda store: store.names()))
        return diagnose(dbname, site).get("reader_lag")

    assert "MAX_LAG (0.3 s)" in wait_until(lag).message


def test_a_pool_that_cannot_connect_says_why(open_site, cluster, dbname, admin):
    endpoint = cluster.endpoint(cluster.primary)
    site = open_site(endpoint, dbname, {"TIMEOUT": 0.5})
    site.get(lambda store: store.names())
    endpoint.close()
    wait_until(lambda: site.request(lambda store: store.names()).status == 503)
    findings = diagnose(dbname, site)
    assert "refused" in findings["connect_failing"].message and "not_the_pool" not in findings


@pytest.mark.parametrize("framework", ["flask"])
def test_waiting_through_a_failover_is_not_blamed_on_the_pools_size(open_site, own_cluster):
    own_cluster.create_database("failing_over")
    site = open_site(own_cluster.writer, "failing_over", {"MAX_OPEN": 1, "TIMEOUT": 60})
    site.post(lambda store: store.sql("CREATE TABLE note (id int)"))
    own_cluster.wait_for_replay()
    with ThreadPoolExecutor() as threads:
        own_cluster.primary.stop()
        writes = threads.map(lambda _: site.post(lambda store: store.sql("INSERT INTO note VALUES (1)")), range(3))
        own_cluster.failover(stale_for=0.5)
        list(writes)
    assert [name for name in diagnose("failing_over", site) if name != "pinned"] == ["waiting_outage"]


def test_a_pool_that_nobody_has_used_since_an_outage_is_no_symptom():
    assert [finding.id for finding in symptoms([pool(down_for=17.0)], {}, None)] == ["not_the_pool"]


def test_identical_pools_built_twice(cluster, dbname):
    url = cluster.writer.url(dbname).replace("postgresql:", "postgresql+psycopg:")
    engines = [sa.create_engine(url, poolclass=BoundedPool, max_open=2) for _ in range(2)]
    for engine in engines:
        engine.connect().close()
    finding = diagnose(dbname)["duplicate_pools"]
    assert finding.level == "warning" and "2 separate pools" in finding.message
    for engine in engines:
        engine.dispose()


@pytest.mark.parametrize("framework", ["flask"])
def test_an_app_built_twice_is_only_noted(make_site, dbname):
    make_site()
    make_site().get(lambda store: store.names())
    assert diagnose(dbname)["duplicate_pools"].level == "info"


def test_waits_of_long_ago_are_no_symptom():
    calm = pool(wait_count=900, wait_duration=800.0, timeouts=7, leaks=1, leak_sites={"views.py:1": 1})
    assert [finding.id for finding in symptoms([calm], {}, None)] == ["not_the_pool"]


def test_a_use_pool_that_could_not_be_honoured_is_reported(make_site, dbname):
    site = make_site(POOLS={"reports": {}})
    site.get(lambda store: (store.sql("SET lock_timeout = 9"), use_pool("reports")(store.names)()))
    assert "1 statement under use_pool()" in diagnose(dbname, site)["use_pool_ignored"].message
