"""What is run again after a lost connection or a refused write, and what never is."""

import contextlib

import pytest

from pool_integrations import use_pool
from tests.servers import wait_until

from .outages import read_only

MARKED = "'marked' || clock_timestamp()"
SIDE_EFFECT = """
CREATE FUNCTION note() RETURNS int LANGUAGE sql AS $$ INSERT INTO item (name) VALUES ('noted') RETURNING id $$;
CREATE FUNCTION lying() RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN note(); END $$;
"""


def names(admin):
    return [name for (name,) in admin("SELECT name FROM item ORDER BY id")]


def test_a_write_whose_reply_is_lost_fails_and_is_not_sent_again(make_site, cluster, admin, reader, framework):
    site = make_site(reader=reader)
    site.post(lambda store: store.add("first"))
    cluster.writer.lose_reply(b"doomed")
    reply = site.request(lambda store: store.add("doomed"), "POST")
    assert (reply.status, type(reply.error), reply.headers.get("Retry-After")) == (500, site.OperationalError, None)
    site.post(lambda store: store.add("last"))
    # Django commits each statement by itself. Flask had yet to send its COMMIT.
    assert names(admin) == (["first", "doomed", "last"] if framework == "django" else ["first", "last"])


def test_a_commit_whose_reply_is_lost_fails_and_is_applied_once(make_site, cluster, admin, reader):
    site = make_site(reader=reader)

    def view(store):
        with store.transaction():
            store.add("once")
            cluster.writer.lose_reply(b"COMMIT")

    reply = site.request(view, "POST")
    assert (reply.status, type(reply.error), reply.headers.get("Retry-After")) == (500, site.OperationalError, None)
    assert site.post(lambda store: store.names()) == ["once"]


@pytest.mark.parametrize("call", ["note()", "lying()"])
def test_a_read_that_hides_a_write_is_never_applied_twice(make_site, cluster, admin, call):
    admin(SIDE_EFFECT)
    site = make_site()
    site.post(lambda store: store.names())
    cluster.writer.lose_reply(b"marked")
    site.request(lambda store: (store.read(f"'marked' || {call}"), store.sql("SELECT 1")), "POST")
    assert site.stats().outages == 1
    assert len(names(admin)) <= 1


def test_a_read_that_is_cut_off_runs_again(make_site, cluster, reader):
    site = make_site(reader=reader, CONSISTENCY="eventual")
    wait_until(lambda: site.get(lambda store: store.read("pg_is_in_recovery()")) == reader)
    (cluster.reader if reader else cluster.writer).lose_reply(b"marked")
    assert site.get(lambda store: store.read(MARKED)).startswith("marked")
    assert site.stats("reader" if reader else "writer").outages == 1


def test_a_cursor_that_is_cut_off_before_any_row_runs_again(make_site, cluster, admin, reader):
    admin("INSERT INTO item (name) VALUES ('a'), ('b'), ('c')")
    site = make_site(reader=reader)
    for endpoint in (cluster.writer, cluster.reader):
        endpoint.lose_reply(b"DECLARE")
    assert site.get(lambda store: list(store.iterate_names())) == ["a", "b", "c"]
    assert site.stats().outages or site.stats("reader").outages


def test_a_cursor_that_has_given_rows_fails(make_site, cluster, admin, reader):
    admin("INSERT INTO item (name) SELECT n FROM generate_series(1, 9) n")
    site, seen = make_site(reader=reader), []

    def view(store):
        for name in store.iterate_names():
            seen.append(name)
            cluster.writer.cut()
            cluster.reader.cut()

    assert isinstance(site.request(view).error, site.OperationalError)
    assert seen == ["1", "2"]
    assert len(site.get(lambda store: store.names())) == 9


def test_a_read_that_is_cut_off_every_time_gives_up(make_site, cluster, kill_backends, later):
    site = make_site()
    reading = later(0, lambda: site.request(lambda store: store.read("pg_sleep(30)::text")))
    sql = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    kills = 0
    while not reading.done():
        kills += len(cluster.primary.execute(sql))
    assert (type(reading.result().error), kills) == (site.OperationalError, 3)


@pytest.mark.parametrize("step", ["names", "add"])
def test_a_pinned_request_that_loses_its_connection_gets_the_error(make_site, admin, kill_backends, reader, step):
    site = make_site(reader=reader)

    def view(store):
        store.sql("SET application_name = 'tenant'")
        kill_backends()
        return store.names() if step == "names" else store.add("stateless")

    assert isinstance(site.request(view).error, site.OperationalError)
    assert site.get(lambda store: store.names()) == []


@pytest.mark.parametrize("first", ["names", "add"])
def test_a_transaction_that_loses_its_connection_gets_the_error(make_site, admin, kill_backends, reader, first):
    site = make_site(reader=reader)

    def view(store):
        with store.transaction():
            store.names() if first == "names" else store.add("first half")
            kill_backends()
            with pytest.raises(site.OperationalError):
                store.names()
            store.add("second half")

    assert isinstance(site.request(view, "POST").error, Exception)
    assert site.post(lambda store: store.names()) == []


def test_a_request_goes_on_if_its_connection_dies_between_two_writes(make_site, admin, kill_backends, reader):
    site = make_site(reader=reader)
    site.post(lambda store: (store.add("before"), kill_backends(), store.add("after")))
    assert names(admin) == ["before", "after"]


def test_a_transaction_that_has_read_is_not_moved_to_the_new_writer(make_site, cluster, admin):
    site = make_site()
    with contextlib.ExitStack() as stack:

        def view(store):
            with store.transaction():
                store.names()
                stack.enter_context(read_only(cluster, 0))
                cluster.writer.cut()
                store.add("decided on the old writer")

        assert isinstance(site.request(view, "POST").error, site.OperationalError)
        site.post(lambda store: store.add("next"))
    assert names(admin) == ["next"]


@pytest.mark.parametrize(
    "choice", ["SET TRANSACTION READ ONLY", "SET LOCAL transaction_read_only = on", "session", "SESSION"]
)
def test_a_deliberate_read_only_transaction_is_not_a_demotion(make_site, backends, warnings, reader, choice):
    site = make_site(reader=reader, SESSION={"default_transaction_read_only": "on"} if choice == "SESSION" else {})
    site.post(lambda store: store.names())
    before = backends()

    def view(store):
        if choice == "session":
            store.sql("SET default_transaction_read_only = on")
        with store.transaction() if " " in choice else contextlib.nullcontext():
            store.sql(choice if " " in choice else "SELECT 1")
            store.add("refused")

    assert "read-only transaction" in str(site.request(view, "POST").error)
    assert site.post(lambda store: store.names()) == []
    assert (backends(), site.stats().retries, site.stats().outages, warnings()) == (before, 0, 0, [])


def test_a_demotion_retires_the_connections_of_every_named_pool(make_site, cluster, admin):
    site = make_site(POOLS={"reports": {"MAX_OPEN": 1}})
    port = use_pool("reports")(lambda store: store.read("inet_server_port()"))
    assert site.post(port) == cluster.primary.port
    site.post(lambda store: store.add("before"))
    with read_only(cluster, 0):
        site.post(lambda store: store.add("after"))
        assert site.post(port) == cluster.primary.port
    assert names(admin) == ["before", "after"]
