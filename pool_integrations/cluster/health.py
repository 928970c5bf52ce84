"""Finds out whether an endpoint is up, without ever queueing behind requests."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from .. import process
from ..pg.connection import PgConnection
from ..pool import BoundedPool
from ..pool.slot import Job, Slot
from .endpoint import Endpoint

PROBE_EVERY = 1.0
PROBE_WAIT = 1.0

Check = Callable[[Slot, PgConnection, BoundedPool], object]


class HealthProbe:
    def __init__(self, endpoint: Endpoint, check_role: Check | None = None) -> None:
        self._endpoint, self._check_role = endpoint, check_role
        process.register_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._probing: Job | None = None
        self._probed_at = -math.inf

    def down_for(self) -> float | None:
        """Probe, unless traffic or another probe has just shown the answer."""
        process.notice_fork()
        outage, now = self._endpoint.main.outage, time.monotonic()
        with self._lock:
            is_free = self._probing is None or self._probing.is_done
            if is_free and now - max(self._probed_at, outage.worked_at) >= PROBE_EVERY:
                self._probed_at, self._probing = now, Job(self._probe, lambda _: None)
        if (job := self._probing) is not None and not job.is_done:
            job.reclaim()  # Which starts it, unless another caller has.
            job.wait(self._probed_at + PROBE_WAIT - now)
        # The slots may all be taken by the very first connects.
        while self._endpoint.latest is None and outage.failing_since is None and time.monotonic() < now + PROBE_WAIT:
            time.sleep(0.01)
        return outage.down_for()

    def _probe(self, job: Job) -> None:
        pool, now = self._endpoint.main, time.monotonic()
        with contextlib.suppress(Exception), pool.loan() as loan:  # The pool has noted and logged it.
            connection = pool.acquire(loan, now, now, now + pool.silence_limit + PROBE_WAIT)
            if connection and loan.slot and self._check_role and connection.is_role_in_doubt:
                self._check_role(loan.slot, connection, pool)
