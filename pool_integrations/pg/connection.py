"""A physical connection: our own queries on it, and the reset that keeps one user's state from the next."""

import math
import random
import select
import time
from collections.abc import Sequence
from typing import Protocol

import psycopg
from psycopg import IsolationLevel, pq

from ..upstream import psycopg as upstream
from ..upstream.psycopg import is_in_use
from .server_info import Row, ServerInfo

IDLE = pq.TransactionStatus.IDLE.value
IN_TRANSACTION = pq.TransactionStatus.INTRANS.value
FAILED_TRANSACTION = pq.TransactionStatus.INERROR.value
UNKNOWN = pq.TransactionStatus.UNKNOWN.value
_ACTIVE = pq.TransactionStatus.ACTIVE.value
ERROR = pq.ExecStatus.FATAL_ERROR.value

Modes = tuple[IsolationLevel | None, bool | None, bool | None]
"""A transaction's isolation level, read-only and deferrable settings."""

# The reset has a transaction of its own, so that a failure of the statement behind it cannot undo it, and the last
# user's transaction defaults cannot apply to that statement. DISCARD ALL commits by itself, and is by far the cheapest
# form. These commands do the same where it cannot go, such as in front of other text.
_RESET = (
    b"BEGIN ISOLATION LEVEL READ COMMITTED",
    b"RESET ROLE",
    b"RESET ALL",
    b"CLOSE ALL",
    b"DEALLOCATE ALL",
    b"UNLISTEN *",
    b"DISCARD TEMP",
    b"DISCARD SEQUENCES",
)
# Neither form undoes setseed(), after which random() would give the next user a known sequence.
_SET_SEED = b"SET seed = 0.%015d"
_UNLOCK = b"SELECT pg_catalog.pg_advisory_unlock_all()"
# psycopg reads the first three to encode a statement, which is before the reset that travels with it has run.
_NEVER_RESET = (b"client_encoding", b"standard_conforming_strings", b"IntervalStyle", b"session_authorization")
_READ_ONLY_FLAG = b"default_transaction_read_only"


class ServerUnresponsive(psycopg.OperationalError):
    """The server did not answer in time."""


class ResetFailed(psycopg.OperationalError):
    """The server refused the reset, so nothing that was sent behind it has run. The connection is closed."""


class User(Protocol):
    """Whoever may see a session's state."""

    ended: bool


