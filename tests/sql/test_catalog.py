"""What the catalog finds behind a statement, and that asking it disturbs nothing."""

import time

import psycopg
import pytest

from pool_integrations.context.unit import current_unit
from pool_integrations.pg.connection import IDLE
from pool_integrations.sql import lookup
from pool_integrations.sql.classify import classify
from pool_integrations.sql.effects import Effect
from tests.sites import SCHEMA

SET_IT = "set_config('lock_timeout', '9s', false)"
SETTER = f"""CREATE FUNCTION "Setter"() RETURNS text LANGUAGE sql BEGIN ATOMIC SELECT {SET_IT}; END;"""


def trigger(body, table="item", when="BEFORE INSERT"):
    return f"""CREATE FUNCTION fired() RETURNS trigger LANGUAGE plpgsql AS $body$ BEGIN {body}; RETURN NEW; END $body$;
               CREATE TRIGGER fired {when} ON {table} FOR EACH ROW EXECUTE FUNCTION fired()"""


def lock_timeout(store):
    return store.read("current_setting('lock_timeout')")


@pytest.mark.parametrize(
    "definition",
    [
        trigger("SET lock_timeout = '9s'"),
        trigger('PERFORM public."Setter" ()'),
        "ALTER TABLE item ADD tag text DEFAULT " + SET_IT,
        """ALTER TABLE item ADD CHECK ("Setter"() <> '')""",
    ],
    ids=["trigger", "called by a trigger", "default", "constraint"],
)
def test_state_that_a_write_sets_stays_with_its_request(make_site, admin, definition):
    admin(SETTER + definition)
    site = make_site(MAX_OPEN=1)
    assert site.post(lambda store: store.add("a") and lock_timeout(store)) == "9s"
    assert (site.get(lock_timeout), site.stats().pins) == ("0", {"trigger": 1})


def test_a_trigger_on_a_table_that_the_statement_does_not_name_is_seen(make_site, admin):
    admin("INSERT INTO shelf VALUES (1, 'a'); CREATE TABLE label (shelf_id int REFERENCES shelf ON DELETE CASCADE)")
    admin("INSERT INTO label VALUES (1); " + trigger(f"PERFORM {SET_IT}", "label", "AFTER DELETE"))
    site = make_site(MAX_OPEN=1)
    site.post(lambda store: store.sql("DELETE FROM shelf"))
    assert (site.get(lock_timeout), site.stats().pins) == ("0", {"trigger": 1})


def test_a_function_that_is_wrongly_stable_pins(make_site, admin):
    admin(f"CREATE FUNCTION lying() RETURNS text STABLE LANGUAGE sql AS $$ SELECT {SET_IT} $$")
    site = make_site(MAX_OPEN=1)
    assert site.get(lambda store: store.read("lying()") and lock_timeout(store)) == "9s"
    assert site.get(lock_timeout) == "0"


SETS_STATE = [
    "NULL; -- why\n /* and * how */ SET SESSION lock_timeout = '9s'",
    "IF true THEN RESET ALL; END IF",
    "EXECUTE format('SET app.tenant = %L', NEW.name)",
    "EXECUTE $$SET ROLE NONE$$",
    "PERFORM set_config('app.a', lower(NEW.name), false), set_config('app.b', 'x', true)",
    "PERFORM pg_catalog.pg_try_advisory_lock(1)",
    "CREATE TEMP TABLE IF NOT EXISTS seen (id int)",
    "CREATE TABLE pg_temp.seen (id int)",
    "LISTEN news",
    "EXECUTE 'UPDATE ' || 'shelf' || ' SET name = 1'",  # What it builds cannot be known.
]
LEAVES_NONE = [
    "UPDATE shelf\n SET name = NEW.name",
    "SET  LOCAL lock_timeout = '9s'; SET CONSTRAINTS ALL DEFERRED",
    "PERFORM set_config('app.a', lower(NEW.name), TRUE)",
    "PERFORM pg_advisory_xact_lock(1), pg_notify('news', NEW.name), nextval('item_id_seq')",
    "CREATE TEMP TABLE seen (id int) ON COMMIT DROP",
]


@pytest.mark.parametrize("framework", ["django"])
@pytest.mark.parametrize("body", SETS_STATE + LEAVES_NONE)
def test_only_triggers_that_leave_state_make_writes_pin(make_site, admin, body):
    admin(SETTER + trigger(body))
    site = make_site()
    site.post(lambda store: store.add("a"))
    assert site.stats().pins == ({"trigger": 1} if body in SETS_STATE else {})


def test_a_volatile_function_that_sets_nothing_is_a_write_and_no_pin(make_site, admin):
    admin("CREATE FUNCTION note() RETURNS int LANGUAGE sql AS $$ INSERT INTO item (name) VALUES ('a') RETURNING id $$")
    site = make_site()
    assert site.post(lambda store: (store.sql("SELECT note()"), current_unit().wrote)) == ([(1,)], True)
    assert site.stats().pins == {}


def test_a_trigger_pins_only_the_writes_that_can_reach_it(make_site, admin):
    admin(trigger(f"PERFORM {SET_IT}", "shelf"))
    site = make_site()
    site.post(lambda store: (store.add("a"), store.sql("SELECT * FROM shelf")))
    assert site.stats().pins == {}


