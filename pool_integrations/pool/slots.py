"""The cap, the queue and the idle list of one pool.

Only `discard` and what calls it do I/O, and never under the lock. The garbage collector may give a
connection back on a thread that holds the lock, so the lock is re-entrant, and a nested call only
ever adds capacity.
"""

import bisect
import copy
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import process
from ..config import Limits
from .member import Member
from .stats import WAIT_BUCKETS, Counters, PoolStats, tally, tally_site
from .waiters import Waiter, Waiters

if TYPE_CHECKING:
    from .bounded import BoundedPool

logger = logging.getLogger("pool_integrations")

# The system's generator is not copied by a fork or a snapshot, so expiries stay spread.
_jitter = random.SystemRandom()

FORGET_OUTAGE_AFTER = 65.0
"""Seconds without a failed dial. Longer than the usual gap between health checks."""

Preference = Callable[[Member], bool]


class Slots:
    def __init__(self, limits: Limits, database: str, name: str, role: str) -> None:
        self.limits = limits
        self.database, self.name, self.role = database, name, role
        self.address = ""
        self.engines = 0
        self.generation = 0
        self.members: set[Member] = set()
        process.register_after_fork(self)

    def after_fork(self) -> None:
        for member in self.members:
            member.abandon()
        self.members = set()
        self.idle: list[Member] = []
        self.counters = Counters()
        self.lag: float | None = None
        self.worked_at = self.dialled_at = 0.0
        self.failing_since: float | None = None
        """While set, only one caller at a time gets a slot to dial."""
        self.failed_at = 0.0
        self.last_failure: str | None = None
        self._waiters = Waiters()
        self._serving = False
        self._lock = threading.RLock()

    def acquire(
        self, pool: "BoundedPool", now: float, until: float, since: float, away: float, prefer: Preference | None
    ) -> Member | None:
        """An idle member or an empty slot, or None at `until`. `since` and `away` give the caller its place."""
        with self._lock:
            if not self._waiters and (member := self._take(pool, prefer)) is not None:
                return member
            if until <= now:
                return None
            self.counters.wait_count += 1
            self._waiters.join(waiter := Waiter(pool), now, since, away)
            self._serve()
        try:
            pool.starving()
            waiter.wake.acquire(timeout=until - now)
        except BaseException:
            if (member := self._stop_waiting(waiter, now)) is not None:
                self.release(member) if member.connected else self.discard(member)
            raise
        return self._stop_waiting(waiter, now)

    def _stop_waiting(self, waiter: Waiter, began: float) -> Member | None:
        waiter.awake.release()
        waited = time.monotonic() - began
        with self._lock:
            if waiter.member is None:
                self._waiters.leave(waiter)
            self.counters.wait_duration += waited
            self.counters.wait_buckets[bisect.bisect_left(WAIT_BUCKETS, waited)] += 1
        return waiter.member

    def _take(self, pool: "BoundedPool", prefer: Preference | None = None) -> Member | None:
        idle = self.idle
        if idle:
            newest = idle[-1]
            if newest.pool is pool and (prefer is None or prefer(newest)):
                return idle.pop()
            own = [member for member in reversed(idle) if member.pool is pool]
            fit = [*filter(prefer, own), *own] or [member for member in idle if pool.may_adopt(member)]
            if fit:
                idle.remove(fit[0])
                return fit[0]
        if self.failing_since is not None and any(member.is_probe for member in list(self.members)):
            return None
        if len(self.members) < self.limits.max_open:
            self.members.add(member := Member(pool, self.generation))
            member.is_probe = self.failing_since is not None
            return member
        # Another engine's connection: the caller closes it and dials in its slot.
        return idle.pop(0) if idle else None

    def _serve(self) -> None:
        while self._waiters and not self._serving and (self.idle or len(self.members) < self.limits.max_open):
            self._serving = True
            try:
                waiter = self._waiters.first()
                member = self._take(waiter.pool)
                free = len(self.idle) - len(self.members)
                if member is not None:
                    self._waiters.leave(waiter)
                    waiter.serve(member)
            finally:
                self._serving = False
            if member is None and free == len(self.idle) - len(self.members):
                return

    def release(self, member: Member, *, last_choice: bool = False) -> None:
        """Take back a member whose connection is fit for the next borrower."""
        now = time.monotonic()
        with self._lock:
            if member not in self.members:
                return
            self._end_loan(member, now)
            limits = self.limits
            if member.generation != self.generation or len(self.members) > limits.max_open:
                pass
            elif now >= member.expires_at:
                self.counters.max_lifetime_closed += 1
            elif not self._waiters and limits.max_idle is not None and len(self.idle) >= limits.max_idle:
                self.worked_at = now
                self.counters.max_idle_closed += 1
            else:
                self.worked_at = member.idle_since = now
                self.idle.insert(0, member) if last_choice else self.idle.append(member)
                if self._waiters:
                    self._serve()
                return
        self.discard(member)

    def discard(self, member: Member) -> None:
        try:
            if member in self.members:
                member.close(server_is_there=self.failing_since is None)
        finally:
            with self._lock:
                self._end_loan(member, time.monotonic())
                self.members.discard(member)
                self._serve()

    def _end_loan(self, member: Member, now: float) -> None:
        if member.lent_at:
            counters, used = self.counters, now - member.lent_at
            counters.loans += 1
            counters.use_duration += used
            if (kind := member.kind) != "statement":
                tally(counters.held_loans, kind)
                counters.held_duration[kind] = counters.held_duration.get(kind, 0.0) + used
                member.kind = "statement"
            member.lent_at, member.site, member.leaked = 0.0, None, False

    def is_due(self, member: Member, now: float) -> bool:
        """Whether a member taken off the idle list must be closed. Counts the reason."""
        if now >= member.expires_at:
            self.counters.max_lifetime_closed += 1
        elif 0 < self.limits.max_idle_time <= now - member.idle_since:
            self.counters.max_idle_time_closed += 1
        else:
            return member.generation != self.generation
        return True

    def dialled(self, member: Member, began: float) -> None:
        lifetime = self.limits.max_lifetime * _jitter.uniform(0.9, 1.0)
        with self._lock:
            self.worked_at = self.dialled_at = member.idle_since = time.monotonic()
            member.is_probe = False
            if lifetime:
                member.expires_at = min(member.expires_at, began + lifetime)
            self.counters.connects += 1
            self.counters.connect_duration += member.idle_since - began
            self.recovered()

    def recovered(self) -> None:
        with self._lock:
            self.failing_since = None
            self._serve()

    def failed(self, reason: str) -> None:
        """Note that the server cannot be reached. The next successful dial ends it."""
        now = time.monotonic()
        if self.failing_since is None or now - self.failed_at > FORGET_OUTAGE_AFTER:
            self.failing_since = now
        self.last_failure, self.failed_at = reason, now

    def down_for(self, now: float) -> float | None:
        """The outage's age. A server that refuses new connections but serves the open ones is not out."""
        since = self.failing_since
        return None if since is None or now - self.failed_at > FORGET_OUTAGE_AFTER else now - max(since, self.worked_at)

    def retire(self) -> None:
        """Close every connection: the idle ones now, those on loan when they come back."""
        with self._lock:
            self.generation += 1
        self.close_idle()

    def close_idle(self) -> None:
        while True:
            now = time.monotonic()
            with self._lock:
                due = next((member for member in self.idle if self.is_due(member, now)), None)
                if due is None:
                    return
                self.idle.remove(due)
            self.discard(due)

    def report_leaks(self) -> None:
        now = time.monotonic()
        for member in self.on_loan():
            if not member.leaked and 0 < member.lent_at < now - self.limits.leak_after:
                member.leaked, holder = True, member.holder(now)
                self.counters.leaks += 1
                tally_site(self.counters.leak_sites, holder.site)
                message = "%s: a connection has been held for %.0f s (%s) by %s"
                logger.warning(message, self, holder.seconds, holder.kind, holder.site)

    def on_loan(self) -> list[Member]:
        with self._lock:
            return sorted((member for member in list(self.members) if member.lent_at), key=lambda m: m.lent_at)

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    @property
    def is_full(self) -> bool:
        return bool(self._waiters) or len(self.members) - len(self.idle) >= self.limits.max_open

    def snapshot(self) -> PoolStats:
        with self._lock:
            now = time.monotonic()
            size, idle, waiting = len(self.members), len(self.idle), len(self._waiters)
            oldest = tuple(member.holder(now) for member in self.on_loan()[:5])
            counters = {key: copy.copy(value) for key, value in vars(self.counters).items()}
        return PoolStats(
            **counters,
            database=self.database,
            name=self.name,
            role=self.role,
            max_open=self.limits.max_open,
            max_idle=self.limits.idle_cap,
            open=size,
            in_use=size - idle,
            idle=idle,
            waiting=waiting,
            holders=oldest,
            lag=self.lag,
            down_for=self.down_for(now),
            last_failure=self.last_failure,
            address=self.address,
            engines=self.engines,
        )

    def __str__(self) -> str:
        return f"{self.role} pool {self.name!r} of database {self.database!r}"
