"""Which node counts as the writer, and how a demotion or a replacement is told."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import psycopg

from .. import process
from ..aws import rds_host
from ..pg.connection import PgConnection
from ..pg.server_info import IS_READ_ONLY, ServerInfo
from ..pool import BoundedPool
from ..pool.slot import Slot
from .aurora import Topology
from .endpoint import Endpoint

SEARCH_PAUSE = 0.1


class NotTheWriter(psycopg.OperationalError):
    """The writer's name led to a node that takes no writes."""


class PrimaryCheck:
    def __init__(self, endpoint: Endpoint, on_failover: Callable[[], None]) -> None:
        self._endpoint, self._on_failover = endpoint, on_failover
        options, rds = endpoint.spec.options, rds_host(endpoint.spec.params.get("host"))
        kind = rds and rds.kind
        self.needs_primary = kind in ("writer", "global") or options.reader is not None
        self._points_at_replicas = kind == "reader"
        self._topology = Topology(rds) if rds and kind == "writer" and not options.proxy else None
        self._primary: ServerInfo | None = None
        self._former: deque[str] = deque(maxlen=64)
        self._has_many_writers = False
        endpoint.on_lost.append(self._forget_nodes)
        process.register_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._replica_since: float | None = None
        self._is_replica = False

    def set_host(self, params: dict[str, Any]) -> None:
        if self._topology and (instance := self._topology.next_host(time.monotonic())):
            params.pop("hostaddr", None)
            params["host"] = instance

    def connect_failed(self) -> None:
        if self._topology:
            self._topology.try_another(time.monotonic())

    def _forget_nodes(self) -> None:
        self._replica_since, self._has_many_writers = None, False
        self._former.clear()

    def accept(self, slot: Slot, connection: PgConnection, pool: BoundedPool, deadline: float) -> None:
        info, topology, host = connection.info, self._topology, rds_host(connection.host)
        is_instance = bool(topology and topology.instances and host and host.kind == "instance")
        names_itself = bool(topology and info.is_aurora and topology.learn(connection, deadline))
        if (self.needs_primary and info.is_read_only) or (is_instance and not names_itself):
            if self._primary and self._primary.start_time == info.start_time and info.is_read_only:
                self._primary = None
                self._endpoint.invalidate()
            raise NotTheWriter(f"{connection.host} leads to a node that is not the writer")
        if not info.is_read_only:
            with self._lock:
                previous, self._primary, self._is_replica = self._primary, info, False
            if previous is not None and previous.start_time != info.start_time:
                self._replaced(previous, info, slot)
        elif not self._points_at_replicas:
            # A stale name or a replica on purpose? The longer it lasts, the less often we look again.
            now = time.monotonic()
            self._replica_since = self._replica_since or now
            pool.expire_in(slot, max(1.0, (now - self._replica_since) / 10))

    def _replaced(self, old: ServerInfo, new: ServerInfo, slot: Slot) -> None:
        """The name leads to another primary now, so nothing more may go to the old one."""
        # A name that comes back to an earlier one spreads over several writers, as Aurora Limitless does.
        self._has_many_writers = self._has_many_writers or new.start_time in self._former
        self._former.append(old.start_time)
        if not self._has_many_writers:
            self._endpoint.main.counters.failovers += old.node != new.node
            self._endpoint.invalidate(is_server_gone=True, keep=slot)
            self._on_failover()

    def is_replaced(self, slot: Slot, pool: BoundedPool) -> bool:
        """Whether another primary now answers at the address of a connection whose statement is stuck."""
        if self._endpoint.spec.options.proxy or self._has_many_writers or not (slot.connection and self._primary):
            return False
        stuck, now, had = slot.connection.info, time.monotonic(), pool.slots()
        if self._primary.start_time == stuck.start_time:
            with contextlib.suppress(Exception), pool.loan() as loan:  # The pool has noted and logged it.
                if pool.acquire(loan, now, now, now + 2 * pool.silence_limit) and loan.slot not in had:
                    pool.discard(loan)
        primary = self._primary
        return primary is not None and primary.start_time != stuck.start_time and primary.address == stuck.address

    def demand_primary(self) -> None:
        """A write is about to go to a primary: from here on nothing else will do."""
        if not self._points_at_replicas:
            self.needs_primary = True
            if any(slot.connection and slot.connection.info.is_read_only for slot in self._endpoint.slots()):
                self._endpoint.invalidate()

    def may_find_primary(self, connection: PgConnection, pool: BoundedPool, began: float) -> bool:
        """After a refused write. Where no primary was ever needed, the search is made once, for TIMEOUT."""
        if self.needs_primary or not connection.info.is_read_only:
            return True
        if self._is_replica or self._points_at_replicas:
            return False
        time.sleep(SEARCH_PAUSE)
        left = began + pool.limits.timeout - time.monotonic()
        self._is_replica = left < SEARCH_PAUSE + 3 * pool.connect_time
        return not self._is_replica

    def is_demoted(self, slot: Slot, connection: PgConnection, pool: BoundedPool) -> bool:
        """Ask, after a sign of it. A demotion invalidates the pools."""
        deadline = time.monotonic() + pool.silence_limit
        answer = connection.query(f"SELECT {IS_READ_ONLY}".encode(), deadline)
        connection.note_role_checked()
        if answer != [("t",)]:
            return False
        if self.needs_primary or not connection.info.is_read_only:
            self._endpoint.lost(pool, slot, NotTheWriter("the node has become read-only"))
        elif not self._points_at_replicas and pool.is_current(slot):
            self._endpoint.invalidate()
        return not self._points_at_replicas
