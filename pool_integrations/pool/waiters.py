"""The order in which a full pool serves its callers. The pool's lock guards all of it."""

import bisect
import heapq
import itertools
import threading
import time
from typing import TYPE_CHECKING

from .member import Member

if TYPE_CHECKING:
    from .bounded import BoundedPool

LONGEST_DEFERRAL = 0.05
LONGEST_GIVING_WAY = 0.002

_waking: "threading.Lock | None" = None
"""Locked until the caller that was served last, by any pool, is running."""


class Waiter:
    place: "Place"
    member: Member | None = None

    def __init__(self, pool: "BoundedPool") -> None:
        self.pool = pool
        self.wake, self.awake = threading.Lock(), threading.Lock()
        self.wake.acquire()
        self.awake.acquire()

    def serve(self, member: Member) -> None:
        global _waking
        self.member, _waking = member, self.awake
        self.wake.release()


def give_way() -> None:
    """Let whoever was just handed a connection run first, or it would lie unused for as long as we keep the GIL.

    It may switch greenlets and raise their timeouts, so it is no part of giving a connection back.
    """
    global _waking
    if (awake := _waking) is not None:
        _waking = None
        awake.acquire(timeout=LONGEST_GIVING_WAY)


Place = tuple[float, int, Waiter]


class Waiters(list[Place]):
    """Oldest request first, so that a request's later statements do not go to the back.

    A request that has been away queues like a new one for as long as it was away, up to LONGEST_DEFERRAL. If it went
    straight to the front, requests that wait on something else would fall into step and leave the pool idle together.
    """

    def __init__(self) -> None:
        self._arrivals = itertools.count()
        self._deferred: list[tuple[float, Place]] = []

    def join(self, waiter: Waiter, now: float, since: float, away: float) -> None:
        arrival = next(self._arrivals)
        waiter.place = (now if away else since, arrival, waiter)
        if away:
            heapq.heappush(self._deferred, (now + min(away, LONGEST_DEFERRAL), (since, arrival, waiter)))
        bisect.insort(self, waiter.place)

    def leave(self, waiter: Waiter) -> bool:
        """False if it had left already."""
        at = bisect.bisect_left(self, waiter.place)
        if at == len(self) or self[at] is not waiter.place:
            return False
        del self[at]
        return True

    def first(self) -> Waiter:
        now = time.monotonic()
        while self._deferred and self._deferred[0][0] <= now:
            place = heapq.heappop(self._deferred)[1]
            if self.leave(waiter := place[2]):
                waiter.place = place
                bisect.insort(self, place)
        return self[0][2]
