"""The pool that an app's Engine sees, which hands out logical connections."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Self, TypeVar

from sqlalchemy.pool import Pool, PoolProxiedConnection

from ..cluster.database import Database
from ..connection.leases import LeaseSet, Policy
from ..connection.logical import LogicalConnection
from ..connection.transaction import Transaction
from ..context.unit import current_unit
from ..pool import BoundedPool
from ..pool.slot import Slot
from ..upstream import sqlalchemy as upstream
from .events import PoolEvents

T = TypeVar("T")

session_is_asking: ContextVar[list[bool] | None] = ContextVar("pool_integrations.session_is_asking", default=None)
"""Holds one item while a session that began by itself asks for its connection. The checkout takes it."""

_LAZY = Policy(retains_pins=True)
_CHECKOUT = Policy(retains_pins=True, holds_checkout=True)


class ProxiedConnection(upstream.ProxiedConnectionBase):
    """What a checkout returns. Pool events fire on the physical connection behind it."""

    dbapi_connection: Any
    is_detached = False

    def __init__(self, leases: LeaseSet, events: PoolEvents) -> None:
        self._leases, self._events = leases, events
        self.dbapi_connection = LogicalConnection(leases)

    @property
    def driver_connection(self) -> Any:  # type: ignore[override]
        return self.dbapi_connection

    @property
    def is_valid(self) -> bool:
        return self.dbapi_connection is not None

    @property
    def _slot(self) -> Slot | None:
        return None if (lease := self._leases.bound) is None else lease.slot

    @cached_property
    def info(self) -> dict[Any, Any]:
        """The physical connection's while one is checked out; else this one's own, as listeners left it."""
        if self._leases.policy.holds_checkout and (slot := self._slot) and slot.record is not None:
            return slot.record.info
        return dict(self._events.latest_info)

    @property
    def record_info(self) -> Any:
        return slot.record.record_info if (slot := self._slot) and slot.record is not None else None

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        return self.dbapi_connection.cursor(*args, **kwargs)

    def commit(self) -> None:
        self.dbapi_connection.commit()

    def rollback(self) -> None:
        self.dbapi_connection.rollback()

    def close(self) -> None:
        try:
            connection, self.dbapi_connection = self.dbapi_connection, None
            if connection is not None:
                connection.close()
        except BaseException:  # SQLAlchemy will not call again, and a checkout would last until it is collected.
            self._leases.close()
            raise

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        """Closes the physical connection: the one in hand, or else the one that the unit keeps."""
        leases = self._leases
        with leases.lock:
            if leases.retained(current_unit()) and not (leases.bound or leases.is_closed or leases.lost):
                leases.connect()
            if (slot := self._slot) and slot.record is not None:
                slot.record.invalidate(e, soft=soft)
        if not soft:
            self.close()

    def detach(self) -> None:
        if not self.is_detached:
            self.info = dict(self.info)
            with self._leases.lock:
                lease = self._leases.pin("driver")
                self.dbapi_connection, self.is_detached = lease.connection.driver, True
                lease.detach()

    def __getattr__(self, key: str) -> Any:
        return getattr(self.dbapi_connection, key)


def _of_writer(method: Callable[[BoundedPool], T]) -> Callable[["EnginePool"], T]:
    return lambda self: method(self.database.writer.main)


class EnginePool(upstream.PoolBase):
    size = _of_writer(BoundedPool.size)
    overflow = _of_writer(BoundedPool.overflow)
    timeout = _of_writer(BoundedPool.timeout)
    checkedin = _of_writer(BoundedPool.checkedin)
    checkedout = _of_writer(BoundedPool.checkedout)
    status = _of_writer(BoundedPool.status)

    def __init__(self, database: Database, stock_pool: Pool, events: PoolEvents) -> None:
        super().__init__(upstream.creator_of(stock_pool), dialect=upstream.dialect_of(stock_pool))
        self.database, self.stock_pool, self._events = database, stock_pool, events
        self.dispatch = stock_pool.dispatch

    def connect(self) -> PoolProxiedConnection:
        database, asking = self.database, session_is_asking.get()
        is_lazy = bool(asking and asking.pop()) and database.options.lease == "statement"
        if database.writer.latest is None:
            database.ensure_connected()  # The dialect must have met the server before it compiles anything.
        defaults = database.writer.defaults
        transaction = Transaction(defaults.autocommit, defaults.modes, lazy_begin=is_lazy)
        leases = LeaseSet(database, transaction, _LAZY if is_lazy else _CHECKOUT, None)
        try:
            if not is_lazy:
                with leases.lock:
                    leases.connect()
                    leases.release_unused()
            return ProxiedConnection(leases, self._events)
        except BaseException:
            leases.close()
            raise

    def dispose(self) -> None:
        self.database.invalidate()

    def recreate(self) -> Self:
        return self
