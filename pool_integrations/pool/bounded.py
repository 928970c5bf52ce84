"""BoundedPool: a SQLAlchemy pool with a hard cap, a fair queue and deadlines."""

import copy
import math
import sys
import time
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Self

import psycopg
from sqlalchemy import event
from sqlalchemy.engine import Dialect
from sqlalchemy.pool import ConnectionPoolEntry, Pool, PoolProxiedConnection
from sqlalchemy.pool.base import _ConnectionRecord

from .. import process
from ..config import DEFAULT, read_limits
from ..errors import ConfigurationError
from . import dial, housekeeping
from .member import IDLE, Member, Silence
from .registry import slots_for
from .sites import call_site
from .slots import Preference, Slots
from .stats import address_of
from .timeouts import keep_timeout_type, timed_out

PING_AFTER = 1.0
REDIAL_PAUSE = 0.05
MEMBER = "pool_integrations.member"

Seconds = float | str | timedelta | None


class BoundedPool(Pool):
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
        slots: Slots | None = None,
        **kw: Any,
    ) -> None:
        kw.pop("pre_ping", None)
        recycle = kw.pop("recycle", None)
        super().__init__(creator, **kw)
        given = {
            "max_open": queue_pool_cap(pool_size, max_overflow) if max_open is None else max_open,
            "max_idle": max_idle,
            "max_lifetime": recycle if max_lifetime is None else max_lifetime,
            "max_idle_time": max_idle_time,
            "timeout": timeout,
            "leak_after": leak_after,
        }
        name = self._orig_logging_name or DEFAULT
        self.slots = slots or slots_for(None, read_limits(given, "BoundedPool"), DEFAULT, name, "writer")
        self.dial_time = 0.0
        if isinstance(dialect := self._dialect, Dialect) and not event.contains(dialect, "do_connect", _connect):
            if dialect.driver != "psycopg" or dialect.is_async:
                raise ConfigurationError("BoundedPool needs a synchronous postgresql+psycopg:// engine")
            event.listen(dialect, "do_connect", _connect)
            event.listen(dialect, "handle_error", keep_timeout_type, retval=True)
            # First, so that the app's own listeners see the host that is really dialled.
            dialect.dispatch.do_connect.listeners.rotate(1)

    @property
    def silence_limit(self) -> float:
        """For how long the server may leave a ping or a knock unanswered."""
        return min(max(self.slots.limits.timeout / 3, 1.0), 5.0)

    @property
    def dial_patience(self) -> float:
        """For how long a caller waits on its first dial before it tries another slot."""
        return math.inf

    def lend(
        self,
        now: float,
        queue_until: float,
        deadline: float,
        since: float,
        away: float = 0.0,
        prefer: Preference | None = None,
    ) -> Member | None:
        """A live connection, or None if none came in time. A failed dial raises."""
        process.notice_fork()
        slots, passed_over = self.slots, 0
        while (member := slots.acquire(self, now, queue_until, since, away, prefer)) is not None:
            now = time.monotonic()
            try:
                is_resetting = member.owes_reply and passed_over < len(slots.idle) and not member.is_readable()
                usable = member.connected and not is_resetting and not slots.is_due(member, now)
                usable = usable and self.is_alive(member, now, deadline)
            except BaseException:
                slots.discard(member)
                raise
            if is_resetting:  # Another may be ready now.
                passed_over += 1
                slots.release(member, last_choice=True)
                continue
            if member.connected and not usable:
                slots.discard(member)
                now = time.monotonic()
                if now >= deadline and member.silenced:
                    break
                continue
            if not usable or member.pool is not self:
                until = deadline if member.is_probe else min(deadline, now + self.dial_patience)
                is_filled, now = self._fill(member, until), time.monotonic()
                if not is_filled and now >= deadline:
                    break
                if not is_filled:  # It may hang for seconds, while a probe would find that the name has moved.
                    slots.failed("a connection attempt has had no answer yet")
                    continue
            member.lent_at = now
            return member
        return None

    def is_alive(self, member: Member, now: float, deadline: float) -> bool:
        """No round trip, unless the connection has been idle for a while or owes a reply."""
        try:
            if member.owes_reply:
                member.reply(min(deadline, now + self.silence_limit))
            if now - member.idle_since > PING_AFTER or member.has_news():
                member.ask(b"", min(deadline, now + self.silence_limit))
        except Silence as error:
            if time.monotonic() - now >= self.silence_limit:
                self.server_lost(member, error)
            return False
        except psycopg.Error:
            return False
        return True

    def server_lost(self, member: Member, error: BaseException) -> None:
        if member.generation == self.slots.generation:
            self.slots.failed(dial.describe(error))
            self.slots.retire()

    def _fill(self, member: Member, deadline: float) -> bool:
        """Connect in the member's slot. A dial that outlasts the caller still serves the pool."""
        outcome: Future[None] = Future()
        try:
            dial.in_thread(lambda: self._dial(member), outcome)
            error = outcome.exception(max(deadline - time.monotonic(), 0))
        except BaseException as interruption:
            outcome.add_done_callback(lambda done: None if done.exception() else self.slots.release(member))
            if isinstance(interruption, TimeoutError) and time.monotonic() >= deadline:
                return False
            raise
        if error is not None:
            raise error
        return True

    def _dial(self, member: Member) -> None:
        slots, began = self.slots, time.monotonic()
        try:
            housekeeping.ensure_running()
            if slots.failing_since is not None:
                time.sleep(max(slots.failed_at + REDIAL_PAUSE - time.monotonic(), 0))
            began = time.monotonic()
            self.open(member)
            self.dial_time = time.monotonic() - began
            info = member.connection.info
            slots.address = address_of(info.user, info.host, info.port, info.dbname)
            slots.dialled(member, began)
        except BaseException as error:
            try:
                slots.counters.connect_failures += 1
                # A dial that hung since before a later one succeeded is old news.
                if slots.dialled_at < began or not isinstance(error, psycopg.errors.ConnectionTimeout | Silence):
                    self.dial_failed(error)
            finally:
                slots.discard(member)
            raise

    def open(self, member: Member) -> None:
        """Put a new connection in the slot, through the creator and the connect listeners."""
        member.close()
        member.pool, member.generation = self, self.slots.generation
        connection = self.new_record(member).get_connection()
        if not isinstance(connection, psycopg.Connection):
            raise ConfigurationError("BoundedPool needs a creator that returns psycopg 3 connections")
        connection.prepare_threshold = None
        member.attach(connection)

    def new_record(self, member: Member) -> Any:
        # Private: a record made unconnected lets the slot see its socket while the listeners run.
        member.record = _ConnectionRecord(self, connect=False)
        member.record.record_info[MEMBER] = member
        return member.record

    def dial_failed(self, error: BaseException) -> None:
        self.slots.failed(dial.describe(error))

    def starving(self) -> None:
        """Called when a caller starts to wait."""

    def has_replaced(self, member: Member) -> bool:
        """Whether it is known that a stuck connection's address has come to lead to another server."""
        return False

    def may_adopt(self, member: Member) -> bool:
        """Whether another engine's idle connection is as good as a new one of this pool's."""
        return False

    def adjust(self, member: Member, params: dict[str, Any]) -> Any:
        """Complete the parameters of a dial, in place. Returning a connection replaces the dial."""
        params.setdefault("connect_timeout", max(round(self.silence_limit), 2))
        for key, value in dial.NETWORK_DEFAULTS.items():
            params.setdefault(key, value)

    # The rest is SQLAlchemy's contract for pool classes, underscore names included.

    def _do_get(self) -> ConnectionPoolEntry:
        now = time.monotonic()
        deadline = now + self.slots.limits.timeout
        if (member := self.lend(now, deadline, deadline, now)) is None:
            raise timed_out(self.slots, time.monotonic() - now)
        member.kind, member.site = "checkout", call_site(sys._getframe(4))
        return member.record  # type: ignore[no-any-return]

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        process.notice_fork()
        member = member_of(record)
        if member.pgconn.transaction_status == IDLE and record_is_sound(member):
            self.slots.release(member)
        else:
            self.slots.discard(member)

    def _invalidate(
        self, connection: PoolProxiedConnection, exception: BaseException | None = None, _checkin: bool = True
    ) -> None:
        record = getattr(connection, "_connection_record", None)
        if record is None or member_of(record).generation == self.slots.generation:
            self.slots.retire()
        if _checkin and getattr(connection, "is_valid", False):
            connection.invalidate(exception)

    def dispose(self) -> None:
        process.notice_fork()
        self.slots.retire()

    def recreate(self) -> Self:
        """A pool on the same slots, so the cap holds while the old one's loans are out."""
        return copy.copy(self)

    def size(self) -> int:
        return self.slots.limits.max_open

    def overflow(self) -> int:
        return self.slots.snapshot().open - self.size()

    def timeout(self) -> float:
        return self.slots.limits.timeout

    def checkedin(self) -> int:
        return self.slots.snapshot().idle

    def checkedout(self) -> int:
        return self.slots.snapshot().in_use

    def status(self) -> str:
        stats = self.slots.snapshot()
        return f"{self.slots}: {stats.in_use} of {stats.max_open} in use, {stats.idle} idle, {stats.waiting} waiting"


def queue_pool_cap(pool_size: int | None, max_overflow: int | None) -> int | None:
    """The cap that QueuePool's arguments set, if they set one."""
    if (pool_size is None and max_overflow is None) or pool_size == 0 or max_overflow == -1:
        return None
    return (5 if pool_size is None else pool_size) + (10 if max_overflow is None else max_overflow)


def member_of(record: ConnectionPoolEntry) -> Member:
    return record.record_info[MEMBER]  # type: ignore[index,no-any-return]


def record_is_sound(member: Member) -> bool:
    """False once the record was invalidated, detached or reconnected. The soft mark is private."""
    record: Any = member.record
    return record.dbapi_connection is member.connection and not record._soft_invalidate_time


def _connect(dialect: Dialect, record: ConnectionPoolEntry | None, args: Any, params: dict[str, Any]) -> Any:
    member = record and (record.record_info or {}).get(MEMBER)
    return member.pool.adjust(member, params) if member else None
