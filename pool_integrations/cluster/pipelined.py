"""Sends commands before and after a statement in the statement's own round trip.

psycopg's public pipeline waits for BEGIN's reply and costs more CPU than it saves, so this overrides
the private step of a cursor that sends a query and reads its results.
"""

import functools
from collections.abc import Generator, Sequence
from typing import Any

import psycopg
from psycopg import generators, pq

_FATAL = pq.ExecStatus.FATAL_ERROR
_SYNC = pq.ExecStatus.PIPELINE_SYNC
_MOST_STRAY_ERRORS = 4

Around = tuple[Sequence[bytes], Sequence[bytes]]

READ_ONLY: Around = (b"SET transaction_read_only = on",), ()
"""It lasts for the statement's own implicit transaction."""
READ_ONLY_FOR_PROXY: Around = (b"BEGIN READ ONLY",), (b"COMMIT",)


def _send_surrounded(
    self: Any, query: Any, *, prepare: bool | None = None, binary: bool | None = None
) -> Generator[Any, Any, None]:
    pgconn, (before, after) = self._pgconn, self.around
    pgconn.enter_pipeline_mode()
    for command in before:
        pgconn.send_query_params(command, None)
    failure: Exception | None = None
    try:
        self._execute_send(query, binary=binary, force_extended=True)
    except (psycopg.Error, ValueError, TypeError) as error:
        failure, after = error, ()
    for command in after:
        pgconn.send_query_params(command, None)
    pgconn.pipeline_sync()
    yield from generators.send(pgconn)
    results = []
    # A dying server and its proxy each add an error that answers no command, and hang up in place of the sync.
    for _ in range(len(before) + 1 + len(after) + 1 + _MOST_STRAY_ERRORS):
        results += yield from generators.fetch_many(pgconn)
        if pgconn.status == pq.ConnStatus.BAD or (results and results[-1].status == _SYNC):
            break
    if failure is None and (errors := [result for result in results if result.status == _FATAL]):
        failure = psycopg.errors.error_from_result(errors[0], encoding=self._encoding)
    if not results or results[-1].status != _SYNC:
        pgconn.finish()
        raise failure or psycopg.OperationalError("the connection is lost")
    pgconn.exit_pipeline_mode()
    if failure is not None:
        raise failure
    self.result_before = results[len(before) - 1]
    own = [results[len(before)]]
    self._check_results(own)
    self._set_results(own)


@functools.lru_cache(maxsize=32)
def surrounded(factory: type) -> Any:
    """A subclass of a cursor class, whose `execute` also sends the commands in `around`."""
    return type(factory.__name__, (factory,), {"_maybe_prepare_gen": _send_surrounded})
