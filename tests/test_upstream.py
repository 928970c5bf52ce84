"""The private names of other packages that the source relies on."""

import ast
import inspect
import re

import flask
import flask_sqlalchemy
import flask_sqlalchemy_lite
import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.pool import base

from pool_integrations.upstream.flask import closes_sessions

from .sites import django_site
from .test_layout import TREES

# isort: split
from django.db.backends.postgresql.base import DatabaseWrapper
from django.db.backends.signals import connection_created
from django.http import HttpResponse
from django.utils import log

PUBLIC_DESPITE_THEIR_LOOKS = {"_getframe", "_replace", "_meta"}


def private_names(tree):
    """Attributes, methods, imports, and names given as text."""
    for node in ast.walk(tree):
        fields = (getattr(node, field, None) for field in ("attr", "name", "value"))
        yield from (name for name in fields if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name))


def own_names(tree):
    """Functions and classes, and what a class assigns to itself or its instances."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
                yield node.attr


def check(project, *owners, ours=""):
    """Each owner has its names, and they are all that the project's module uses."""
    assert [name for owner, names in owners for name in names.split() if not hasattr(owner, name)] == []
    pinned = {name for _, names in owners for name in names.split()} | set(ours.split())
    used = set(private_names(TREES[f"pool_integrations.upstream.{project}"]))
    assert used - pinned == set()


def test_no_other_module_uses_a_private_name():
    foreign = {
        (module, name)
        for module, tree in TREES.items()
        if ".upstream" not in module
        for name in set(private_names(tree)) - set(own_names(tree)) - PUBLIC_DESPITE_THEIR_LOOKS
        if not name.startswith("_pool_integrations") and name not in ("_aws", "_seconds", "_total", "_shared")  # Text.
    }
    assert foreign == set()


def test_psycopg(cluster):
    with cluster.primary.connect() as connection, connection.cursor("named") as named:
        cursor = connection.execute("SELECT 1")
        check(
            "psycopg",
            (connection, "_autocommit _adapters _get_tx_start_command _exec_command _start_query lock"),
            (connection, "_pipeline _prepared _num_transactions _tpc"),
            (cursor, "_adapters _tx _query _conn _encoding _check_results _set_results"),
            (cursor, "_execute_gen _execute_send _convert_query"),
            (named, "_declare_gen _describe_gen _make_declare_statement _format"),
            (cursor._convert_query("SELECT %s", [1]), "_tx dump query params"),
            (psycopg.Error(), "_info _encoding _pgconn"),
            (psycopg.generators, "send"),
            (psycopg.waiting, "WAIT_R"),
            ours="_run _convert_long _watch_cursors",
        )
        connection._autocommit = False
        assert connection.autocommit is False
    assert list(inspect.signature(cursor._execute_gen).parameters) == ["query", "params", "prepare", "binary"]
    assert list(inspect.signature(named._declare_gen).parameters) == ["query", "params", "binary"]
    assert "force_extended" in inspect.signature(cursor._execute_send).parameters


def test_flask():
    extensions = [
        module.SQLAlchemy(engine_options={"echo": False}) for module in (flask_sqlalchemy, flask_sqlalchemy_lite)
    ]
    app = flask.Flask("shop")
    with app.app_context() as context:
        assert flask.g._get_current_object() is context.g
        check(
            "flask",
            (flask.g, "_get_current_object"),
            (extensions[0], "_engine_options _teardown_session"),
            (flask_sqlalchemy_lite._extension, "_close_sessions"),
        )
    for extension in extensions:
        assert extension._engine_options == {"echo": False}
        app = flask.Flask("shop")
        app.config.update(SQLALCHEMY_DATABASE_URI="sqlite://", SQLALCHEMY_ENGINES={"default": "sqlite://"})
        extension.init_app(app)
        assert any(map(closes_sessions, app.teardown_appcontext_funcs))


def test_sqlalchemy():
    engine = sa.create_engine("postgresql+psycopg://")
    check(
        "sqlalchemy",
        (engine.pool, "_creator _invoke_creator _dialect _invalidate _do_get _do_return_conn"),
        (base._ConnectionRecord(engine.pool, connect=False), "get_connection _soft_invalidate_time finalize_callback"),
        (base, "_AdhocProxiedConnection _ConnectionRecord"),
        (base._ConnectionFairy, "_close_special _connection_record"),
        (engine.dialect.dispatch.do_connect.for_modify(engine.dialect.dispatch), "listeners"),
        (sa.orm.Session, "_connection_for_bind"),
    )
    assert engine.pool._creator.__module__ == "sqlalchemy.engine.create"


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
    log.log_response("gone", response=(logged := HttpResponse(status=410)))
    check(
        "django",
        (DatabaseWrapper, "pool close_pool _cursor _prepare_cursor _close"),
        (django_site.Item.objects.all(), "_db _for_write _hints"),
        (django_site.Item(), "_state"),
        (connection_created, "_live_receivers"),
        (logged, "_resource_closers _has_been_logged"),
    )
    assert "self.pool.getconn()" in inspect.getsource(DatabaseWrapper.get_new_connection)
    assert len(connection_created._live_receivers(DatabaseWrapper)) == 2
