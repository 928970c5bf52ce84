"""The private names of Flask, Flask-SQLAlchemy and Flask-SQLAlchemy-Lite."""

from collections.abc import Callable
from typing import Any

import flask

current_globals: Callable[[], Any] = flask.g._get_current_object

_SESSION_TEARDOWNS = {
    ("flask_sqlalchemy.extension", "_teardown_session"),
    ("flask_sqlalchemy_lite._extension", "_close_sessions"),
}


def closes_sessions(teardown: object) -> bool:
    """Whether this teardown function is the extension's own, which may safely run twice."""
    return (getattr(teardown, "__module__", None), getattr(teardown, "__name__", None)) in _SESSION_TEARDOWNS


def default_engine_options(db: Any) -> object:
    return db._engine_options
