"""Readers that are down, silent, full, promoted away, or one of several.

The slow cases, whose logic both adapters share, run on one framework each.
"""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import pgbouncer, wait_until
from tests.sites import SCHEMA

from .probes import adding, browser, counted, names, node_name, on_standby, pause, reads_of, wait_for_reader


def test_no_request_fails_when_the_standby_is_killed_under_load_and_it_comes_back_by_itself(trio, open_routed):
    trio.reader.move(trio.standby)
    wait_for_reader(site := open_routed(trio.writer, trio.reader, "shop", MAX_OPEN=3))
    trio.writer.reset_peak()
    places, stop = [], threading.Event()

    def client(jar):
        while not stop.is_set():
            places.append(site.get(lambda store: store.read("pg_sleep(0.01)::text || pg_is_in_recovery()"), jar=jar))

    def wait_for_thirty(place):
        start = len(places)
        wait_until(lambda: places[start:].count(place) >= 30 or any(each.done() for each in clients), timeout=30)

    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(client, jar) for jar in (browser(), None) * 3]
        try:
            wait_for_thirty("true")
            trio.standby.kill()
            wait_for_thirty("false")
            trio.standby.start()
            wait_for_thirty("true")
        finally:
            stop.set()
    assert [each.exception() for each in clients] == [None] * 6
    assert trio.writer.peak_connections <= 3
    assert site.stats().writer_reads["reader_down"] > 0


def test_a_reader_on_another_database_is_never_read_from(cluster, routed, caplog):
    cluster.create_database(other := f"staging_{uuid.uuid4().hex[:8]}")
    cluster.primary.execute(SCHEMA + "INSERT INTO item (name) VALUES ('from elsewhere')", dbname=other)
    site = routed(READER=f"postgres://{cluster.reader.address}/{other}")
    assert [site.get(lambda store: store.names(), jar=browser()) for _ in range(3)] == [[]] * 3
    assert f"READER leads to database {other!r}" in caplog.text
    assert site.request(path="/health/pool").body == b'{"status": "degraded"}'


@pytest.mark.parametrize(("framework", "is_warm"), [("django", False), ("flask", True)])
def test_a_silent_reader_costs_one_short_wait_and_comes_back_by_itself(routed, cluster, is_warm):
    site = routed(MAX_LAG=60, MAX_OPEN=2)
    if is_warm:
        wait_for_reader(site)
    cluster.reader.stall()
    began = time.monotonic()
    assert site.get(on_standby, jar=browser()) is False
    assert time.monotonic() - began < 6
    began = time.monotonic()
    with counted(site) as reads:
        for _ in range(20):
            site.get(names, jar=browser())
    assert reads == {"reader_down": 20}
    assert time.monotonic() - began < 4  # A wait for each would be 20 s.
    cluster.reader.resume()
    wait_for_reader(site)


def test_a_full_reader_costs_one_short_wait(routed, cluster, admin):
    admin("INSERT INTO item (name) SELECT generate_series(1, 5)")
    wait_for_reader(site := routed(MAX_OPEN=1, MAX_LAG=60))

    def holder(store):
        next(rows := store.iterate_names())
        with ThreadPoolExecutor(1) as thread, counted(site) as reads:
            list(thread.map(lambda _: site.get(names, jar=browser()), range(20)))
        list(rows)
        return reads

    assert site.get(holder, jar=browser()) == {"reader_full": 20}
    assert site.stats("reader").wait_duration < 2  # A wait for each would be 5 s.
    assert reads_of(site, names) == {"reader": 1}


def test_a_reader_that_refuses_the_login_is_passed_over(routed, cluster, dbname):
    site = routed(READER=f"postgresql://nobody:wrong@{cluster.reader.address}/{dbname}")
    assert [reads_of(site, names) for _ in range(2)] == [{"reader_down": 1}] * 2
    assert b"degraded" in site.request(path="/health/pool").body


def test_a_read_that_is_cut_off_on_the_reader_runs_on_the_writer(routed, cluster):
    wait_for_reader(site := routed(MAX_LAG=60))
    cluster.reader.lose_reply(b"6 * 7")
    with counted(site) as reads:
        assert site.get(lambda store: store.read("6 * 7"), jar=browser()) == 42
    assert reads == {"reader_error": 1}
    wait_for_reader(site)


