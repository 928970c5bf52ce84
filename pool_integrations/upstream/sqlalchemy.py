"""SQLAlchemy's private names, the underscored methods that it asks of a pool class included."""

from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from sqlalchemy import event
from sqlalchemy.engine import Dialect
from sqlalchemy.pool import ConnectionPoolEntry, Pool, PoolProxiedConnection
from sqlalchemy.pool.base import _AdhocProxiedConnection, _ConnectionRecord


class PoolBase(Pool):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._do_get, cls._do_return_conn = cls.get_record, cls.return_record  # type: ignore[assignment,method-assign]

    def get_record(self) -> ConnectionPoolEntry:
        raise NotImplementedError

    def return_record(self, record: ConnectionPoolEntry) -> None:
        raise NotImplementedError

    def on_disconnect(self, record: ConnectionPoolEntry | None) -> None:
        """An engine has found this record's connection dead."""

    def _invalidate(
        self, connection: PoolProxiedConnection, exception: BaseException | None = None, _checkin: bool = True
    ) -> None:
        self.on_disconnect(getattr(connection, "_connection_record", None))
        if _checkin and getattr(connection, "is_valid", False):
            connection.invalidate(exception)


class ProxiedConnectionBase(PoolProxiedConnection):
    @cached_property
    def _connection_record(self) -> Any:
        """The dialect leaves its undoing of an isolation level here. Ours ends with the logical connection."""
        return SimpleNamespace(finalize_callback=[])

    def _close_special(self, transaction_reset: bool = False) -> None:
        self.close()


class CheckoutProxy(_AdhocProxiedConnection):
    """The third argument of checkout listeners. A subclass, as they may keep a weak reference to it."""


def listen_first(dialect: Dialect, name: str, listener: Callable[..., object]) -> None:
    event.listen(dialect, name, listener)
    getattr(dialect.dispatch, name).listeners.rotate(1)


def dialect_of(pool: Pool) -> Dialect | None:
    return pool._dialect if isinstance(pool._dialect, Dialect) else None


def creator_of(pool: Pool) -> Any:
    """It takes a record, and gives a new connection."""
    return pool._invoke_creator


def has_own_creator(pool: Pool) -> bool:
    return getattr(pool._creator, "__module__", None) != "sqlalchemy.engine.create"


def new_record(pool: Pool) -> ConnectionPoolEntry:
    """One that has yet to connect, so that others can see its socket while the connect listeners run."""
    return _ConnectionRecord(pool, connect=False)


def connect_record(record: Any) -> Any:
    return record.get_connection()


def detach_record(record: Any) -> None:
    record.dbapi_connection = None


def is_soft_invalidated(record: Any) -> bool:
    return bool(record._soft_invalidate_time)


def wrap_session_connect(session_class: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """`execute` and `connection` get their connection through this method. A flush does not."""
    if "_connection_for_bind" not in vars(session_class):
        session_class._connection_for_bind = wrap(session_class._connection_for_bind)
