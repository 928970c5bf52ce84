"""Tells which checkouts and statements are a session's own reads."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sqlalchemy.orm import SessionTransactionOrigin

from ..connection.cursor import LogicalCursor
from ..connection.execution import StatementOrigin
from ..upstream.sqlalchemy import wrap_session_connect
from .pool import session_is_asking

_for_write: ContextVar[bool] = ContextVar("pool_integrations.for_write", default=False)


def note_origin(cursor: Any, statement: str, parameters: Any, context: Any) -> None:
    """A do_execute listener."""
    if isinstance(cursor, LogicalCursor):
        is_text = context is None or context.compiled is None or context.is_text
        cursor.origin = StatementOrigin.SESSION_TEXT if is_text or _for_write.get() else StatementOrigin.ORM


def instrument_session(session_class: Any, *, has_reader: bool) -> None:
    """Changes the class that the sessionmaker made for itself. It stays inert on other engines."""
    wrap_session_connect(session_class, _asking_lazily)
    for name in ("flush", "delete", "delete_all", "merge", "merge_all") if has_reader else ():
        if hasattr(session_class, name) and name not in vars(session_class):
            setattr(session_class, name, _reading_for_a_write(getattr(session_class, name)))


def _asking_lazily(stock: Callable[..., Any]) -> Callable[..., Any]:
    def connect(self: Any, *args: Any, **kwargs: Any) -> Any:
        transaction = self.get_transaction()
        began_itself = transaction is None or transaction.origin is SessionTransactionOrigin.AUTOBEGIN
        asking = [began_itself and not self.twophase]
        try:
            session_is_asking.set(asking)
            return stock(self, *args, **kwargs)
        finally:
            asking.clear()

    return connect


def _reading_for_a_write(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        token = _for_write.set(True)
        try:
            return stock(*args, **kwargs)
        finally:
            _for_write.reset(token)

    return method
