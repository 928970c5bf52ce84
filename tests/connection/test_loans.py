"""Short loans, transactions and pins, on both frameworks."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime

import psycopg
import pytest

from pool_integrations import PoolTimeout, use_pool
from pool_integrations.context.unit import current_unit
from pool_integrations.pool import waiters
from tests.servers import wait_until

WRITING_FUNCTION = """
CREATE FUNCTION note() RETURNS int LANGUAGE sql AS $$ INSERT INTO item (name) VALUES ('noted') RETURNING id $$;
CREATE VIEW noting AS SELECT note() AS id;
CREATE VIEW noting_twice_removed AS SELECT id FROM noting;
CREATE FUNCTION lying() RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN note(); END $$;
"""


class Undo(Exception):
    pass


def test_twenty_requests_share_two_connections_in_arrival_order(make_site, backends, cluster, admin):
    site = make_site(MAX_OPEN=2)
    sleeping = "(SELECT pg_sleep(0.05)::text || clock_timestamp() FROM one)"
    site.get(lambda store: store.read(sleeping))
    seen = set()
    with cluster.primary.connect(site.dbname) as gate, ThreadPoolExecutor(20) as threads:
        gate.execute("BEGIN; LOCK one")
        replies = []
        for number in range(20):
            replies.append(threads.submit(site.get, lambda store: store.read(sleeping)))
            wait_until(lambda: (stats := site.stats()).in_use + stats.waiting == number + 1)  # noqa: B023
        began = time.monotonic()
        health = site.request(path="/health/pool")
        assert (health.status, time.monotonic() - began < 2) == (200, True)
        gate.execute("COMMIT")
        while not all(reply.done() for reply in replies):
            seen |= backends()
    finished = [reply.result() for reply in replies]
    assert len(seen) <= 2
    assert cluster.writer.peak_connections <= 2
    # Two run side by side, so a request may finish just before the one ahead of it.
    assert all(earlier < later for earlier, later in zip(finished, finished[3:], strict=False))
    stats = site.stats()
    assert stats.wait_count == 18 and stats.wait_duration > 0.05 and stats.timeouts == 0


@pytest.mark.parametrize(("deferral", "order"), [(0.01, ["older", "newer"]), (60, ["newer", "older"])])
def test_a_request_that_comes_back_goes_ahead_of_newer_ones_once_its_deferral_is_over(
    make_site, monkeypatch, deferral, order
):
    monkeypatch.setattr(waiters, "LONGEST_DEFERRAL", deferral)
    site, served = make_site(MAX_OPEN=1), {}
    has_left, may_return = threading.Event(), threading.Event()

    def come_back(store):
        store.names()
        has_left.set()
        may_return.wait(30)
        served["older"] = store.read("clock_timestamp()")

    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(site.get, come_back)]
        has_left.wait(30)
        with site.background() as store, store.transaction():
            store.add("holds the only connection")
            replies.append(threads.submit(site.get, lambda store: served.update(newer=store.read("clock_timestamp()"))))
            wait_until(lambda: site.stats().waiting == 1)
            time.sleep(0.02 if deferral < 1 else 1)  # No deferral outlasts the absence.
            may_return.set()
            wait_until(lambda: site.stats().waiting == 2)
            time.sleep(0.02)
    assert [reply.exception() for reply in replies] == [None, None]
    assert sorted(served, key=served.get) == order


def test_with_twenty_connections_nobody_waits(make_site, backends):
    site = make_site(MAX_OPEN=20)
    together = threading.Barrier(20)

    def view(store):
        with store.transaction():
            store.read("pg_sleep(0.01)")
            together.wait(30)

    with ThreadPoolExecutor(20) as threads:
        list(threads.map(lambda _: site.get(view), range(20)))
    assert (len(backends()), site.stats().wait_count) == (20, 0)


def test_a_request_holds_nothing_between_reads(make_site, admin):
    site = make_site(MAX_OPEN=1, TIMEOUT=2)

    def view(store):
        store.names()
        states = admin(
            "SELECT state FROM pg_stat_activity WHERE datname = current_database() AND application_name ~ '^pool'"
        )
        with ThreadPoolExecutor() as threads:
            threads.submit(site.post, lambda other: other.add("meanwhile")).result()
        return states, site.stats().in_use, store.names()

    assert site.get(view) == ([("idle",)], 0, ["meanwhile"])


def test_a_read_is_one_round_trip_and_a_one_write_transaction_two(make_site, cluster):
    site = make_site()

    def write(store):
        with store.transaction():
            store.add("a")

    def trips(view):
        site.post(view)
        before = cluster.writer.round_trips
        site.post(view)
        return cluster.writer.round_trips - before

    assert min(trips(lambda store: store.names()) for _ in range(3)) == 1
    assert min(trips(write) for _ in range(3)) == 2


IS_77S = "current_setting('lock_timeout') = '77s'"
STATE = {
    "setting": ("SET statement_timeout = '77s'", "current_setting('statement_timeout') = '77s'"),
    "set_config": ("SELECT set_config('app.tenant', 'a', false)", "current_setting('app.tenant') = 'a'"),
    "search_path": ("/* c */ set search_path = pg_temp, public", "current_setting('search_path') ~ 'pg_temp'"),
    "role": ("SET ROLE pg_read_all_data", "current_user = 'pg_read_all_data'"),
    "temporary table": ("CREATE TEMP TABLE t ()", "to_regclass('t') IS NOT NULL"),
    "select into": ("SELECT 1 AS a INTO TEMP t", "to_regclass('t') IS NOT NULL"),
    "lock": ("SELECT pg_advisory_lock(7)", "pg_backend_pid() IN (SELECT pid FROM pg_locks WHERE objid = 7)"),
    "prepared": ("PREPARE p AS SELECT 1", "EXISTS (SELECT FROM pg_prepared_statements)"),
    "cursor": ("DECLARE c CURSOR WITH HOLD FOR SELECT 1", "EXISTS (SELECT FROM pg_cursors WHERE name = 'c')"),
    "listen": ("LISTEN news", "EXISTS (SELECT FROM pg_listening_channels())"),
    "function": ("SELECT enter_tenant()", "current_setting('app.tenant') = 'a'"),
    "view": ("SELECT * FROM entering", "current_setting('app.tenant') = 'a'"),
    "pg_settings": ("UPDATE pg_settings SET setting = '77000' WHERE name = 'lock_timeout'", IS_77S),
    "second statement": ("SELECT 1; SET lock_timeout = '77s'", IS_77S),
}


def test_session_state_stays_with_its_request(make_site, admin):
    admin(
        "CREATE FUNCTION enter_tenant() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', 'a', false) $$"
    )
    admin("CREATE VIEW entering AS SELECT set_config('app.tenant', 'a', false)")
    site = make_site(MAX_OPEN=1)
    for kind, (change, is_changed) in STATE.items():

        def changer(store, change=change, is_changed=is_changed):
            store.sql(change)
            return site.stats().in_use, store.read(is_changed)

        assert site.get(changer) == (1, True), kind
        assert site.get(lambda store: store.read(is_changed)) is False, kind  # noqa: B023
    assert site.stats().in_use == 0


def test_transaction_local_state_does_not_pin(make_site):
    site = make_site()

    def view(store):
        with store.transaction():
            store.sql("SET LOCAL lock_timeout = '3s'")
            store.sql("SELECT set_config('app.a', 'b', true); SELECT pg_advisory_xact_lock(1)")
            with store.transaction():
                inside = store.read("current_setting('lock_timeout') || current_setting('app.a')")
        return inside, site.stats().in_use

    assert site.get(view) == ("3sb", 0)
    assert site.stats().pins == {}


def test_a_reset_keeps_the_connection_and_restores_session(make_site):
    site = make_site(MAX_OPEN=1, SESSION={"statement_timeout": "5s", "app.note": "it's; \\ --"})
    look = "concat_ws('|', pg_backend_pid(), current_setting('statement_timeout'), current_setting('app.note'))"
    before = site.get(lambda store: store.read(look))
    site.get(lambda store: store.sql("SET statement_timeout = 0; SET app.note = 'x'"))
    assert site.get(lambda store: store.read(look)) == before
    assert before.endswith("|5s|it's; \\ --")
    [(site_of_pin, count)] = site.stats().pin_sites.items()
    assert site_of_pin.startswith("set at tests/sites/") and count == 1


def test_a_session_setting_that_the_server_refuses_is_named_and_leaves_no_connection(make_site, backends):
    site = make_site(SESSION={"statement_timeout": "5 sec"})
    errors = [site.request(lambda store: store.names()).error for _ in range(3)]
    assert all('["SESSION"]["statement_timeout"] is refused' in str(error) for error in errors)
    wait_until(lambda: not backends())


def test_use_of_the_driver_pins_and_nothing_of_it_is_passed_on(make_site):
    site = make_site(MAX_OPEN=1)
    notices = []

    def view(store):
        driver = store.driver()
        assert isinstance(driver, psycopg.Connection)
        assert not hasattr(driver, "get_dsn_parameters")
        assert driver.info.get_parameters()["dbname"] == site.dbname
        assert site.stats().in_use == 0
        driver.add_notice_handler(notices.append)
        with driver.cursor() as cursor, cursor.copy("COPY item (name) FROM STDIN") as copy:
            copy.write_row(["copied"])
        driver.commit()
        return site.stats().in_use

    assert site.get(view) == 1
    site.get(lambda store: store.sql("DO $$ BEGIN RAISE NOTICE 'secret'; END $$"))
    assert (notices, site.get(lambda store: store.names())) == ([], ["copied"])


@pytest.mark.parametrize("write", ["note()", "(SELECT id FROM noting_twice_removed)", "lying()"])
def test_a_rollback_undoes_a_write_hidden_in_a_read(make_site, admin, write):
    admin(WRITING_FUNCTION)
    site = make_site()

    def explicit(store):
        with pytest.raises(Undo), store.transaction():
            assert store.read(write) > 0
            raise Undo

    site.get(explicit)
    assert admin("SELECT count(*) FROM item") == [(0,)]
    # With no transaction asked for, stock Django commits and a stock Flask session rolls back.
    site.get(lambda store: store.read(write))
    assert admin("SELECT count(*) FROM item") == [(1 if site.framework == "django" else 0,)]


def test_a_function_that_is_created_later_is_not_taken_for_harmless(make_site, admin):
    site = make_site(MAX_OPEN=1)
    assert site.request(lambda store: store.read("later()")).status == 500
    admin("CREATE FUNCTION later() RETURNS text LANGUAGE sql AS $$ SELECT set_config('lock_timeout', '9s', false) $$")
    site.get(lambda store: store.sql("SELECT later()"))
    assert site.get(lambda store: store.read("current_setting('lock_timeout')")) == "0"


def test_lastval_never_gives_another_borrowers_value(make_site):
    site = make_site(MAX_OPEN=1)
    site.post(lambda store: store.add("a"))
    with pytest.raises(site.OperationalError, match="not yet defined"):
        site.get(lambda store: store.read("lastval()"))
    with site.background() as store:
        assert store.add("b") == store.read("lastval()")


def test_a_server_side_cursor_keeps_one_connection_and_shares_it(make_site, admin):
    admin("INSERT INTO item (name) SELECT generate_series(1, 7)")
    site = make_site(MAX_OPEN=1, TIMEOUT=2)
    assert site.get(lambda store: [(name, len(store.names())) for name in store.iterate_names()])[-1] == ("7", 7)
    assert site.stats().in_use == 0


def test_an_abandoned_cursor_cannot_reach_the_next_borrower(make_site, admin):
    admin("INSERT INTO item (name) SELECT generate_series(1, 7)")
    site = make_site(MAX_OPEN=1, TIMEOUT=2)
    abandoned = []

    def abandon(store):
        abandoned.append(store.iterate_names())
        next(abandoned[0])

    def next_borrower(store):
        with store.transaction():
            store.add("kept")
            abandoned.clear()
            gc.collect()
            return store.read("(SELECT count(*) FROM pg_cursors WHERE name <> '')")

    site.get(abandon)
    assert site.post(next_borrower) == 0
    assert admin("SELECT count(*) FROM item") == [(8,)]


def test_rows_are_read_as_of_their_own_session(make_site):
    site = make_site(MAX_OPEN=1, SESSION={"TimeZone": "UTC"})
    site.get(lambda store: store.names())

    def view(store):
        driver = store.driver()
        driver.autocommit = True
        cursor = driver.cursor().execute("SELECT ARRAY['2020-01-02 03:00+00'::timestamptz], ARRAY['2020-01-02'::date]")

        def fetch_meanwhile(other):
            other.sql("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'SQL, DMY'")
            return cursor.fetchone()

        with ThreadPoolExecutor() as threads:
            return threads.submit(site.get, fetch_meanwhile).result()

    [moment], [day] = site.get(view)
    assert (moment, moment.utcoffset().total_seconds(), day.day) == (datetime(2020, 1, 2, 3, tzinfo=UTC), 0, 2)


def test_a_thread_that_ends_gives_back_what_it_held(make_site, admin):
    site = make_site(MAX_OPEN=1)
    left_open = []

    def work():
        if site.framework == "flask":
            site.engine.connect().exec_driver_sql("INSERT INTO item (name) VALUES ('uncommitted')")
        else:
            left_open.append(site.store.transaction())
            left_open[0].__enter__()
            site.store.add("uncommitted")

    gc.disable()
    try:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        if site.framework == "flask":  # As on stock, since its connections may pass between threads.
            gc.collect()
        wait_until(lambda: site.stats().in_use == 0)
    finally:
        gc.enable()
    assert site.get(lambda store: store.names()) == []


def test_a_timeout_is_a_503_that_names_the_holder(make_site):
    site = make_site(MAX_OPEN=1, TIMEOUT=0.3)
    with site.background() as store, store.transaction(), ThreadPoolExecutor() as threads:
        store.add("a")
        reply = threads.submit(site.request, lambda other: other.names()).result()
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert isinstance(reply.error, site.OperationalError) and isinstance(reply.error, PoolTimeout)
    assert "1 of MAX_OPEN 1 in use" in str(reply.error) and "by tests/" in str(reply.error)
    assert site.stats().timeouts == 1


def test_a_503_after_a_write_does_not_invite_a_retry(make_site, admin):
    site = make_site(POOLS={"reports": {"MAX_OPEN": 1, "TIMEOUT": 0.3}})

    def view(store):
        store.add("written")
        with use_pool("reports"):
            store.names()

    with site.background() as store, use_pool("reports"), store.transaction(), ThreadPoolExecutor() as threads:
        store.read("1")
        reply = threads.submit(site.request, view, "POST").result()
    assert (reply.status, reply.headers.get("Retry-After")) == (503, None)


def test_a_long_loan_is_reported_with_its_call_site(make_site, caplog):
    site = make_site(LEAK_AFTER=0.1)
    with site.background() as store, store.transaction():
        store.add("a")
        wait_until(lambda: site.stats().leaks == 1 and "held for" in caplog.text)
    assert all(where.startswith("tests/") for where in site.stats().leak_sites)


def test_lease_request_holds_one_connection_and_always_resets(make_site, admin):
    admin("""CREATE FUNCTION leak() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN EXECUTE concat('S', 'ET lock_timeout = 9'); RETURN NEW; END $$;
             CREATE TRIGGER leak BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION leak()""")
    site = make_site(MAX_OPEN=1, LEASE="request")
    assert site.get(lambda store: (store.names(), site.stats().in_use)) == ([], 1)
    site.post(lambda store: store.add("a"))
    assert site.get(lambda store: store.read("current_setting('lock_timeout')")) == "0"


def test_a_streamed_body_keeps_its_pin_to_the_end(make_site):
    site = make_site(MAX_OPEN=1)

    def view(store):
        store.sql("SET lock_timeout = '9s'")
        return (store.read("current_setting('lock_timeout')") for _ in range(2))

    assert site.request(view).body == b"9s9s"
    assert site.stats().in_use == 0


def test_a_failed_first_statement_aborts_its_transaction_as_on_stock(make_site, admin):
    site = make_site(MAX_OPEN=1)

    def view(store):
        with pytest.raises(Exception, match="aborted"), store.transaction():
            with pytest.raises(Exception, match="syntax error"):
                store.sql("INSERT INTO item VALUES (")
            store.sql("INSERT INTO item (name) VALUES ('after')")
        return store.names()

    assert site.post(view) == []


def test_a_column_may_change_type_under_a_repeated_read(make_site, admin):
    site = make_site(MAX_OPEN=1)
    for _ in range(10):
        site.get(lambda store: store.names())
    admin("ALTER TABLE item ALTER name TYPE varchar(9)")
    assert site.get(lambda store: store.names()) == []


def test_state_that_a_reset_cannot_name_does_not_reach_the_next_borrower(make_site, admin, cluster):
    admin("CREATE EXTENSION dblink")
    site = make_site(MAX_OPEN=1)
    numbers = set()
    for _ in range(2):
        site.get(lambda store: store.sql("SELECT setseed(0.5)"))
        numbers.add(site.get(lambda store: store.read("random()")))
        link = f"SELECT dblink_connect('c', '{cluster.primary.url()}')"
        assert site.get(lambda store, link=link: (store.sql("SET lock_timeout = 1000"), store.sql(link)))[1] == [
            ("OK",)
        ]
    assert len(numbers) == 2


def test_lastval_is_never_an_older_value_of_the_same_unit(make_site):
    site = make_site(POOLS={"other": {}})
    with site.background() as store:
        store.add("first")
        with use_pool("other"):
            store.add("second")
        with pytest.raises(site.OperationalError, match="not yet defined"):
            store.read("lastval()")


def test_a_read_can_tell_that_the_writer_is_writable(make_site):
    assert make_site().get(lambda store: store.read("current_setting('transaction_read_only')")) == "off"


def test_a_timeout_meant_as_for_ever_works(make_site):
    assert make_site(TIMEOUT=1e9, SESSION={"lock_timeout": ""}).get(lambda store: store.names()) == []


def test_a_request_leaves_nothing_of_ours_to_the_garbage_collector(make_site):
    site = make_site()
    site.get(lambda store: store.names())
    gc.disable()
    try:
        unit = site.get(lambda store: (store.names(), weakref.ref(current_unit()))[1])
        site.get(lambda store: store.names())
        assert unit() is None
    finally:
        gc.enable()


def test_a_statement_that_hands_over_its_connection_waits_a_bounded_time_for_the_receiver(make_site, monkeypatch):
    site, stuck = make_site(), waiters.Waiter(None, None)
    site.get(lambda store: store.names())
    monkeypatch.setattr(waiters, "LONGEST_GIVING_WAY", 60)
    stuck.wake()
    with ThreadPoolExecutor() as threads:
        loans = site.stats().loans
        reply = threads.submit(site.get, lambda store: store.names())
        wait_until(lambda: site.stats().loans > loans)
        assert not wait([reply], timeout=0.1).done and site.stats().in_use == 0
        stuck.wait(0)
        assert reply.result() == []
    monkeypatch.undo()
    waiters.Waiter(None, None).wake()  # As a forked child may inherit.
    assert site.get(lambda store: store.names()) == []


def test_currval_is_never_an_older_value_of_the_same_request(make_site):
    site = make_site(POOLS={"other": {}})

    def view(store):
        store.add("first")
        use_pool("other")(store.add)("second")
        with store.transaction():
            store.sql("INSERT INTO shelf (name) VALUES ('')")
            return store.read("currval('item_id_seq')")

    assert "not yet defined" in str(site.request(view, "POST").error)


def test_the_connection_may_quote_values_during_a_copy(make_site):
    site = make_site()

    def view(store):
        driver = store.driver()
        with driver.cursor().copy("COPY item (name) FROM STDIN") as copy:
            copy.write_row([driver.cursor().mogrify("%s", ["a"])])
        driver.commit()
        return store.names()

    assert site.post(view) == ["'a'"]


def test_a_transaction_outlives_the_helper_thread_that_ran_its_first_statement(make_site, admin):
    site = make_site()

    def view(store):
        if site.framework == "flask":
            shared = site.engine.connect()
            run, commit = shared.exec_driver_sql, shared.commit
        else:
            (shared := store.driver()).autocommit = False
            run, commit = shared.execute, shared.commit
        with ThreadPoolExecutor(1) as helper:
            helper.submit(run, "INSERT INTO item (name) VALUES ('a')").result()
        commit()
        shared.close()

    site.post(view)
    assert admin("SELECT name FROM item") == [("a",)]


@pytest.mark.parametrize("hiding", ["DO $$ BEGIN PERFORM {}; END $$", "CALL link()"])
def test_state_beyond_a_reset_is_found_behind_do_and_call(make_site, admin, cluster, hiding):
    link = f"dblink_connect('c', '{cluster.primary.url()}')"
    admin(f"CREATE EXTENSION dblink; CREATE PROCEDURE link() LANGUAGE sql AS $$ SELECT {link} $$")
    site = make_site(MAX_OPEN=1)
    site.post(lambda store: store.sql(hiding.format(link)))
    assert site.get(lambda store: store.read("dblink_get_connections()")) is None
