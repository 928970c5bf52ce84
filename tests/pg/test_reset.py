"""No unit of work sees another's session state, whatever set it and whatever the catalog says."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pool_integrations.pool import reaper
from pool_integrations.sql.catalog import Catalog
from pool_integrations.sql.effects import Effect
from tests.servers import wait_until

# What sets each kind of state in PL/pgSQL, and how it shows.
STATES = {
    "custom setting": ("PERFORM set_config('app.x', 'alice', false)", "current_setting('app.x', true) = 'alice'"),
    "setting": ("SET lock_timeout = '77s'", "current_setting('lock_timeout') = '77s'"),
    "isolation": (
        "SET default_transaction_isolation = 'serializable'",
        "current_setting('transaction_isolation') = 'serializable' OR current_setting('default_transaction_isolation')"
        " = 'serializable'",
    ),
    "role": ("SET ROLE deputy", "current_user = 'deputy'"),
    "session user": ("SET SESSION AUTHORIZATION deputy", "session_user = 'deputy'"),
    "temporary table": ("CREATE TEMP TABLE IF NOT EXISTS scratch ()", "to_regclass('scratch') IS NOT NULL"),
    "lock": ("PERFORM pg_advisory_lock(7)", "pg_backend_pid() IN (SELECT pid FROM pg_locks WHERE objid = 7)"),
    "listen": ("LISTEN news", "EXISTS (SELECT FROM pg_listening_channels())"),
    "prepared": (
        "EXECUTE format('PREPARE %I AS SELECT 1', gen_random_uuid())",
        "EXISTS (SELECT FROM pg_prepared_statements)",
    ),
    "cursor": (
        "EXECUTE format('DECLARE %I CURSOR WITH HOLD FOR SELECT 1', gen_random_uuid())",
        "EXISTS (SELECT FROM pg_cursors WHERE is_holdable AND statement ~ 'SELECT 1$')",
    ),
    "seed": ("PERFORM setseed(0.25)", "random() = (SELECT value FROM first_random)"),
}

# Each makes the function {f} call the function {g}.
RETURNS = "CREATE FUNCTION {f}() RETURNS int"
CALLS = [
    RETURNS + " LANGUAGE sql AS $$ SELECT {g}() $$",
    RETURNS + " STABLE LANGUAGE sql BEGIN ATOMIC SELECT {g}(); END",
    RETURNS + ' STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN public."{g}" /* c */ (); END $$',
    RETURNS + " LANGUAGE plpgsql AS $$ DECLARE s text := 'SEL' || 'ECT {g}()'; BEGIN EXECUTE s; RETURN 1; END $$",
    "CREATE FUNCTION {f}(a int DEFAULT {g}()) RETURNS int STABLE LANGUAGE sql AS $$ SELECT a $$",
    "CREATE VIEW {f}_v AS SELECT {g}() a;" + RETURNS + " STABLE LANGUAGE sql AS $$ SELECT a FROM {f}_v $$",
]

# Each makes its statement call {g}.
TABLE = "CREATE TABLE {f} (a int);"
INSERT = "INSERT INTO {f} (a) VALUES (1)"
TRIGGER = "CREATE FUNCTION {f}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM {g}(); RETURN NEW; END $$;"
FIRE = " FOR EACH ROW EXECUTE FUNCTION {f}()"
PLACES = {
    "call": ("SELECT", "SELECT {g}()"),
    "view": ("CREATE VIEW {f}_a AS SELECT {g}() a; CREATE VIEW {f} AS TABLE {f}_a", "SELECT a FROM {f}"),
    "qualified view": ("CREATE SCHEMA {f}; CREATE VIEW {f}.v AS SELECT {g}() a", "SELECT a FROM {f}.v"),
    "trigger": (TABLE + TRIGGER + "CREATE TRIGGER t BEFORE INSERT ON {f}" + FIRE, INSERT),
    "deferred trigger": (
        TABLE + TRIGGER + "CREATE CONSTRAINT TRIGGER t AFTER INSERT ON {f} INITIALLY DEFERRED" + FIRE,
        INSERT,
    ),
    "when": (
        TABLE + TRIGGER.replace("{g}()", "1") + "CREATE TRIGGER t BEFORE INSERT ON {f}"
        " FOR EACH ROW WHEN ({g}() = 1) EXECUTE FUNCTION {f}()",
        INSERT,
    ),
    "partition": (
        "CREATE TABLE {f} (a int) PARTITION BY LIST (a); CREATE TABLE {f}_p PARTITION OF {f} DEFAULT;"
        + TRIGGER
        + "CREATE TRIGGER t BEFORE INSERT ON {f}_p"
        + FIRE,
        INSERT,
    ),
    "cascade": (
        "CREATE TABLE {f} (a int UNIQUE); CREATE TABLE {f}_c (a int REFERENCES {f} (a) ON DELETE CASCADE);"
        "INSERT INTO {f} VALUES (1); INSERT INTO {f}_c VALUES (1);"
        + TRIGGER
        + "CREATE TRIGGER t AFTER DELETE ON {f}_c"
        + FIRE,
        "DELETE FROM {f}",
    ),
    "default": ("CREATE TABLE {f} (a int, b int DEFAULT {g}())", INSERT),
    "constraint": ("CREATE TABLE {f} (a int CHECK ({g}() = 1))", INSERT),
    "rule": (TABLE + "CREATE RULE r AS ON INSERT TO {f} DO ALSO SELECT {g}()", INSERT),
    "column's domain": ("CREATE DOMAIN {f}_d int CHECK ({g}() = 1); CREATE TABLE {f} (a {f}_d)", INSERT),
    "domain": ("CREATE DOMAIN {f} int CHECK ({g}() = 1)", "SELECT CAST(1 AS {f})"),
    "operator": (
        "CREATE TYPE {f} AS ENUM ('a'); CREATE FUNCTION {f}_o({f}, int) RETURNS int LANGUAGE sql AS 'SELECT {g}()';"
        "CREATE OPERATOR ### (LEFTARG = {f}, RIGHTARG = int, FUNCTION = {f}_o)",
        "SELECT {f} 'a' ### 1",
    ),
    "cast": (
        "CREATE TYPE {f} AS (a int); CREATE FUNCTION {f}_c(int) RETURNS {f} LANGUAGE sql AS 'SELECT {g}()';"
        "CREATE CAST (int AS {f}) WITH FUNCTION {f}_c(int)",
        "SELECT 1::{f}",
    ),
    "aggregate": (
        "CREATE FUNCTION {f}_s(int, int) RETURNS int LANGUAGE sql AS 'SELECT {g}()';"
        "CREATE AGGREGATE {f}(int) (SFUNC = {f}_s, STYPE = int)",
        "SELECT {f}(1)",
    ),
}


@pytest.fixture
def blind(monkeypatch):
    """The catalog is switched off: it calls everything harmless."""
    monkeypatch.setattr(Catalog, "known_effect", lambda *_: Effect.NONE)


@pytest.fixture
def hide(admin):
    """`hide(state, calls, place)` gives a statement that sets the state and does not show it."""
    numbers = itertools.count()
    admin("DO $$ BEGIN CREATE ROLE deputy SUPERUSER; EXCEPTION WHEN duplicate_object THEN END $$")
    admin("SELECT setseed(0.25); CREATE TABLE first_random AS SELECT random() AS value")

    def hide(state, calls=(), place="call"):
        name = f"f{next(numbers)}"
        admin(f"{RETURNS.format(f=name)} LANGUAGE plpgsql AS $$ BEGIN {state}; RETURN 1; END $$")
        for definition in calls:
            name, callee = f"f{next(numbers)}", name
            admin(definition.format(f=name, g=callee))
        names = {"f": f"f{next(numbers)}", "g": name}
        admin(PLACES[place][0].format(**names))
        return PLACES[place][1].format(**names)

    return hide


@pytest.mark.parametrize("catalog", ["on", "off"])
def test_hidden_state_never_reaches_the_next_unit(make_site, hide, admin, request, catalog):
    if catalog == "off":
        request.getfixturevalue("blind")
    site = make_site(MAX_OPEN=1)

    @settings(max_examples=120)
    @given(
        st.sampled_from(list(STATES)),
        st.lists(st.sampled_from(CALLS), max_size=3),
        st.sampled_from(list(PLACES)),
        st.booleans(),
    )
    def check(state, calls, place, in_transaction):
        statement, shows = hide(STATES[state][0], calls, place), f"coalesce({STATES[state][1]}, false)"
        site.database.writer.catalog.forget()

        def set_it(store):
            if in_transaction:
                with store.transaction():
                    store.sql("SELECT 1")
                    store.sql(statement)
            else:
                store.sql(statement)
            return site.stats().in_use, state == "seed" or store.read(shows)

        # Only the catalog can tell that the request must keep its connection.
        held, is_seen = site.post(set_it)
        assert (held, is_seen) == (1, True) or catalog == "off"
        assert site.get(lambda store: store.read(shows)) is False
        if place in ("operator", "cast"):  # Or they would pin the statements of later examples.
            admin(f"DROP TYPE {statement.replace(':', ' ').split()[1 + (place == 'cast')]} CASCADE")

    check()


SETS = "PERFORM set_config('lock_timeout', '77s', false)"
LOOK = "SELECT current_setting('lock_timeout')"
INSERT_IT = "INSERT INTO item (name) VALUES (current_setting('lock_timeout') || %s)"


def copy(driver):
    with driver.cursor().copy(f"COPY ({LOOK}) TO STDOUT") as rows:
        return list(rows.rows())


def many(driver):
    (cursor := driver.cursor()).executemany(INSERT_IT + " RETURNING name", [[""], [""]], returning=True)
    return cursor.fetchall()


def named(driver):
    with driver.cursor("named", withhold=True) as cursor:
        return cursor.execute(LOOK).fetchall()


FIRST_STATEMENTS = {
    "query": lambda driver: driver.execute(LOOK).fetchall(),
    "command": lambda driver: driver.execute("SHOW lock_timeout").fetchall(),
    "many statements": lambda driver: driver.execute(f"{LOOK}; SELECT 2").fetchall(),
    "executemany": many,
    "named cursor": named,
    "copy": copy,
    "unreadable": lambda driver: driver.execute(f"{LOOK} /* /* /* /* deep */ */ */ */").fetchall(),
    "the driver's": lambda driver: [(driver.pgconn.exec_(LOOK.encode()).get_value(0, 0).decode(),)],
}


@pytest.mark.parametrize("autocommit", [True, False])
@pytest.mark.parametrize("kind", FIRST_STATEMENTS)
def test_the_reset_goes_with_any_first_statement(make_site, hide, blind, cluster, kind, autocommit):
    site, statement = make_site(MAX_OPEN=1), hide(SETS)

    def view(store):
        driver, trips = store.driver(), []
        driver.autocommit = autocommit
        for _ in range(2):
            before = cluster.writer.round_trips
            assert FIRST_STATEMENTS[kind](driver) == [("0",)]
            trips.append(cluster.writer.round_trips - before)
            driver.rollback()
        return trips[0] - trips[1]

    def extra_round_trips():
        site.post(lambda store: store.sql(statement))
        return site.post(view)

    assert min(extra_round_trips() for _ in range(3)) <= (kind in ("copy", "unreadable", "the driver's"))


@pytest.mark.parametrize("autocommit", [True, False])
@pytest.mark.parametrize(
    "failing",
    [
        lambda cursor: cursor.execute("SELECT 1 / 0"),
        lambda cursor: cursor.execute("SELECT 1; SELECT 1 / 0"),
        lambda cursor: cursor.execute("SELECT 1; SELEC"),
        lambda cursor: cursor.execute("SELECT %s", [object()]),
        lambda cursor: cursor.executemany("SELECT 1 / %s", [[1], [0]]),
        lambda cursor: cursor.executemany("SELECT %s", [[object()]]),
        lambda cursor: (cursor.execute("INSERT INTO later VALUES (1), (1)"), cursor.connection.commit()),
    ],
)
def test_a_first_statement_that_fails_does_as_on_stock_and_undoes_no_reset(
    make_site, hide, blind, admin, cluster, failing, autocommit
):
    admin("CREATE TABLE later (a int UNIQUE INITIALLY DEFERRED)")
    site, statement = make_site(MAX_OPEN=1), hide(SETS)

    def outcome(driver):
        driver.autocommit = autocommit
        with pytest.raises(Exception) as caught:
            failing(driver.cursor())
        status = driver.info.transaction_status
        driver.rollback()
        return (
            type(caught.value),
            str(caught.value).split("\n")[0][:14],
            status.name == "INERROR",
            driver.execute(LOOK).fetchone(),
        )

    site.post(lambda store: store.sql(statement))
    with cluster.primary.connect(site.dbname) as stock:
        assert site.post(lambda store: outcome(store.driver())) == outcome(stock)
    assert site.stats().connects == 1


@pytest.mark.parametrize("framework", ["django"])
@pytest.mark.parametrize(
    "command", ["VACUUM item", "CREATE INDEX CONCURRENTLY ON item (name)", "DO 'BEGIN COMMIT; END'"]
)
def test_a_command_that_needs_a_transaction_to_itself_may_come_first(make_site, command):
    site = make_site(MAX_OPEN=1, SESSION={"lock_timeout": "5s"})
    site.get(lambda store: store.names())
    assert site.post(lambda store: store.sql(command)) is None


def test_a_function_that_is_redefined_meanwhile_leaks_nothing(make_site, admin):
    admin("CREATE FUNCTION f() RETURNS text STABLE LANGUAGE sql AS $$ SELECT 'old' $$")
    site = make_site(MAX_OPEN=1)
    site.post(lambda store: store.sql("SELECT f()"))
    admin("CREATE OR REPLACE FUNCTION f() RETURNS text LANGUAGE sql RETURN set_config('lock_timeout', '77s', false)")
    assert site.post(lambda store: store.sql("SELECT f()")) == [("77s",)]
    assert site.post(lambda store: store.sql(LOOK)) == [("0",)]


@pytest.mark.parametrize("catalog", ["on", "off"])
def test_a_lock_does_not_stay_on_an_idle_connection(make_site, hide, admin, request, monkeypatch, catalog):
    if catalog == "off":
        request.getfixturevalue("blind")
    else:  # A lock that is known of needs no reaper.
        monkeypatch.setattr(reaper._reaper, "chores", {})
    site, statement = make_site(), hide("PERFORM pg_advisory_lock(8)")
    locks = "SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database WHERE objid = 8 AND datname = %s"
    assert site.post(lambda store: (store.sql(statement), admin(locks, [site.dbname]))[1]) == [(1,)]
    wait_until(lambda: admin(locks, [site.dbname]) == [(0,)])
    site.get(lambda store: store.names())
    assert site.stats().connects == 1 or catalog == "off"


def test_the_next_statement_is_not_encoded_by_the_last_users_settings(make_site, hide, blind):
    site, statement = make_site(MAX_OPEN=1), hide("SET client_encoding = 'LATIN1'")
    site.post(lambda store: store.sql(statement))
    assert site.get(lambda store: store.read("'größe €'::text")) == "größe €"


def test_if_the_reset_is_refused_the_write_runs_once_on_a_new_connection(make_site, admin):
    admin("CREATE TEXT SEARCH CONFIGURATION short_lived (COPY = simple)")
    site = make_site(MAX_OPEN=1, SESSION={"default_text_search_config": "public.short_lived"})
    site.post(lambda store: store.add("first"))
    admin("DROP TEXT SEARCH CONFIGURATION short_lived")
    site.database.options.session.clear()
    site.post(lambda store: store.add("second"))
    assert admin("SELECT name FROM item ORDER BY id") == [("first",), ("second",)]
    assert (site.stats().connects, site.stats().outages) == (2, 0)
