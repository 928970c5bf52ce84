"""The cursors of a logical connection. Each statement gets a real cursor on whichever connection runs it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import psycopg
from psycopg import postgres, pq
from psycopg.adapt import AdaptersMap

from ..pool.waiters import give_way
from .exchange import Around, cursor_for

if TYPE_CHECKING:
    from .logical import LogicalConnection

RAW, SESSION_TEXT, ORM = range(3)
"""Where a statement comes from: a bare cursor, text SQL in a SQLAlchemy session, or the ORM or Core."""

_BEFORE_ANY_STATEMENT = {"rownumber": None, "statusmessage": None, "pgresult": None, "_query": None}
_SETTINGS = {"arraysize": 1, "format": pq.Format.TEXT, "row_factory": None, "itersize": 100}
_SCALARS = frozenset(
    info.oid for info in postgres.types if type(info) is psycopg.types.TypeInfo and info.name != "record"
)
_SESSION_DEPENDENT = [0] + [
    postgres.types[name].oid
    for name in ("text", "varchar", "bpchar", "name", "date", "timestamp", "timestamptz", "interval")
]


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
    source = RAW
    is_named = closed = False
    _adapters: AdaptersMap | None = None
    _settings: dict[str, Any] = {}

    arraysize, format, row_factory = _setting("arraysize"), _setting("format"), _setting("row_factory")

    def __init__(self, connection: "LogicalConnection") -> None:
        self.connection = connection

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        self.connection.run(self, query, params, options, False)
        give_way()
        return self

    def executemany(self, query: Any, params_seq: Iterable[Any], **options: Any) -> None:
        self.connection.run(self, query, params_seq, options, True)
        give_way()

    def bind(self, driver: psycopg.Connection[Any], around: Around | None = None) -> Any:
        """Make the real cursor for the next statement."""
        if self.closed:
            raise psycopg.InterfaceError("the cursor is closed")
        real = self.real = self._new(driver, around)
        if self._adapters is not None:
            real._adapters = self._adapters
        for name, value in self._settings.items():
            setattr(real, name, value)
        return real

    def _new(self, driver: psycopg.Connection[Any], around: Around | None) -> Any:
        factory: Any = self.connection.own_cursor_factory or driver.cursor_factory
        return factory(driver) if around is None else cursor_for(around, factory, driver, self.real)

    def detach_rows(self) -> None:
        """Array and record loaders look at the session when a row is fetched. Let them look now, before it moves on."""
        result = self.real.pgresult
        if result is not None and not _SCALARS.issuperset(map(result.ftype, range(result.nfields))):
            for oid in _SESSION_DEPENDENT:
                self.real._tx.get_loader(oid, result.fformat(0))

    def _rows(self) -> Any:
        real = self.real
        if self.closed:
            raise psycopg.InterfaceError("the cursor is closed")
        # With no result the real cursor would look for one on its connection, which may be another's by now.
        if real is None or (real.pgresult is None and not self.connection.is_pinned):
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
        return self.bind(self.connection.pin("statement")).copy(*args, **options)

    def stream(self, *args: Any, **options: Any) -> Any:
        return self.bind(self.connection.pin("driver")).stream(*args, **options)

    def mogrify(self, query: Any, params: Any = None) -> str:
        with self.connection.any_driver() as driver:
            return psycopg.ClientCursor(driver).mogrify(query, params)

    def close(self) -> None:
        self.closed = True
        if self.real is not None:
            self.real.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name in _BEFORE_ANY_STATEMENT:
            return _BEFORE_ANY_STATEMENT[name] if self.real is None else getattr(self.real, name)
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

    def __init__(self, connection: "LogicalConnection", name: str, scrollable: bool | None, withhold: bool) -> None:
        super().__init__(connection)
        self.name, self.scrollable, self.withhold = name, scrollable, withhold

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        self.connection.close_named(self)
        return super().execute(query, params, **options)

    def _new(self, driver: psycopg.Connection[Any], around: Around | None) -> Any:
        factory = self.connection.own_server_cursor_factory or driver.server_cursor_factory
        return factory(driver, name=self.name, scrollable=self.scrollable, withhold=self.withhold)

    def forget(self) -> None:
        """Close on this side alone: the server has dropped the cursor, or the reset will."""
        if self.real is not None:
            psycopg.Cursor.close(self.real)

    def _rows(self) -> Any:
        if self.closed:
            raise psycopg.InterfaceError("the cursor is closed")
        if self.real is None:  # A cursor that SQL declared earlier, in this pinned session.
            self.connection.adopt_named(self)
        if self.real.closed:
            raise psycopg.errors.InvalidCursorName(f'cursor "{self.name}" does not exist')
        return self.real

    def __iter__(self) -> Iterator[Any]:
        while rows := self.fetchmany(self.itersize):
            yield from rows

    def __next__(self) -> Any:
        if (row := self.fetchone()) is None:
            raise StopIteration
        return row

    def close(self) -> None:
        self.closed = True
        self.connection.close_named(self)
