"""The way to one role of a database: its pools, its outages and its recovery."""

import contextlib
import logging
import math
import re
import threading
import time
from collections import deque
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

import psycopg

from .. import process
from ..aws import rds_host
from ..config import DEFAULT
from ..errors import ConfigurationError
from ..pool import dial, silence
from ..pool.member import Member, Silence
from ..pool.registry import slots_for
from ..pool.stats import address_of
from ..values import nearest
from . import credentials, session
from .catalog import Catalog
from .route_pool import RoutePool
from .topology import Topology
from .units import Unit

if TYPE_CHECKING:
    from .database import Database

logger = logging.getLogger("pool_integrations")

PROBE_EVERY = 1.0
PROBE_WAIT = 1.0
REPEAT_WARNING_AFTER = 10.0
SHORTEST_PATIENCE = 0.2
SEARCH_PAUSE = 0.1

# A failed connect carries no SQLSTATE, only the server's words.
_REFUSED_LOGIN = re.compile(r"authentication failed|no password supplied|role .* does not exist|permitted to log in")
_NEVER_MENDS = re.compile(
    r"does not exist|no such database|no pg_hba\.conf entry|pg_hba\.conf rejects|permission denied for|certificate"
    r"|unsupported startup parameter|invalid .*value|unrecognized configuration|SSL was required"
)

_pool_names: set[str] = set()


class NotTheWriter(psycopg.OperationalError):
    """The writer's name led to a node that takes no writes."""


