"""psycopg's private names."""

import contextlib
import copy
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import psycopg
from psycopg import generators, pq, waiting
from psycopg.adapt import AdaptersMap, Transformer

T = TypeVar("T")
PQGen = Generator[Any, Any, T]
"""One of psycopg's I/O generators, which yields whenever it must wait for the socket."""
Driver = psycopg.Connection[Any]
Cursor = psycopg.Cursor[Any]
Send = Callable[[bool, bytes], None]
"""Hands a statement to libpq: by the extended protocol if the flag is set, and with this text in front of it."""

# Neither module is in psycopg's public API.
WAIT_R = waiting.WAIT_R
flush: Callable[[pq.abc.PGconn], PQGen[None]] = generators.send

CONNECTION_FIELDS = frozenset({"pgconn", "lock", "_pipeline", "_prepared", "_num_transactions", "_tpc"})
"""Set in a connection's constructor, so its class does not show them."""
CURSOR_RESULT_FIELDS = frozenset({"rownumber", "statusmessage", "pgresult", "_query"})
"""None until the cursor has run a statement."""

_LONG_TEXT = 4096


class Exchange(Protocol):
    """Runs a statement's round trip in psycopg's place."""

    def begin(self, query: object, in_pipeline: bool) -> bool:
        """False leaves the statement to psycopg."""

    def run(self, send: Send, has_parameters: bool) -> PQGen[list[pq.abc.PGresult]]: ...


def _execute_gen(
    self: Any, query: Any, params: Any = None, *, prepare: bool | None = None, binary: bool | None = None
) -> PQGen[None]:
    if not self.exchange.begin(query, bool(self._conn._pipeline)):
        return (yield from psycopg.Cursor._execute_gen(self, query, params, prepare=prepare, binary=binary))
    results = yield from _run(self, query, params, binary, False)
    self._check_results(results)
    self._set_results(results)


def _declare_gen(self: Any, query: Any, params: Any = None, binary: bool | None = None) -> PQGen[None]:
    if not self.exchange.begin(query, bool(self._conn._pipeline)):
        return (yield from psycopg.ServerCursor._declare_gen(self, query, params, binary))
    self._check_results((yield from _run(self, self._make_declare_statement(query), params, None, True)))
    self._format = self.format if binary is None else pq.Format(binary)
    yield from self._describe_gen()


def _run(cursor: Any, query: Any, params: Any, binary: bool | None, is_extended: bool) -> PQGen[list[pq.abc.PGresult]]:
    cursor._tx = Transformer(cursor)
    is_long = params and isinstance(query, str) and len(query) > _LONG_TEXT
    converted = _convert_long(cursor, query, params) if is_long else cursor._convert_query(query, params)

    def send(force_extended: bool, prefix: bytes) -> None:
        sent = converted
        if prefix:
            sent = copy.copy(converted)
            sent.query = prefix + converted.query
        cursor._execute_send(sent, binary=binary, force_extended=force_extended or is_extended)
        cursor._query = converted  # Django logs it.

    exchange: Exchange = cursor.exchange
    is_bound_by_server = converted.params and not isinstance(cursor, psycopg.ClientCursor)
    return exchange.run(send, bool(is_extended or is_bound_by_server or (cursor.format if binary is None else binary)))


def _convert_long(cursor: Any, query: str, params: Any) -> Any:
    """psycopg parses a long text each time, and the batches of a bulk insert send the same one again and again."""
    key = query, cursor._encoding, type(cursor)
    if cursor.parsed is not None and cursor.parsed[0] == key:
        converted = cursor.parsed[1]
        converted._tx = cursor._tx
        converted.dump(params)
    else:
        converted = cursor._convert_query(query, params)
        cursor.parsed = key, converted
    return converted


@functools.lru_cache(maxsize=32)
def with_exchange(factory: type) -> type:
    """A subclass of a cursor class, whose `execute` goes through the `Exchange` that `set_exchange` gives it."""
    return type(factory.__name__, (factory,), {"_execute_gen": _execute_gen, "_declare_gen": _declare_gen})


def set_exchange(cursor: Any, exchange: Exchange, previous: Cursor | None) -> None:
    cursor.exchange, cursor.parsed = exchange, getattr(previous, "parsed", None)


def before_each_statement(driver: Driver, callback: Callable[[], None]) -> None:
    """All that psycopg sends goes through one of these two generators first, unless its cursor has an `Exchange`."""

    def preceded(generator: Callable[..., PQGen[T]]) -> Callable[..., PQGen[T]]:
        def run(*args: object, **kwargs: object) -> PQGen[T]:
            callback()
            return generator(*args, **kwargs)

        return run

    for name in ("_start_query", "_exec_command"):
        setattr(driver, name, preceded(getattr(driver, name)))


def queue_in_pipeline(driver: Driver, commands: Iterable[bytes]) -> bool:
    """False unless psycopg's own pipeline is open, as it is in `executemany`."""
    if not driver._pipeline:
        return False
    for command in commands:
        next(driver._exec_command(command), None)
    return True


def init_error(error: psycopg.Error) -> None:
    """For a subclass that cannot call the constructor, as another base class comes first."""
    error._info, error._encoding, error._pgconn = None, "utf-8", None


def begin_command(driver: Driver) -> bytes:
    return driver._get_tx_start_command()


def is_in_use(driver: Driver) -> bool:
    """Whether psycopg is inside a call, a pipeline or a transaction block, or an exception has left it so."""
    return bool(driver._pipeline or driver._num_transactions or driver._tpc) or driver.lock.locked()


def set_autocommit(driver: Driver, value: bool) -> None:
    """Without the public setter's lock and checks."""
    driver._autocommit = value


def set_adapters(target: Driver | Cursor, adapters: AdaptersMap) -> None:
    target._adapters = adapters


def create_loaders(cursor: Cursor, oids: Iterable[int], format: int) -> None:
    for oid in oids:
        cursor._tx.get_loader(oid, pq.Format(format))


_recorded: ContextVar[list[tuple[bytes, list[bytes]]] | None] = ContextVar("pool_integrations.recorded", default=None)


@contextlib.contextmanager
def record_statements() -> Iterator[list[tuple[bytes, list[bytes]]]]:
    """The text and parameters of all that cursors send in this context, on connections that we have yet to see too."""
    _watch_cursors()
    statements: list[tuple[bytes, list[bytes]]] = []
    token = _recorded.set(statements)
    try:
        yield statements
    finally:
        _recorded.reset(token)


@functools.cache
def _watch_cursors() -> None:
    convert = psycopg.Cursor._convert_query

    def _convert_query(self: Cursor, query: Any, params: Any = None) -> Any:
        converted = convert(self, query, params)
        if (statements := _recorded.get()) is not None:
            statements.append((converted.query, [bytes(value) for value in converted.params or () if value]))
        return converted

    psycopg.Cursor._convert_query = _convert_query  # type: ignore[method-assign,assignment]
