"""One role of a database: its pools, and its outages."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable

import psycopg

from .. import process
from ..config import DEFAULT
from ..context.unit import Caller
from ..errors import ConfigurationError, describe
from ..pg.connection import PgConnection, ServerUnresponsive
from ..pg.defaults import ConnectionDefaults
from ..pg.server_info import ServerInfo
from ..pool import BoundedPool
from ..pool.slot import Owner, Preference, Slot
from ..sql.catalog import Catalog
from ..values import nearest
from . import credentials
from .spec import DatabaseSpec

logger = logging.getLogger("pool_integrations")

REPEAT_WARNING_AFTER = 10.0
SHORTEST_WAIT = 0.2

# A failed connect carries no SQLSTATE, only the server's words.
_REFUSED_LOGIN = re.compile(r"authentication failed|no password supplied|role .* does not exist|permitted to log in")
_PERMANENT = re.compile(
    r"does not exist|no such database|no pg_hba\.conf entry|pg_hba\.conf rejects|permission denied for|certificate"
    r"|unsupported startup parameter|invalid .*value|unrecognized configuration|SSL was required"
)

_pool_names: set[str] = set()


class Endpoint:
    main: BoundedPool

    def __init__(self, spec: DatabaseSpec, role: str) -> None:
        self.spec, self.role = spec, role
        options = spec.options
        self.catalog = Catalog(is_proxied=options.proxy, timeout=options.limits.timeout)
        self.latest: ServerInfo | None = None
        """From the newest connection, or None if there never was one."""
        self.defaults = ConnectionDefaults()
        self.pools: dict[str, BoundedPool] = {}
        self.on_lost: list[Callable[[], None]] = []
        process.register_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._trouble_since: float | None = None
        self._warned_at = self._timed_out_at = -math.inf

    def add_pool(self, name: str, pool: BoundedPool) -> None:
        self.pools[name] = pool
        _pool_names.add(name)
        if name == DEFAULT:
            self.main = pool

    def pool(self, name: str) -> BoundedPool:
        if (pool := self.pools.get(name)) is None and name not in _pool_names:
            raise ConfigurationError(f"use_pool({name!r}) names no pool in POOLS: {nearest(name, _pool_names)}")
        return pool or self.main

    def acquire(
        self, owner: Owner, pool: BoundedPool, caller: Caller, prefer: Preference | None = None
    ) -> PgConnection:
        """Wait for a connection, through an outage too."""
        now, unit, outage = time.monotonic(), caller.unit, pool.outage
        deadline, priority = caller.deadline(pool.limits), unit.priority(caller.started_at)
        while True:
            given_up = outage.failing_since is not None and unit.is_request and _is_long_out(pool, now)
            until = min(deadline, now + max(SHORTEST_WAIT, 3 * pool.connect_time)) if given_up else deadline
            try:
                connection = pool.acquire(owner, now, until, until, priority, prefer)
            except psycopg.OperationalError as error:
                is_slow = isinstance(error, psycopg.errors.ConnectionTimeout | ServerUnresponsive)
                if not self._is_retryable(error) or (self.latest is None and unit.is_background and not is_slow):
                    raise
                if not given_up and (now := time.monotonic()) < deadline:
                    continue
                connection = None
            if connection is not None:
                return connection
            unit.timed_out, now = True, time.monotonic()
            timeout = pool.timed_out(now - caller.started_at)
            if unit.is_request and now - self._timed_out_at > REPEAT_WARNING_AFTER and outage.failing_since is None:
                self._timed_out_at = now
                logger.warning("%s", timeout)
            raise timeout

    def _is_retryable(self, error: psycopg.OperationalError) -> bool:
        if isinstance(error, credentials.CredentialsError) or _REFUSED_LOGIN.search(str(error)):
            # Rotation has a short gap in which neither password works.
            return self.spec.options.credentials is not None and self.latest is not None
        return not _PERMANENT.search(str(error))

    def connected(self, connection: PgConnection) -> None:
        defaults = ConnectionDefaults.of(connection)
        with self._lock:
            self.defaults, self.latest = defaults, connection.info
            since, self._trouble_since = self._trouble_since, None
        for pool in self.pools.values():
            pool.recovered()
        if since is not None:
            logger.info("%s is back after %.1f s", self, time.monotonic() - since)

    def connect_failed(self, pool: BoundedPool, error: BaseException) -> None:
        pool.outage.failed(reason := describe(error))
        with self._lock:
            self._warn(reason, always=False)

    def lost(self, pool: BoundedPool, slot: Slot, error: BaseException) -> None:
        """A connection has died or gone silent, which casts doubt on all of its generation."""
        with self._lock:
            if not pool.is_current(slot):
                return
            is_silent = slot.is_unresponsive
            reason = "the server does not answer" if is_silent else describe(error)
            for callback in self.on_lost:
                callback()
            for each in self.pools.values():
                if is_silent:  # One closed connection is no outage: the next connect will tell.
                    each.outage.failed(reason)
                each.invalidate(is_server_gone=is_silent)
            self._warn(reason, always=True)
        for each in self.pools.values():
            each.close_idle()

    def _warn(self, reason: str, *, always: bool) -> None:
        now = time.monotonic()
        if self._trouble_since is None and (always or now - self._warned_at > REPEAT_WARNING_AFTER):
            self._trouble_since = self._warned_at = now
            self.main.counters.outages += 1
            logger.warning("%s is unavailable: %s", self, reason)

    def invalidate(self, *, is_server_gone: bool = False, keep: Slot | None = None) -> None:
        for each in self.pools.values():
            each.invalidate(is_server_gone=is_server_gone, keep=keep)
            each.close_idle()

    def slots(self) -> list[Slot]:
        return [slot for each in self.pools.values() for slot in each.slots()]

    def __str__(self) -> str:
        return f"the {self.role} of database {self.spec.name!r}"


def _is_long_out(pool: BoundedPool, now: float) -> bool:
    # An outage that nobody has probed lately may be long over.
    return (pool.outage.down_for() or 0) > pool.limits.timeout and now - pool.outage.failed_at < pool.limits.timeout