class Route:
    def __init__(self, database: "Database", role: str) -> None:
        self.database, self.role = database, role
        options = database.options
        rds = rds_host(database.params.get("host"))
        is_cluster = role == "writer" and rds is not None and rds.kind in ("writer", "global")
        self.needs_primary = is_cluster or (role == "writer" and options.reader is not None)
        self.points_at_replicas = rds is not None and rds.kind == "reader"
        self.topology = Topology(rds) if is_cluster and rds and rds.kind == "writer" and not options.proxy else None
        self.catalog = Catalog()
        self.latest: session.Session | None = None
        """The session of the newest connection, or None if there never was one."""
        self._primary: session.Session | None = None
        self._former: deque[str] = deque(maxlen=64)
        self._spreads = False
        self.pools = {
            name: RoutePool(self, slots_for(database.key, limits, database.name, name, role))
            for name, limits in options.pools.items()
        }
        self.main = self.pools[DEFAULT]
        where = {**database.params, **(options.reader or {} if role == "reader" else {})}
        for pool in self.pools.values():
            pool.slots.address = pool.slots.address or address_of(*map(where.get, ("user", "host", "port", "dbname")))
        _pool_names.update(self.pools)
        process.bind(self)

    def start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._trouble_since: float | None = None
        self._warned_at = -math.inf
        self._knocks = 0
        self._timed_out_at = -math.inf
        self._replica_since: float | None = None
        self._is_replica = False
        self._probing: Future[None] = Future()
        self._probing.set_result(None)
        self._probed_at = -math.inf

    def pool(self, name: str) -> RoutePool:
        if name not in _pool_names:
            raise ConfigurationError(f"use_pool({name!r}) names no pool in POOLS: {nearest(name, _pool_names)}")
        return self.pools.get(name, self.main)

    def is_like(self, other: "Route") -> bool:
        return self.database.options == other.database.options

    def borrow(self, pool: RoutePool, unit: Unit, began: float) -> Member:
        """Wait for a connection, through an outage too."""
        now, slots = time.monotonic(), pool.slots
        deadline = began + unit.patience(slots.limits)
        since, away = unit.standing(began)
        while True:
            given_up = slots.failing_since is not None and unit.is_request and self._is_long_out(pool, now)
            until = min(deadline, now + max(SHORTEST_PATIENCE, 3 * pool.dial_time)) if given_up else deadline
            try:
                member = pool.lend(now, until, until, since, away)
            except psycopg.OperationalError as error:
                is_slow = isinstance(error, psycopg.errors.ConnectionTimeout | Silence)
                if not self._may_mend(error) or (self.latest is None and unit.is_command and not is_slow):
                    raise
                if not given_up and (now := time.monotonic()) < deadline:
                    continue
                member = None
            if member is not None:
                return member
            unit.timed_out = True
            timeout, now = pool.timed_out(time.monotonic() - began), time.monotonic()
            if unit.is_request and now - self._timed_out_at > REPEAT_WARNING_AFTER and slots.failing_since is None:
                self._timed_out_at = now
                logger.warning("%s", timeout)
            raise timeout

    def _is_long_out(self, pool: RoutePool, now: float) -> bool:
        slots, timeout = pool.slots, pool.slots.limits.timeout
        # An outage that nobody has probed lately may be long over.
        return (slots.down_for(now) or 0) > timeout and now - slots.failed_at < timeout

    def _may_mend(self, error: psycopg.OperationalError) -> bool:
        if isinstance(error, credentials.CredentialsError) or _REFUSED_LOGIN.search(str(error)):
            # Rotation has a short gap in which neither password works.
            return self.database.options.credentials is not None and self.latest is not None
        return not _NEVER_MENDS.search(str(error))

    def address(self, member: Member, params: dict[str, Any], pool: RoutePool) -> None:
        """Point a dial at this role's host, and give it today's credentials."""
        options = self.database.options
        member.instance = self.topology.next_host(time.monotonic()) if self.topology else None
        elsewhere = options.reader if self.role == "reader" else member.instance and {"host": member.instance}
        if elsewhere:
            params.pop("hostaddr", None)
            if self.role == "reader":
                params.pop("target_session_attrs", None)
            params.update(elsewhere)
        if pool.slots.failing_since is not None:
            self._knock(params, max(SHORTEST_PATIENCE, pool.dial_time))
        if options.credentials is not None:
            credentials.apply(options.credentials, params)

    def _knock(self, params: dict[str, Any], patience: float) -> None:
        """A dial at a silent server would hold the only probe for seconds, while the name may have moved."""
        host, port = str(params.get("hostaddr") or params.get("host") or "/"), str(params.get("port") or 5432)
        if host[0] in "/@" or "," in host or not port.isdigit():
            return
        self._knocks += 1
        # Now and then a long wait, so that a server that is merely slow still gets dialled.
        if silence.is_silent(host, int(port), patience if self._knocks % (50 if self.latest else 4) else 2.0):
            raise Silence(f"{host}:{port} does not answer")

    def admit(self, member: Member, deadline: float) -> None:
        """Set a new connection up, and refuse it if it cannot serve this role."""
        state = member.session = self.database.set_up(member, deadline)
        names_itself = bool(self.topology and state.aurora and self.topology.learn(member, deadline))
        if (self.needs_primary and state.cannot_write) or (member.instance and not names_itself):
            error = NotTheWriter(f"{member.connection.info.host} leads to a node that is not the writer")
            if self._primary and self._primary.run_id == state.run_id and state.cannot_write:
                self._primary = None
                self.retire()
            raise error
        if self.role == "writer":
            self.database.remember(member)
            self._is_replica = self._is_replica and state.cannot_write
            if state.cannot_write and not self.points_at_replicas:
                # A stale name or a replica on purpose? The longer it lasts, the less often we look again.
                now = time.monotonic()
                self._replica_since = self._replica_since or now
                member.expires_at = now + max(1.0, (now - self._replica_since) / 10)
        with self._lock:
            self.latest = state
            since, self._trouble_since = self._trouble_since, None
            previous = self._primary
            if self.role == "writer" and not state.cannot_write:
                self._primary = state
        if previous is not None and not state.cannot_write and previous.run_id != state.run_id:
            self._replaced(previous, member)
        for pool in self.pools.values():
            if pool is not member.pool:
                pool.slots.recovered()
        if since is not None:
            logger.info("%s is back after %.1f s", self, time.monotonic() - since)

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
        if (
            self.role != "writer"
            or self.database.options.proxy
            or self._spreads
            or state is None
            or self._primary is None
        ):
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

    def lost(self, member: Member, error: BaseException) -> None:
        with self._lock:
            if member.generation != member.pool.slots.generation or not member.connected:
                return
            reason = "the server does not answer" if member.silenced else dial.describe(error)
            self._replica_since, self._spreads = None, False
            self._former.clear()
            for pool in self.pools.values():
                # One lost connection is no outage: the next dial will tell.
                if member.silenced:
                    pool.slots.failed(reason)
                pool.slots.generation += 1
            self._warn(reason, always=True)
        for pool in self.pools.values():
            pool.slots.close_idle()

    def dial_failed(self, pool: RoutePool, error: BaseException) -> None:
        pool.slots.failed(reason := dial.describe(error))
        if self.topology:
            self.topology.try_another(time.monotonic())
        with self._lock:
            self._warn(reason, always=False)

    def _warn(self, reason: str, *, always: bool) -> None:
        now = time.monotonic()
        if self._trouble_since is None and (always or now - self._warned_at > REPEAT_WARNING_AFTER):
            self._trouble_since = self._warned_at = now
            self.main.slots.counters.outages += 1
            logger.warning("%s is unavailable: %s", self, reason)

    def retire(self) -> None:
        for pool in self.pools.values():
            pool.slots.retire()

    def down_for(self) -> float | None:
        """Probe, unless traffic or another probe has just shown the answer. Never queues."""
        process.notice_fork()
        with self._lock:
            now = time.monotonic()
            is_due = self._probing.done() and now - max(self._probed_at, self.main.slots.worked_at) >= PROBE_EVERY
            if is_due:
                self._probed_at, self._probing = now, Future()
        if is_due:
            dial.in_thread(self._probe, self._probing)
        wait([self._probing], timeout=max(self._probed_at + PROBE_WAIT - now, 0))
        # The slots may all be taken by the very first dials.
        while self.latest is None and self.main.slots.failing_since is None and time.monotonic() < now + PROBE_WAIT:
            time.sleep(0.01)
        return self.main.slots.down_for(time.monotonic())

    def _probe(self) -> None:
        now = time.monotonic()
        if (member := self.main.lend(now, now, now + self.main.silence_limit + PROBE_WAIT, now)) is not None:
            flag = member.pgconn.parameter_status(session.READ_ONLY_FLAG)
            member.session.role_in_doubt = self.role == "writer" and flag != member.session.read_only_flag
            self.main.take_back(member)

    def __str__(self) -> str:
        return f"the {self.role} of database {self.database.name!r}"
