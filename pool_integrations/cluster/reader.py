"""Decides whether a read may use the reader, and finds a connection that is fresh enough."""

import contextlib
import math
import threading
import time
from typing import TYPE_CHECKING

import psycopg
from psycopg import pq

from .. import process
from ..errors import PoolTimeout
from ..pool.member import IDLE, Member, rows_of
from .call import Call
from .clients import NO_DEMAND, Demand
from .freshness import NUDGE, Freshness, Replica
from .route import Route
from .route_pool import RoutePool
from .units import Request, Scope, Unit, Visit, strays

if TYPE_CHECKING:
    from .database import Database

MARGIN = 3.0
"""Added to MAX_LAG where there are no positions: 2 s for Aurora's sampling and 1 s for clock skew."""
QUEUE_WAIT = 0.25
DIAL_WAIT = 1.0
CATCH_UP_WAIT = 0.02
REST = 1.0
"""After a wait that came to nothing, reads do not wait again for this long."""
RECHECK_LAG_AFTER = 0.25
SEEK_ANOTHER_AFTER = 5.0


class Reader:
    def __init__(self, database: "Database") -> None:
        self.database = database
        self.route = Route(database)
        self.max_lag = database.options.max_lag
        self.freshness = Freshness(self.max_lag)
        self.is_off = False
        """Set while the database is a test's, which the reader knows nothing of."""
        process.register_after_fork(self)

    def after_fork(self) -> None:
        # Made on first use: gevent replaces threading.Lock after the fork, and these are held across I/O.
        self._sampling: dict[str, threading.Lock] = {}
        self._full_until = dict.fromkeys(self.route.pools, 0.0)
        self._impatient_until = self._unknown_until = 0.0
        self._sought_at = time.monotonic()

    def objection(self, call: Call) -> str | None:
        """Why this unit's reads stay on the writer now, if they do."""
        unit, scope, visit = call.unit, call.scope, call.visit
        if scope.wish == "writer":
            return "use_writer"
        if self.is_off or (scope.wish is None and not unit.may_use_reader):
            return "method" if unit.is_request and not self.is_off else "background"
        if visit.parked and any(member.session.pinned for member in visit.parked):
            return "pinned"
        if visit.writer_at > (scope.since if unit.is_command else -math.inf):
            return "used_writer"
        return None

    def lend(self, call: Call, held: Member | None) -> Member | str:
        """A fresh enough connection, or the reason for none. `held` is vetted in place of a new loan."""
        pool, now = self.route.pool(call.scope.pool), call.began
        if held is None and pool.slots.failing_since is not None and not pool.slots.idle:
            self._redial(pool, now)
            return "reader_down"
        if now < self._unknown_until:
            return "lag_unknown"
        demand = self._demand(call.unit, call.scope, call.visit)
        if reason := self.objection(call):  # CLIENT_KEY may have used the writer.
            return reason
        facts = self.database.writer.latest or self.route.latest or self.database.first_contact()
        exact = not facts.aurora and not self.database.options.proxy
        if demand.since == math.inf or (not exact and time.time() - demand.wrote_at < self.max_lag + MARGIN):
            return demand.reason
        since = demand.since if exact else -math.inf
        if not facts.aurora and not self._sample(max(since, now - self.max_lag), call):
            return "lag_unknown"

        member = held or self._borrow(pool, call)
        if isinstance(member, str):
            return member
        reason = "reader_error"
        try:
            reason = self._vet(member, since, demand.reason, call)
        except PoolTimeout:
            raise
        except psycopg.Error as error:
            reason = self._probe_failed(self.route, member, error)
        finally:
            if reason is not None and held is None:
                self._put_back(pool, member, reason)
        return reason or member

    def _demand(self, unit: Unit, scope: Scope, visit: Visit) -> Demand:
        consistency = self.database.options.consistency
        if consistency == "eventual":
            return NO_DEMAND
        start = scope.since if unit.is_command else unit.started
        if consistency == "strong":
            return Demand(start, math.inf, "request_start")
        if isinstance(unit, Request) and unit.client is not None:
            demand = unit.client.demand(unit)
        else:
            wrote_at = time.time() - (time.monotonic() - visit.writer_at) if visit.wrote else -math.inf
            demand = Demand(start, wrote_at, "request_start")
        return Demand(strays.wrote_at, math.inf) if strays.wrote_at > max(start, demand.since) else demand

    def _redial(self, pool: RoutePool, now: float) -> None:
        """Probe a lost reader in the background, so that no request pays."""
        if now - pool.slots.failed_at > REST / 2:
            with contextlib.suppress(Exception):  # The pool has noted and logged it.
                if member := pool.lend(now, now, now, now):
                    pool.take_back(member)

    def _share(self, wait: float, call: Call) -> float:
        """A wait that is only a try must leave most of the timeout to the writer."""
        return min(wait, call.unit.patience(self.database.options.limits) / 3)

    def _borrow(self, pool: RoutePool, call: Call) -> Member | str:
        now, name, visit = time.monotonic(), pool.slots.name, call.visit
        patience = now + self._share(QUEUE_WAIT + DIAL_WAIT, call)
        queue_until = now if now < self._full_until[name] else now + min(QUEUE_WAIT, (patience - now) / 2)
        replicas = self.freshness.replicas

        def suits(member: Member) -> bool:
            run_id = member.session.run_id
            if visit.replica is not None:
                return bool(run_id == visit.replica)
            return run_id not in replicas or replicas[run_id].avoid_until < now

        try:
            member = pool.lend(
                now, queue_until, patience, *call.unit.standing(call.began), suits if len(replicas) > 1 else None
            )
        except Exception:  # The pool has noted and logged it.
            return "reader_down"
        if member is not None:
            return member
        if time.monotonic() >= patience or pool.slots.failing_since is not None:
            if pool.slots.failing_since is None:
                self.route.dial_failed(pool, psycopg.OperationalError("the reader is slow to connect"))
            return "reader_down"
        self._full_until[name] = time.monotonic() + REST
        return "reader_full"

    def _vet(self, member: Member, since: float, why: str, call: Call) -> str | None:
        session, now, visit = member.session, time.monotonic(), call.visit
        replica = self.freshness.replica(session.run_id)
        if now < replica.avoid_until:
            return "lag" if replica.lag is not None else "lag_unknown"
        if self.database.options.proxy:
            return None
        if visit.replica not in (None, session.run_id):
            # The unit may have seen anything that was committed before its last read.
            seen = visit.read_at + (MARGIN if session.aurora else 0)
            if seen > max(since, now - self.max_lag):
                since, why = seen, "other_replica"
                if not session.aurora and not self._sample(seen, call):
                    return "lag_unknown"
        bound = now - self.max_lag
        if session.aurora:
            if not replica.meets(since, bound) or now - replica.probed_at > REST:
                replica = self.freshness.probe(member, now + member.pool.silence_limit)
                member.pool.slots.lag = replica.lag
        elif not replica.meets(since, bound):
            replica = self._catch_up(member, replica, since, bound)
        if replica.meets(since, bound):
            return None
        if replica.lag is None or replica.lag > self.max_lag:
            replica.avoid_until = time.monotonic() + RECHECK_LAG_AFTER
            return "lag_unknown" if replica.lag is None else "lag"
        return why if since > bound else "lag"

    def judge_afterwards(self, call: Call, member: Member, probe: pq.abc.PGresult) -> str | None:
        """Behind a proxy it is known only with the rows which replica gave them."""
        [row], visit, now = rows_of(probe), call.visit, time.monotonic()
        replica = self.freshness.digest(row, member.session.aurora, member.lent_at)
        member.pool.slots.lag = replica.lag
        if not replica.meets(-math.inf, member.lent_at - self.max_lag):
            marker = self.freshness.replica(member.session.run_id)
            marker.avoid_until, marker.lag = now + RECHECK_LAG_AFTER, replica.lag
            return "lag_unknown" if replica.lag is None else "lag"
        if visit.replica not in (None, row[0]) and now - visit.read_at < self.max_lag + MARGIN:
            return "other_replica"
        visit.replica = row[0]
        return None

    def _catch_up(self, member: Member, replica: Replica, since: float, bound: float) -> Replica:
        """A healthy standby is milliseconds behind, which is worth one short wait."""
        self.freshness.compare(replica, member.session.run_id)
        began, pause = time.monotonic(), 0.0005
        while not replica.meets(since, bound):
            replica = self.freshness.probe(member, time.monotonic() + member.pool.silence_limit)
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
        member.pool.slots.lag = replica.lag
        return replica

    def _nudge(self, now: float) -> None:
        newest, pool = self.freshness.samples[0], self.database.writer.main
        if newest.position > newest.flushed and (member := self._spare(pool)) is not None:
            try:
                with contextlib.suppress(psycopg.Error):
                    member.ask(NUDGE, now + pool.silence_limit)
            finally:
                pool.take_back(member)

    def _sample(self, needed: float, call: Call) -> bool:
        """See that the writer's position has been sampled since `needed`. Concurrent callers share a probe."""
        freshness, writer, now = self.freshness, self.database.writer, time.monotonic()
        required = freshness.sampled_at < needed
        # Sampling early gives a steadily lagging replica an older sample to be measured against.
        if not required and now - freshness.sampled_at < self.max_lag / 4:
            return True
        pool = writer.pool(call.scope.pool)
        lock = self._sampling.setdefault(pool.slots.name, threading.Lock())
        if not lock.acquire(timeout=self._share(QUEUE_WAIT, call) if required else 0):
            return not required
        try:
            if required and freshness.sampled_at >= needed:
                return True
            member = writer.borrow(pool, call.unit, call.began) if required else self._spare(pool)
            if member is None:
                return True
            try:
                freshness.sample(
                    member, min(time.monotonic() + pool.silence_limit, call.deadline(pool.slots.limits) + 0.1)
                )
            except psycopg.Error as error:
                self._probe_failed(writer, member, error)
                return not required
            finally:
                pool.take_back(member)
            return True
        finally:
            lock.release()

    def _spare(self, pool: RoutePool) -> Member | None:
        now = time.monotonic()
        if pool.slots.failing_since is None:
            with contextlib.suppress(psycopg.Error):
                return pool.lend(now, now, now + QUEUE_WAIT, now)
        return None

    def _probe_failed(self, route: Route, member: Member, error: psycopg.Error) -> str:
        if member.pgconn.transaction_status != IDLE:
            route.lost(member, error)
            return "reader_down"
        member.session.role_in_doubt = route.role == "writer"
        member.pool.slots.lag = None
        self._unknown_until = time.monotonic() + REST
        return "lag_unknown"

    def _put_back(self, pool: RoutePool, member: Member, reason: str) -> None:
        now = time.monotonic()
        if reason in ("lag", "lag_unknown") and now - self._sought_at > SEEK_ANOTHER_AFTER:
            # The endpoint may give the next connection a better replica.
            self._sought_at = now
            pool.slots.discard(member)
        else:
            pool.take_back(member, last_choice=True)

    def failed(self, member: Member, error: psycopg.Error) -> None:
        """A read failed. A recovery conflict ends one session, and says nothing of the server."""
        if member.connection.closed and error.sqlstate not in ("40001", "40P01", "57P04"):
            self.route.lost(member, error)
        elif (error.sqlstate or "").startswith("42"):
            self.route.catalog.forget()

    @property
    def is_lagging(self) -> bool:
        now = time.monotonic()
        recent = [
            replica for replica in list(self.freshness.replicas.values()) if now - replica.probed_at < self.max_lag
        ]
        return bool(recent) and all(replica.lag is not None and replica.lag > self.max_lag for replica in recent)
