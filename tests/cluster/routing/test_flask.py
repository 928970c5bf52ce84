"""One Engine for both roles: its listeners, options and sessions behave as on stock."""

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy_lite import SQLAlchemy as Lite

from pool_integrations.errors import ConfigurationError
from pool_integrations.flask import DatabasePool
from tests.servers import wait_until
from tests.sites.flask_site import Item, Shelf, db

from .probes import browser, counted, names, on_standby, reads_of, wait_for_reader


@pytest.fixture
def framework():
    return "flask"


@pytest.fixture
def site(routed, admin):
    admin("INSERT INTO shelf (name) VALUES ('top'); INSERT INTO item (name, shelf_id) VALUES ('old', 1)")
    wait_for_reader(site := routed(MAX_LAG=60))
    return site


@pytest.fixture
def lagging(site, cluster, admin):
    """The reader lacks the shelf's second item, "new"."""
    cluster.standby.pause_replay()
    admin("INSERT INTO item (name, shelf_id) VALUES ('new', 1)")
    return site


def test_every_ordinary_orm_and_core_read_uses_the_reader(site):
    def view(_):
        item = db.session.get(Item, 1)
        item.shelf.items, db.session.refresh(item), Item.query.count()
        db.paginate(sa.select(Item), page=1), db.session.execute(Item.__table__.select()).all()
        db.session.expunge_all()
        db.session.scalars(sa.select(Shelf).options(sa.orm.selectinload(Shelf.items))).all()

    assert reads_of(site, view) == {"reader": 10}


def test_an_expired_attribute_is_reloaded_from_the_writer_after_the_commit(lagging):
    def view(_):
        item = db.session.get(Item, 1)
        item.name = "renamed"
        db.session.commit()
        return item.name

    with counted(lagging) as reads:
        assert lagging.get(view, jar=browser()) == "renamed"
    assert reads == {"reader": 1, "used_writer": 1}


def test_a_read_sees_what_it_autoflushed(lagging):
    def view(store):
        db.session.add(Item(name="pending"))
        return store.names()

    assert lagging.get(view, jar=browser()) == ["old", "new", "pending"]


def test_a_deletes_cascade_and_a_merge_find_rows_that_the_reader_lacks(lagging, admin):
    lagging.get(lambda _: (db.session.merge(Item(id=2, name="merged")), db.session.commit()), jar=browser())
    assert admin("SELECT name FROM item ORDER BY id") == [("old",), ("merged",)]
    lagging.get(lambda _: (db.session.delete(db.session.get(Shelf, 1)), db.session.commit()), jar=browser())
    assert admin("SELECT * FROM item") == []


def test_locks_that_the_statement_tree_hides_stay_on_the_writer(site):
    locked = sa.select(Shelf.id).with_for_update().scalar_subquery()
    for query in (
        sa.select(Item).with_for_update(),
        sa.select(Item).suffix_with("FOR SHARE"),
        sa.select(Item).options(sa.orm.with_loader_criteria(Item, Item.shelf_id.in_(locked))),
        sa.select(sa.insert(Shelf).values(name="cte").returning(Shelf.id).cte()),
    ):
        loans = site.stats("reader").loans
        assert site.get(lambda _: len(db.session.execute(query).all()), jar=browser()) == 1  # noqa: B023
        assert site.stats("reader").loans == loans


def test_a_comment_does_not_keep_a_read_from_the_reader(site):
    @sa.event.listens_for(site.engine, "before_cursor_execute", retval=True)
    def comment(connection, cursor, statement, parameters, context, many):
        return f"/* update for share */ {statement}", parameters

    assert reads_of(site, names) == {"reader": 1}


def test_the_engines_listeners_and_schema_translation_apply_on_the_reader(routed, admin):
    admin("CREATE SCHEMA tenant; CREATE TABLE tenant.item AS SELECT 1 AS id, 'tenant' AS name")
    site = routed(engine={"execution_options": {"schema_translate_map": {None: "tenant"}}})
    recorded = []
    sa.event.listen(site.engine, "after_cursor_execute", lambda *event: recorded.append(event[2]))
    sa.event.listen(site.engine, "connect", lambda driver, _: (driver.execute("SET app.a = 'a'"), driver.commit()))
    sa.event.listen(site.engine, "checkout", lambda driver, *_: driver.execute("SET app.b = 'b'"))
    wait_for_reader(site)
    recorded.clear()
    with counted(site) as reads:
        assert site.get(names, jar=browser()) == ["tenant"]
        settings = "current_setting('app.a') || current_setting('app.b')"
        assert site.get(lambda store: store.read(settings), jar=browser()) == "ab"
    assert (reads, len(recorded)) == ({"reader": 2}, 2)


