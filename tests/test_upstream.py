"""The private names of other packages that the source relies on."""

import inspect

import flask
import flask_sqlalchemy
import flask_sqlalchemy_lite
import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.pool import base

from .sites import django_site


def missing(owner, names):
    return [name for name in names.split() if not hasattr(owner, name)]


def test_psycopg(cluster):
    with cluster.primary.connect() as connection:
        cursor = connection.execute("SELECT 1")
        assert not missing(connection, "_autocommit _adapters _notice_handlers _get_tx_start_command _pipeline")
        assert not missing(cursor, "_adapters _tx _query _conn _pgconn _encoding _check_results _set_results")
        assert not missing(cursor._convert_query("SELECT %s", [1]), "_tx dump")
        connection._autocommit = False
        assert connection.autocommit is False
    assert list(inspect.signature(cursor._execute_gen).parameters) == ["query", "params", "prepare", "binary"]
    assert "force_extended" in inspect.signature(cursor._execute_send).parameters
    assert not missing(psycopg.generators, "send") and not missing(psycopg.waiting, "WAIT_R")


def test_flask():
    with flask.Flask("shop").app_context() as context:
        assert flask.g._get_current_object() is context.g


def test_sqlalchemy():
    engine = sa.create_engine("postgresql+psycopg://")
    assert not missing(engine.pool, "_creator _invoke_creator _dialect _orig_logging_name _invalidate _do_get")
    assert not missing(engine.dialect, "_on_connect_isolation_level _json_serializer _json_deserializer")
    assert not missing(base._ConnectionRecord(engine.pool, connect=False), "get_connection _soft_invalidate_time")
    assert not missing(base, "_AdhocProxiedConnection") and not missing(base._ConnectionFairy, "_close_special")
    assert not missing(sa.orm.Session, "_connection_for_bind")
    assert engine.pool._creator.__module__ == "sqlalchemy.engine.create"
    for extension in (flask_sqlalchemy, flask_sqlalchemy_lite):
        assert extension.SQLAlchemy(engine_options={"echo": False})._engine_options == {"echo": False}


def test_each_do_connect_gets_its_own_parameters():
    """Or the reader's host would stay behind for the writer's next connection."""
    engine, seen = sa.create_engine("postgresql+psycopg://writer/shop"), []

    @sa.event.listens_for(engine, "do_connect")
    def redirect(dialect, record, args, params):
        seen.append(params["host"])
        params["host"] = "reader"
        raise InterruptedError

    for _ in range(2):
        with pytest.raises(InterruptedError):
            engine.connect()
    assert seen == ["writer", "writer"]


def test_django():
    import django.http
    from django.db.backends.postgresql.base import DatabaseWrapper
    from django.db.backends.signals import connection_created
    from django.utils import log

    assert not missing(DatabaseWrapper, "pool close_pool _cursor _prepare_cursor _close")
    assert "self.pool.getconn()" in inspect.getsource(DatabaseWrapper.get_new_connection)
    assert not missing(django_site.Item.objects.all(), "_db _for_write _hints")
    assert len(connection_created._live_receivers(DatabaseWrapper)) == 2
    assert not missing(django.http.HttpResponse(), "_resource_closers")
    assert "_has_been_logged" in inspect.getsource(log.log_response)
