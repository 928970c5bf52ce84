"""A project's own cursor class works as it does on stock, though statements take a shorter way."""

import functools

import psycopg
import pytest


class SetsTenant(psycopg.ClientCursor):
    def execute(self, query, params=None, **options):
        psycopg.Cursor(self.connection).execute("SELECT set_config('shop.tenant', '7', true)")
        return super().execute(query, params, **options)


class Pipelines(psycopg.ClientCursor):
    def execute(self, query, params=None, **options):
        with self.connection.pipeline():
            return super().execute(query, params, **options)


class Atomic(psycopg.ClientCursor):
    def execute(self, query, params=None, **options):
        with self.connection.transaction():
            return super().execute(query, params, **options)


@pytest.mark.parametrize("factory", [SetsTenant, Pipelines, Atomic, functools.partial(psycopg.ClientCursor)])
def test_no_cursor_gets_round_the_reset(make_site, factory):
    site = make_site(MAX_OPEN=1, connect={"cursor_factory": factory})
    site.post(lambda store: store.sql("SET lock_timeout = '9s'"))
    assert site.get(lambda store: store.read("current_setting('lock_timeout')")) == "0"


class Prefixes(psycopg.ClientCursor):
    def execute(self, query, params=None, **options):
        super().execute(f"SET LOCAL app.a = 1; {query}", params, **options)
        self.nextset()
        return self


@pytest.mark.parametrize("framework", ["django"])
@pytest.mark.parametrize(("factory", "prefix"), [(Prefixes, ""), (psycopg.ClientCursor, "SET LOCAL app.a = 1; ")])
def test_many_statements_with_parameters_may_follow_a_reset(make_site, factory, prefix):
    site = make_site(MAX_OPEN=1, connect={"cursor_factory": factory})
    for _ in range(2):
        site.post(lambda store: store.driver().execute(prefix + "INSERT INTO item (name) VALUES (%s)", ["a"]))
    assert site.get(lambda store: store.names()) == ["a", "a"]


class Undo(Exception):
    pass


@pytest.mark.parametrize("options", [{}, {"reader": True}, {"reader": True, "PROXY": True}])
@pytest.mark.parametrize("factory", [SetsTenant, Pipelines, functools.partial(psycopg.ClientCursor)])
def test_reads_writes_and_rollbacks(make_site, factory, options):
    def view(store):
        assert store.names() == []
        store.add("kept")
        with pytest.raises(Undo), store.transaction():
            store.add("undone")
            raise Undo
        return store.names()

    site = make_site(connect={"cursor_factory": factory}, **options)
    assert site.get(view, jar={"theme": "dark"}) == ["kept"]
    assert site.stats().in_use == 0


@pytest.mark.parametrize("framework", ["flask"])
@pytest.mark.parametrize("reader", [False, True])
def test_a_cursors_own_local_setting_reaches_its_statement(make_site, reader):
    site = make_site(reader=reader, connect={"cursor_factory": SetsTenant})
    assert site.get(lambda store: store.read("current_setting('shop.tenant')")) == "7"
