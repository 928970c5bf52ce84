"""Which statements go to the reader, on both frameworks."""

import time

import pytest

from pool_integrations import use_reader, use_writer
from tests.servers import wait_until

from .probes import adding, browser, counted, names, on_standby, pause, reads_of, wait_for_reader


@pytest.fixture
def site(routed):
    wait_for_reader(site := routed(MAX_LAG=60))
    return site


def test_only_safe_methods_read_from_the_reader(site):
    for method in ("GET", "HEAD"):
        assert reads_of(site, names, method) == {"reader": 1}
    for method in ("POST", "PUT", "DELETE"):
        assert reads_of(site, names, method) == {"method": 1}


def test_a_transaction_reads_its_own_rows_on_the_writer(site, cluster):
    def view(store):
        with store.transaction():
            before = store.names()
            store.add("new")
            return before, store.names()

    cluster.standby.pause_replay()
    with counted(site) as reads:
        assert site.get(view, jar=browser()) == ([], ["new"])
    assert reads == {"transaction": 2}


def test_a_get_that_writes_reads_on_from_the_writer_and_the_next_request_starts_afresh(site, cluster):
    cluster.standby.pause_replay()
    with counted(site) as reads:
        assert site.get(lambda store: (store.names(), store.add("new"), store.names()), jar=browser())[2] == ["new"]
    assert reads == {"reader": 1, "used_writer": 1}
    assert reads_of(site, names) == {"reader": 1}


def test_reads_do_not_go_back_in_time_after_a_read_from_the_writer(site, cluster, admin):
    def view(store):
        with use_writer():
            first = store.names()
        return first, store.names()

    cluster.standby.pause_replay()
    admin("INSERT INTO item (name) VALUES ('another client')")
    with counted(site) as reads:
        assert site.get(view, jar=browser()) == (["another client"], ["another client"])
    assert reads == {"use_writer": 1, "used_writer": 1}


def test_raw_sql_stays_on_the_writer(site):
    with counted(site) as reads:
        assert site.get(lambda store: store.sql("SELECT pg_is_in_recovery()"), jar=browser()) == [(False,)]
    assert reads == {"raw_sql": 1}


def test_locks_sequences_and_writing_functions_never_reach_the_reader(routed, admin, cluster):
    admin("""INSERT INTO item (name) VALUES ('old');
        CREATE FUNCTION note() RETURNS int LANGUAGE sql AS $$ INSERT INTO shelf (name) VALUES ('') RETURNING id $$;
        CREATE FUNCTION hidden_lock() RETURNS bool LANGUAGE sql AS $$ SELECT pg_try_advisory_lock(7) $$;
        CREATE VIEW locking AS SELECT pg_try_advisory_xact_lock(8) AS taken""")
    wait_for_reader(site := routed())
    for expression in (
        "(SELECT id FROM item FOR UPDATE)",
        "(SELECT id FROM item FOR KEY SHARE)",
        "nextval('item_id_seq')",
        "pg_try_advisory_lock(5)",
        "pg_try_advisory_xact_lock(6)",
        "hidden_lock()",
        "(SELECT taken FROM locking)",
        "note()",
        "pg_current_wal_lsn()",
    ):
        with counted(site) as reads:
            query = f"({expression})::text || ' ' || pg_is_in_recovery()"
            assert site.get(lambda store: store.read(query), jar=browser()).endswith(" false"), expression  # noqa: B023
        assert not {"reader", "reader_error"} & set(reads), expression


def test_session_state_keeps_every_later_read_with_it(routed, admin):
    admin("CREATE SCHEMA tenant; CREATE TABLE tenant.item AS SELECT 1 AS id, 'tenant' AS name")
    wait_for_reader(site := routed())

    def view(store):
        store.sql("SET search_path = tenant")
        return store.names(), list(store.iterate_names())

    with counted(site) as reads:
        assert site.get(view, jar=browser()) == (["tenant"], ["tenant"])
    assert "reader" not in reads
    assert site.get(names, jar=browser()) == []


