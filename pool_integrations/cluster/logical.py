"""The logical connection: it looks like psycopg's, and borrows a physical one when a statement needs it."""

from typing import Any, Self

import psycopg
from psycopg import ConnectionInfo, IsolationLevel, pq
from psycopg.adapt import AdaptersMap

from .. import process
from ..pool.waiters import give_way
from .cursor import LogicalCursor, LogicalServerCursor
from .runner import Runner
from .units import current_unit

# Set in psycopg's constructor, so its class does not show them.
_DRIVER_FIELDS = frozenset({"pgconn", "lock", "_pipeline", "_prepared", "_num_transactions", "_tpc"})


def _mode(index: int, name: str, convert: Any) -> property:
    def write(self: "LogicalConnection", value: Any) -> None:
        modes: Any = list(self._modes)
        modes[index] = None if value is None else convert(value)
        self._change(name, value)
        self._modes = tuple(modes)
        if self.member is not None:
            self.member.session.modes = self._modes

    return property(lambda self: self._modes[index], write)


def _driver_setting(name: str) -> property:
    return property(
        lambda self: getattr(self.pin("driver"), name),
        lambda self, value: setattr(self.pin("driver"), name, value),
    )


class _OfDriver:
    """A name of psycopg's connection that only the real one can serve, so using it pins."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, connection: "LogicalConnection | None", owner: type) -> Any:
        return self if connection is None else getattr(connection.pin("driver"), self.name)


class _Info:
    """`connection.info` between loans. What only a live session can tell pins one."""

    def __init__(self, connection: "LogicalConnection") -> None:
        self._connection = connection

    def __getattr__(self, name: str) -> Any:
        connection = self._connection
        if not hasattr(ConnectionInfo, name) and name != "pgconn":
            raise AttributeError(name)
        if connection.member is not None and name not in ("backend_pid", "pgconn"):
            return getattr(connection.member.connection.info, name)
        if connection.database.info is None:
            connection.database.first_contact()
        known = connection.database.info
        return getattr(known if hasattr(known, name) else connection.pin("driver").info, name)


class LogicalConnection(Runner):
    own_cursor_factory: Any = None
    own_server_cursor_factory: Any = None

    isolation_level = _mode(0, "isolation_level", IsolationLevel)
    read_only = _mode(1, "read_only", bool)
    deferrable = _mode(2, "deferrable", bool)
    row_factory = _driver_setting("row_factory")
    prepare_threshold = _driver_setting("prepare_threshold")
    prepared_max = _driver_setting("prepared_max")
    server_cursor_factory = _driver_setting("server_cursor_factory")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries such as pgvector and psycopg's own TypeInfo insist on a psycopg.Connection."""
        return psycopg.Connection

    def cursor(
        self,
        name: str = "",
        *,
        binary: bool = False,
        row_factory: Any = None,
        scrollable: bool | None = None,
        withhold: bool = False,
    ) -> Any:
        if self.is_closed or self.is_lost:
            self.check_open()
        # A proxy would hand a cursor that outlives its transaction to some other client.
        if name and not (withhold and self._autocommit and self.database.options.proxy):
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
        self._finish("commit")
        give_way()

    def rollback(self) -> None:
        self._finish("rollback")

    def _finish(self, how: str) -> None:
        if self.is_closed or self.is_lost:
            self.check_open()
        with self._lock:
            if (member := self.member) is None:
                return
            process.notice_fork()
            if how == "rollback":
                self._uncommitted = None
            try:
                if member.connected or how == "commit":  # A forked child has nothing of its own to undo.
                    getattr(member.connection, how)()
            except psycopg.Error as error:
                if not member.connection.closed:
                    raise
                self.database.writer.lost(member, error)
                if isinstance(error, psycopg.OperationalError):
                    raise
                # psycopg takes a last message followed by the hang-up for an internal error.
                doubt = ", which may or may not have taken effect" if how == "commit" else ""
                raise psycopg.OperationalError(f"the connection was lost during {how.upper()}{doubt}") from error
            finally:
                self.settle()

    def close(self) -> None:
        self.is_closed = True
        if self.member is not None or self.side is not None:
            with self._lock:
                self.release()

    def check_out_now(self) -> None:
        """Borrow at once and keep the connection until `close`, as a stock pool's checkout does."""
        self.holds_checkout = True
        self.borrow_now()
        self.settle()

    def invalidate(self, error: BaseException | None, *, soft: bool) -> None:
        """Have the physical connection closed: the one in hand, or else the one that the unit keeps."""
        if self.member is None and not self.closed and current_unit().visit(self.database.name).parked:
            self.borrow_now()
        if self.member is not None:
            self.member.record.invalidate(error, soft=soft)

    def detach(self) -> psycopg.Connection[Any]:
        """Give the physical connection away for good, and free its slot."""
        driver = self.pin("driver")
        member, self.member = self.member, None
        assert member is not None
        self._unwatch()
        member.record.dbapi_connection = None
        member.pool.slots.discard(member)
        member.pool.dispatch.detach(driver, member.record)
        return driver

    def _change(self, name: str, value: Any) -> None:
        """psycopg refuses these changes inside a transaction, and so must we."""
        self.check_open()
        if self.member is not None:
            setattr(self.member.connection, name, value)

    @property
    def autocommit(self) -> bool:
        return self._autocommit

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        self._change("autocommit", value)
        self._autocommit = bool(value)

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
        return self.own_cursor_factory or self.database.cursor_factory

    @cursor_factory.setter
    def cursor_factory(self, factory: Any) -> None:
        self.own_cursor_factory = factory

    @property
    def adapters(self) -> AdaptersMap:
        return self.pin("driver").adapters if self._adapters is None else self._adapters

    @property
    def connection(self) -> Self:
        return self

    @property
    def info(self) -> Any:
        return _Info(self)

    @property
    def broken(self) -> bool:
        return self.is_lost or (self.member is not None and self.member.connection.broken)

    @property
    def closed(self) -> bool:
        return self.is_closed or self.broken

    def fileno(self) -> int:
        """Never borrows, as Celery asks each inherited connection for its socket in order to close it."""
        process.notice_fork()
        if self.member is not None and self.member.connected:
            return self.pin("driver").fileno()
        raise psycopg.InterfaceError("no physical connection is on loan: run LISTEN first, or use pgconn.socket")

    def cancel(self) -> None:
        self.cancel_safe()

    def cancel_safe(self, *, timeout: float = 30.0) -> None:
        """From another thread. The connection is then closed, lest the cancel hit its next borrower."""
        if (member := self.member or self.side) is not None:
            member.generation = -1
            member.connection.cancel_safe(timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        if not self.closed and error_type is None:
            self.commit()
        self.close()

    def __repr__(self) -> str:
        return f"<logical connection to {self.database.name!r}, {'on loan' if self.member else 'idle'}>"


# Not `__getattr__`, which would slow down every attribute of the class. The types are the DB-API's exceptions.
for _name in _DRIVER_FIELDS.union(dir(psycopg.Connection)).difference(dir(LogicalConnection)):
    if not _name.startswith("__"):
        _known = getattr(psycopg.Connection, _name, None)
        setattr(LogicalConnection, _name, _known if isinstance(_known, type) else _OfDriver(_name))
