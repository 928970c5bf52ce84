"""A slot, which is one place under a pool's cap, and what may own one."""

import contextvars
import math
import threading
from collections.abc import Callable
from types import FrameType
from typing import Protocol

import psycopg
from sqlalchemy.pool import ConnectionPoolEntry

from ..pg import network
from ..pg.connection import IDLE, PgConnection
from ..upstream.psycopg import Driver
from ..upstream.sqlalchemy import is_soft_invalidated
from .callsite import call_site
from .stats import Holder, HoldReason


class Owner(Protocol):
    slot: "Slot | None"
    """Only the pool assigns it."""

    def reclaim(self, is_needed: bool) -> None:
        """Release the slot if it is no longer used. Any thread may call this at any time, and it never waits its turn.

        It is how a slot comes back when an exception has skipped its release. `is_needed` is set if a caller waits.
        """


class Source(Protocol):
    """What made a slot's connection. Several engines may share a pool, but not their connections."""

    @property
    def silence_limit(self) -> float: ...

    def is_replaced(self, slot: "Slot") -> bool: ...


class Slot:
    """It counts against the cap from before it connects until the server has ended its session."""

    def __init__(self, source: Source, generation: int, is_probe: bool) -> None:
        self.source, self.generation = source, generation
        self.owner: Owner | None = None
        self.is_probe = is_probe
        """Whether this is the one slot that may connect during an outage."""
        self.record: ConnectionPoolEntry | None = None
        self.connection: PgConnection | None = None
        """Set once it has been set up."""
        self.expires_at = math.inf
        self.idle_since = self.lent_at = 0.0
        self.is_aborted = self.is_inherited = self.is_leak = False
        # The owner keeps these two up to date, for the statistics.
        self.hold_reason = HoldReason.STATEMENT
        self.site: str | FrameType | None = None

    @property
    def driver(self) -> Driver | None:
        """From the moment that its socket is open, so while connect listeners run too."""
        driver: object = self.record and self.record.dbapi_connection
        return driver if isinstance(driver, psycopg.Connection) else None

    @property
    def is_reusable(self) -> bool:
        connection, record = self.connection, self.record
        return (
            connection is not None
            and (connection.result_pending or connection.status == IDLE)
            and record is not None
            and record.dbapi_connection is connection.driver  # type: ignore[comparison-overlap]
            and not is_soft_invalidated(record)
        )

    @property
    def is_unresponsive(self) -> bool:
        return self.is_aborted or (self.connection is not None and self.connection.is_unresponsive)

    @property
    def is_active(self) -> bool:
        """Whether a caller waits for the server's reply."""
        driver, connection = self.driver, self.connection
        return driver is not None and network.is_active(driver) and not (connection and connection.result_pending)

    @property
    def address(self) -> network.Address | None:
        driver = self.driver
        return None if driver is None else network.address_of(driver)

    def holder(self, now: float) -> Holder:
        site = self.site if isinstance(self.site, str) else call_site(self.site)
        return Holder(site, now - self.lent_at, self.hold_reason.value, self.is_active)

    def abort(self) -> None:
        self.is_aborted = True
        if (driver := self.driver) is not None:
            network.abort(driver)

    def close(self, is_server_gone: Callable[[], bool]) -> None:
        driver, record, connection = self.driver, self.record, self.connection
        if record is not None and driver is None:
            record.close()
        elif record is not None and driver is not None:
            is_ours = connection is None or connection.is_unresponsive or connection.result_pending
            network.end_session(driver, record.close, is_server_gone, self.source.silence_limit, not is_ours)


Preference = Callable[[Slot], bool]
"""Which idle slots a caller would rather have."""


class Loan:
    """The owner for a few lines of our own code, which hold `in_use` meanwhile."""

    slot: Slot | None = None

    def __init__(self, release: Callable[[Owner], None]) -> None:
        self.in_use, self._release = threading.Lock(), release

    def reclaim(self, is_needed: bool = False) -> None:
        if not self.in_use.locked():
            self._release(self)


class Job:
    """The owner while a helper thread connects or closes: no signal handler or timeout can interrupt it there.

    A caller that wants the slot afterwards holds `awaited`. Otherwise it is released.
    """

    slot: Slot | None = None
    error: BaseException | None = None
    is_done = False

    def __init__(self, work: Callable[["Job"], None], release: Callable[[Owner], None]) -> None:
        self._work, self._release, self._context = work, release, contextvars.copy_context()
        self.awaited, self._started, self._running = threading.Lock(), threading.Lock(), threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        try:
            threading.Thread(target=self._run, name="pool-job", daemon=True).start()
        except RuntimeError:  # Python starts no threads once it is shutting down.
            self._run()

    def wait(self, timeout: float) -> None:
        if timeout > 0 and self._running.acquire(timeout=timeout):
            self._running.release()

    def _run(self) -> None:
        if self._started.acquire(blocking=False):
            try:
                self._context.run(self._work, self)
            except BaseException as error:
                self.error = error
            self.is_done = True
            self._running.release()
            self.reclaim()

    def reclaim(self, is_needed: bool = False) -> None:
        if self.awaited.locked():
            return
        if self.is_done:
            self._release(self)
        elif not self._started.locked():
            self.start()
