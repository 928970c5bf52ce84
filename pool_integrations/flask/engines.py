"""Puts the pool under an Engine, and tells it which statements are the session's reads."""

import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Engine, event
from sqlalchemy.orm import SessionTransactionOrigin

from ..cluster import Database, Origin
from ..cluster.cursor import ORM, SESSION_TEXT, LogicalCursor
from ..cluster.units import current_unit
from ..config import Options
from ..errors import ConfigurationError
from ..pool import BoundedPool
from ..pool.bounded import queue_pool_cap
from .handle import EnginePool, session_is_asking

_for_write: ContextVar[bool] = ContextVar("pool_integrations.for_write", default=False)


def take_over(name: str, engine: Engine, engine_options: dict[str, Any], options: Options) -> Database:
    if engine.dialect.driver != "psycopg":
        raise wrong_driver(f"bind {name!r} uses {engine.dialect.driver}")
    old = engine.pool
    params = {**engine.dialect.create_connect_args(engine.url)[1], **engine_options.get("connect_args", {})}
    cap = queue_pool_cap(engine_options.get("pool_size"), engine_options.get("max_overflow"))
    own = options.database(
        name, host=params.get("host"), existing_cap=old.size() if isinstance(old, BoundedPool) else cap
    )
    if _has_own_creator(old) and (own.reader is not None or own.credentials is not None):
        raise ConfigurationError(
            f"bind {name!r} has its own creator, which READER and CREDENTIALS cannot steer: "
            "give it a URL and use a do_connect listener instead"
        )
    key = repr(sorted((key, str(value)) for key, value in params.items() if key not in ("context", "password")))
    # The creator and the dispatcher are private, and are what Pool.recreate() carries over.
    origin = Origin(old._creator, engine.dialect, old.dispatch, setup_key=lambda: _setup_key(old, engine.dialect))
    database = Database(name, own, params, key, origin)
    old.dispose()
    engine.pool = EnginePool(database)
    if not event.contains(engine.dialect, "do_execute", _mark_cursor):
        event.listen(engine.dialect, "do_execute", _mark_cursor)
    return database


def wrong_driver(problem: str) -> ConfigurationError:
    return ConfigurationError(
        f"{problem}, but DatabasePool needs psycopg 3: pip install 'psycopg[binary]', "
        "and start the URL with postgresql+psycopg://"
    )


def _has_own_creator(pool: Any) -> bool:
    return getattr(pool._creator, "__module__", None) != "sqlalchemy.engine.create"


def _setup_key(pool: Any, dialect: Any) -> Hashable | None:
    modules = {
        str(getattr(listener, "__module__", "")) for listener in (*pool.dispatch.connect, *pool.dispatch.first_connect)
    }
    # sqlalchemy.event wraps listeners of the app's, for named=True.
    has_listeners = any(not name.startswith("sqlalchemy.") or name.startswith("sqlalchemy.event") for name in modules)
    if has_listeners or len(dialect.dispatch.do_connect) > 1 or _has_own_creator(pool):
        return None
    return dialect._on_connect_isolation_level, dialect._json_serializer, dialect._json_deserializer


def _mark_cursor(cursor: Any, statement: str, parameters: Any, context: Any) -> None:
    if isinstance(cursor, LogicalCursor):
        is_text = context is None or context.compiled is None or context.is_text
        cursor.source = SESSION_TEXT if is_text or _for_write.get() else ORM


def teach_sessions(session_class: Any, *, has_reader: bool) -> None:
    """Changes the class that the sessionmaker made for itself. It stays inert on other engines."""
    if "_connection_for_bind" not in vars(session_class):
        session_class._connection_for_bind = _asking_lazily(session_class._connection_for_bind)
        session_class.close = _giving_back(session_class.close)
    for name in ("flush", "delete", "delete_all", "merge", "merge_all") if has_reader else ():
        if hasattr(session_class, name) and name not in vars(session_class):
            setattr(session_class, name, _reading_for_a_write(getattr(session_class, name)))


def _asking_lazily(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the private method through which `execute` and `connection` get theirs; a flush does not."""

    def _connection_for_bind(self: Any, *args: Any, **kwargs: Any) -> Any:
        transaction = self.get_transaction()
        began_itself = transaction is None or transaction.origin is SessionTransactionOrigin.AUTOBEGIN
        token = session_is_asking.set([began_itself and not self.twophase])
        try:
            return stock(self, *args, **kwargs)
        finally:
            session_is_asking.reset(token)

    return _connection_for_bind


def _giving_back(stock: Callable[..., None]) -> Callable[..., None]:
    """Closing the session is how a view that has written frees its connection before a long wait."""

    @functools.wraps(stock)
    def close(self: Any) -> None:
        stock(self)
        current_unit().give_back_unpinned()

    return close


def _reading_for_a_write(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        token = _for_write.set(True)
        try:
            return stock(*args, **kwargs)
        finally:
            _for_write.reset(token)

    return method