class PgConnection:
    info: ServerInfo
    """Set by the endpoint, before the first loan."""

    def __init__(self, driver: upstream.Driver) -> None:
        self.driver, self.pgconn = driver, driver.pgconn
        self.host = driver.info.host
        self.modes: Modes | None = None
        """The driver's, as last set here."""
        self.may_listen = True
        """False if no notification can come while the session is not pinned."""
        self.is_unresponsive = self.result_pending = self.needs_role_check = False
        self.can_reset = self.needs_reset = self._is_reset_queued = self._has_notice = False
        self.user: User | None = None
        self.last_writer: User | None = None
        self._settings: tuple[bytes, ...] = ()
        self._may_discard_all = False
        self._listens: tuple[bytes, ...] = ()
        self._reported: list[bytes | None] = []
        self._read_only_flag: bytes | None = None
        self._random = random.Random()
        self._poller = select.poll()
        self._poller.register(driver.fileno(), select.POLLIN)
        driver.add_notice_handler(self._note_notice)

    @property
    def status(self) -> int:
        """IDLE, IN_TRANSACTION or FAILED_TRANSACTION; or UNKNOWN if it is closed, or not between statements."""
        status = self.pgconn.transaction_status
        if status == _ACTIVE or self.pgconn.pipeline_status or self._is_reset_queued or is_in_use(self.driver):
            return UNKNOWN
        return status

    def set_modes(self, modes: Modes) -> None:
        driver, self.modes = self.driver, None
        driver.isolation_level, driver.read_only, driver.deferrable = modes
        self.modes = modes

    # The reset.

    def enable_reset(self, settings: Sequence[tuple[str, str]], channels: Sequence[str]) -> None:
        """Take the session as it is now, with these settings and channels, for the state that a reset restores."""
        self._settings = (b"SELECT " + b", ".join(self.set_config(*each) for each in settings),) * bool(settings)
        self._listens = tuple(b"LISTEN " + pq.Escaping(self.pgconn).escape_identifier(self.encode(c)) for c in channels)
        self._reported = list(map(self.pgconn.parameter_status, _NEVER_RESET))
        # It would stop listening for a moment, and undo a listener's SET SESSION AUTHORIZATION.
        self._may_discard_all = not channels and self._reported[-1] == self.pgconn.user
        self.can_reset, self.may_listen = True, bool(channels)
        upstream.before_each_statement(self.driver, self._reset_unless_queued)

    def hand_to(self, user: User) -> bool:
        """True if the session is new to this user, who then meets none of the last one's state."""
        if self.user is user:
            return False
        self.forget_user()
        self.user = user
        return True

    def note_write(self, user: User) -> None:
        """By the present user, perhaps under a new identity."""
        self.user = self.last_writer = user

    def forget_user(self) -> None:
        self.needs_reset = self.can_reset and (self.needs_reset or self.user is not None)
        self.user = None

    @property
    def is_beyond_reset(self) -> bool:
        return self.can_reset and list(map(self.pgconn.parameter_status, _NEVER_RESET)) != self._reported

    @property
    def has_abandoned_state(self) -> bool:
        """Whether whatever is left in the session, a lock perhaps, is of no more use to anyone."""
        if self.result_pending or not self.can_reset:
            return False
        return self.needs_reset or (self.user is not None and self.user.ended)

    def pending_reset(self, *, before_query: bool = False) -> tuple[bytes, ...]:
        """The commands that must go ahead of whatever is sent next. Give their results to `finish_reset`.

        `before_query` says that they are pipelined with one SELECT, INSERT, UPDATE, DELETE or MERGE.
        """
        if not self.needs_reset:
            return ()
        if (status := self.pgconn.transaction_status) != IDLE:
            if status == IN_TRANSACTION:  # Begun through libpq itself, in the last user's session.
                self.pgconn.finish()
                raise psycopg.OperationalError("a transaction was begun on a connection that had yet to be reset")
            return ()
        seed = _SET_SEED % self._random.getrandbits(49)
        if before_query and self._may_discard_all:
            return (
                (b"DISCARD ALL", b"BEGIN", *self._settings, b"COMMIT", seed)
                if self._settings
                else (b"DISCARD ALL", seed)
            )
        # The settings stand early, or an error message might quote them along with the text that follows.
        return (*_RESET[:3], _UNLOCK, *self._settings, *_RESET[3:], *self._listens, seed, b"COMMIT")

    def finish_reset(self, results: Sequence[pq.abc.PGresult]) -> None:
        for result in results:
            if result.status == ERROR:
                error = self.error_from(result)
                self.pgconn.finish()
                # Behind a proxy, only a plain ERROR proves that the server skipped the rest.
                if error.diag.severity_nonlocalized == "ERROR":
                    raise ResetFailed(f"the session could not be reset (SQLSTATE {error.sqlstate})")
                raise error
        self.needs_reset = False
        while not self.may_listen and self.pgconn.notifies():
            pass

    def send_reset(self) -> None:
        """Reset now, and leave the reply for `read_pending_result`."""
        self.forget_user()
        self.pgconn.send_query(b"; ".join(self.pending_reset()))
        self.result_pending = True

    def read_pending_result(self, deadline: float) -> None:
        self.finish_reset(self._results(deadline))
        self.result_pending = False

    def reset_now(self) -> None:
        if self.needs_reset:
            self.query(b"", math.inf)

    def _reset_unless_queued(self) -> None:
        """For statements that psycopg sends itself: `executemany`, and those of listeners and custom cursors."""
        if self.needs_reset and not self._is_reset_queued and self.pgconn.transaction_status == IDLE:
            self._is_reset_queued = True
            if not upstream.queue_in_pipeline(self.driver, self.pending_reset()):
                self._is_reset_queued = False
                self.reset_now()

    def finish_queued_reset(self, *, has_failed: bool) -> None:
        """psycopg does not say whose failure it raises, so unless a transaction has begun the reset stays due."""
        if self._is_reset_queued:
            status = self.pgconn.transaction_status
            if not has_failed or status == IN_TRANSACTION:
                self.finish_reset(())
            elif status == FAILED_TRANSACTION and self.driver.autocommit:
                self.pgconn.finish()
            self._is_reset_queued = False

    # Our own queries, which cursors and their instrumentation never see.

    def query(self, sql: bytes, deadline: float) -> list[Row]:
        """The rows of the last statement, as text."""
        return self.query_all(sql, deadline)[-1]

    def query_all(self, sql: bytes, deadline: float) -> list[list[Row]]:
        reset = self.pending_reset()
        self.pgconn.send_query(b"; ".join((*reset, sql)))
        results = self._results(deadline)
        if reset:
            self.finish_reset(results[: len(reset)])
        for result in results:
            if result.status == ERROR:
                raise self.error_from(result)
        return [self.rows_of(result) for result in results[len(reset) :]] or [[]]

    def roll_back(self, timeout: float) -> None:
        if self.status in (IN_TRANSACTION, FAILED_TRANSACTION):
            self.query(b"ROLLBACK", time.monotonic() + timeout)

    def _results(self, deadline: float) -> list[pq.abc.PGresult]:
        pgconn = self.pgconn
        while pgconn.flush():
            writable = select.poll()
            writable.register(pgconn.socket, select.POLLOUT)
            self._wait(writable, deadline)
        results: list[pq.abc.PGresult] = []
        while True:
            while pgconn.is_busy():
                self._wait(self._poller, deadline)
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                return results
            results.append(result)

    def _wait(self, poller: "select.poll", deadline: float) -> None:
        if not poller.poll(None if deadline == math.inf else max(deadline - time.monotonic(), 0.001) * 1000):
            self.is_unresponsive = True
            raise ServerUnresponsive("the server did not answer in time")

    def encode(self, text: str) -> bytes:
        return text.encode(self.driver.info.encoding, "surrogateescape")

    def literal(self, text: str) -> bytes:
        return bytes(pq.Escaping(self.pgconn).escape_literal(self.encode(text)))

    def set_config(self, name: str, value: str) -> bytes:
        return b"pg_catalog.set_config(%s, %s, false)" % (self.literal(name), self.literal(value))

    def rows_of(self, result: pq.abc.PGresult) -> list[Row]:
        encoding, columns = self.driver.info.encoding if result.ntuples else "", range(result.nfields)
        cells = [[result.get_value(row, column) for column in columns] for row in range(result.ntuples)]
        return [
            tuple(None if cell is None else cell.decode(encoding, "surrogateescape") for cell in row) for row in cells
        ]

    def error_from(self, result: pq.abc.PGresult) -> psycopg.Error:
        return psycopg.errors.error_from_result(result, encoding=self.driver.info.encoding)

    # What the server says unasked.

    def has_input(self) -> bool:
        """Whether the idle server has spoken, which nearly always means goodbye. May raise if it has hung up."""
        if self.may_listen:  # Over TLS, one read may give only a notification that came ahead of the goodbye.
            return bool(self._poller.poll(0))
        # Unlike a poll, these calls keep the GIL. libpq takes an idle server's error for a notice.
        self._has_notice = False
        self.pgconn.consume_input()
        self.pgconn.get_result()
        return self._has_notice

    def _note_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        self._has_notice = True

    def pass_on_notifications(self) -> None:
        pgconn = self.pgconn
        while pgconn.notify_handler and (notification := pgconn.notifies()):
            pgconn.notify_handler(notification)

    @property
    def is_role_in_doubt(self) -> bool:
        """A node that turns read-only says so with its next reply."""
        return self.needs_role_check or self.pgconn.parameter_status(_READ_ONLY_FLAG) != self._read_only_flag

    def note_role_checked(self) -> None:
        self._read_only_flag, self.needs_role_check = self.pgconn.parameter_status(_READ_ONLY_FLAG), False
