"""PROXY, behind a real PgBouncer in transaction mode, and by RDS Proxy's documented rules."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.aurora import SUFFIX
from tests.servers import pgbouncer, wait_until

from . import ledger
from .outages import demotion

PINS_RDS_PROXY = re.compile(
    r"^(SET|RESET|DISCARD|PREPARE|EXECUTE|DEALLOCATE|DECLARE|LISTEN|UNLISTEN)\b|(set_config|nextval|advisory_\w+)\("
)


@pytest.fixture
def bouncer(cluster):
    with pgbouncer(cluster.writer) as bouncer:
        yield bouncer


@pytest.fixture
def proxied(open_site, bouncer, dbname, admin):
    return lambda **pool: open_site(bouncer, dbname, {"PROXY": True, **pool})


def test_repeated_queries_and_iterators_work_as_backends_change(proxied, admin, later):
    admin("INSERT INTO item (name) SELECT n FROM generate_series(1, 5) n")
    site, seen = proxied(MAX_OPEN=4), set()

    def view(store):
        for _ in range(20):
            seen.add(store.read("pg_backend_pid() || pg_sleep(0.002)::text"))
            assert store.names() == list("12345")
        return list(store.iterate_names())

    assert [request.result() for request in [later(0, lambda: site.get(view)) for _ in range(4)]] == [list("12345")] * 4
    assert len(seen) == 2


def test_ordinary_work_sends_nothing_that_would_pin_rds_proxy(proxied, cluster, admin, dbname):
    admin(ledger.TABLES + f"ALTER DATABASE {dbname} SET log_statement = 'all'")
    start = cluster.primary.log.stat().st_size
    site = proxied()
    for number in range(8):
        site.post(lambda store: ledger.transfer(store, number, 1, 2))  # noqa: B023
        site.get(lambda store: store.names())
    assert site.request(path="/health/pool").status == 200
    log = cluster.primary.log.read_bytes()[start:].decode()
    messages = re.findall(r"LOG:  (?:statement|execute [^:]*): (.*(?:\n\t.*)*)", log)
    statements = [part.strip() for message in messages for part in re.sub("'[^']*'", "", message).split(";")]
    assert sum("INSERT INTO" in statement for statement in statements) == 8
    # PgBouncer itself hands a client's start-up parameters to the server with SET.
    ours = [
        statement for statement in statements if not re.match(r"SET (application_name|client_encoding)=", statement)
    ]
    assert list(filter(PINS_RDS_PROXY.search, ours)) == []
    assert max(map(len, messages)) < 16_000 and "execute _pg" not in log


def test_a_pinned_connection_is_closed_in_place_of_a_reset(proxied):
    site = proxied()
    site.get(lambda store: store.sql("SET lock_timeout = '1s'"))
    assert site.stats().open == 0


def test_a_failover_behind_the_proxy_loses_and_doubles_nothing(proxied, cluster, admin, dbname):
    admin(ledger.TABLES)
    site = proxied(MAX_OPEN=3, TIMEOUT=20)
    with ledger.Load(site) as load, demotion(cluster, 0.5):
        load.wait_for_everyone()
    assert [failure for failure in load.failures if failure.kind != "write" or failure.is_timeout] == []
    ledger.audit(cluster.primary, dbname, load.acknowledged)


def test_the_role_is_asked_by_query_when_the_proxy_swaps_servers_under_an_open_connection(
    proxied, cluster, admin, later
):
    cluster.wait_for_replay()
    site = proxied()
    site.post(lambda store: store.add("before"))
    cluster.writer.move(cluster.standby)
    cluster.writer.cut()
    wait_until(lambda: site.get(lambda store: store.read("true")))
    later(0.3, lambda: (cluster.writer.move(cluster.primary), cluster.writer.cut()))
    site.post(lambda store: store.add("after"))
    assert admin("SELECT name FROM item ORDER BY id") == [("before",), ("after",)]


def test_a_reader_behind_its_own_proxy_serves_reads(proxied, cluster):
    cluster.wait_for_replay()
    with pgbouncer(cluster.reader) as reader:
        site = proxied(READER=reader.address, CONSISTENCY="eventual")
        wait_until(lambda: site.get(lambda store: store.read("pg_is_in_recovery()")))
        assert site.post(lambda store: (store.add("written"), store.names())[1]) == ["written"]


@pytest.mark.parametrize(
    ("pool", "remedy"),
    [({"SESSION": {"lock_timeout": "1s"}}, "ALTER ROLE"), ({"READER": "auto"}, "read-only endpoint")],
)
def test_rds_proxy_is_known_by_its_name_and_refuses_what_cannot_work(open_site, pool, remedy):
    with pytest.raises(Exception, match=remedy):
        open_site(SimpleNamespace(host=f"shop.proxy-{SUFFIX}", port=5432), "shop", pool)


@pytest.mark.parametrize("framework", ["flask"])
def test_a_read_is_run_again_when_the_proxy_adds_its_own_last_words_to_the_servers(proxied, admin):
    site = proxied()
    sleepers = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
    with ThreadPoolExecutor() as threads:
        for _ in range(5):
            reply = threads.submit(site.get, lambda store: store.read("pg_sleep(0.3)::text || 'done'"))
            wait_until(lambda: reply.done() or admin(f"SELECT pg_terminate_backend(pid) {sleepers}"))  # noqa: B023
            assert reply.result() == "done"
    assert site.stats().retries
