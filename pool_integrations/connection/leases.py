"""All that one logical connection holds: at most one lease for each pool."""

import sys
import threading
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap

from .. import process
from ..cluster.database import Database
from ..cluster.endpoint import Endpoint
from ..context.unit import Caller, UnitOfWork
from ..pg.connection import UNKNOWN, PgConnection
from ..pool.slot import Preference
from ..pool.stats import HoldReason
from ..upstream import psycopg as upstream
from .lease import Lease, Loss
from .transaction import Transaction

CHECKOUT_ATTEMPTS = 3


@dataclass(frozen=True)
class Policy:
    """Where the frameworks differ."""

    retains_pins: bool = False
    """A pin passes to the unit of work on close, as a SQLAlchemy session closes its connection at each commit."""
    holds_checkout: bool = False
    """The connection is kept until close, as a stock pool's checkout is."""


class LeaseSet:
    is_closed = False
    pin_label: str | None = None
    """Counted in place of a pin's own reason."""

    def __init__(
        self,
        database: Database,
        transaction: Transaction,
        policy: Policy,
        adapters: AdaptersMap | None,
        owner: UnitOfWork | None = None,
    ) -> None:
        """`owner` has opened a connection that belongs to one thread, as Django's do, and so ends with that thread."""
        self._owner = owner
        self.leases: list[Lease] = []
        """One that has lost something stays, so that the loss is raised until it is made good."""
        self.database, self.transaction, self.policy, self.adapters = database, transaction, policy, adapters
        self.lock = threading.RLock()

    @property
    def bound(self) -> Lease | None:
        """The lease that every statement must use, as it has the transaction, the pin or the checkout."""
        for lease in self.leases:
            if lease.endpoint is self.database.writer and lease.hold_reason not in (None, HoldReason.CURSOR):
                return lease
        return None

    @property
    def uses_driver(self) -> bool:
        return any(lease.uses_driver and lease.slot is not None for lease in self.leases)

    @property
    def lost(self) -> Lease | None:
        for lease in self.leases:
            if lease.loss is not None:
                return lease
        return None

    def check_open(self) -> None:
        if self.is_closed:
            raise psycopg.OperationalError("the connection is closed")
        if self.leases and (lease := self.lost) is not None:
            ended = "closed with the request or task that had set its session state"
            raise psycopg.OperationalError(
                f"the connection is {ended if lease.loss is Loss.EXPIRED_SESSION else 'lost'}"
            )

    def refresh(self) -> None:
        """Before use, under the lock: a fork or an exception may have left a connection unusable."""
        if self.leases:
            process.notice_fork()
            for lease in self.leases:
                if lease.status == UNKNOWN:
                    lease.release_if_unused()
        self.check_open()

    def retained(self, unit: UnitOfWork) -> list[Lease]:
        if not (unit.resources and self.policy.retains_pins):
            return []
        leases = (each for each in list(unit.resources) if isinstance(each, Lease))
        return [each for each in leases if each.is_retained and each.unit is unit and each.database is self.database]

    def on_pool(self, endpoint: Endpoint, caller: Caller) -> Lease:
        """The lease that has cursors open in the caller's pool, or else a new one that has no connection yet."""
        pool = endpoint.pool(caller.scope.pool)
        for lease in self.leases:
            if lease.pool is pool and lease.hold_reason is HoldReason.CURSOR:
                return lease
        self.leases.append(lease := Lease(self.database, endpoint, pool, caller, self._owner, self.lock))
        return lease

    def on_writer(self, caller: Caller) -> Lease:
        """If it has no connection yet, `acquire` must follow."""
        if self.leases and (lease := self.bound) is not None:
            return lease
        for lease in self.retained(caller.unit) if caller.unit.resources else ():
            if lease.resume(self.lock):
                self.leases.append(lease)
                if self.check_out(lease, lease.connection):
                    return lease
        lease = self.on_pool(self.database.writer, caller)
        if lease.slot is not None:
            self.transaction.apply_to(lease.connection)
        return lease

    def acquire(self, lease: Lease, caller: Caller, prefer: Preference | None = None) -> None:
        for _ in range(CHECKOUT_ATTEMPTS):
            connection = self.database.writer.acquire(lease, lease.pool, caller, prefer)
            if self.check_out(lease, connection):
                if self.database.options.lease == "request":
                    lease.pin("lease", self.pin_label)
                elif not (connection.can_reset or self.database.options.proxy):
                    lease.pin("set_up")
                return
        raise psycopg.OperationalError("a checkout listener refused every connection")

    def check_out(self, lease: Lease, connection: PgConnection) -> bool:
        """Give the physical connection this one's settings. False if a listener refuses it, which closes it."""
        self.transaction.apply_to(connection)
        if self.adapters is not None:
            upstream.set_adapters(connection.driver, self.adapters)
        is_accepted = False
        try:
            is_accepted = lease.check_out(connection)
        finally:
            if not is_accepted:
                lease.pool.discard(lease)
        lease.is_checkout = self.policy.holds_checkout and is_accepted
        return is_accepted

    def connect(self) -> Lease:
        """Under the lock: a lease with a connection to the writer. `release_unused` must follow."""
        self.refresh()
        lease = self.on_writer(caller := Caller(self.database.name))
        if lease.slot is None:
            with lease.in_use:
                self.acquire(lease, caller)
        return lease

    def pin(self, reason: str) -> Lease:
        """For use of the driver that we cannot watch."""
        with self.lock:
            try:
                while True:
                    lease = self.connect()
                    try:
                        lease.connection.reset_now()
                        break
                    except psycopg.OperationalError:  # Nothing of this user's was on it.
                        lease.discard()
                lease.pin(reason, self.pin_label)
                lease.note_write(Caller(self.database.name).state)
                return lease
            finally:
                self.release_unused()

    def release_unused(self) -> None:
        for lease in self.leases.copy():
            lease.release_if_unused()
            if lease.slot is None and lease.loss is None and not lease.in_use.locked():
                self.leases.remove(lease)

    def end_transaction(self, *, commit: bool) -> None:
        with self.lock:
            try:
                if not commit and self.leases:  # The server has rolled a lost transaction back.
                    process.notice_fork()
                    self.release_unused()
                    self.leases = [lease for lease in self.leases if lease.loss is not Loss.TRANSACTION]
                self.refresh()
                if (lease := self.bound) is not None:
                    _end_transaction(lease, commit)
            finally:
                self.release_unused()

    def release(self) -> None:
        """Give everything back, undoing an open transaction."""
        with self.lock:
            process.notice_fork()
            while self.leases:
                lease = self.leases[-1]
                if not lease.is_retained:
                    lease.retain() if self.policy.retains_pins else lease.release()
                self.leases.pop()

    def close(self) -> None:
        self.is_closed = True
        if self.leases:
            self.release()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if self.leases and not is_finalizing():
            self.policy = Policy()
            self.release()


def _end_transaction(lease: Lease, commit: bool) -> None:
    driver, slot = lease.connection.driver, lease.slot
    try:
        if commit:
            driver.commit()
        else:
            lease.forget_write()
            driver.rollback()
    except psycopg.Error as error:
        if not driver.closed or slot is None:
            raise
        lease.endpoint.lost(lease.pool, slot, error)
        if isinstance(error, psycopg.OperationalError):
            raise
        # psycopg takes a last message followed by the hang-up for an internal error.
        during = "COMMIT, which may or may not have taken effect" if commit else "ROLLBACK"
        raise psycopg.OperationalError(f"the connection was lost during {during}") from error
