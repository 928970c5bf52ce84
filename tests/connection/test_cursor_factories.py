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
