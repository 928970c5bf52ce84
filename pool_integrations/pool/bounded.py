"""BoundedPool: SQLAlchemy's face of a pool. It puts a live connection in each slot that it hands out."""

import contextlib
import copy
import functools
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from datetime import timedelta
from typing import Any, Self

import psycopg
from sqlalchemy import event
from sqlalchemy.engine import Dialect
from sqlalchemy.pool import ConnectionPoolEntry

from .. import process
from ..config import DEFAULT, Limits, read_limits
from ..errors import ConfigurationError, PoolTimeout
from ..pg.connection import PgConnection, ServerUnresponsive
from ..upstream import sqlalchemy as upstream
from . import reaper, registry
from .callsite import call_site
from .connector import Connector, PlainConnector
from .pool import Pool
from .slot import Job, Loan, Owner, Preference, Slot
from .stats import HoldReason, PoolLabels, address_of
from .timeouts import keep_timeout_type, timed_out
from .waiters import Priority

PING_AFTER = 1.0
RECONNECT_PAUSE = 0.05
_SLOT = "pool_integrations.slot"
_BEFORE_CONNECT = "pool_integrations.before_connect"

Seconds = float | str | timedelta | None


class BoundedPool(upstream.PoolBase):
    """For `create_engine(url, poolclass=BoundedPool, max_open=10)`. The limits are DATABASE_POOL's, in
    lower case; `pool_size`, `max_overflow`, `pool_timeout` and `pool_recycle` are understood too."""

    def __init__(
        self,
        creator: Any,
        max_open: int | str | None = None,
        max_idle: int | str | None = None,
        max_lifetime: Seconds = None,
        max_idle_time: Seconds = None,
        timeout: Seconds = None,
        leak_after: Seconds = None,
        pool_size: int | None = None,
        max_overflow: int | None = None,
        clock: Callable[[], float] = time.monotonic,
        shared: tuple[Hashable, Limits, PoolLabels] | None = None,
        connector: Connector | None = None,
        **kw: Any,
    ) -> None:
        """The adapters give a `connector`, and share the slots between all pools with one key."""
        kw.pop("pre_ping", None)
        recycle = kw.pop("recycle", None)
        super().__init__(creator, **kw)
        if shared is None:
            given = {
                "max_open": queue_pool_cap(pool_size, max_overflow) if max_open is None else max_open,
                "max_idle": max_idle,
                "max_lifetime": recycle if max_lifetime is None else max_lifetime,
                "max_idle_time": max_idle_time,
                "timeout": timeout,
                "leak_after": leak_after,
            }
            shared = (
                None,
                read_limits(given, "BoundedPool"),
                PoolLabels(DEFAULT, self.logging_name or DEFAULT, "writer"),
            )
        self._pool = pool = registry.pool_for(*shared, clock)
        self._connector = connector or PlainConnector(pool)
        # The rest of the package sees no more of the slots than this.
        self.labels, self.counters, self.outage = pool.labels, pool.counters, pool.outage
        self.snapshot, self.slots = pool.snapshot, pool.slots
        self.release, self.discard, self.withdraw = pool.release, pool.discard, pool.withdraw
        self.invalidate, self.close_idle, self.recovered = pool.invalidate, pool.close_idle, pool.recovered
        self.is_current, self.expire_in = pool.is_current, pool.expire_in
        self.has_idle, self.has_waiters, self.is_full = pool.has_idle, pool.has_waiters, pool.is_full
        self.connect_time = 0.0
        if (dialect := upstream.dialect_of(self)) and not event.contains(dialect, "do_connect", _on_do_connect):
            if dialect.driver != "psycopg" or dialect.is_async:
                raise ConfigurationError("BoundedPool needs a synchronous postgresql+psycopg:// engine")
            event.listen(dialect, "handle_error", keep_timeout_type, retval=True)
            # First, so that the app's own listeners see the host that is really used.
            upstream.listen_first(dialect, "do_connect", _on_do_connect)

    @property
    def limits(self) -> Limits:
        return self._pool.limits

    @property
    def silence_limit(self) -> float:
        return self._connector.silence_limit

    def timed_out(self, waited: float) -> PoolTimeout:
        return timed_out(self._pool, waited)

    def close(self) -> None:
        """When its connection parameters are no longer in use."""
        registry.close(self._pool)

    def acquire(
        self,
        owner: Owner,
        now: float,
        queue_until: float,
        deadline: float,
        priority: Priority | None = None,
        prefer: Preference | None = None,
    ) -> PgConnection | None:
        """A live connection, whose slot is now the owner's, or None if none came in time. A failed connect raises."""
        process.notice_fork()
        pool, connector = self._pool, self._connector
        try:
            while (slot := pool.take(owner, connector, now, queue_until, priority or (now, 0), prefer)) is not None:
                if is_empty := slot.connection is None or slot.source is not connector:
                    now = time.monotonic()
                    wait = connector.connect_wait(self.connect_time)
                    self._fill(owner, deadline if slot.is_probe else min(deadline, now + wait))
                    if owner.slot is None and time.monotonic() < deadline:
                        # It may hang for seconds, while a probe would find that the name has moved.
                        pool.outage.failed("a connection attempt has had no answer yet")
                elif pool.is_due(slot, pool.clock()) or not self.is_alive(slot, deadline):
                    pool.discard(owner)
                if owner.slot is not None:
                    slot.lent_at = pool.clock()
                    return slot.connection
                if (now := time.monotonic()) >= deadline and (is_empty or slot.is_unresponsive):
                    break
        except BaseException:
            pool.withdraw(owner)
            pool.release(owner)
            raise
        return None

    @contextlib.contextmanager
    def loan(self) -> Iterator[Loan]:
        """An owner for a query of our own, whose slot is released at the end of the block."""
        loan = Loan(self._pool.release)
        try:
            with loan.in_use:
                yield loan
        finally:
            loan.reclaim()

    def is_alive(self, slot: Slot, deadline: float) -> bool:
        """No round trip, unless the connection has been idle for a while or its reset has not been answered."""
        if (connection := slot.connection) is None:
            return False
        began = 0.0
        try:
            is_stale = self._pool.clock() - slot.idle_since > PING_AFTER
            if is_stale or connection.result_pending or connection.has_input():
                began = time.monotonic()
                deadline = min(deadline, began + self._connector.silence_limit)
                if connection.result_pending:
                    connection.read_pending_result(deadline)
                if is_stale or connection.has_input():
                    connection.query(b"", deadline)
        except ServerUnresponsive as error:
            if time.monotonic() - began >= self._connector.silence_limit:
                self._connector.server_lost(slot, error)
            return False
        except psycopg.Error:
            return False
        return True

    def _fill(self, owner: Owner, deadline: float) -> None:
        """Connect in the owner's slot. One that outlasts the deadline takes the slot along, and then serves the pool.

        In a helper thread, since name look-up, login and listeners cannot all be given a deadline.
        """
        job = Job(self._connect, self._pool.release)
        try:
            with job.awaited:
                self._pool.transfer(owner, job)
                job.start()
                job.wait(deadline - time.monotonic())
                if job.is_done:
                    if job.error is not None:
                        raise job.error
                    self._pool.transfer(job, owner)
        finally:
            job.reclaim()

    def _connect(self, job: Job) -> None:
        pool, slot, began = self._pool, job.slot, time.monotonic()
        if slot is None:
            return
        try:
            reaper.ensure_running()
            pool.empty(slot, self._connector)
            if pool.outage.failing_since is not None:
                time.sleep(max(pool.outage.failed_at + RECONNECT_PAUSE - time.monotonic(), 0))
            began = time.monotonic()
            slot.record = record = self.new_record(slot)
            with process.delaying_forks():
                connection = self._connector.connect(slot, functools.partial(_create, record))
            slot.connection, self.connect_time = connection, time.monotonic() - began
            info = connection.driver.info
            pool.labels.address = address_of(info.user, info.host, info.port, info.dbname)
            pool.connected(slot, self.connect_time)
        except BaseException as error:
            try:
                pool.counters.connect_failures += 1
                # An attempt that has hung since before a later one succeeded is old news.
                is_slow = isinstance(error, psycopg.errors.ConnectionTimeout | ServerUnresponsive)
                if pool.outage.connected_at < began or not is_slow:
                    self._connector.connect_failed(error)
            finally:
                pool.discard(job)
            raise

    def new_record(self, slot: Slot) -> ConnectionPoolEntry:
        record = upstream.new_record(self)
        notes(record).update({_SLOT: slot, _BEFORE_CONNECT: functools.partial(self._connector.before_connect, slot)})
        return record

    # SQLAlchemy's contract for pool classes.

    def get_record(self) -> ConnectionPoolEntry:
        now, checkout = time.monotonic(), _Checkout()
        deadline = now + self._pool.limits.timeout
        try:
            self.acquire(checkout, now, deadline, deadline)
            if (slot := checkout.slot) is None or slot.record is None:
                raise self.timed_out(time.monotonic() - now)
            slot.hold_reason, slot.site = HoldReason.CHECKOUT, call_site(sys._getframe(4))
            return slot.record
        except BaseException:
            self._pool.release(checkout)
            raise

    def return_record(self, record: ConnectionPoolEntry) -> None:
        if isinstance(checkout := _slot_of(record).owner, _Checkout):
            checkout.returned_to = self._pool
            process.notice_fork()
            self._pool.release(checkout)

    def on_disconnect(self, record: ConnectionPoolEntry | None) -> None:
        if record is None or self._pool.is_current(_slot_of(record)):
            self.dispose()

    def dispose(self) -> None:
        process.notice_fork()
        self._pool.invalidate()
        self._pool.close_idle()

    def recreate(self) -> Self:
        """One on the same slots, so the cap holds while the old one's loans are out."""
        return copy.copy(self)

    def size(self) -> int:
        return self._pool.limits.max_open

    def overflow(self) -> int:
        return self._pool.snapshot().open - self.size()

    def timeout(self) -> float:
        return self._pool.limits.timeout

    def checkedin(self) -> int:
        return self._pool.snapshot().idle

    def checkedout(self) -> int:
        return self._pool.snapshot().in_use

    def status(self) -> str:
        stats = self._pool.snapshot()
        counts = f"{stats.in_use} of {stats.max_open} in use, {stats.idle} idle, {stats.waiting} waiting"
        return f"{self._pool.labels}: {counts}"


