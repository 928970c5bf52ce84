"""Session state that no statement shows: it is set by a trigger, a default, a constraint or a STABLE function."""

import pytest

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
