"""The cap and the queue.

Every slot has an owner or is idle, and there is no second list that could disagree. A slot changes hands in one
assignment, within which Python runs no signal handler, so an exception cannot leave it between two owners.

No I/O is done under the lock. It is re-entrant, as the garbage collector may release a slot at any moment.
"""

import contextlib
import copy
import logging
import math
import random
import threading
import time
from collections.abc import Callable

import psycopg

from .. import process
from ..config import Limits
from ..pg import network
from .outage import OutageState
from .silence import SilenceWatch
from .slot import Job, Loan, Owner, Preference, Slot, Source
from .stats import Counters, HoldReason, PoolLabels, PoolStats
from .waiters import Priority, Waiter, Waiters

logger = logging.getLogger("pool_integrations")

CLOSE_WAIT = 0.1
"""For how long a caller waits for a session's end. The slot stays taken for longer, if need be."""
RESET_IDLE_AFTER = 0.25

# The system's generator is not copied by a fork or a snapshot, so expiries stay spread.
_jitter = random.SystemRandom()


class Pool:
    def __init__(self, limits: Limits, labels: PoolLabels, clock: Callable[[], float] = time.monotonic) -> None:
        """`clock` gives the ages of connections and loans. Waits always take real time."""
        self.limits, self.labels, self.clock = limits, labels, clock
        self._generation, self._gone_generation = 0, -1
        self.counters, self.outage = Counters(), OutageState()
        self._slots: list[Slot] = []
        process.register_after_fork(self)

    def after_fork(self) -> None:
        for slot in self._slots:
            slot.is_inherited = True
            if (driver := slot.driver) is not None:
                network.disown(driver)
                if slot.connection is not None:
                    slot.connection.pgconn = driver.pgconn
        self._slots = []
        self._newest: Slot | None = None
        self._waiters = Waiters()
        self._silence = SilenceWatch()
        self._lock = threading.RLock()
        self.labels.lag = None
        # In place, as others refer to them.
        vars(self.counters).update(vars(Counters()))
        vars(self.outage).update(vars(OutageState()))

    # Taking a slot.

    def take(
        self, owner: Owner, source: Source, now: float, until: float, priority: Priority, prefer: Preference | None
    ) -> Slot | None:
        """An idle or an empty slot, or None at `until`."""
        with self._lock:
            if not self._waiters and (slot := self._find(source, prefer)) is not None and slot.owner is None:
                slot.owner, owner.slot = owner, slot
                return slot
            if until <= now:
                return None
            self.counters.wait_count += 1
            self._waiters.join(waiter := Waiter(owner, source), now, priority)
            if self._newest is not None and self._newest.owner is None:  # The collector has just released it.
                self._serve()
        for slot in self._slots:
            if slot.hold_reason is HoldReason.PIN and owner.slot is None and (other := slot.owner) is not None:
                other.reclaim(True)
        waiter.wait(until - now)
        with self._lock:
            if owner.slot is None:
                self._waiters.leave(waiter)
            self.counters.count_wait(time.monotonic() - now)
        return owner.slot

    def withdraw(self, owner: Owner) -> None:
        """After an exception in `take` or `release`: leave the queue, and finish any hand-over."""
        with self._lock:
            self._waiters.withdraw(owner)
            self._serve()

    def _find(self, source: Source, prefer: Preference | None) -> Slot | None:
        slot = self._newest
        if slot is not None and slot.owner is None and slot.source is source and (prefer is None or prefer(slot)):
            return slot
        idle = [slot for slot in self._slots if slot.owner is None]
        if own := [slot for slot in idle if slot.source is source and slot.connection is not None]:
            return max(own, key=lambda slot: (prefer is not None and prefer(slot), slot.idle_since))
        is_failing = self.outage.failing_since is not None
        if is_failing and any(slot.is_probe and slot.owner for slot in self._slots):
            return None
        if len(self._slots) < self.limits.max_open:
            self._slots.append(slot := Slot(source, self._generation, is_failing))
            return slot
        # Another engine's connection: the caller closes it and connects in its slot.
        return min(idle, key=lambda slot: slot.idle_since, default=None)

    def _serve(self, *, only_one: bool = False) -> None:
        while self._waiters:
            waiter = self._waiters.first()
            if (owner := waiter.owner).slot is None:
                if (slot := self._find(waiter.source, None)) is None:
                    return
                if slot.owner is not None or owner.slot is not None:
                    continue
                slot.owner, owner.slot = owner, slot
            waiter.wake()
            self._waiters.leave(waiter)
            if only_one:
                return

    def transfer(self, old: Owner, new: Owner) -> None:
        with self._lock:
            if (slot := old.slot) is not None:
                slot.owner, old.slot, new.slot = new, None, slot

    # Connecting in a slot.

    def empty(self, slot: Slot, source: Source) -> None:
        """Make room for a new connection. It waits for the old one's end."""
        self._close(slot)
        slot.connection = None
        slot.source, slot.generation, slot.expires_at = source, self._generation, math.inf

    def connected(self, slot: Slot, seconds: float) -> None:
        lifetime = self.limits.max_lifetime * _jitter.uniform(0.9, 1.0)
        with self._lock:
            slot.idle_since, slot.is_probe = self.clock(), False
            if lifetime:
                self.expire_in(slot, lifetime - seconds)
            self.counters.connects += 1
            self.counters.connect_duration += seconds
            self.outage.connected()
            self.recovered()

    def recovered(self) -> None:
        with self._lock:
            self.outage.recovered()
            self._serve()

    def expire_in(self, slot: Slot, seconds: float) -> None:
        slot.expires_at = min(slot.expires_at, self.clock() + seconds)

    # Giving a slot back.

    def release(self, owner: Owner) -> None:
        """Its connection is closed unless it is fit for the next caller. Safe to repeat."""
        if (slot := owner.slot) is None:
            return
        if slot.is_reusable:
            with self._lock:
                if owner.slot is not slot:
                    return
                now, max_idle = self.clock(), self.limits.max_idle
                if slot.lent_at:
                    self._end_loan(slot, now)
                    self.outage.worked_at, slot.idle_since = time.monotonic(), now
                if slot.generation != self._generation or len(self._slots) > self.limits.max_open:
                    pass
                elif now >= slot.expires_at:
                    self.counters.max_lifetime_closed += 1
                elif max_idle is not None and not self._waiters and self._count_idle() >= max_idle:
                    self.counters.max_idle_closed += 1
                else:
                    slot.owner, owner.slot = None, None
                    if slot.idle_since == now:
                        self._newest = slot
                    if self._waiters:
                        self._serve(only_one=True)
                    return
        self.discard(owner)

    def discard(self, owner: Owner) -> None:
        """Close its connection. The slot is free once the server has ended the session."""
        if (slot := owner.slot) is None:
            return
        job = Job(lambda _: self._close(slot), self._remove)
        with job.awaited:
            with self._lock:
                self._end_loan(slot, self.clock())
                self.transfer(owner, job)
                slot.is_probe = False
            if job.slot is not None and slot.record is not None and slot.record.dbapi_connection is not None:
                job.start()
                job.wait(CLOSE_WAIT)
            else:
                job.is_done = True
        job.reclaim()

    def _close(self, slot: Slot) -> None:
        slot.close(lambda: slot.generation <= self._gone_generation)

    def _remove(self, owner: Owner) -> None:
        with self._lock:
            if (slot := owner.slot) is not None:
                if slot in self._slots:
                    self._slots.remove(slot)
                owner.slot = None
            self._serve()

    def _end_loan(self, slot: Slot, now: float) -> None:
        if slot.lent_at:
            self.counters.count_loan(now - slot.lent_at, slot.hold_reason)
            slot.lent_at, slot.hold_reason, slot.site, slot.is_leak = 0.0, HoldReason.STATEMENT, None, False

    # Closing by age and by generation.

    def is_current(self, slot: Slot) -> bool:
        """Whether it has connected since the pool was last invalidated."""
        return slot.generation == self._generation and not slot.is_inherited

    def is_due(self, slot: Slot, now: float) -> bool:
        """Whether a connection that was idle must be closed. Counts the reason."""
        if now >= slot.expires_at:
            self.counters.max_lifetime_closed += 1
        elif 0 < self.limits.max_idle_time <= now - slot.idle_since:
            self.counters.max_idle_time_closed += 1
        else:
            return slot.generation != self._generation
        return True

    def invalidate(self, *, is_server_gone: bool = False, keep: Slot | None = None) -> None:
        """Have every connection closed when it comes back. `close_idle` closes the rest."""
        with self._lock:
            if is_server_gone:
                self._gone_generation = self._generation
            self._generation += 1
            if keep in self._slots:
                keep.generation = self._generation

    def close_idle(self) -> None:
        now = self.clock()
        self._for_idle(lambda slot: slot.connection is None or self.is_due(slot, now), self.discard)

    def _for_idle(self, is_wanted: Preference, action: Callable[[Owner], None]) -> None:
        for slot in self.slots():
            if slot.owner is None:
                loan = Loan(self.release)
                with loan.in_use:
                    with self._lock:
                        if slot.owner is None and is_wanted(slot):
                            slot.owner, loan.slot = loan, slot
                    action(loan)
                loan.reclaim()

    def tend(self) -> None:
        """The reaper's round."""
        now = self.clock()
        for slot in self.slots():
            if (owner := slot.owner) is not None:
                owner.reclaim(False)
            if not slot.is_leak and 0 < slot.lent_at < now - self.limits.leak_after:
                slot.is_leak, holder = True, slot.holder(now)
                self.counters.count_leak(holder.site)
                message = "%s: a connection has been held for %.0f s (%s) by %s"
                logger.warning(message, self.labels, holder.seconds, holder.kind, holder.site)
        with self._lock:
            self._serve()
        self.close_idle()
        self._for_idle(
            lambda slot: now - slot.idle_since > RESET_IDLE_AFTER and _has_abandoned_state(slot), _send_reset
        )
        self._silence.watch(self.slots(), self.clock)

    # Reporting.

    def slots(self) -> list[Slot]:
        """A copy, to look at."""
        return self._slots.copy()

    def _count_idle(self) -> int:
        return sum(slot.owner is None for slot in self._slots)

    def has_idle(self) -> bool:
        return self._count_idle() > 0

    def has_waiters(self) -> bool:
        return bool(self._waiters)

    def is_full(self) -> bool:
        return bool(self._waiters) or len(self._slots) - self._count_idle() >= self.limits.max_open

    def snapshot(self) -> PoolStats:
        with self._lock:
            now, size, idle, waiting = self.clock(), len(self._slots), self._count_idle(), len(self._waiters)
            on_loan = sorted((slot for slot in self._slots if slot.lent_at), key=lambda slot: slot.lent_at)
            oldest = tuple(slot.holder(now) for slot in on_loan[:5])
            counters = {key: copy.copy(value) for key, value in vars(self.counters).items()}
        return PoolStats(
            **counters,
            **vars(self.labels),
            max_open=self.limits.max_open,
            max_idle=self.limits.idle_cap,
            open=size,
            in_use=size - idle,
            idle=idle,
            waiting=waiting,
            holders=oldest,
            down_for=self.outage.down_for(),
            last_failure=self.outage.last_failure,
        )


def _has_abandoned_state(slot: Slot) -> bool:
    return slot.connection is not None and slot.connection.has_abandoned_state


def _send_reset(owner: Owner) -> None:
    """Or a lock that nobody knew of would stay for as long as the connection is idle."""
    if owner.slot is not None and owner.slot.connection is not None:
        with contextlib.suppress(psycopg.Error):
            owner.slot.connection.send_reset()