class _Checkout:
    """The owner for SQLAlchemy, which returns a record when its connection is closed or collected."""

    slot: Slot | None = None
    returned_to: Pool | None = None

    def reclaim(self, is_needed: bool) -> None:
        if self.returned_to is not None:
            self.returned_to.release(self)


def queue_pool_cap(pool_size: int | None, max_overflow: int | None) -> int | None:
    """The cap that QueuePool's arguments set, if they set one."""
    if (pool_size is None and max_overflow is None) or pool_size == 0 or max_overflow == -1:
        return None
    return (5 if pool_size is None else pool_size) + (10 if max_overflow is None else max_overflow)


def is_connect_error(error: BaseException) -> bool:
    """Whether connecting raised it. That runs the app's listeners, so its type does not tell."""
    return any(frame.f_code is BoundedPool._connect.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def notes(record: ConnectionPoolEntry) -> dict[Any, Any]:
    return record.record_info if record.record_info is not None else {}


def _slot_of(record: ConnectionPoolEntry) -> Slot:
    slot: Slot = record.record_info[_SLOT]  # type: ignore[index]
    return slot


def complete_params(record: ConnectionPoolEntry | None, params: dict[str, Any]) -> None:
    """Lets the connector change libpq's parameters, if the record is one of ours."""
    if record is not None and (before_connect := notes(record).get(_BEFORE_CONNECT)):
        before_connect(params)


def _on_do_connect(dialect: Dialect, record: ConnectionPoolEntry | None, args: Any, params: dict[str, Any]) -> None:
    complete_params(record, params)


def _create(record: ConnectionPoolEntry) -> PgConnection:
    driver = upstream.connect_record(record)
    if not isinstance(driver, psycopg.Connection):
        raise ConfigurationError("BoundedPool needs a creator that returns psycopg 3 connections")
    driver.prepare_threshold = None
    return PgConnection(driver)
