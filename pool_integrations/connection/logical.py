"""psycopg's face of a logical connection, and nothing more."""

import sys
from collections.abc import Callable
from typing import Any, Self

import psycopg
from psycopg import IsolationLevel, pq
from psycopg.adapt import AdaptersMap

from .. import process
from ..pool.waiters import give_way
from ..upstream.psycopg import CONNECTION_FIELDS, Driver
from .cursor import LogicalCursor, LogicalServerCursor
from .info import LogicalInfo, LogicalPgConn
from .lease import Loss
from .leases import LeaseSet


def _mode(index: int, name: str, convert: Callable[[Any], object]) -> property:
    def write(self: "LogicalConnection", value: Any) -> None:
        modes: Any = list(self.leases.transaction.modes)
        modes[index] = None if value is None else convert(value)
        self._change(name, value)
        self.leases.transaction.modes = tuple(modes)

    def read(self: "LogicalConnection") -> object:
        return self.leases.transaction.modes[index]

    return property(read, write)


class _OfDriver:
    """A name of psycopg's connection that only the real one can serve, so using it pins."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, connection: "LogicalConnection | None", owner: type) -> Any:
        return self if connection is None else getattr(connection._driver(), self.name)


class _DriverSetting(_OfDriver):
    def __set__(self, connection: "LogicalConnection", value: object) -> None:
        setattr(connection._driver(), self.name, value)


class LogicalConnection:
    own_cursor_factory: Any = None
    own_server_cursor_factory: Any = None

    isolation_level = _mode(0, "isolation_level", IsolationLevel)
    read_only = _mode(1, "read_only", bool)
    deferrable = _mode(2, "deferrable", bool)
    row_factory = _DriverSetting("row_factory")
    prepare_threshold = _DriverSetting("prepare_threshold")
    prepared_max = _DriverSetting("prepared_max")
    server_cursor_factory = _DriverSetting("server_cursor_factory")

    def __init__(self, leases: LeaseSet) -> None:
        self.leases = leases

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries such as pgvector and psycopg's own TypeInfo insist on a psycopg.Connection."""
        return psycopg.Connection

    def _driver(self) -> Driver:
        return self.leases.pin("driver").connection.driver

    def cursor(
        self,
        name: str = "",
        *,
        binary: bool = False,
        row_factory: Any = None,
        scrollable: bool | None = None,
        withhold: bool = False,
    ) -> LogicalCursor:
        leases = self.leases
        if leases.is_closed or leases.leases:
            leases.check_open()
        # A proxy would hand a cursor that outlives its transaction to some other client.
        if name and not (withhold and leases.transaction.autocommit and leases.database.options.proxy):
            cursor: LogicalCursor = LogicalServerCursor(self, name, scrollable, withhold)
        else:
            cursor = LogicalCursor(self)
        if binary:
            cursor.format = pq.Format.BINARY
        if row_factory is not None:
            cursor.row_factory = row_factory
        return cursor

    def execute(self, query: Any, params: Any = None, *, prepare: bool | None = None, binary: bool = False) -> Any:
        return self.cursor(binary=binary).execute(query, params, prepare=prepare)

    def commit(self) -> None:
        self.leases.end_transaction(commit=True)
        give_way()

    def rollback(self) -> None:
        self.leases.end_transaction(commit=False)

    def close(self) -> None:
        self.leases.close()

    def _change(self, name: str, value: object) -> None:
        """psycopg refuses these changes inside a transaction, and so must we."""
        leases = self.leases
        # Django sets autocommit after a commit, which has succeeded even if the pin has ended with it.
        if leases.is_closed or (leases.leases and (lost := leases.lost) and lost.loss is not Loss.EXPIRED_SESSION):
            leases.check_open()
        if leases.leases and (lease := leases.bound) is not None:
            lease.connection.modes = None
            setattr(lease.connection.driver, name, value)

    @property
    def autocommit(self) -> bool:
        return self.leases.transaction.autocommit

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        self._change("autocommit", value)
        self.leases.transaction.autocommit = bool(value)

    def set_autocommit(self, value: bool) -> None:
        self.autocommit = value

    def set_isolation_level(self, value: IsolationLevel | None) -> None:
        self.isolation_level = value

    def set_read_only(self, value: bool | None) -> None:
        self.read_only = value

    def set_deferrable(self, value: bool | None) -> None:
        self.deferrable = value

    @property
    def cursor_factory(self) -> Any:
        return self.own_cursor_factory or self.leases.database.writer.defaults.cursor_factory

    @cursor_factory.setter
    def cursor_factory(self, factory: Any) -> None:
        self.own_cursor_factory = factory

    @property
    def adapters(self) -> AdaptersMap:
        return self._driver().adapters if self.leases.adapters is None else self.leases.adapters

    @property
    def connection(self) -> Self:
        return self

    @property
    def info(self) -> Any:
        return LogicalInfo(self.leases)

    @property
    def pgconn(self) -> Any:
        """psycopg's C code takes nothing but the real one, so only a caller that names the status gets a stand-in."""
        caller = sys._getframe(1)
        names = (*caller.f_code.co_names, *caller.f_code.co_consts)
        calls_c = "Escaping" in names or caller.f_globals.get("__name__", "").startswith("psycopg.")
        if "transaction_status" in names and not calls_c:
            return LogicalPgConn(self.leases)
        return self._driver().pgconn

    @property
    def broken(self) -> bool:
        if (lost := self.leases.lost) is not None:
            return lost.loss is not Loss.EXPIRED_SESSION
        return (lease := self.leases.bound) is not None and lease.connection.driver.broken

    @property
    def closed(self) -> bool:
        return self.leases.is_closed or self.leases.lost is not None or self.broken

    def fileno(self) -> int:
        """Never borrows, as Celery asks each inherited connection for its socket in order to close it."""
        process.notice_fork()
        if (lease := self.leases.bound) is not None and not lease.connection.driver.closed:
            return self._driver().fileno()
        raise psycopg.InterfaceError("no physical connection is on loan: run LISTEN first, or use pgconn.socket")

    def cancel(self) -> None:
        self.cancel_safe()

    def cancel_safe(self, *, timeout: float = 30.0) -> None:
        """From another thread. The connection is then closed, lest the cancel hit its next borrower."""
        for lease in self.leases.leases.copy():
            if (slot := lease.slot) is not None and (driver := slot.driver) is not None:
                lease.pool.expire_in(slot, 0)
                driver.cancel_safe(timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        if not self.closed and error_type is None:
            self.commit()
        self.close()

    def __repr__(self) -> str:
        return f"<logical connection to {self.leases.database.name!r}, {'on loan' if self.leases.bound else 'idle'}>"


# Not `__getattr__`, which would slow down every attribute of the class. The types are the DB-API's exceptions.
for _name in CONNECTION_FIELDS.union(dir(psycopg.Connection)).difference(dir(LogicalConnection)):
    if not _name.startswith("__"):
        _known = getattr(psycopg.Connection, _name, None)
        setattr(LogicalConnection, _name, _known if isinstance(_known, type) else _OfDriver(_name))