@pytest.mark.parametrize("framework", ["flask"])
def test_a_stable_function_begins_the_real_transaction(make_site, admin):
    admin("""
        CREATE FUNCTION opener() RETURNS refcursor STABLE LANGUAGE plpgsql
        AS $$ DECLARE c refcursor := 'c'; BEGIN OPEN c FOR SELECT 'row'; RETURN c; END $$;
        CREATE FUNCTION tenant(a text) RETURNS text STABLE LANGUAGE sql AS $$ SELECT set_config('app.t', a, true) $$;
        CREATE VIEW as_tenant AS SELECT tenant('b') AS a""")
    site = make_site(reader=True)
    assert site.get(lambda store: (store.read("opener()"), store.sql("FETCH ALL FROM c"))[1]) == [("row",)]
    for call, tenant in (("tenant('a')", "a"), ("(SELECT a FROM as_tenant)", "b")):
        assert site.get(lambda store: store.read(call) and store.read("current_setting('app.t')")) == tenant  # noqa: B023


def write_in_a_transaction(store):
    with store.transaction():
        store.sql("SELECT count(*) FROM shelf")
        return store.add("a")


def test_a_migration_on_another_table_stops_nothing(make_site, admin, cluster, backends):
    admin("""CREATE TABLE rate (r int); CREATE VIEW rates AS TABLE rate;
        CREATE FUNCTION top() RETURNS int STABLE BEGIN ATOMIC SELECT max(r) FROM rates; END;
        ALTER TABLE item ADD price int DEFAULT CASE WHEN false THEN top() END""")
    site = make_site(MAX_OPEN=1, TIMEOUT=2)
    with cluster.primary.connect(site.dbname) as migration:
        migration.execute("BEGIN; LOCK rates")
        assert site.post(lambda store: store.add("a")) == 1
    assert (site.stats().pins, len(backends())) == ({}, 1)


def test_no_look_up_runs_in_a_users_transaction(make_site, monkeypatch):
    statuses, describe = [], lookup.describe
    monkeypatch.setattr(
        lookup, "describe", lambda *args, **kw: statuses.append(args[1].status) or describe(*args, **kw)
    )
    site = make_site()
    site.post(write_in_a_transaction)
    assert set(statuses) == {IDLE} and site.stats().pins == {}
    statuses.clear()
    site.post(write_in_a_transaction)
    assert statuses == []


def test_a_catalog_that_cannot_be_read_pins_and_is_not_asked_again(make_site, admin, cluster):
    admin("""DO $$ BEGIN CREATE ROLE restricted LOGIN PASSWORD 'p'; EXCEPTION WHEN duplicate_object THEN END $$;
        GRANT ALL ON item, shelf, item_id_seq TO restricted; REVOKE SELECT ON pg_catalog.pg_proc FROM PUBLIC""")
    site = make_site(user="restricted", password="p")
    assert [site.post(write_in_a_transaction) for _ in range(2)] == [1, 2]
    start = cluster.primary.log.stat().st_size
    assert site.post(write_in_a_transaction) == 3
    assert b"permission denied" not in cluster.primary.log.read_bytes()[start:]
    assert site.stats().pins["unknown"] >= 2


def test_a_look_up_that_is_blocked_ends_on_the_server_and_fails_nothing(make_site, cluster):
    site = make_site(MAX_OPEN=1, TIMEOUT=30)
    site.post(lambda store: store.names())
    with cluster.primary.connect(site.dbname) as maintenance:
        maintenance.execute("BEGIN; LOCK pg_partitioned_table")
        assert site.post(lambda store: (store.add("a"), lock_timeout(store))) == (1, "0")
    assert (site.stats().pins, site.stats().connects) == ({"unknown": 1}, 1)


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_names_beyond_ascii_are_looked_up_in_any_encoding(open_site, cluster, framework, encoding):
    name = f"{framework}_{encoding.lower()}"
    cluster.primary.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    with psycopg.connect(cluster.primary.url(name), autocommit=True, client_encoding="utf8") as admin:
        admin.execute(f"""{SCHEMA} CREATE VIEW "bücher" AS SELECT 1 AS "größe"; CREATE VIEW report AS TABLE "bücher";
            CREATE VIEW "tückisch" AS SELECT {SET_IT}""")
    site = open_site(cluster.writer, name, {}, connect={"client_encoding": "utf8"})

    def view(store):
        with store.transaction():
            return store.add("a"), store.sql('SELECT "größe" FROM report')

    assert (site.post(view), site.stats().pins) == ((1, [(1,)]), {})
    site.post(lambda store: store.sql('TABLE "tückisch"'))
    assert site.stats().pins == {"function": 1}


@pytest.mark.parametrize("framework", ["django"])
def test_a_look_up_reads_no_more_of_the_catalog_as_schemas_are_added(make_site, admin):
    def add_schemas(numbers):
        for number in numbers:
            admin(f"""CREATE SCHEMA s{number}; SET search_path = s{number};
                CREATE TABLE item (id serial, at timestamptz DEFAULT now(), n int CHECK (n > 0));
                CREATE VIEW recent AS TABLE item; {trigger("NEW.at = now()")}""")
        admin("ANALYZE")

    def rows_read():
        total = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE oid = ANY ('%s'::oid[])"
        [(tables,)] = admin(
            "SELECT array_agg(oid)::text FROM pg_class WHERE relnamespace = 11 AND relkind IN ('r', 'i')"
        )
        writer, now = site.database.writer, time.monotonic()
        with writer.main.loan() as loan:
            connection, counts = writer.main.acquire(loan, now, now + 10, now + 10), []
            connection.query(b"BEGIN", now + 10)  # So that the server's counts are not flushed meanwhile.
            for _ in range(3):
                writer.catalog.forget()
                assert writer.catalog.look_up(classify(sql).names, sql, connection) is Effect.WRITE
                counts.append(int(connection.query((total % tables).encode(), now + 10)[0][0]))
            connection.roll_back(10)
        return counts[2] - counts[1]

    sql = "INSERT INTO item SELECT * FROM recent"
    add_schemas(range(100))
    site = make_site(connect={"options": "-c search_path=s7"})
    few = rows_read()
    add_schemas(range(100, 400))
    assert rows_read() <= few + 20
