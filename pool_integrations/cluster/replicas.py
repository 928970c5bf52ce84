"""The replicas behind the reader: finds a connection to one that is fresh enough, or says why there is none."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import psycopg

from .. import process
from ..context.unit import ANY_AGE, Caller, FreshnessToken, untracked_writes
from ..errors import ConfigurationError, PoolTimeout
from ..pg.connection import IDLE, PgConnection
from ..pg.server_info import Row, ServerInfo
from ..pool import BoundedPool
from ..pool.bounded import is_connect_error
from ..pool.slot import Owner, Slot
from .endpoint import Endpoint
from .freshness import NUDGE, Freshness, Replica
from .health import HealthProbe

MARGIN = 3.0
"""Added to MAX_LAG where there are no positions: 2 s for Aurora's sampling and 1 s for clock skew."""
QUEUE_WAIT = 0.25
CONNECT_WAIT = 1.0
CATCH_UP_WAIT = 0.02
REST = 1.0
"""After a wait that came to nothing, reads do not wait again for this long."""
RECHECK_LAG_AFTER = 0.25
SEEK_ANOTHER_AFTER = 5.0


class ReaderCheck:
    """Any node will do as a reader, but only with the writer's database."""

    def __init__(self, writer: Endpoint) -> None:
        self._writer = writer

    def set_host(self, params: dict[str, Any]) -> None:
        params.pop("hostaddr", None)
        params.pop("target_session_attrs", None)
        params.update(self._writer.spec.options.reader or {})

    def accept(self, slot: Slot, connection: PgConnection, pool: BoundedPool, deadline: float) -> None:
        writer, found = self._writer.latest, connection.info.dbname  # A proxy may give it another name.
        expected = (writer.dbname if writer else self._writer.spec.params.get("dbname")) or found
        if found != expected:
            raise ConfigurationError(f"READER leads to database {found!r}, not {expected!r}: correct its URL")

    def connect_failed(self) -> None:
        pass

    def is_replaced(self, slot: Slot, pool: BoundedPool) -> bool:
        return False


