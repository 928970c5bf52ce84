"""What is particular to Flask and SQLAlchemy's sessions."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import flask_sqlalchemy
import flask_sqlalchemy_lite
import pytest
import sqlalchemy as sa
from flask import Flask, g
from werkzeug.test import EnvironBuilder

from pool_integrations import ConfigurationError, pool_stats
from pool_integrations.flask import DatabasePool
from tests.sites.flask_site import Item, db

pytestmark = pytest.mark.parametrize("framework", ["flask"])

LOCK_TIMEOUT = "current_setting('lock_timeout')"


@pytest.fixture
def url(cluster, dbname):
    yield cluster.writer.url(dbname).replace("postgresql:", "postgresql+psycopg:")


@pytest.mark.parametrize("extension", [flask_sqlalchemy, flask_sqlalchemy_lite])
@pytest.mark.parametrize("order", ["before", "after", "instead", "before the config", "config changes"])
def test_any_order_of_set_up(framework, url, dbname, extension, order):
    app, own_db = Flask("shop"), extension.SQLAlchemy()

    def configure(url):
        app.config.update(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_BINDS={"notes": "sqlite://"})
        app.config.update(SQLALCHEMY_ENGINES={"default": url, "notes": "sqlite://"}, DATABASE_POOL={"MAX_OPEN": 3})

    if order != "before the config":
        configure(url + "_other" if order == "config changes" else url)
    if order == "after":
        own_db.init_app(app)
    DatabasePool(db=own_db).init_app(app)
    configure(url)
    if order not in ("after", "instead"):
        own_db.init_app(app)
    with app.app_context():
        assert own_db.session.scalar(sa.select(sa.func.current_database())) == dbname
        [stats] = [each for each in pool_stats() if each.address.endswith(dbname)]
        assert (stats.max_open, stats.open, stats.in_use) == (3, 1, 0)
        assert own_db.engine.pool.size() == 3 and type(own_db.engines["notes"].pool).__module__.startswith("sqlalchemy")
        own_db.engine.dispose()


def test_with_nothing_to_pool_health_is_ok(framework):
    app = Flask("shop")
    app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite://"
    DatabasePool(app, flask_sqlalchemy.SQLAlchemy())
    assert app.test_client().get("/health/pool").json == {"status": "ok"}


def test_psycopg2_is_an_error_that_says_what_to_change(framework):
    app = Flask("shop")
    app.config["SQLALCHEMY_DATABASE_URI"] = "postgresql+psycopg2://127.0.0.1/shop"
    with pytest.raises(ConfigurationError, match=r"postgresql\+psycopg://"):
        DatabasePool(app, flask_sqlalchemy.SQLAlchemy())


def test_an_existing_cap_carries_over(make_site):
    assert make_site(engine={"pool_size": 2, "max_overflow": 1, "pool_pre_ping": True}).stats().max_open == 3


def test_connect_listeners_hold_after_a_pin(make_site):
    site = make_site(MAX_OPEN=1)

    @sa.event.listens_for(site.engine, "connect")
    def set_up(driver, record):
        driver.execute("SET lock_timeout = '4s'")
        record.info["ready"] = True

    site.get(lambda store: store.sql("SET lock_timeout = '9s'"))
    assert site.get(lambda store: (store.read(LOCK_TIMEOUT), db.session.connection().info)) == ("4s", {"ready": True})


def test_a_listeners_note_of_session_state_goes_with_the_reset(make_site):
    site = make_site(MAX_OPEN=1)

    def view(store):
        with site.engine.connect() as connection:
            if not connection.info.get("is_set"):
                connection.exec_driver_sql("SET lock_timeout = '9s'")
                connection.commit()
                connection.info["is_set"] = True
            return connection.scalar(sa.text("SHOW lock_timeout"))

    assert [site.get(view), site.get(view)] == ["9s", "9s"]


@pytest.mark.parametrize("hook", ["begin", "before_cursor_execute", "checkout"])
def test_a_listeners_set_local_applies_to_the_read(make_site, hook):
    site = make_site(MAX_OPEN=1)
    sql = "SET LOCAL lock_timeout = '9s'"
    listeners = {
        "begin": lambda connection: connection.exec_driver_sql(sql),
        "before_cursor_execute": lambda connection, cursor, *_: cursor.execute(sql),
        "checkout": lambda driver, *_: driver.execute(sql),
    }
    sa.event.listen(site.engine, hook, listeners[hook])
    assert site.get(lambda store: [store.read(LOCK_TIMEOUT), store.read(LOCK_TIMEOUT)]) == ["9s", "9s"]
    assert (site.stats().pins, site.stats().in_use) == ({}, 0)


@pytest.mark.parametrize("where", ["engine", "session", "server"])
def test_repeatable_read_keeps_its_snapshot(make_site, admin, dbname, where):
    if where == "server":
        admin(f"ALTER DATABASE {dbname} SET default_transaction_isolation = 'repeatable read'")
    site = make_site(MAX_OPEN=1, engine={"isolation_level": "REPEATABLE READ"} if where == "engine" else {})

    def view(store):
        if where == "session":
            db.session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
        before = store.names()
        admin("INSERT INTO item (name) VALUES ('meanwhile')")
        return before, store.names()

    assert site.get(view) == ([], [])
    if where == "session":
        assert site.get(lambda store: store.sql("SHOW transaction_isolation")) == [("read committed",)]


def test_loans_resume_after_a_commit(make_site):
    site = make_site()
    with site.background():
        db.session.add(item := Item(name="a"))
        db.session.flush()
        during = site.stats().in_use
        db.session.commit()
        assert (during, item.name, site.stats().in_use) == (1, "a", 0)


def test_a_pin_outlives_a_commit_but_not_the_app_context(make_site):
    site = make_site(MAX_OPEN=2)
    with site.background() as store:
        store.sql("SET lock_timeout = '9s'")
        assert store.read(LOCK_TIMEOUT) == "9s"
        with site.engine.connect() as beside:
            assert beside.scalar(sa.text("SHOW lock_timeout")) == "0"
    assert site.stats().in_use == 0


def test_an_external_transaction_rolls_everything_back(make_site, admin):
    site = make_site(MAX_OPEN=1)
    with site.background(), site.engine.connect() as connection, connection.begin() as outer:
        with sa.orm.Session(connection, join_transaction_mode="create_savepoint") as session:
            session.add(Item(name="a"))
            session.commit()
            assert session.scalar(sa.select(Item.name)) == "a"
        outer.rollback()
    assert admin("SELECT count(*) FROM item") == [(0,)]


def test_a_transaction_begun_in_an_async_view_survives_its_thread(make_site, admin):
    site = make_site()

    @site.app.post("/async")
    async def async_view():
        db.session.add(Item(name="a"))
        db.session.flush()
        return "ok"

    site.app.after_request(lambda response: db.session.commit() or response)
    assert site.request(method="POST", path="/async").status == 200
    assert admin("SELECT name FROM item") == [("a",)]


def test_a_lost_connection_is_reported_as_invalidated(make_site, admin):
    site = make_site()
    with site.background() as store:
        db.session.add(Item(name="a"))
        db.session.flush()
        admin("SELECT pg_terminate_backend(%s, 5000)", [store.read("pg_backend_pid()")])
        with pytest.raises(sa.exc.OperationalError) as caught:
            store.names()
        db.session.rollback()
        assert (caught.value.connection_invalidated, store.names()) == (True, [])


def test_a_catch_all_error_handler_does_not_hide_the_503(make_site):
    site = make_site(MAX_OPEN=1, TIMEOUT=0.2)
    site.app.errorhandler(Exception)(lambda error: ("oops", 500))
    with site.engine.connect(), ThreadPoolExecutor() as threads:
        assert threads.submit(site.request, lambda store: store.names()).result().status == 503


def test_engines_share_the_cap_but_no_connection(make_site, cluster):
    look = lambda store: (store.read("pg_backend_pid()"), store.read("'1.5'::json"))  # noqa: E731
    first = make_site(MAX_OPEN=1).get(look)
    exact = make_site(MAX_OPEN=1, engine={"json_deserializer": lambda text: json.loads(text, parse_float=Decimal)})
    pid, number = exact.get(look)
    assert pid != first[0] and type(number) is Decimal
    assert (exact.stats().open, exact.stats().engines) == (1, 2)


def test_a_detached_connection_leaves_the_pool(make_site):
    site = make_site(MAX_OPEN=1, TIMEOUT=1)
    with site.engine.connect() as connection:
        connection.detach()
        assert connection.scalar(sa.text("SELECT pg_backend_pid()")) != site.get(lambda s: s.read("pg_backend_pid()"))


def test_checkout_listeners_run_again_after_each_commit(make_site, admin):
    site, events = make_site(MAX_OPEN=1), []

    @sa.event.listens_for(site.engine, "checkout")
    def enter_tenant(driver, record, proxy):
        events.append(weakref.ref(proxy) and "out")
        driver.execute("SELECT set_config('app.tenant', %s, true)", [g.get("tenant", "")])

    sa.event.listen(site.engine, "checkin", lambda *_: events.append("in"))

    def view(store):
        for g.tenant in "ab":
            store.sql("INSERT INTO item (name) VALUES (current_setting('app.tenant'))")

    site.post(view)
    assert admin("SELECT name FROM item ORDER BY id") == [("a",), ("b",)]
    assert events == ["out", "in"] * 2


def test_a_context_that_never_ends_does_not_keep_a_full_pool_from_others(make_site):
    site = make_site(MAX_OPEN=1, TIMEOUT=2)
    with site.background() as store, ThreadPoolExecutor() as threads:
        store.sql("SET lock_timeout = '9s'")
        assert threads.submit(site.get, lambda other: other.read(LOCK_TIMEOUT)).result() == "0"


def test_invalidate_ends_a_pinned_session(make_site, admin):
    site = make_site()

    def view(store):
        store.sql("SELECT pg_advisory_lock(41)")
        db.session.connection().invalidate()
        return admin("SELECT pg_try_advisory_lock(41)")

    assert site.get(view) == [(True,)]


def test_the_dialect_sees_the_search_path_of_session(make_site, admin):
    admin("CREATE SCHEMA tenant")
    site = make_site(SESSION={"search_path": "tenant, public"})
    assert sa.inspect(site.engine).default_schema_name == "tenant"
    assert (site.engine.pool.overflow(), site.engine.pool.timeout()) == (-9, 10)


def test_each_batch_of_a_bulk_insert_has_its_own_rows(make_site, admin):
    names = [f"item {number}" for number in range(3500)]

    def view(store):
        db.session.execute(sa.insert(Item).returning(Item.id), [{"name": name} for name in names])
        db.session.commit()

    make_site().post(view)
    assert [name for (name,) in admin("SELECT name FROM item ORDER BY id")] == names


def test_a_middleware_may_use_the_write_callable(framework, url):
    def legacy(environ, start_response):
        write = start_response("201 Created", [("X-Way", "old")])
        write(b"one ")
        write(b"two ")
        return [b"three"]

    app = Flask("shop")
    app.config["SQLALCHEMY_DATABASE_URI"], app.wsgi_app = url, legacy
    DatabasePool(app, flask_sqlalchemy.SQLAlchemy())
    reply = app.test_client().get("/")
    assert (reply.status_code, reply.headers["X-Way"], reply.text) == (201, "old", "one two three")


@pytest.mark.parametrize("extension", [flask_sqlalchemy, flask_sqlalchemy_lite])
@pytest.mark.parametrize("work", ["request", "app context"])
@pytest.mark.parametrize("hook", ["teardown_request", "teardown_appcontext"])
def test_a_teardown_function_that_raises_leaves_no_transaction(framework, url, dbname, admin, extension, work, hook):
    app, own_db, sessions = Flask("shop"), extension.SQLAlchemy(), []
    app.config.update(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINES={"default": url}, DATABASE_POOL={"MAX_OPEN": 1})
    DatabasePool(app, own_db)

    @app.post("/")
    def abandon_a_write():
        sessions.append(own_db.session)  # As an error tracker's traceback would, lest a collection hide the leak.
        own_db.session.execute(sa.text("INSERT INTO item (name) VALUES ('abandoned')"))
        return ""

    @getattr(app, hook)
    def fail(_):
        raise LookupError("teardown")

    with pytest.raises(LookupError, match="teardown"):
        if work == "request":
            app(EnvironBuilder(method="POST").get_environ(), lambda *start: None)
        else:
            with app.app_context(), app.test_request_context():
                abandon_a_write()
    [stats] = [each for each in pool_stats() if each.address.endswith(dbname)]
    assert (stats.open, stats.in_use) == (1, 0)
    assert admin("SELECT count(*) FROM item") == [(0,)]
    assert admin("SELECT count(*) FROM pg_locks WHERE relation = 'item'::regclass") == [(0,)]


@pytest.mark.parametrize("way", ["transaction block", "libpq", "once for each connection"])
def test_what_a_checkout_listener_sets_is_there_for_every_request(make_site, way):
    site = make_site(MAX_OPEN=1)

    @sa.event.listens_for(site.engine, "checkout")
    def enter_tenant(driver, *_):
        if way == "libpq":
            driver.pgconn.exec_(b"SET lock_timeout = '9s'")
        elif way == "transaction block" or not hasattr(driver, "tenant"):
            with driver.transaction():
                driver.tenant = driver.execute("SET lock_timeout = '9s'")

    assert [site.get(lambda store: store.read(LOCK_TIMEOUT)) for _ in range(3)] == ["9s"] * 3