def test_reader_connections_are_set_up_like_the_writers(routed):
    wait_for_reader(site := routed(SESSION={"statement_timeout": "4321ms"}))
    query = "pg_is_in_recovery() || ' ' || current_setting('statement_timeout') || current_setting('TimeZone')"
    on_reader, on_writer = (site.get(lambda store: store.read(query), way, jar=browser()) for way in ("GET", "POST"))
    assert on_reader.startswith("true 4321ms")
    assert on_reader.removeprefix("true") == on_writer.removeprefix("false")


def test_a_request_lease_never_uses_the_reader(routed):
    site = routed(LEASE="request")
    assert site.get(on_standby, jar=browser()) is False
    assert site.stats("reader").connects == 0


def test_writer_tables_are_read_from_the_writer_and_leave_other_reads_on_the_reader(routed, cluster, admin):
    admin("INSERT INTO item (name) VALUES ('login')")
    pause(site := routed(MAX_LAG=60, WRITER_TABLES=["public.item"]), cluster.standby)
    admin("DELETE FROM item")
    with counted(site) as reads:
        assert site.get(lambda store: (store.names(), on_standby(store)), jar=browser()) == ([], True)
    assert reads == {"writer_table": 1, "reader": 1}


def test_a_join_with_a_writer_table_keeps_later_reads_from_going_back(routed):
    wait_for_reader(site := routed(WRITER_TABLES=["item"]))
    reads = reads_of(site, lambda store: (store.read("(SELECT count(*) FROM item, shelf)"), on_standby(store)))
    assert reads == {"writer_table": 1, "used_writer": 1}


def test_what_the_standby_refuses_runs_on_the_writer(routed, cluster, admin):
    admin("CREATE UNLOGGED TABLE scratch AS SELECT 7 AS n")
    pause(site := routed(MAX_LAG=60), cluster.standby)
    admin("CREATE TABLE just_migrated AS SELECT 7 AS n")
    for table in ("scratch", "just_migrated"):
        with counted(site) as reads:
            assert site.get(lambda store: store.read(f"(SELECT n FROM {table})"), jar=browser()) == 7  # noqa: B023
        assert reads == {"reader_error": 1}
    assert reads_of(site, names) == {"reader": 1}


def test_a_write_that_the_standby_refused_is_still_the_clients_own(routed, cluster, admin):
    admin("""CREATE FUNCTION note() RETURNS int LANGUAGE sql AS $$ INSERT INTO item (name) VALUES ('n') RETURNING id $$;
        CREATE FUNCTION mislabelled() RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN note(); END $$""")
    pause(site := routed(MAX_LAG=60), cluster.standby)
    jar = browser()
    site.get(lambda store: (store.read("mislabelled()"), store.sql("SELECT 1")), jar=jar)
    assert admin("SELECT name FROM item") == [("n",)]
    assert site.get(names, jar=jar) == ["n"]


def test_a_querys_own_error_is_raised_as_on_stock_and_the_reader_stays_in_use(site):
    error = site.request(lambda store: store.read("1 / (random() * 0)::int"), jar=browser()).error
    assert type(error).__name__ == "DataError"
    assert reads_of(site, names) == {"reader": 1}


def test_a_read_that_timed_out_on_the_reader_is_not_tried_on_the_writer(routed):
    wait_for_reader(site := routed(SESSION={"statement_timeout": "300ms"}))
    with counted(site) as reads:
        error = site.request(lambda store: store.read("pg_sleep(pg_is_in_recovery()::int * 5)"), jar=browser()).error
    assert isinstance(error, site.OperationalError)
    assert reads == {}


@pytest.fixture
def five(admin):
    admin("INSERT INTO item (name) SELECT generate_series(1, 5); CREATE UNLOGGED TABLE scratch AS SELECT 7 AS n")
    return list("12345")


def test_reads_inside_a_server_side_cursor_share_its_reader_connection(five, routed):
    wait_for_reader(site := routed(MAX_OPEN=1))
    rows = site.get(lambda store: [(name, on_standby(store)) for name in store.iterate_names()], jar=browser())
    assert rows == [(name, True) for name in five]
    assert site.stats("reader").in_use == 0


def test_a_cursor_on_the_reader_survives_a_nested_read_that_falls_back(five, routed):
    wait_for_reader(site := routed(MAX_OPEN=1))

    def view(store):
        return [(name, store.read("(SELECT n FROM scratch)")) for name in store.iterate_names()]

    assert site.get(view, jar=browser()) == [(name, 7) for name in five]


