"""The order in which a full pool serves its callers. The pool's lock guards all of it."""

import bisect
import heapq
import itertools
import threading
import time

from .slot import Owner, Source

LONGEST_DEFERRAL = 0.05
LONGEST_GIVING_WAY = 0.002

Priority = tuple[float, float]
"""When the caller's work began, where earlier goes first; and for how long it has been away from the database."""

_waking: "threading.Lock | None" = None
"""Locked until the caller that was served last, by any pool, is running."""


class Waiter:
    place: "Place"

    def __init__(self, owner: Owner, source: Source) -> None:
        self.owner, self.source = owner, source
        self._served, self._awake = threading.Lock(), threading.Lock()
        self._served.acquire()
        self._awake.acquire()

    def wait(self, timeout: float) -> None:
        self._served.acquire(timeout=timeout)
        self._awake.release()

    def wake(self) -> None:
        global _waking
        _waking = self._awake
        if self._served.locked():  # A hand-over that was interrupted is made again.
            self._served.release()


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
    """Oldest work first, so that a request's later statements do not go to the back.

    Work that has been away queues like new work for as long as it was away, up to LONGEST_DEFERRAL. If it went
    straight to the front, requests that wait on something else would fall into step and leave the pool idle together.
    """

    def __init__(self) -> None:
        self._arrivals = itertools.count()
        self._deferred: list[tuple[float, Place]] = []

    def join(self, waiter: Waiter, now: float, priority: Priority) -> None:
        arrival, (started_at, idle_for) = next(self._arrivals), priority
        waiter.place = (now if idle_for else started_at, arrival, waiter)
        if idle_for:
            heapq.heappush(self._deferred, (now + min(idle_for, LONGEST_DEFERRAL), (started_at, arrival, waiter)))
        bisect.insort(self, waiter.place)

    def leave(self, waiter: Waiter) -> None:
        if (at := 0 if self and self[0] is waiter.place else self._index(waiter)) is not None:
            del self[at]

    def withdraw(self, owner: Owner) -> None:
        for _, _, waiter in list(self):
            if waiter.owner is owner:
                self.leave(waiter)

    def first(self) -> Waiter:
        now = time.monotonic()
        while self._deferred and self._deferred[0][0] <= now:
            place = heapq.heappop(self._deferred)[1]
            if (at := self._index(waiter := place[2])) is not None:
                to = bisect.bisect_left(self, place, hi=at)
                # One step, so that no exception can take the waiter out of the queue.
                self[to : at + 1], waiter.place = [place, *self[to:at]], place
        return self[0][2]

    def _index(self, waiter: Waiter) -> int | None:
        at = bisect.bisect_left(self, waiter.place)
        return at if at < len(self) and self[at] is waiter.place else None
