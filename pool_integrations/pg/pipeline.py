"""One statement's round trip, with the commands that travel before and after it.

psycopg's public pipeline will not do: it waits for BEGIN's reply, and lets go of the GIL three times for each result.
"""

import enum
from collections.abc import Sequence

import psycopg
from psycopg import pq

from ..upstream.psycopg import WAIT_R, PQGen, Send, flush
from .connection import ERROR, PgConnection

_SYNC = pq.ExecStatus.PIPELINE_SYNC.value
_ENDS_READING = frozenset({_SYNC, pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT})
_MOST_STRAY_ERRORS = 4

Results = list[pq.abc.PGresult]


class Shape(enum.Enum):
    """What a text is, which decides how other commands can share its round trip."""

    ONE_QUERY = enum.auto()
    """One SELECT, INSERT, UPDATE, DELETE or MERGE."""
    ONE_COMMAND = enum.auto()
    MANY_STATEMENTS = enum.auto()
    UNKNOWN = enum.auto()


class Batch:
    """A pending reset goes first. If any command fails, the server skips all that follow it."""

    __slots__ = ("_after", "_before", "_connection", "_query", "_shape", "_status", "result_before", "was_skipped")

    def __init__(
        self, connection: PgConnection, query: object, shape: Shape, before: Sequence[bytes], after: Sequence[bytes]
    ) -> None:
        self._connection, self._shape, self._before, self._after = connection, shape, before, after
        self._query = query
        self._status = connection.pgconn.transaction_status
        self.was_skipped = False
        self.result_before: pq.abc.PGresult | None = None
        """That of the last command ahead of the statement."""

    def begin(self, query: object, in_pipeline: bool) -> bool:
        """A custom `execute` may have changed the text, or begun a pipeline or a transaction."""
        if query is not self._query and not self._before:
            self._shape = Shape.UNKNOWN
        if in_pipeline or (self._before and self._connection.pgconn.transaction_status != self._status):
            self.skip()
        return not self.was_skipped

    def skip(self) -> None:
        """Leave the statement to psycopg. Outside autocommit it begins the real transaction, which needs no guard."""
        if self._before and self._connection.driver.autocommit:
            raise psycopg.NotSupportedError("this cursor_factory cannot run a statement under a read-only guard")
        self.was_skipped = True

    def run(self, send: Send, has_parameters: bool) -> PQGen[Results]:
        connection, shape = self._connection, self._shape
        reset = connection.pending_reset(before_query=shape is Shape.ONE_QUERY) if connection.needs_reset else ()
        if not (reset or self._before):
            send(False, b"")
            return _results(connection.pgconn)
        if has_parameters or shape is Shape.ONE_QUERY or shape is Shape.ONE_COMMAND:
            return self._pipelined(send, reset)
        return self._as_text(send, reset)

    def _pipelined(self, send: Send, reset: Sequence[bytes]) -> PQGen[Results]:
        connection, pgconn = self._connection, self._connection.pgconn
        before, after = (*reset, *self._before), self._after
        pgconn.enter_pipeline_mode()
        for command in before:
            pgconn.send_query_params(command, None)
        failure: Exception | None = None
        try:
            send(True, b"")
        except (psycopg.Error, ValueError, TypeError) as error:
            failure, after = error, ()
        for command in after:
            pgconn.send_query_params(command, None)
        pgconn.pipeline_sync()
        # A dying server and its proxy each add an error that answers no command, and hang up in place of the sync.
        results = yield from _results(pgconn, len(before) + 1 + len(after) + 1 + _MOST_STRAY_ERRORS)
        if reset:
            connection.finish_reset(results[: len(reset)])
        for result in results[len(reset) :]:
            if result.status == ERROR and failure is None:
                failure = connection.error_from(result)
        if not results or results[-1].status != _SYNC:
            pgconn.finish()
            raise failure or psycopg.OperationalError("the connection is lost")
        pgconn.exit_pipeline_mode()
        if failure is not None:
            raise failure
        self.result_before = results[len(before) - 1]
        return [results[len(before)]]

    def _as_text(self, send: Send, reset: Sequence[bytes]) -> PQGen[Results]:
        """Only the simple protocol takes many statements."""
        connection, pgconn = self._connection, self._connection.pgconn
        before = (*reset, *self._before)
        prefix = b"; ".join((*before, b""))
        own: Results | None = None
        if self._shape is Shape.MANY_STATEMENTS:
            send(False, prefix)
            results = yield from _results(pgconn)
            # After a syntax error nothing has run, not even BEGIN. The slow way gives that error its usual effect.
            if results[0].error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR":
                own = results[len(before) :]
        if own is None:
            pgconn.send_query(prefix)
            results = yield from _results(pgconn)
        if reset:
            connection.finish_reset(results[: len(reset)])
        for result in results[len(reset) : len(before)]:
            if result.status == ERROR:
                raise connection.error_from(result)
        if own is None:
            send(False, b"")
            own = yield from _results(pgconn)
        return own


def _results(pgconn: pq.abc.PGconn, pipelined: int = 0) -> PQGen[Results]:
    """Of one query, or of at most so many pipelined commands."""
    if pgconn.flush():
        yield from flush(pgconn)
    results: Results = []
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
        if any(result.status == ERROR for result in results):
            return results
        raise
