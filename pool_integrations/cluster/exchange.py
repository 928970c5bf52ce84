"""One plain statement's round trip, with the commands that travel before and after it.

This overrides the private generator behind a cursor's `execute`. psycopg's public pipeline waits for BEGIN's reply,
and its reading lets go of the GIL three times for each result, which sets busy threads switching cores.
"""

import functools
from collections.abc import Generator, Sequence
from typing import Any

import psycopg
from psycopg import generators, pq
from psycopg.adapt import Transformer
from psycopg.waiting import WAIT_R

_FATAL = pq.ExecStatus.FATAL_ERROR.value
_SYNC = pq.ExecStatus.PIPELINE_SYNC.value
_ENDS_READING = frozenset({_SYNC, pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT})
_MOST_STRAY_ERRORS = 4
_LONG_TEXT = 4096

Around = tuple[Sequence[bytes], Sequence[bytes]]

ALONE: Around = (), ()
READ_ONLY: Around = (b"SET transaction_read_only = on",), ()
"""It lasts for the statement's own implicit transaction."""
READ_ONLY_FOR_PROXY: Around = (b"BEGIN READ ONLY",), (b"COMMIT",)


def _execute(
    self: Any, query: Any, params: Any = None, *, prepare: bool | None = None, binary: bool | None = None
) -> Generator[Any, Any, None]:
    pgconn, driver, is_alone = self._pgconn, self._conn, self.around is ALONE
    # A custom `execute` may have begun a pipeline or a transaction.
    if driver._pipeline or not (is_alone or pgconn.transaction_status == self.status_before):
        _do_without(self.around, driver)
        return (yield from psycopg.Cursor._execute_gen(self, query, params, prepare=prepare, binary=binary))
    self._tx = Transformer(self)
    if params and isinstance(query, str) and len(query) > _LONG_TEXT:
        converted = _convert_long(self, query, params)
    else:
        converted = self._convert_query(query, params)
    if is_alone:
        self._execute_send(converted, binary=binary)
        results = yield from _results(pgconn)
    else:
        results = yield from _surrounded(self, converted, binary)
    self._check_results(results)
    self._set_results(results)


def _do_without(around: Around, driver: psycopg.Connection[Any]) -> None:
    """Outside autocommit psycopg begins the real transaction, which needs no guard."""
    if around is not ALONE and driver.autocommit:
        raise psycopg.NotSupportedError("this cursor_factory cannot run a statement under a read-only guard")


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


def _surrounded(cursor: Any, query: Any, binary: bool | None) -> Generator[Any, Any, list[pq.abc.PGresult]]:
    pgconn, (before, after) = cursor._pgconn, cursor.around
    pgconn.enter_pipeline_mode()
    for command in before:
        pgconn.send_query_params(command, None)
    failure: Exception | None = None
    try:
        cursor._execute_send(query, binary=binary, force_extended=True)
    except (psycopg.Error, ValueError, TypeError) as error:
        failure, after = error, ()
    for command in after:
        pgconn.send_query_params(command, None)
    pgconn.pipeline_sync()
    # A dying server and its proxy each add an error that answers no command, and hang up in place of the sync.
    results = yield from _results(pgconn, len(before) + 1 + len(after) + 1 + _MOST_STRAY_ERRORS)
    for result in results:
        if result.status == _FATAL and failure is None:
            failure = psycopg.errors.error_from_result(result, encoding=cursor._encoding)
    if not results or results[-1].status != _SYNC:
        pgconn.finish()
        raise failure or psycopg.OperationalError("the connection is lost")
    pgconn.exit_pipeline_mode()
    if failure is not None:
        raise failure
    cursor.result_before = results[len(before) - 1]
    return [results[len(before)]]


def _results(pgconn: pq.abc.PGconn, pipelined: int = 0) -> Generator[Any, Any, list[pq.abc.PGresult]]:
    """Of one query, or of at most so many pipelined commands."""
    if pgconn.flush():
        yield from generators.send(pgconn)
    results: list[pq.abc.PGresult] = []
    is_due = True
    try:
        while True:
            while is_due or pgconn.is_busy():
                if (yield WAIT_R):
                    pgconn.consume_input()
                    is_due = False
            if (result := pgconn.get_result()) is not None:
                results.append(result)
                if result.status in _ENDS_READING:
                    return results
                if not pipelined:
                    continue
                pgconn.get_result()  # The None that ends a pipelined command, which libpq never waits for.
            if (pipelined := pipelined - 1) <= 0:
                return results
    except psycopg.OperationalError:
        # The server's last words say more than the hang-up that follows them.
        if any(result.status == _FATAL for result in results):
            return results
        raise


@functools.lru_cache(maxsize=32)
def _exchanging(factory: type) -> Any:
    return type(factory.__name__, (factory,), {"_execute_gen": _execute, "parsed": None})


def cursor_for(around: Around, factory: Any, driver: psycopg.Connection[Any], previous: Any) -> Any:
    """A cursor whose `execute` sends the commands in `around` too, and no BEGIN of its own.

    Notifications are left in libpq's queue.
    """
    if not isinstance(factory, type):
        _do_without(around, driver)
        return factory(driver)
    cursor = _exchanging(factory)(driver)
    cursor.around, cursor.status_before = around, driver.pgconn.transaction_status
    if previous is not None:
        cursor.parsed = getattr(previous, "parsed", None)
    return cursor
