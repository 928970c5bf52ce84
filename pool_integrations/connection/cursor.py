"""The cursors of a logical connection. Each statement gets a real cursor on whichever connection runs it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, Self

import psycopg
from psycopg import postgres, pq, sql
from psycopg.adapt import AdaptersMap

from .. import process
from ..context.unit import Caller
from ..pg.pipeline import Batch
from ..pool.waiters import give_way
from ..sql.classify import UNREADABLE, StatementInfo, classify
from ..sql.tokens import LONGEST_SCANNED
from ..upstream import psycopg as upstream
from . import executor
from .execution import Execution, StatementOrigin
from .leases import LeaseSet

_SETTINGS = {"arraysize": 1, "format": pq.Format.TEXT, "row_factory": None, "itersize": 100}
_SCALARS = frozenset(
    info.oid for info in postgres.types if type(info) is psycopg.types.TypeInfo and info.name != "record"
)
_SESSION_DEPENDENT = [0] + [
    postgres.types[name].oid
    for name in ("text", "varchar", "bpchar", "name", "date", "timestamp", "timestamptz", "interval")
]


class CursorConnection(Protocol):
    leases: LeaseSet
    own_cursor_factory: Any
    own_server_cursor_factory: Any

    @property
    def cursor_factory(self) -> Any: ...

    @property
    def adapters(self) -> AdaptersMap: ...


def _setting(name: str) -> property:
    def read(self: "LogicalCursor") -> Any:
        return self._settings.get(name, _SETTINGS[name]) if self.real is None else getattr(self.real, name)

    def write(self: "LogicalCursor", value: Any) -> None:
        self._settings = {**self._settings, name: value}
        if self.real is not None:
            setattr(self.real, name, value)

    return property(read, write)


class LogicalCursor:
    real: Any = None
    origin = StatementOrigin.CURSOR
    is_named = withhold = closed = False
    _adapters: AdaptersMap | None = None
    _settings: dict[str, Any] = {}

    arraysize, format, row_factory = _setting("arraysize"), _setting("format"), _setting("row_factory")

    def __init__(self, connection: CursorConnection) -> None:
        self.connection = connection

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        self._run(query, params, options, False)
        return self

    def executemany(self, query: Any, params_seq: Iterable[Any], **options: Any) -> None:
        self._run(query, params_seq, options, True)

    def _run(self, query: Any, params: Any, options: dict[str, Any], is_many: bool) -> None:
        leases = self.connection.leases
        statement = classify(query) if isinstance(query, str) else _classify_other(query, leases.adapters)
        caller = Caller(leases.database.name)
        executor.execute(leases, Execution(self, query, params, options, is_many, statement, caller))
        give_way()

    def bind(self, driver: upstream.Driver, batch: Batch | None = None) -> Any:
        if self.closed:
            raise psycopg.InterfaceError("the cursor is closed")
        factory, previous = self._factory(driver), self.real
        if batch is not None and not isinstance(factory, type):
            batch.skip()
            batch = None
        real = self.real = self._new(factory if batch is None else upstream.with_exchange(factory), driver)
        if batch is not None:
            upstream.set_exchange(real, batch, previous)
        if self._adapters is not None:
            upstream.set_adapters(real, self._adapters)
        for name, value in self._settings.items():
            setattr(real, name, value)
        return real

    def _factory(self, driver: upstream.Driver) -> Any:
        return self.connection.own_cursor_factory or driver.cursor_factory

    def _new(self, factory: Any, driver: upstream.Driver) -> Any:
        return factory(driver)

    def detach(self) -> None:
        """Array and record loaders look at the session when a row is fetched. Let them look now, before it moves on."""
        result = self.real.pgresult
        if result is not None and not _SCALARS.issuperset(map(result.ftype, range(result.nfields))):
            upstream.create_loaders(self.real, _SESSION_DEPENDENT, result.fformat(0))

    def _rows(self) -> Any:
        real = self.real
        if self.closed:
            raise psycopg.InterfaceError("the cursor is closed")
        # With no result the real cursor would look for one on its connection, which may be another's by now.
        if real is None or (real.pgresult is None and not self.connection.leases.uses_driver):
            raise psycopg.ProgrammingError("no result available")
        return real

    def fetchone(self) -> Any:
        return self._rows().fetchone()

    def fetchmany(self, size: int = 0) -> Any:
        return self._rows().fetchmany(size)

    def fetchall(self) -> Any:
        return self._rows().fetchall()

    def scroll(self, value: int, mode: str = "relative") -> None:
        self._rows().scroll(value, mode)

    def __iter__(self) -> Iterator[Any]:
        rows: Iterable[Any] = self._rows()
        return iter(rows)

    def __next__(self) -> Any:
        return next(iter(self))

    def nextset(self) -> bool | None:
        return None if self.real is None else self.real.nextset()

    def set_result(self, index: int) -> Self:
        self._rows().set_result(index)
        return self

    def results(self) -> Iterator[Self]:
        return (self for _ in (self.real.results() if self.real is not None else ()))

    @property
    def description(self) -> Any:
        return None if self.real is None else self.real.description

    @property
    def rowcount(self) -> int:
        return -1 if self.real is None else self.real.rowcount

    @property
    def adapters(self) -> AdaptersMap:
        if self._adapters is None:
            self._adapters = self.real.adapters if self.real is not None else AdaptersMap(self.connection.adapters)
        return self._adapters

    def setinputsizes(self, sizes: Sequence[Any]) -> None:
        pass

    def setoutputsize(self, size: Any, column: int | None = None) -> None:
        pass

    def copy(self, *args: Any, **options: Any) -> Any:
        lease = self.connection.leases.pin("statement")
        lease.may_be_busy = True
        return self.bind(lease.connection.driver).copy(*args, **options)

    def stream(self, *args: Any, **options: Any) -> Any:
        return self.bind(self.connection.leases.pin("driver").connection.driver).stream(*args, **options)

    def mogrify(self, query: Any, params: Any = None) -> str:
        leases = self.connection.leases
        with leases.lock:
            try:  # Quoting needs a connection, though it sends nothing.
                lease = next((each for each in leases.leases if each.hold_reason), None) or leases.connect()
                return psycopg.ClientCursor(lease.connection.driver).mogrify(query, params)
            finally:
                leases.release_unused()

    def close(self) -> None:
        self.closed = True
        if self.real is not None:
            self.real.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name in upstream.CURSOR_RESULT_FIELDS:
            return None if self.real is None else getattr(self.real, name)
        if name != "connection" and not hasattr(psycopg.Cursor, name):
            # A method that the cursor class adds, such as Django's callproc, runs its SQL through us.
            added = getattr(self.connection.cursor_factory, name, None)
            if callable(added):
                return added.__get__(self)
        if self.real is None:
            raise AttributeError(f"'cursor' object has no attribute {name!r}")
        return getattr(self.real, name)


class LogicalServerCursor(LogicalCursor):
    """A named cursor, which keeps its connection until it is closed."""

    is_named = True
    itersize = _setting("itersize")

    def __init__(self, connection: CursorConnection, name: str, scrollable: bool | None, withhold: bool) -> None:
        super().__init__(connection)
        self.name, self.scrollable, self.withhold = name, scrollable, withhold

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        self._close_on_server()
        return super().execute(query, params, **options)

    def _factory(self, driver: upstream.Driver) -> Any:
        return self.connection.own_server_cursor_factory or driver.server_cursor_factory

    def _new(self, factory: Any, driver: upstream.Driver) -> Any:
        return factory(driver, name=self.name, scrollable=self.scrollable, withhold=self.withhold)

    def _close_on_server(self) -> None:
        leases = self.connection.leases
        with leases.lock:
            try:
                process.notice_fork()
                for lease in leases.leases:
                    lease.close_cursor(self, self.real)
            finally:
                self.detach()
                leases.release_unused()

    def detach(self) -> None:
        """Close on this side alone: the server has dropped the cursor, or the reset will."""
        if self.real is not None:
            psycopg.Cursor.close(self.real)

    def _rows(self) -> Any:
        if self.closed:
            raise psycopg.InterfaceError("the cursor is closed")
        if self.real is None:  # A cursor that SQL declared earlier, in this pinned session.
            with self.connection.leases.lock:
                lease = self.connection.leases.pin("statement")
                self.bind(lease.connection.driver)
                lease.add_cursor(self)
        if self.real.closed:
            raise psycopg.errors.InvalidCursorName(f'cursor "{self.name}" does not exist')
        return self.real

    def fetchone(self) -> Any:
        with self.connection.leases.lock:
            return super().fetchone()

    def fetchmany(self, size: int = 0) -> Any:
        with self.connection.leases.lock:
            return super().fetchmany(size)

    def fetchall(self) -> Any:
        with self.connection.leases.lock:
            return super().fetchall()

    def scroll(self, value: int, mode: str = "relative") -> None:
        with self.connection.leases.lock:
            super().scroll(value, mode)

    def __iter__(self) -> Iterator[Any]:
        while rows := self.fetchmany(self.itersize):
            yield from rows

    def __next__(self) -> Any:
        if (row := self.fetchone()) is None:
            raise StopIteration
        return row

    def close(self) -> None:
        self.closed = True
        self._close_on_server()


def _classify_other(query: object, adapters: AdaptersMap | None) -> StatementInfo:
    try:
        if isinstance(query, bytes) and len(query) <= LONGEST_SCANNED:
            return classify(query.decode())
        if isinstance(query, sql.Composable):
            return classify(query.as_string(adapters))
    except (psycopg.Error, UnicodeError):
        pass
    return UNREADABLE
