"""Which node is accepted as the writer."""

import contextlib
import time
from types import SimpleNamespace

import pytest

from pool_integrations import PoolTimeout
from tests.servers import wait_until

from .outages import read_only, replaced_primary


def port(store):
    return store.read("inet_server_port()")


def read_then_write(store):
    with store.transaction():
        store.names()
        store.add("written")


def test_no_connection_to_a_replica_is_pooled_while_the_name_is_stale(make_site, cluster, backends, later, reader):
    site = make_site(reader=reader)
    site.post(lambda store: store.add("warm"))
    cluster.writer.move(cluster.standby)
    cluster.writer.cut()
    requests = [later(0, lambda: site.post(port))]
    wait_until(lambda: site.stats().connect_failures >= 5)
    assert (site.stats().idle, requests[0].done()) == (0, False)
    cluster.writer.move(cluster.primary)
    assert requests[0].result() == cluster.primary.port
    wait_until(lambda: not backends(cluster.standby))


@pytest.mark.parametrize("has_read", [False, True], ids=["cold", "has read"])
def test_a_first_write_waits_for_the_name_to_move(make_site, cluster, admin, later, reader, has_read):
    cluster.wait_for_replay()
    site = make_site(reader=reader)
    if has_read:
        site.post(port)
    cluster.writer.move(cluster.standby)
    cluster.writer.cut()
    later(0.5, lambda: cluster.writer.move(cluster.primary))
    site.post(lambda store: store.add("once"))
    assert admin("SELECT name FROM item") == [("once",)]


@pytest.mark.parametrize("has_read", [False, True], ids=["cold", "has read"])
def test_a_process_that_only_read_during_the_stale_name_can_write_afterwards(make_site, cluster, admin, has_read):
    cluster.wait_for_replay()
    site = make_site()
    if has_read:
        site.get(port)
    cluster.writer.move(cluster.standby)
    cluster.writer.cut()
    assert site.get(port) == cluster.standby.port
    cluster.writer.move(cluster.primary)
    time.sleep(1.1)
    site.post(read_then_write)
    assert admin("SELECT name FROM item") == [("written",)]


def test_an_alias_that_points_at_a_replica_on_purpose_keeps_working(open_site, cluster, dbname, admin):
    cluster.wait_for_replay()
    site = open_site(cluster.reader, dbname, {"TIMEOUT": 0.5})
    assert site.get(port) == cluster.standby.port
    assert "read-only transaction" in str(site.request(lambda store: store.add("refused"), "POST").error)
    assert site.get(port) == cluster.standby.port
    assert site.request(path="/health/pool").status == 200


def test_reads_leave_a_node_that_has_turned_read_only(make_site, cluster, admin):
    site = make_site()
    site.get(port)
    with read_only(cluster, 0):
        admin("INSERT INTO item (name) VALUES ('on the new writer')")
        assert site.get(lambda store: store.names()) == ["on the new writer"]


def test_a_promoted_replica_is_not_written_to_until_the_name_leads_to_it(make_site, cluster, dbname, admin):
    site = make_site(reader=True, TIMEOUT=1)
    wait_until(lambda: site.request(port).value == cluster.standby.port)
    old = cluster.primary
    with replaced_primary(cluster, 0):
        old.stop()
        cluster.writer.move(old)
        assert isinstance(site.request(lambda store: store.add("too early"), "POST").error, PoolTimeout)
        cluster.writer.move(cluster.primary)
        wait_until(lambda: site.request(lambda store: store.add("in time"), "POST").status == 200)
    assert admin("SELECT name FROM item") == [("in time",)]


def test_once_the_name_leads_to_a_new_primary_the_old_one_gets_no_more_writes(make_site, cluster, dbname, later):
    site = make_site(MAX_OPEN=2)
    site.post(lambda store: store.add("before"))
    old = cluster.primary
    with replaced_primary(cluster, 0):

        def make_the_pool_dial(store):
            with store.transaction():
                store.names()
                return later(0, lambda: site.post(port)).result()

        assert site.post(make_the_pool_dial) == cluster.primary.port
        for _ in range(3):
            site.post(lambda store: store.add("after"))
        assert old.execute("SELECT name FROM item", dbname=dbname) == [("before",)]
        assert site.stats().failovers == 1


def test_traffic_follows_the_reader_name_within_one_lifetime(make_site, cluster, later):
    site = make_site(reader=True, MAX_LIFETIME=1, CONSISTENCY="eventual")
    wait_until(lambda: site.get(port) == cluster.standby.port)
    cluster.reader.move(cluster.primary)
    time.sleep(1)
    reads = site.stats("reader").reads
    wait_until(lambda: site.get(port) != cluster.primary.port or site.stats("reader").reads > reads)
    assert site.get(port) == cluster.primary.port and site.stats("reader").max_lifetime_closed


def test_connections_made_in_one_burst_expire_at_different_times(make_site, later):
    site = make_site(MAX_OPEN=8, MAX_LIFETIME=1000)
    for request in [later(0, lambda: site.get(lambda store: store.read("pg_sleep(0.5)::text"))) for _ in range(8)]:
        request.result()
    left = sorted(slot.expires_at - time.monotonic() for slot in site.pool().slots())
    assert 890 < left[0] < left[-1] - 5 < 995


@pytest.mark.parametrize("opening", ["savepoint", "SET LOCAL lock_timeout = '1s'", "SELECT pg_advisory_xact_lock(1)"])
def test_a_transaction_begun_after_the_node_turned_read_only_goes_to_the_new_writer(make_site, cluster, admin, opening):
    site = make_site()
    site.post(lambda store: store.add("before"))

    def view(store):
        with store.transaction(), store.transaction() if opening == "savepoint" else contextlib.nullcontext():
            if opening != "savepoint":
                store.sql(opening)
            store.add("after")

    with read_only(cluster, 0):
        site.post(view)
    assert admin("SELECT name FROM item ORDER BY id") == [("before",), ("after",)]


def test_a_list_of_hosts_follows_the_primary(open_site, cluster, dbname, admin):
    nodes = cluster.standby, cluster.primary
    hosts = {"host": ",".join(node.host for node in nodes), "port": ",".join(str(node.port) for node in nodes)}
    site = open_site(
        SimpleNamespace(host=None, port=None), dbname, {}, connect=hosts | {"target_session_attrs": "primary"}
    )
    site.post(lambda store: store.add("before"))
    cluster.failover()
    site.post(lambda store: store.add("after"))
    assert admin("SELECT name FROM item ORDER BY id") == [("before",), ("after",)]
