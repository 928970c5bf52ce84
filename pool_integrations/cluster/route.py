"""The way to one role of a database: its pools, its outages and its recovery."""

import logging
import math
import re
import threading
import time
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

import psycopg

from .. import process
from ..config import DEFAULT
from ..errors import ConfigurationError
from ..pool import dial, silence
from ..pool.member import Member, Silence
from ..pool.registry import slots_for
from ..pool.stats import address_of
from ..pool.timeouts import timed_out
from ..values import nearest
from . import credentials, session
from .catalog import Catalog
from .route_pool import RoutePool
from .units import Unit

if TYPE_CHECKING:
    from .database import Database

logger = logging.getLogger("pool_integrations")

PROBE_EVERY = 1.0
PROBE_WAIT = 1.0
REPEAT_WARNING_AFTER = 10.0
SHORTEST_PATIENCE = 0.2

# A failed connect carries no SQLSTATE, only the server's words.
_REFUSED_LOGIN = re.compile(r"authentication failed|no password supplied|role .* does not exist|permitted to log in")
_NEVER_MENDS = re.compile(
    r"does not exist|no such database|no pg_hba\.conf entry|pg_hba\.conf rejects|permission denied for|certificate"
    r"|unsupported startup parameter|invalid .*value|unrecognized configuration|SSL was required"
)

_pool_names: set[str] = set()


class Route:
    role = "reader"

    def __init__(self, database: "Database") -> None:
        self.database = database
        options, role = database.options, self.role
        self.catalog = Catalog()
        self.latest: session.Session | None = None
        """The session of the newest connection, or None if there never was one."""
        self.pools = {
            name: RoutePool(self, slots_for(database.key, limits, database.name, name, role))
            for name, limits in options.pools.items()
        }
        self.main = self.pools[DEFAULT]
        where = {**database.params, **(options.reader or {} if role == "reader" else {})}
        for pool in self.pools.values():
            pool.slots.address = pool.slots.address or address_of(*map(where.get, ("user", "host", "port", "dbname")))
        _pool_names.update(self.pools)
        process.register_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._trouble_since: float | None = None
        self._warned_at = -math.inf
        self._knocks = 0
        self._timed_out_at = -math.inf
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
            timeout, now = timed_out(slots, time.monotonic() - began), time.monotonic()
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
        self._aim(member, params)
        if pool.slots.failing_since is not None:
            self._knock(params, max(SHORTEST_PATIENCE, pool.dial_time))
        if options.credentials is not None:
            credentials.apply(options.credentials, params)

    def _aim(self, member: Member, params: dict[str, Any]) -> None:
        params.pop("hostaddr", None)
        params.pop("target_session_attrs", None)
        params.update(self.database.options.reader or {})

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
        member.session = self.database.set_up(member, deadline)
        self._check_role(member, deadline)
        with self._lock:
            self.latest = member.session
            since, self._trouble_since = self._trouble_since, None
        for pool in self.pools.values():
            if pool is not member.pool:
                pool.slots.recovered()
        if since is not None:
            logger.info("%s is back after %.1f s", self, time.monotonic() - since)

    def _check_role(self, member: Member, deadline: float) -> None:
        """Any node will do as a reader, but only the writer's database. A proxy may give it another name."""
        writer, found = self.database.writer.latest, member.session.dbname
        expected = (writer.dbname if writer else self.database.params.get("dbname")) or found
        if found != expected:
            raise ConfigurationError(f"READER leads to database {found!r}, not {expected!r}: correct its URL")

    def has_replaced(self, member: Member) -> bool:
        return False

    def is_demoted(self, member: Member) -> bool:
        return False

    def _forget_nodes(self) -> None:
        """The server is lost, so what was known of the nodes behind its name no longer holds."""

    def lost(self, member: Member, error: BaseException) -> None:
        with self._lock:
            if member.generation != member.pool.slots.generation or not member.connected:
                return
            reason = "the server does not answer" if member.silenced else dial.describe(error)
            self._forget_nodes()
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
