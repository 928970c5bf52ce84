"""What a logical connection holds between statements, and when it lets go."""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.adapt import AdaptersMap

from .. import process
from ..pool.member import ACTIVE, FAILED_TRANSACTION, IDLE, IN_TRANSACTION, Member
from ..pool.sites import call_site
from ..pool.stats import tally, tally_site
from . import parking
from .cursor import LogicalServerCursor
from .route_pool import pool_of
from .session import Modes
from .units import Unit, Visit, current_unit, scope, strays, thread_unit

if TYPE_CHECKING:
    from .database import Database

CHECKOUT_ATTEMPTS = 3


class Loans:
    member: Member | None = None
    """The writer connection that is held."""
    side: Member | None = None
    """The reader connection that a named cursor holds."""
    holds_checkout = False
    parks_pins = False
    """Whether a pin passes to the unit on close, for its next logical connection."""
    pin_reason: str | None = None
    """Counted in place of a pin's own reason."""
    is_closed = is_lost = False
    expired_with: Unit | None = None
    """The unit whose end took this connection's session state away."""
    _unit: Unit
    _visit: Visit
    _watched_by: tuple[Unit, ...] = ()
    _uncommitted: Visit | None = None
    _named: "weakref.WeakKeyDictionary[LogicalServerCursor, Member] | None" = None

    def __init__(self, database: "Database", autocommit: bool, modes: Modes, adapters: AdaptersMap | None) -> None:
        self.database = database
        self._autocommit, self._modes, self._adapters = autocommit, modes, adapters
        self._lock = threading.RLock()

    @property
    def is_pinned(self) -> bool:
        return self.member is not None and self.member.session.pinned

    def check_open(self) -> None:
        if self.is_lost or self.is_closed:
            ended = " with the request or task that had set its session state" if self.expired_with else ""
            raise psycopg.OperationalError(
                "the connection is lost" if self.is_lost else f"the connection is closed{ended}"
            )

    def borrow_now(self) -> Member:
        unit = current_unit()
        return self.borrow(unit, unit.visit(self.database.name), scope.get().pool, time.monotonic())

    def borrow(self, unit: Unit, visit: Visit, pool_name: str, began: float) -> Member:
        writer = self.database.writer
        pool = writer.pools.get(pool_name) or writer.pool(pool_name)
        for _ in range(CHECKOUT_ATTEMPTS):
            member = (visit.parked and parking.unpark(visit, pool)) or writer.borrow(pool, unit, began)
            if self.check_out(member):
                break
        else:
            raise psycopg.OperationalError("a checkout listener refused every connection")
        self.member, self._unit, self._visit = member, unit, visit
        if self.database.options.lease == "request":
            self.note_pin(member, "lease")
        return member

    def check_out(self, member: Member) -> bool:
        """Give the physical connection this one's settings. The private names skip psycopg's lock."""
        driver = member.connection
        driver._autocommit = self._autocommit
        if self._adapters is not None:
            driver._adapters = self._adapters
        if member.session.modes != self._modes:
            driver.isolation_level, driver.read_only, driver.deferrable = member.session.modes = self._modes
        return self.database.origin.dispatch is None or pool_of(member).announce(member)

    def note_pin(self, member: Member, reason: str) -> None:
        if not member.session.pinned:
            member.session.pinned = True
            member.site = site = call_site(sys._getframe(1))
            counters, reason = member.pool.slots.counters, self.pin_reason or reason
            tally(counters.pins, reason)
            tally_site(counters.pin_sites, f"{reason} at {site}")

    def note_write(self, visit: Visit) -> None:
        visit.wrote = True
        if self.database.reader is not None and self.database.options.consistency == "session":
            visit.needs_cookie = not self.database.reader.is_off
            if visit.needs_cookie and self._unit.is_command:
                strays.wrote_at = time.monotonic()

    def pin(self, reason: str) -> psycopg.Connection[Any]:
        """The driver's connection, for use that we cannot watch."""
        with self._lock:
            process.notice_fork()
            self.check_open()
            member, visit = self.member or self.borrow_now(), current_unit().visit(self.database.name)
            self.note_pin(member, reason)
            if reason == "driver":
                # Handlers, adapters and references to it would all outlive a reset.
                member.session.reset = None
            visit.writer_at = time.monotonic()
            self.note_write(visit)
            self._keep(member, "pin")
            return member.connection

    @contextlib.contextmanager
    def any_driver(self) -> Iterator[psycopg.Connection[Any]]:
        """A connection for quoting values, which sends nothing."""
        with self._lock:
            self.check_open()
            if (held := self.member or self.side) is not None:
                yield held.connection
                return
            try:
                yield self.borrow_now().connection
            finally:
                self.settle()

    def settle(self) -> None:
        """After anything that used the writer connection: keep it only while there is a reason."""
        if (member := self.member) is None:
            return
        status = member.pgconn.transaction_status
        if status == IDLE:
            if self._uncommitted is not None:
                self.note_write(self._uncommitted)
                self._uncommitted.writer_at, self._uncommitted = time.monotonic(), None
            if self._named:
                self._drop_named(member, held_too=False)
            if member.session.pinned:
                self._keep(member, "pin")
            elif self._named and member in self._named.values():
                self._keep(member, "cursor")
            elif self.holds_checkout:
                self._keep(member, "checkout")
            else:
                self.let_go()
        elif status in (IN_TRANSACTION, FAILED_TRANSACTION):
            self._keep(member, "pin" if member.session.pinned else "transaction")
        elif status != ACTIVE or member.session.reset is not None or not member.session.pinned:
            self.is_lost = (
                self.is_lost or member.kind not in ("statement", "write") or not self._autocommit or self.parks_pins
            )
            self.let_go()

    def _keep(self, member: Member, kind: str) -> None:
        if member.kind != kind:
            member.kind = kind
            if not isinstance(member.site, str):
                member.site = call_site(sys._getframe(1))
        if self.member is None:
            self._unit = current_unit()
        if not self._watched_by or self._watched_by[0] is not self._unit:
            self._unwatch()
            self._watched_by = self._unit, thread_unit()
            for unit in self._watched_by:
                unit.holders[id(self)] = weakref.ref(self)

    def _unwatch(self) -> None:
        for unit in self._watched_by:
            unit.holders.pop(id(self), None)
        self._watched_by = ()

    def let_go(self) -> None:
        member, self.member = self.member, None
        if member is None:
            return
        if self._watched_by and self.side is None:
            self._unwatch()
        if self._uncommitted is not None:
            self.note_write(self._uncommitted)
            self._uncommitted = None
        if self._named:
            self._drop_named(member, held_too=True)
        unit, visit, state = self._unit, self._visit, member.session
        unit.active_at = time.monotonic()
        stays = (self.parks_pins and not unit.ended) if state.pinned else (unit.keeps_writes and visit.wrote)
        if not stays or member.pgconn.transaction_status != IDLE or (state.open_cursors and not state.pinned):
            pool_of(member).take_back(member)
        else:
            parking.park(member, unit, visit)

    def track_named(self, cursor: LogicalServerCursor, member: Member) -> None:
        if self._named is None:
            self._named = weakref.WeakKeyDictionary()
        self._named[cursor] = member
        member.session.open_cursors += cursor.withhold
        self._keep(member, member.kind if member.kind != "statement" else "cursor")

    def adopt_named(self, cursor: LogicalServerCursor) -> None:
        with self._lock:
            cursor.bind(self.pin("statement"))
            assert self.member is not None
            self.track_named(cursor, self.member)

    def close_named(self, cursor: LogicalServerCursor) -> None:
        with self._lock:
            process.notice_fork()
            if not self._named or (member := self._named.pop(cursor, None)) is None:
                return cursor.forget()
            try:
                if member.connected:
                    status = member.pgconn.transaction_status
                    cursor.real.close()
                    # psycopg sends no CLOSE in a failed transaction, so then the reset must.
                    member.session.open_cursors -= cursor.withhold and status in (IDLE, IN_TRANSACTION)
            finally:
                cursor.forget()
                self.settle() if member is self.member else self.settle_side()

    def _drop_named(self, member: Member, *, held_too: bool) -> None:
        for cursor, owner in list((self._named or {}).items()):
            if owner is member and (held_too or not cursor.withhold):
                assert self._named is not None
                del self._named[cursor]
                cursor.forget()

    def settle_side(self, *, close_cursors: bool = False) -> None:
        if (member := self.side) is not None:
            if close_cursors or member.connection.closed:
                self._drop_named(member, held_too=True)
            if not self._named or member not in self._named.values():
                self.side = None
                if self._watched_by and self.member is None:
                    self._unwatch()
                pool_of(member).take_back(member)

    def is_spent(self) -> bool:
        """Whether a fork or a unit's end has taken the session away. That same unit gets an error instead."""
        unit = scope.get().unit
        if self.member is None:
            return self.expired_with not in (None, unit)
        process.notice_fork()
        # Work that outlives its request keeps its pin, but only until another unit comes.
        is_left_over = self.is_pinned and self._unit.ended and unit is not None and not unit.ended
        return is_left_over or not self.member.connected

    def unit_ended(self, unit: Unit) -> None:
        """A transaction may outlive its request, in a task that the request started; nothing outlives its thread."""
        if not self._lock.acquire(blocking=False):
            return  # A statement is running, and will settle.
        try:
            if unit is not self._unit and not (unit.is_thread and self._unit.ended):
                return
            self.settle_side(close_cursors=True)
            if (member := self.member) is None or (self.holds_checkout and not unit.is_thread):
                return
            if member.pgconn.transaction_status == IDLE:
                if member.session.pinned:
                    self.expired_with, self.is_closed = self._unit, True
                self.let_go()
            elif unit.is_thread:
                self.is_lost = True
                self.release()
        finally:
            self._lock.release()

    def release(self) -> None:
        """Give back everything, undoing an open transaction."""
        process.notice_fork()
        member = self.member
        try:
            if member is not None and member.pgconn.transaction_status in (
                IN_TRANSACTION,
                FAILED_TRANSACTION,
            ):
                self._uncommitted = None
                with contextlib.suppress(psycopg.Error):
                    member.ask(b"ROLLBACK", time.monotonic() + member.pool.slots.limits.timeout)
        finally:
            self.let_go()
            self.settle_side(close_cursors=True)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if (self.member is not None or self.side is not None) and not is_finalizing():
            self.parks_pins = False
            self.release()
