"""A lease: one checked-out connection, from the wait for it until its release.

It belongs to its unit of work from before it has a slot, so the unit's end reclaims what an exception has stranded.
"""

import contextlib
import enum
import sys
import threading
import time
import weakref

import psycopg

from ..cluster.database import Database
from ..cluster.endpoint import Endpoint
from ..context.unit import Caller, DatabaseState, UnitOfWork, thread_unit, untracked_writes
from ..pg.connection import IDLE, IN_TRANSACTION, UNKNOWN, PgConnection
from ..pool import BoundedPool
from ..pool.callsite import call_site
from ..pool.slot import Slot
from ..pool.stats import HoldReason
from ..sql.classify import StatementInfo
from ..sql.effects import Effect
from ..sql.tokens import Name
from ..upstream.sqlalchemy import detach_record
from .execution import StatementCursor

MAX_POSTPONED = 1_000
"""Distinct statements of one transaction that may wait for its end to be looked up. More than that pins."""


class Loss(enum.Enum):
    """What went with a connection that its user still relied on."""

    TRANSACTION = enum.auto()
    SESSION = enum.auto()
    EXPIRED_SESSION = enum.auto()
    """Its unit of work has ended."""


class Lease:
    slot: Slot | None = None
    connection: PgConnection
    """The slot's, from `check_out` on. Use it only while there is a slot."""
    loss: Loss | None = None
    is_pinned = is_checkout = uses_driver = False
    may_be_busy = False
    """Its user talks to the driver directly, so a reply that is still due shows no fault."""
    is_retained = False
    """Pinned, and kept by its unit while no logical connection has it."""
    _is_checked_out = _is_beyond_reset = _may_hold_lock = _changes_schema = False
    _uncommitted: DatabaseState | None = None
    _postponed: dict[frozenset[Name], object] | None = None
    _cursors: "weakref.WeakSet[StatementCursor] | None" = None
    _thread: UnitOfWork | None = None
    _retained_at = 0.0
    _held_cursors = 0

    def __init__(
        self,
        database: Database,
        endpoint: Endpoint,
        pool: BoundedPool,
        caller: Caller,
        owner: UnitOfWork | None,
        lock: threading.RLock,
    ) -> None:
        self.database, self.endpoint, self.pool = database, endpoint, pool
        self.unit, self._state, self._ends_with_thread = caller.unit, caller.state, owner is not None
        if owner is not None and caller.unit.is_thread and not owner.ended:  # A helper that shares its connection.
            self.unit = owner
        self._lock = lock
        """Its logical connection's, which keeps other threads out."""
        self.in_use = threading.Lock()
        """Keeps this thread out too: a listener or the garbage collector may run in the middle of a statement."""
        self.unit.resources.add(self)

    @property
    def status(self) -> int:
        return UNKNOWN if self.slot is None or self.slot.connection is None else self.slot.connection.status

    @property
    def has_cursors(self) -> bool:
        return bool(self._cursors)

    @property
    def has_uncommitted_write(self) -> bool:
        return self._uncommitted is not None

    @property
    def hold_reason(self) -> HoldReason | None:
        if self.slot is None:
            return None
        if self.is_pinned and not self.unit.ended:
            return HoldReason.PIN
        if self.status != IDLE:
            return HoldReason.TRANSACTION
        if self.is_checkout:
            return HoldReason.CHECKOUT
        return HoldReason.CURSOR if self._cursors and not self.unit.ended else None

    def check_out(self, connection: PgConnection) -> bool:
        """Once it has a connection. False if a listener has refused that."""
        self.connection, slot = connection, self.slot
        is_new_user = connection.hand_to(self._state.user)
        if slot is None or (hooks := self.database.spec.factory.hooks) is None:
            return True
        self._is_checked_out = True
        return hooks.checkout(self.pool, slot, is_new_user)

    # What its statements do to it.

    def pin(self, reason: str, label: str | None = None) -> None:
        """`label` is counted in place of the reason."""
        self._may_hold_lock = self._may_hold_lock or reason != "set"
        if reason == "driver":  # Handlers, adapters and references to it would all outlive a reset.
            self.uses_driver = self.may_be_busy = self._is_beyond_reset = True
        if not self.is_pinned and self.slot is not None:
            self.is_pinned = True
            self.slot.site = site = call_site(sys._getframe(1))
            self.pool.counters.count_pin(label or reason, site)

    def note_statement(
        self, statement: StatementInfo, effect: Effect | None, query: object, caller: Caller, label: str | None
    ) -> None:
        """Before it is sent. With no `effect`, the catalog is asked once the transaction is over."""
        if statement.pin:
            self.pin(statement.pin, label)
            self._is_beyond_reset |= statement.outlives_reset
            self._changes_schema |= statement.changes_schema
        if effect is None:
            postponed = self._postponed = self._postponed or {}
            postponed[statement.names] = query if postponed.get(statement.names, query) == query else None
            if len(postponed) > MAX_POSTPONED:
                postponed.clear()
                self._note_effect(Effect.UNKNOWN, is_write=False, label=label)
        elif effect >= Effect.NAMED_STATE:
            self._note_effect(effect, statement.writes, label)
        if statement.writes or (effect is not None and effect >= Effect.WRITE):
            self._uncommitted = caller.state
            self._note_last_write(caller.state)
            if self.database.reads_sequences and caller.unit.is_request:
                self.pin("function", label)

    def _note_effect(self, effect: Effect, is_write: bool, label: str | None = None) -> None:
        if effect >= Effect.NAMED_STATE:
            self.pin("unknown" if effect is Effect.UNKNOWN else "trigger" if is_write else "function", label)
            self._is_beyond_reset |= effect is Effect.BEYOND_RESET

    def _note_last_write(self, state: DatabaseState) -> None:
        """The unit's other sessions now hold old values for currval(), so it meets them again only after a reset."""
        if state.last_written is not self.connection:
            if state.last_written is not None:
                state.end_session()
            state.last_written = self.connection
        self.connection.note_write(state.user)

    def has_own_sequences(self, state: DatabaseState) -> bool:
        """Behind a proxy, where there is no reset."""
        return self.connection.last_writer is state.user or self.is_pinned or bool(self._postponed)

    def note_write(self, state: DatabaseState) -> None:
        state.wrote = self.unit.wrote = True
        state.writer_at = time.monotonic()
        if self.database.replicas is not None and self.database.options.consistency == "session":
            state.has_unrecorded_write = not self.database.replicas.is_off
            if state.has_unrecorded_write and self.unit.is_background:
                untracked_writes.wrote_at = state.writer_at

    def forget_write(self) -> None:
        self._uncommitted = None

    def _end_transaction(self) -> None:
        if self._uncommitted is not None:
            self.note_write(self._uncommitted)
            self._uncommitted = None
        if self._cursors:
            self._drop_cursors(held_too=False)
        if self._changes_schema:
            self.endpoint.catalog.forget()
            self._changes_schema = False
        if self._postponed:
            self._look_up(self._postponed)
            self._postponed = None

    def _look_up(self, postponed: dict[frozenset[Name], object]) -> None:
        catalog, connection = self.endpoint.catalog, self.connection
        # The transaction is over, so a lost connection is no failure of the user's.
        with contextlib.suppress(psycopg.Error):
            catalog.look_up(frozenset().union(*postponed), "", connection)  # All in as few round trips as one.
            for names, query in postponed.items():
                effect, is_write = catalog.look_up(names, query, connection), any(name.is_written for name in names)
                self._note_effect(effect, is_write)
                if effect >= Effect.WRITE and not is_write:
                    self._note_last_write(self._state)
                    self.note_write(self._state)

    # Named cursors.

    def add_cursor(self, cursor: StatementCursor) -> None:
        if self._cursors is None:
            self._cursors = weakref.WeakSet()
        self._cursors.add(cursor)
        self._held_cursors += cursor.withhold

    def close_cursor(self, cursor: StatementCursor, real: psycopg.Cursor[object]) -> None:
        if self._cursors is not None and cursor in self._cursors:
            self._cursors.discard(cursor)
            if self.status in (IDLE, IN_TRANSACTION):
                real.close()
                self._held_cursors -= cursor.withhold

    def _drop_cursors(self, *, held_too: bool) -> None:
        for cursor in list(self._cursors or ()):
            if self._cursors is not None and (held_too or not cursor.withhold):
                cursor.detach()
                self._cursors.discard(cursor)

    # Its end.

    def release_if_unused(self) -> None:
        """After anything that used the connection: keep it only while there is a reason."""
        if self.in_use.locked():
            return
        with self.in_use:
            slot = self.slot
            if (
                slot is None
                or slot.connection is None
                or (reason := self._reason_to_keep(slot, slot.connection)) is None
            ):
                self._release()
            else:
                self._hold(slot, reason)

    def _reason_to_keep(self, slot: Slot, connection: PgConnection) -> HoldReason | None:
        """Also notes what its user loses if it is not kept."""
        is_idle = connection.pgconn.transaction_status == IDLE
        if not is_idle and self.endpoint.role == "reader":
            with contextlib.suppress(psycopg.Error):  # That of a failed guard, or of a custom cursor.
                connection.roll_back(self.pool.limits.timeout)
        has_work = self._uncommitted or self._cursors or self._changes_schema or self._postponed
        if is_idle and has_work and connection.status == IDLE:
            self._end_transaction()
        if is_idle and not (self.is_pinned or self.is_checkout or self._cursors):
            return None
        if connection.status != UNKNOWN or (self.may_be_busy and not connection.driver.closed):
            if (reason := self.hold_reason) is None and self.is_pinned:
                self.loss = Loss.EXPIRED_SESSION
            return reason
        had_transaction = slot.hold_reason is HoldReason.TRANSACTION or not connection.driver.autocommit
        if self.is_pinned:
            self.loss = Loss.SESSION
        elif had_transaction and not is_idle and self.endpoint.role == "writer":
            self.loss = Loss.TRANSACTION
        return None

    def _hold(self, slot: Slot, reason: HoldReason) -> None:
        if slot.hold_reason is not reason:
            if self._thread is None and self._ends_with_thread:
                self._thread = thread_unit()
                self._thread.resources.add(self)
            if not isinstance(slot.site, str):
                slot.site = call_site(sys._getframe(1))
            slot.hold_reason = reason

    def release(self) -> None:
        """Give the connection back now, undoing an open transaction."""
        if self.status not in (IDLE, UNKNOWN):
            self._uncommitted = None
        self._release()

    def discard(self) -> None:
        """Close a connection on which nothing has been done that counts."""
        self._uncommitted, self._is_beyond_reset = None, True
        self._release()

    def _release(self) -> None:
        pool = self.pool
        try:
            if self._uncommitted is not None:  # Its outcome is unknown.
                self.note_write(self._uncommitted)
                self._uncommitted = None
            if self._cursors:
                self._drop_cursors(held_too=True)
            if (slot := self.slot) is not None:
                self.unit.active_at = time.monotonic()
                pool.release(self) if slot.connection and self._clean(slot, slot.connection) else pool.discard(self)
        except BaseException as error:
            pool.withdraw(self)
            pool.discard(self)
            if not isinstance(error, psycopg.Error):
                raise
        self.unit.resources.discard(self)
        if self._thread is not None:
            self._thread.resources.discard(self)

    def _clean(self, slot: Slot, connection: PgConnection) -> bool:
        """False if the connection must be closed."""
        if self._is_checked_out or connection.pgconn.transaction_status != IDLE:
            self._check_in(slot, connection)
        if self._is_beyond_reset or self._postponed or connection.is_beyond_reset:
            return False
        if connection.needs_role_check and self.database.primary.is_demoted(slot, connection, self.pool):
            return False
        if not connection.can_reset:
            return self.database.options.proxy and not (self.is_pinned or self._held_cursors)
        if self.is_pinned or self._held_cursors:
            connection.forget_user()
            if self._may_hold_lock and slot.is_reusable:  # Others may be waiting for that lock.
                connection.send_reset()
        return True

    def _check_in(self, slot: Slot, connection: PgConnection) -> None:
        if connection.pgconn.transaction_status != IDLE:
            connection.roll_back(self.pool.limits.timeout)
        if self._is_checked_out and (hooks := self.database.spec.factory.hooks) is not None:
            self._is_checked_out = False
            hooks.checkin(slot)
            if connection.pgconn.transaction_status != IDLE:
                connection.roll_back(self.pool.limits.timeout)

    def detach(self) -> None:
        """Give the connection away for good, and free its slot."""
        if (slot := self.slot) is not None and (record := slot.record) is not None:
            driver = slot.driver
            detach_record(record)
            self._is_checked_out = False
            self._release()
            self.pool.dispatch.detach(driver, record)

    # Between logical connections.

    def retain(self) -> None:
        """Its logical connection is closing. The unit keeps a pinned connection for its next one."""
        if (slot := self.slot) is not None and self.is_pinned and not self.unit.ended and self.status != UNKNOWN:
            if self.status != IDLE:
                self._uncommitted = None
            with contextlib.suppress(psycopg.Error):
                self._check_in(slot, self.connection)
                if slot.is_reusable:
                    self._end_transaction()
                    self.is_checkout, self.is_retained = False, True
                    self._retained_at = time.monotonic()
                    self._drop_cursors(held_too=True)
                    self._hold(slot, HoldReason.PIN)
                    return self.reclaim(self.pool.has_waiters())
        self.release()

    def resume(self, lock: threading.RLock) -> bool:
        """Atomic, as several threads may serve one request."""
        with self._lock:
            if not self.is_retained or (slot := self.slot) is None:
                return False
            # A dead pin must show as an error, unless background work has long stopped using it.
            now = time.monotonic()
            is_stale = self.unit.is_background and now - self._retained_at > self.pool.limits.leak_after
            if slot.is_inherited or (is_stale and not self.pool.is_alive(slot, now + self.pool.silence_limit)):
                self.discard()
                return False
            self.is_retained, self._lock = False, lock
            return True

    # What others may ask of it, from any thread.

    def unit_ended(self, unit: UnitOfWork) -> None:
        """A transaction may outlive its request, in a task that it started. On Django, not its thread too."""
        self._unless_in_use(is_final=self._ends_with_thread and unit.is_thread and self.unit.ended)

    def reclaim(self, is_needed: bool) -> None:
        # A thread or an app context may never end, and a stock pool promises it nothing once it has checked in.
        must_yield = is_needed and self.is_retained and self.unit.is_background
        is_stranded = not is_needed and (slot := self.slot) is not None and slot.hold_reason is HoldReason.STATEMENT
        if must_yield or is_stranded or self.unit.ended:
            self._unless_in_use(must_yield=must_yield)

    def _unless_in_use(self, *, is_final: bool = False, must_yield: bool = False) -> None:
        lock, is_held = self._lock, False
        try:
            if (is_held := lock.acquire(blocking=False)) and lock is self._lock and not self.in_use.locked():
                if is_final or (must_yield and self.is_retained):
                    self.loss = Loss.EXPIRED_SESSION if self.status == IDLE else Loss.SESSION
                    self.release()
                else:
                    self.release_if_unused()
        finally:
            if is_held:
                lock.release()
