"""What is set as a connection is made must outlive every reset."""

import psycopg
import pytest
import sqlalchemy as sa

from tests.servers import pgbouncer

SET_UPS = {
    "setting": ("SET lock_timeout = '4s'", "current_setting('lock_timeout')", "4s"),
    "list": ('SET search_path = "A b", public', "current_setting('search_path')", '"A b", public'),
    "custom setting": ("SET \"app\".zone = 'it''s'", "current_setting('app.zone')", "it's"),
    "parameters": (("SELECT set_config(%s, %s, false)", ["app.zone", "é"]), "current_setting('app.zone')", "é"),
    "function": ("SELECT enter()", "current_setting('app.zone')", "inner"),
    "role": ("SET ROLE pg_read_all_data", "current_user::text", "pg_read_all_data"),
    "session user": ("SET SESSION AUTHORIZATION pg_read_all_data", "session_user::text", "pg_read_all_data"),
    "listen": ('LISTEN "Big news"', "(SELECT pg_listening_channels())", "Big news"),
    "extension": ("CREATE EXTENSION IF NOT EXISTS hstore", "('a=>b'::hstore -> 'a')", "b"),
}
BEYOND_A_RESET = {
    "temporary table": ("CREATE TEMP TABLE notes AS SELECT 'kept' AS a", "(SELECT a FROM notes)", "kept"),
    "prepared": ("PREPARE p AS SELECT 1", "(SELECT name FROM pg_prepared_statements)", "p"),
    "lock": ("SELECT pg_advisory_lock_shared(3)", "(SELECT mode FROM pg_locks WHERE objid = 3 LIMIT 1)", "ShareLock"),
    "computed name": ("SELECT set_config('app.' || 'zone', 'x', false)", "current_setting('app.zone')", "x"),
}
FUNCTIONS = """
CREATE FUNCTION enter_inner() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.zone', 'inner', false) $$;
CREATE FUNCTION enter() RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN enter_inner(); END $$;
"""


def check(site, expression, expected, connects):
    def view(store):
        seen = store.read(expression), store.read("current_setting('work_mem')")
        store.sql("SET work_mem = '77MB'")
        return seen

    assert [site.get(view) for _ in range(3)] == [(expected, "4MB")] * 3
    assert site.stats().connects == connects


@pytest.mark.parametrize("framework", ["flask"])
@pytest.mark.parametrize("hook", ["connect", "creator"])
@pytest.mark.parametrize("kind", [*SET_UPS, *BEYOND_A_RESET])
def test_what_a_listener_or_a_creator_sets_survives(make_site, admin, cluster, dbname, kind, hook):
    admin(FUNCTIONS)
    sql, expression, expected = (SET_UPS | BEYOND_A_RESET)[kind]

    def set_up(driver, *_):
        driver.execute(*([sql] if isinstance(sql, str) else sql))
        driver.commit()
        return driver

    creator = {"creator": lambda: set_up(psycopg.connect(cluster.writer.url(dbname)))}
    site = make_site(MAX_OPEN=1, engine=creator if hook == "creator" else {})
    if hook == "connect":
        sa.event.listen(site.engine, "connect", set_up)
    check(site, expression, expected, connects=1 if kind in SET_UPS else 3)
    assert set(site.stats().pins) == {"set" if kind in SET_UPS else "set_up"}


def test_start_up_parameters_and_the_roles_own_settings_survive(make_site, admin, dbname):
    admin(f"ALTER DATABASE {dbname} SET role = pg_read_all_data; ALTER DATABASE {dbname} SET app.b = 'b'")
    site = make_site(MAX_OPEN=1, connect={"options": "-c app.a=a"})
    look = "concat(current_setting('app.a'), current_setting('app.b'), current_user)"
    assert [site.get(lambda store: store.read(look)) for _ in range(2)] == ["abpg_read_all_data"] * 2
    check(site, look, "abpg_read_all_data", connects=1)


@pytest.mark.parametrize(("body", "connects"), [("PERFORM enter()", 1), ("EXECUTE 'SELECT ent' || 'er()'", 3)])
def test_what_a_login_trigger_sets_survives(make_site, admin, body, connects):
    if int(admin("SHOW server_version_num")[0][0]) < 170000:
        pytest.skip("needs PostgreSQL 17")
    admin(f"""{FUNCTIONS}
        CREATE FUNCTION on_login() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$;
        CREATE EVENT TRIGGER on_login ON login EXECUTE FUNCTION on_login()""")
    site = make_site(MAX_OPEN=1)
    site.database.ensure_connected()
    check(site, "current_setting('app.zone')", "inner", connects)


def test_another_clients_setting_on_a_poolers_backend_is_not_taken_for_set_up(open_site, cluster, admin, dbname):
    with pgbouncer(cluster.primary, pool_size=1) as proxy, psycopg.connect(f"{proxy.url}/{dbname}") as other:
        other.autocommit = True
        other.execute("SET lock_timeout = '9s'")
        site = open_site(proxy, dbname, {"MAX_OPEN": 1})
        site.get(lambda store: store.names())
        seen = site.get(
            lambda store: store.read("current_setting('lock_timeout') || current_setting('application_name')")
        )
    assert seen.startswith("0pool:")