def test_a_row_level_security_listener_keeps_its_setting_and_so_the_writer(site):
    def view(store):
        set_tenant = sa.text("SELECT set_config('app.tenant', '7', true)")
        sa.event.listen(db.session(), "after_begin", lambda _, __, connection: connection.execute(set_tenant))
        return store.read("current_setting('app.tenant', true)")

    with counted(site) as reads:
        assert site.get(view, jar=browser()) == "7"
    assert reads == {"transaction": 1}


def test_a_stricter_isolation_level_keeps_one_snapshot_on_the_writer(routed, admin, dbname):
    assert reads_of(routed(engine={"isolation_level": "REPEATABLE READ"}), names) == {"transaction": 1}
    admin(f"ALTER DATABASE {dbname} SET default_transaction_isolation = 'repeatable read'")
    try:
        assert reads_of(routed(), names) == {"transaction": 1}
    finally:
        admin(f"ALTER DATABASE {dbname} RESET ALL")


def test_an_autocommit_engine_uses_the_reader(routed):
    wait_for_reader(site := routed(engine={"isolation_level": "AUTOCOMMIT"}))
    jar = browser()
    site.post(lambda store: store.add("mine"), jar=jar)
    assert site.get(names, jar=jar) == ["mine"]


def test_engine_connect_uses_the_writer_and_the_session_reads_back_its_write(lagging):
    def view(store):
        with db.engine.begin() as connection:
            connection.execute(sa.insert(Item).values(name="core"))
        return store.names()

    def read(_):
        with db.engine.connect() as connection:
            return connection.scalar(sa.select(sa.func.pg_is_in_recovery()))

    jar = browser()
    assert lagging.get(read, jar=jar) is False
    assert lagging.get(view, jar=jar) == lagging.get(names, jar=jar) == ["old", "new", "core"]


def test_a_commit_in_a_teardown_function_is_the_clients_own(routed, cluster):
    site = routed(MAX_LAG=60)
    site.app.teardown_request(lambda _: db.session.commit())
    wait_for_reader(site)
    cluster.standby.pause_replay()
    jar = browser()
    site.post(lambda _: db.session.add(Item(name="late")), jar=jar)
    assert site.get(names, jar=jar) == ["late"]


def test_a_testing_app_uses_the_writer(site):
    site.app.testing = True
    assert site.get(on_standby, jar=browser()) is False


def test_an_engine_with_its_own_creator_refuses_a_reader(routed, cluster, dbname):
    with pytest.raises(ConfigurationError, match="creator"):
        routed(engine={"creator": lambda: cluster.primary.connect(dbname)})


def test_lite_routes_its_default_bind_alone_and_async_views_too(cluster, dbname, admin):
    app, lite = Flask("lite"), Lite()
    url = cluster.writer.url(dbname).replace("postgresql", "postgresql+psycopg")
    app.config["SQLALCHEMY_ENGINES"] = {"default": url, "other": url}
    app.config["DATABASE_POOL"] = {"READER": cluster.reader.address, "MAX_LAG": 60}
    pool = DatabasePool(app, lite)

    @app.get("/")
    async def places():
        query = sa.select(sa.func.pg_is_in_recovery())
        return [lite.session.scalar(query, bind_arguments={"bind": engine}) for engine in lite.engines.values()]

    @app.post("/")
    async def write():
        lite.session.add(Item(name="mine"))
        lite.session.commit()
        return ""

    client = app.test_client()
    client.set_cookie("theme", "dark")
    try:
        wait_until(lambda: client.get("/").json == [True, False])
        cluster.standby.pause_replay()
        client.post("/")
        assert client.get("/").json == [False, False]
    finally:
        with app.app_context():
            for database in pool.databases:
                database.close()