class ReplicaSet:
    def __init__(self, endpoint: Endpoint, writer: Endpoint, connect_to_writer: Callable[[], ServerInfo]) -> None:
        self.endpoint, self._writer, self._connect_to_writer = endpoint, writer, connect_to_writer
        self._options = endpoint.spec.options
        self._max_lag = self._options.max_lag
        self._probe = HealthProbe(endpoint)
        self.freshness = Freshness(self._max_lag)
        self.is_off = False
        """Set while the database is a test's, which the reader knows nothing of."""
        process.register_after_fork(self)

    def after_fork(self) -> None:
        # Made on first use: gevent replaces threading.Lock after the fork, and these are held across I/O.
        self._sampling: dict[str, threading.Lock] = {}
        self._full_until = dict.fromkeys(self.endpoint.pools, 0.0)
        self._impatient_until = self._unknown_until = 0.0
        self._sought_at = time.monotonic()

    def token_for(self, caller: Caller) -> FreshnessToken:
        unit, state, consistency = caller.unit, caller.state, self._options.consistency
        if consistency == "eventual":
            return ANY_AGE
        start = caller.scope.since if unit.is_background else unit.started_at
        if consistency == "strong":
            return FreshnessToken(start, math.inf, "request_start")
        if unit.client_token is not None:
            token = unit.client_token(start)
        else:
            wrote_at = time.time() - (time.monotonic() - state.writer_at) if state.wrote else -math.inf
            token = FreshnessToken(start, wrote_at, "request_start")
        untracked = untracked_writes.wrote_at
        return FreshnessToken(untracked, math.inf) if untracked > max(start, token.since) else token

    def acquire(self, owner: Owner, pool: BoundedPool, caller: Caller, token: FreshnessToken) -> str | None:
        """None if the owner now has a fresh enough connection, else why not. One that it had is checked again."""
        now = caller.started_at
        if owner.slot is None and pool.outage.failing_since is not None and not pool.has_idle():
            self._reconnect(pool, now)
            return "reader_down"
        if now < self._unknown_until:
            return "lag_unknown"
        info = self._writer.latest or self.endpoint.latest or self._connect_to_writer()
        exact = not info.is_aurora and not self._options.proxy
        if token.since == math.inf or (not exact and time.time() - token.wrote_at < self._max_lag + MARGIN):
            return token.reason
        since = token.since if exact else -math.inf
        if not info.is_aurora and not self._sample(max(since, now - self._max_lag), caller):
            return "lag_unknown"
        is_new = owner.slot is None
        if is_new and (reason := self._take(owner, pool, caller)):
            return reason
        slot = owner.slot
        assert slot is not None and slot.connection is not None
        try:
            reason = self._check_freshness(slot.connection, pool, since, token.reason, caller)
        except PoolTimeout:
            raise
        except psycopg.Error as error:
            reason = self._probe_failed(self.endpoint, pool, slot, error)
        if is_new and reason in ("lag", "lag_unknown") and now - self._sought_at > SEEK_ANOTHER_AFTER:
            # The endpoint may give the next connection a better replica.
            self._sought_at = now
            pool.discard(owner)
        return reason

    def _reconnect(self, pool: BoundedPool, now: float) -> None:
        """Probe a lost reader in the background, so that no request pays."""
        if now - pool.outage.failed_at > REST / 2:
            with contextlib.suppress(psycopg.Error, ConfigurationError), pool.loan() as loan:  # The pool has logged it.
                pool.acquire(loan, now, now, now)

    def _share(self, wait: float, caller: Caller) -> float:
        """A wait that is only a try must leave most of the timeout to the writer."""
        return min(wait, caller.unit.timeout(self._options.limits) / 3)

    def _take(self, owner: Owner, pool: BoundedPool, caller: Caller) -> str | None:
        now, name, outage = time.monotonic(), pool.labels.name, pool.outage
        deadline = now + self._share(QUEUE_WAIT + CONNECT_WAIT, caller)
        queue_until = now if now < self._full_until[name] else now + min(QUEUE_WAIT, (deadline - now) / 2)
        replicas, last_used = self.freshness.replicas, caller.state.replica

        def suits(slot: Slot) -> bool:
            node = slot.connection and slot.connection.info.start_time
            if last_used is not None:
                return node == last_used
            return node not in replicas or replicas[node].last_choice_until < now

        priority = caller.unit.priority(caller.started_at)
        try:
            if pool.acquire(owner, now, queue_until, deadline, priority, suits if len(replicas) > 1 else None):
                return None
        except Exception as error:
            if not is_connect_error(error):  # Such as a signal handler's.
                raise
            return "reader_down"
        if time.monotonic() >= deadline or outage.failing_since is not None:
            if outage.failing_since is None:
                self.endpoint.connect_failed(pool, psycopg.OperationalError("the reader is slow to connect"))
            return "reader_down"
        self._full_until[name] = time.monotonic() + REST
        return "reader_full"

    def _check_freshness(
        self, connection: PgConnection, pool: BoundedPool, since: float, why: str, caller: Caller
    ) -> str | None:
        info, now, state = connection.info, time.monotonic(), caller.state
        replica = self.freshness.replica(info.start_time)
        if now < replica.avoid_until:
            return "lag" if replica.lag is not None else "lag_unknown"
        if self._options.proxy:
            return None
        if state.replica not in (None, info.start_time):
            # The unit may have seen anything that was committed before its last read.
            seen = state.read_at + (MARGIN if info.is_aurora else 0)
            if seen > max(since, now - self._max_lag):
                since, why = seen, "other_replica"
                if not info.is_aurora and not self._sample(seen, caller):
                    return "lag_unknown"
        bound = now - self._max_lag
        if info.is_aurora:
            if not replica.meets(since, bound) or now - replica.probed_at > REST:
                replica = self.freshness.probe(connection, now + pool.silence_limit)
                pool.labels.lag = replica.lag
        elif not replica.meets(since, bound):
            replica = self._catch_up(connection, pool, replica, since, bound)
        if replica.meets(since, bound):
            return None
        replica.last_choice_until = time.monotonic() + RECHECK_LAG_AFTER
        if replica.lag is None or replica.lag > self._max_lag:
            replica.avoid_until = time.monotonic() + RECHECK_LAG_AFTER
            return "lag_unknown" if replica.lag is None else "lag"
        return why if since > bound else "lag"

    def check_afterwards(
        self, caller: Caller, info: ServerInfo, pool: BoundedPool, row: Row, sent_at: float
    ) -> str | None:
        """Behind a proxy it is known only with the rows which replica gave them."""
        state, now = caller.state, time.monotonic()
        replica = self.freshness.digest(row, info.is_aurora, sent_at)
        pool.labels.lag = replica.lag
        if not replica.meets(-math.inf, sent_at - self._max_lag):
            marker = self.freshness.replica(info.start_time)
            marker.avoid_until, marker.lag = now + RECHECK_LAG_AFTER, replica.lag
            return "lag_unknown" if replica.lag is None else "lag"
        if state.replica not in (None, row[0]) and now - state.read_at < self._max_lag + MARGIN:
            return "other_replica"
        state.replica = row[0]
        return None

    def _catch_up(
        self, connection: PgConnection, pool: BoundedPool, replica: Replica, since: float, bound: float
    ) -> Replica:
        """A healthy standby is milliseconds behind, which is worth one short wait."""
        self.freshness.compare(replica, connection.info.start_time)
        began, pause = time.monotonic(), 0.0005
        while not replica.meets(since, bound):
            replica = self.freshness.probe(connection, time.monotonic() + pool.silence_limit)
            now = time.monotonic()
            if replica.meets(since, bound) or replica.lag is None or now < self._impatient_until:
                break
            if replica.probed_at - began > CATCH_UP_WAIT:
                self._impatient_until = now + REST
                self._nudge(now)
                break
            time.sleep(pause)
            pause *= 2
        if replica.fresh_as_of >= self.freshness.sampled_at:
            self._impatient_until = 0.0
        pool.labels.lag = replica.lag
        return replica

    def _nudge(self, now: float) -> None:
        newest, pool = self.freshness.samples[0], self._writer.main
        if newest.position > newest.flushed:
            with contextlib.suppress(psycopg.Error), pool.loan() as loan:
                if connection := _spare(loan, pool):
                    connection.query(NUDGE, now + pool.silence_limit)

    def _sample(self, needed: float, caller: Caller) -> bool:
        """See that the writer's position has been sampled since `needed`. Concurrent callers share a probe."""
        freshness, now = self.freshness, time.monotonic()
        required = freshness.sampled_at < needed
        # Sampling early gives a steadily lagging replica an older sample to be measured against.
        if not required and now - freshness.sampled_at < self._max_lag / 4:
            return True
        pool = self._writer.pool(caller.scope.pool)
        name, own = pool.labels.name, threading.Lock()
        with own:  # Others wait for the lock of whoever is sampling, which no exception can leave held.
            until = now + self._share(QUEUE_WAIT, caller) * required
            while (other := self._sampling.get(name)) is not None and other.locked():
                if not other.acquire(timeout=max(until - time.monotonic(), 0)):
                    return not required
                other.release()
                if freshness.sampled_at >= needed:
                    return True
            self._sampling[name] = own
            with pool.loan() as loan:
                connection = self._writer.acquire(loan, pool, caller) if required else _spare(loan, pool)
                if connection is None or loan.slot is None:
                    return True
                try:
                    deadline = caller.deadline(pool.limits) + 0.1
                    freshness.sample(connection, min(time.monotonic() + pool.silence_limit, deadline))
                except psycopg.Error as error:
                    self._probe_failed(self._writer, pool, loan.slot, error)
                    return not required
        return True

    def _probe_failed(self, endpoint: Endpoint, pool: BoundedPool, slot: Slot, error: psycopg.Error) -> str:
        if slot.connection is None or slot.connection.status != IDLE:
            endpoint.lost(pool, slot, error)
            return "reader_down"
        slot.connection.needs_role_check = endpoint is self._writer
        pool.labels.lag = None
        self._unknown_until = time.monotonic() + REST
        return "lag_unknown"

    def is_degraded(self) -> bool:
        if self.is_off:
            return False
        now, replicas = time.monotonic(), list(self.freshness.replicas.values())
        lags = [replica.lag or 0 for replica in replicas if now - replica.probed_at < self._max_lag]
        return self._probe.down_for() is not None or min(lags, default=0) > self._max_lag


def _spare(owner: Owner, pool: BoundedPool) -> PgConnection | None:
    now = time.monotonic()
    if pool.outage.failing_since is None:
        with contextlib.suppress(psycopg.Error):
            return pool.acquire(owner, now, now, now + QUEUE_WAIT)
    return None