def test_a_recovery_conflict_goes_to_the_writer_and_does_not_mark_the_reader_down(trio, open_routed):
    trio.reader.move(standby := trio.standby)
    standby.set("max_standby_streaming_delay", 0)
    wait_for_reader(site := open_routed(trio.writer, trio.reader, "shop", MAX_LAG=60))
    slow = "(SELECT count(*) FROM item) || pg_sleep(pg_is_in_recovery()::int * 30)::text"
    with ThreadPoolExecutor(1) as thread, counted(site) as reads:
        reply = thread.submit(site.get, lambda store: store.read(slow), jar=browser())
        wait_until(lambda: standby.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        trio.primary.execute("TRUNCATE item", dbname="shop")
        assert reply.result() == "0"
    standby.set("max_standby_streaming_delay", None)
    assert reads == {"reader_error": 1}
    assert reads_of(site, names) == {"reader": 1}
    assert site.stats("reader").outages == 0


def test_a_reader_name_that_leads_to_the_writer_is_normal(routed, cluster):
    cluster.reader.move(cluster.primary)
    site, jar = routed(), browser()
    site.post(adding("mine"), jar=jar)
    with counted(site) as reads:
        assert site.get(names, jar=jar) == site.get(names) == ["mine"]
    assert reads == {"reader": 2}
    assert b'"ok"' in site.request(path="/health/pool").body


@pytest.mark.parametrize("framework", ["flask"])
def test_where_positions_cannot_be_read_the_writer_serves_and_health_passes(routed, admin):
    admin("""DROP ROLE IF EXISTS no_positions; CREATE ROLE no_positions LOGIN PASSWORD 'x' IN ROLE pg_read_all_data;
        REVOKE EXECUTE ON FUNCTION pg_last_wal_replay_lsn() FROM PUBLIC""")
    try:
        site = routed(user="no_positions", password="x")
        assert [reads_of(site, names) for _ in range(2)] == [{"lag_unknown": 1}] * 2
        assert (site.stats("reader").lag, site.request(path="/health/pool").status) == (None, 200)
        admin("GRANT EXECUTE ON FUNCTION pg_last_wal_replay_lsn() TO PUBLIC")
        wait_until(lambda: site.get(on_standby, jar=browser()))  # An ordinary role needs no grant.
    finally:
        admin("GRANT EXECUTE ON FUNCTION pg_last_wal_replay_lsn() TO PUBLIC")


def on_next_replica(cluster, site, node):
    """Make the reader pool's next connection one to this node."""
    cluster.reader.move(node)
    site.database.replicas.endpoint.invalidate()


def test_reads_do_not_go_back_in_time_between_replicas(trio, open_routed):
    ahead, behind = trio.standbys
    site = open_routed(trio.writer, trio.reader, "shop", MAX_LAG=60)
    on_next_replica(trio, site, behind)
    pause(site, behind)
    trio.primary.execute("INSERT INTO item (name) VALUES ('new')", dbname="shop")
    wait_until(lambda: ahead.execute("SELECT 1 FROM item", dbname="shop"))
    assert site.get(names, jar=browser()) == []
    on_next_replica(trio, site, ahead)

    def view(store):
        first = store.names()
        on_next_replica(trio, site, behind)
        return first, store.names()

    with counted(site) as reads:
        assert site.get(view, jar=browser()) == (["new"], ["new"])
    assert reads == {"reader": 1, "other_replica": 1}


@pytest.mark.parametrize("framework", ["django"])
def test_a_lagging_replica_is_passed_over_for_a_fresh_one(trio, open_routed):
    fresh, paused = trio.standbys
    trio.primary.execute("INSERT INTO item (name) SELECT generate_series(1, 5)", dbname="shop")
    trio.wait_for_replay()
    site = open_routed(trio.writer, trio.reader, "shop", MAX_OPEN=2, MAX_LAG=0.3)
    on_next_replica(trio, site, paused)
    wait_for_reader(site)

    def open_both(store):
        next(rows := store.iterate_names())
        trio.reader.move(fresh)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(wait_for_reader, site).result()
        list(rows)

    site.get(open_both, jar=browser())
    paused.pause_replay()
    site.post(adding("new"))
    time.sleep(0.3)
    places = [site.get(node_name, jar=browser()) for _ in range(20)]
    assert paused.name not in places
    assert places.count(fresh.name) >= 10


@pytest.mark.parametrize("framework", ["flask"])
def test_a_replica_that_was_promoted_away_is_not_mistaken_for_a_fresh_one(trio, open_routed):
    trio.reader.move(stray := trio.standbys[1])
    wait_for_reader(site := open_routed(trio.writer, trio.reader, "shop", MAX_LAG=0.3))
    try:
        stray.promote()
        stray.execute("INSERT INTO item (name) SELECT generate_series(1, 2000)", dbname="shop")  # Its WAL is ahead.
        jar = browser()
        site.post(adding("mine"), jar=jar)
        assert site.get(names, jar=jar) == site.get(names) == ["mine"]
        time.sleep(0.3)
        with counted(site) as reads:
            assert site.get(names, jar=browser()) == ["mine"]
        assert reads == {"lag_unknown": 1}
    finally:
        stray.follow(trio.primary, clone=True)


@pytest.mark.parametrize("framework", ["django"])
def test_a_promotion_voids_positions(trio, open_routed):
    """A replica that stayed with the old primary is ahead in numbers, and lacks the new primary's writes."""
    old, (new, loyal) = trio.primary, trio.standbys
    trio.reader.move(loyal)
    wait_for_reader(site := open_routed(trio.writer, trio.reader, "shop", MAX_LAG=60))
    try:
        new.promote()
        old.execute("INSERT INTO item (name) SELECT generate_series(1, 5000)", dbname="shop")
        wait_until(lambda: loyal.execute("SELECT 1 FROM item LIMIT 1", dbname="shop"))
        trio.writer.move(new)
        site.database.writer.invalidate()
        jar = browser()
        site.post(adding("mine"), jar=jar)
        assert site.get(names, jar=jar) == site.get(names) == ["mine"]
    finally:
        trio.writer.move(old)
        new.follow(old, clone=True)


@pytest.mark.parametrize("framework", ["flask"])
def test_behind_a_proxy_a_client_stays_on_the_writer_for_max_lag_and_the_margin(routed, cluster, monkeypatch):
    monkeypatch.setattr("pool_integrations.cluster.replicas.MARGIN", 0.4)
    with pgbouncer(cluster.standby) as proxy:
        wait_for_reader(site := routed(READER=proxy.address, PROXY=True, MAX_LAG=0.3))
        assert reads_of(site, names, jar={}) == {"request_start": 1}
        jar, began = browser(), time.monotonic()
        site.post(adding("mine"), jar=jar)
        wait_for_reader(site, jar=jar)
        assert time.monotonic() - began >= 0.7
        assert site.get(lambda store: list(store.iterate_names()), jar=jar) == ["mine"]


@pytest.mark.parametrize("framework", ["django"])
def test_behind_a_proxy_a_read_that_lands_on_a_lagging_replica_is_not_used(trio, open_routed):
    fresh, paused = trio.standbys
    paused.pause_replay()
    trio.primary.execute("INSERT INTO item (name) VALUES ('new')", dbname="shop")
    trio.reader.move(fresh)
    with pgbouncer(trio.reader) as proxy:
        site = open_routed(trio.writer, proxy, "shop", PROXY=True, MAX_LAG=1)
        time.sleep(1)
        wait_for_reader(site)
        trio.reader.move(paused)
        trio.reader.cut()  # The proxy's server connections, not ours.
        assert [site.get(names, jar=browser()) for _ in range(3)] == [["new"]] * 3


@pytest.mark.parametrize("framework", ["flask"])
def test_after_a_failover_an_ordinary_role_gets_back_to_a_replica_that_followed(trio, open_routed):
    """Such a role cannot see the WAL receiver's timeline, so it learns of the new one from a restartpoint."""
    trio.primary.execute("CREATE ROLE ordinary LOGIN PASSWORD 'x' IN ROLE pg_read_all_data, pg_write_all_data")
    trio.primary.execute("CREATE ROLE monitor LOGIN PASSWORD 'x' IN ROLE ordinary, pg_read_all_stats")
    trio.wait_for_replay()
    trio.reader.move(follower := trio.standbys[1])
    wait_for_reader(site := open_routed(trio.writer, trio.reader, "shop", user="ordinary", password="x"))
    trio.failover()
    trio.reader.move(follower)
    jar = browser()
    site.post(adding("mine"), jar=jar)
    assert site.get(names, jar=jar) == ["mine"]
    monitor = open_routed(trio.writer, trio.reader, "shop", user="monitor", password="x")
    wait_for_reader(monitor, jar=jar)
    trio.primary.execute("CHECKPOINT")
    trio.wait_for_replay()
    follower.execute("CHECKPOINT")
    wait_for_reader(site, jar=jar)
    assert site.get(names, jar=jar) == ["mine"]
