"""One slot of a pool, and the pool's own talk with the connection in it."""

import contextlib
import math
import os
import select
import socket
import time
from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import pq

from .sites import call_site
from .stats import Holder

if TYPE_CHECKING:
    from .bounded import BoundedPool

IDLE = pq.TransactionStatus.IDLE.value
ACTIVE = pq.TransactionStatus.ACTIVE.value
IN_TRANSACTION = pq.TransactionStatus.INTRANS.value
FAILED_TRANSACTION = pq.TransactionStatus.INERROR.value

GOODBYE_WAIT = 0.1

Row = tuple[str | None, ...]


def rows_of(result: pq.abc.PGresult) -> list[Row]:
    cells = [[result.get_value(row, column) for column in range(result.nfields)] for row in range(result.ntuples)]
    return [tuple(None if cell is None else cell.decode(errors="replace") for cell in row) for row in cells]


class Silence(psycopg.OperationalError):
    """The server did not answer in time."""


class Member:
    """A slot. It counts against the cap from before it is dialled until its socket is closed."""

    connection: psycopg.Connection[Any]
    pgconn: pq.abc.PGconn

    def __init__(self, pool: "BoundedPool", generation: int) -> None:
        self.pool = pool
        self.generation = generation
        self.record: Any = None
        self.connected = False
        self.host_name = ""
        self.expires_at = math.inf
        self.idle_since = 0.0
        self.lent_at = 0.0
        self.kind = "statement"
        self.site: str | FrameType | None = None
        self.leaked = False
        self.owes_reply = self._has_notice = False
        self.may_listen = True
        """False if the layer above knows that no notification can come while the session is not pinned."""
        self.silenced = False
        self.is_probe = False
        """Whether this slot is the one that dials during an outage."""
        # The layer above keeps these: its knowledge of the session and of the dial.
        self.session: Any = None
        self.asked_for: dict[str, Any] = {}
        self.instance: str | None = None

    def attach(self, connection: psycopg.Connection[Any]) -> None:
        self.connection = connection
        self.pgconn = connection.pgconn
        self.host_name = connection.info.host
        self._poller = select.poll()
        self._poller.register(connection.fileno(), select.POLLIN)
        connection.add_notice_handler(self._note_notice)
        self.connected = True

    def _note_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        self._has_notice = True

    @property
    def driver(self) -> Any:
        """The connection, from the moment that its socket is open; else None."""
        return self.record and self.record.dbapi_connection

    def is_readable(self) -> bool:
        return bool(self._poller.poll(0))

    def has_news(self) -> bool:
        """Whether the idle server has spoken, which nearly always means goodbye. May raise if it has hung up."""
        if self.may_listen:  # Over TLS, one read may give only a notification that came ahead of the goodbye.
            return self.is_readable()
        # Unlike a poll, these calls keep the GIL. libpq takes an idle server's error for a notice.
        self._has_notice = False
        self.pgconn.consume_input()
        self.pgconn.get_result()
        return self._has_notice

    def pass_on_notifications(self) -> None:
        pgconn = self.pgconn
        while pgconn.notify_handler and (notification := pgconn.notifies()):
            pgconn.notify_handler(notification)

    def ask(self, sql: bytes, deadline: float, params: Sequence[bytes] | None = None) -> list[Row]:
        """Run SQL unseen by cursors and their instrumentation, and give the last result as text."""
        if params:
            self.pgconn.send_query_params(sql, params)
        else:
            self.pgconn.send_query(sql)
        return self.reply(deadline)

    def tell(self, sql: bytes) -> None:
        """Send SQL now, and leave its reply for the next checkout."""
        self.pgconn.send_query(sql)
        self.owes_reply = True

    def reply(self, deadline: float) -> list[Row]:
        pgconn = self.pgconn
        while pgconn.flush():
            writable = select.poll()
            writable.register(pgconn.socket, select.POLLOUT)
            self._wait(writable, deadline)
        results = []
        while True:
            while pgconn.is_busy():
                self._wait(self._poller, deadline)
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
        self.owes_reply = False
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        return rows_of(results[-1])

    def _wait(self, poller: "select.poll", deadline: float) -> None:
        if not poller.poll(max(deadline - time.monotonic(), 0.001) * 1000):
            self.silenced = True
            raise Silence("the server did not answer in time")

    def holder(self, now: float) -> Holder:
        site = self.site
        return Holder(site if isinstance(site, str) else call_site(site), now - self.lent_at, self.kind, self.busy)

    @property
    def busy(self) -> bool:
        driver = self.driver
        return driver is not None and driver.pgconn.transaction_status == ACTIVE

    @property
    def address(self) -> tuple[str, int] | None:
        with contextlib.suppress(psycopg.Error, AttributeError):  # It may be closing in another thread.
            pgconn = self.driver.pgconn
            return (pgconn.hostaddr.decode(), int(pgconn.port or 5432)) if pgconn.hostaddr else None
        return None

    def cut(self) -> None:
        """From another thread: make the statement in flight fail as on a lost connection."""
        self.silenced = True
        with contextlib.suppress(OSError, psycopg.Error, AttributeError), self._socket() as twin:
            twin.shutdown(socket.SHUT_RDWR)

    def _socket(self) -> socket.socket:
        return socket.socket(fileno=os.dup(self.driver.fileno()))

    def close(self, *, server_is_there: bool = True) -> None:
        self.connected = False
        record, driver = self.record, self.driver
        if record is None or driver is None:
            return
        if self.silenced or not server_is_there or not isinstance(driver, psycopg.Connection) or driver.closed:
            record.close()
            return
        # The server counts a session until its backend has exited, which it shows by hanging up.
        with contextlib.ExitStack() as stack:
            stack.callback(driver.close)
            hang_up = select.poll()
            with contextlib.suppress(OSError, psycopg.Error):
                if self.busy and not self.owes_reply:
                    driver.cancel_safe(timeout=1.0)
                hang_up.register(stack.enter_context(self._socket()), select.POLLIN)
            record.close()
            hang_up.poll(GOODBYE_WAIT * 1000)

    def abandon(self) -> None:
        """In a forked child: make the connection look closed, and leave its socket to the parent."""
        self.connected = False
        if (driver := self.driver) is not None:
            # libpq's object is dropped without a goodbye, as it checks the pid. The stand-in never connects.
            self.pgconn = driver.pgconn = pq.PGconn.connect_start(b"inherited=")
            self.pgconn.finish()