def test_writes_inside_a_cursor_on_the_reader_are_read_back(five, routed):
    wait_for_reader(site := routed(MAX_OPEN=1))

    def view(store):
        return [store.read("nextval('shelf_id_seq')") and on_standby(store) for _ in store.iterate_names()]

    assert site.get(view, jar=browser()) == [False] * 5
    assert site.stats().in_use == site.stats("reader").in_use == 0


def test_an_abandoned_cursor_gives_the_reader_back_with_its_request(five, routed):
    wait_for_reader(site := routed(MAX_OPEN=1))
    kept = site.get(lambda store: (rows := store.iterate_names(), next(rows)), jar=browser())
    assert kept[1] == "1"
    assert site.stats("reader").in_use == 0
    assert site.get(lambda store: (on_standby(store), len(store.names())), jar=browser()) == (True, 5)


def test_strong_reads_see_other_clients_writes_and_still_use_a_healthy_reader(routed, cluster, admin):
    pause(site := routed(CONSISTENCY="strong", MAX_LAG=60), cluster.standby)
    admin("INSERT INTO item (name) VALUES ('another client')")
    with counted(site) as reads:
        assert site.get(names, jar=browser()) == ["another client"]
    assert reads == {"request_start": 1}
    assert "Set-Cookie" not in site.request(adding("mine"), "POST").headers
    cluster.standby.resume_replay()
    wait_for_reader(site)


def test_eventual_reads_may_miss_the_clients_own_write_but_not_the_requests(routed, cluster):
    pause(site := routed(CONSISTENCY="eventual", MAX_LAG=60), cluster.standby)
    jar = {}
    assert site.get(lambda store: store.add("mine") and store.names(), jar=jar) == ["mine"]
    assert (jar, site.get(names, jar=jar)) == ({}, [])


@pytest.mark.parametrize("consistency", ["session", "eventual"])
def test_past_max_lag_no_one_reads_from_the_replica_until_it_catches_up(routed, cluster, admin, consistency):
    pause(site := routed(CONSISTENCY=consistency, MAX_LAG=0.3), cluster.standby)
    admin("INSERT INTO item (name) VALUES ('another client')")
    time.sleep(0.3)
    with counted(site) as reads:
        for view in (names, use_reader(names)):
            assert site.get(view, jar=browser()) == ["another client"]
    assert reads == {"lag": 2}
    cluster.standby.resume_replay()
    wait_for_reader(site)


@pytest.mark.parametrize("framework", ["django"])
def test_a_lagging_reader_makes_health_degraded(routed, cluster, admin):
    pause(site := routed(MAX_LAG=0.3), cluster.standby)
    admin("INSERT INTO item (name) VALUES ('another client')")
    wait_until(lambda: site.get(names, jar=browser()) and b"degraded" in site.request(path="/health/pool").body)
    assert site.stats("reader").lag > 0.3


def test_a_healthy_standby_takes_the_reads_of_clients_that_have_not_written(site):
    for jar in (browser(), {}):
        wait_for_reader(site, jar=jar)
        assert sum(site.get(on_standby, jar=jar) for _ in range(60)) >= 57


def test_an_idle_primary_is_not_lag(routed):
    wait_for_reader(site := routed(MAX_LAG=0.2))
    time.sleep(0.5)
    wait_until(lambda: site.get(on_standby, jar=browser()) and site.get(on_standby))
    assert site.stats("reader").lag == 0


@pytest.mark.parametrize("framework", ["django"])
@pytest.mark.parametrize("rows", [1, 2000])
def test_uncommitted_work_on_an_idle_primary_is_not_lag(routed, cluster, dbname, rows):
    site = routed(MAX_LAG=60)
    with cluster.primary.connect(dbname) as other:
        other.execute(f"BEGIN; INSERT INTO item (name) SELECT generate_series(1, {rows})")
        # One row is not flushed at all. Of many, whole pages are, so the flushed WAL ends inside a record.
        wait_until(lambda: site.get(on_standby, jar=browser()), timeout=4)
