"""The writer's route: which node counts as the writer, and how a demotion or a replacement is told."""

import contextlib
import time
from collections import deque
from typing import TYPE_CHECKING, Any

import psycopg

from ..aws import rds_host
from ..pool.member import Member
from . import session
from .route import Route
from .route_pool import RoutePool
from .topology import Topology

if TYPE_CHECKING:
    from .database import Database

SEARCH_PAUSE = 0.1


class NotTheWriter(psycopg.OperationalError):
    """The writer's name led to a node that takes no writes."""


class WriterRoute(Route):
    role = "writer"

    def __init__(self, database: "Database") -> None:
        options, rds = database.options, rds_host(database.params.get("host"))
        kind = rds and rds.kind
        self.needs_primary = kind in ("writer", "global") or options.reader is not None
        self.points_at_replicas = kind == "reader"
        self.topology = Topology(rds) if rds and kind == "writer" and not options.proxy else None
        self._primary: session.Session | None = None
        self._former: deque[str] = deque(maxlen=64)
        self._spreads = False
        super().__init__(database)

    def after_fork(self) -> None:
        super().after_fork()
        self._replica_since: float | None = None
        self._is_replica = False

    def _forget_nodes(self) -> None:
        self._replica_since, self._spreads = None, False
        self._former.clear()

    def _aim(self, member: Member, params: dict[str, Any]) -> None:
        member.instance = self.topology.next_host(time.monotonic()) if self.topology else None
        if member.instance:
            params.pop("hostaddr", None)
            params["host"] = member.instance

    def dial_failed(self, pool: RoutePool, error: BaseException) -> None:
        if self.topology:
            self.topology.try_another(time.monotonic())
        super().dial_failed(pool, error)

    def _check_role(self, member: Member, deadline: float) -> None:
        state: session.Session = member.session
        names_itself = bool(self.topology and state.aurora and self.topology.learn(member, deadline))
        if (self.needs_primary and state.cannot_write) or (member.instance and not names_itself):
            error = NotTheWriter(f"{member.connection.info.host} leads to a node that is not the writer")
            if self._primary and self._primary.run_id == state.run_id and state.cannot_write:
                self._primary = None
                self.retire()
            raise error
        self.database.remember(member)
        if not state.cannot_write:
            with self._lock:
                previous, self._primary, self._is_replica = self._primary, state, False
            if previous is not None and previous.run_id != state.run_id:
                self._replaced(previous, member)
        elif not self.points_at_replicas:
            # A stale name or a replica on purpose? The longer it lasts, the less often we look again.
            now = time.monotonic()
            self._replica_since = self._replica_since or now
            member.expires_at = now + max(1.0, (now - self._replica_since) / 10)

    def _replaced(self, old: session.Session, new: Member) -> None:
        """The name leads to another primary now, so nothing more may go to the old one."""
        # A name that comes back to an earlier one spreads over several writers, as Aurora Limitless does.
        self._spreads = self._spreads or new.session.run_id in self._former
        self._former.append(old.run_id)
        if self._spreads:
            return
        if old.node != new.session.node:
            self.main.slots.counters.failovers += 1
        for route in self.database.routes:  # The reader's connections may be on the node that was promoted.
            route.retire()
        new.generation = new.pool.slots.generation

    def demand_primary(self) -> None:
        """A write is about to go to a primary: from here on nothing else will do."""
        if self.points_at_replicas:
            return
        self.needs_primary = True
        if any(other.connected and other.session and other.session.cannot_write for other in self.members()):
            self.retire()

    def may_find_primary(self, member: Member, began: float) -> bool:
        """After a refused write. Where no primary was ever needed, the search is made once, for TIMEOUT."""
        if self.needs_primary or not member.session.cannot_write:
            return True
        if self._is_replica or self.points_at_replicas:
            return False
        time.sleep(SEARCH_PAUSE)
        left = began + member.pool.slots.limits.timeout - time.monotonic()
        self._is_replica = left < SEARCH_PAUSE + 3 * member.pool.dial_time
        return not self._is_replica

    def has_replaced(self, member: Member) -> bool:
        """Whether another primary now answers at the address of a connection whose statement is stuck."""
        state: session.Session | None = member.session
        if self.database.options.proxy or self._spreads or state is None or self._primary is None:
            return False
        now, pool, had = time.monotonic(), member.pool, set(member.pool.slots.members)
        if self._primary.run_id == state.run_id:
            with contextlib.suppress(Exception):  # The pool has noted and logged it.
                if other := pool.lend(now, now, now + 2 * pool.silence_limit, now):
                    pool.slots.release(other) if other in had else pool.slots.discard(other)
        primary = self._primary
        return primary is not None and primary.run_id != state.run_id and primary.address == state.address

    def members(self) -> list[Member]:
        return [member for pool in self.pools.values() for member in list(pool.slots.members)]

    def is_demoted(self, member: Member) -> bool:
        """Ask, after a sign of it. A demotion retires the generation."""
        state: session.Session = member.session
        state.role_in_doubt = False
        if not session.cannot_write(member, time.monotonic() + member.pool.silence_limit):
            return False
        if self.needs_primary or not state.cannot_write:
            self.lost(member, NotTheWriter("the node has become read-only"))
        elif not self.points_at_replicas and member.generation == member.pool.slots.generation:
            self.retire()
        return not self.points_at_replicas
