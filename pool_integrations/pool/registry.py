"""The pools of this process."""

import time
import weakref
from collections.abc import Callable, Hashable

from .. import process
from ..config import Limits
from .pool import Pool
from .stats import PoolLabels, PoolStats

_all: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()
_closed: weakref.WeakSet[Pool] = weakref.WeakSet()
# Keeps an app's pool from one build of the app to the next.
_kept: set[Pool] = set()


def pool_for(
    key: Hashable | None, limits: Limits, labels: PoolLabels, clock: Callable[[], float] = time.monotonic
) -> Pool:
    """The one pool for a key, under its newest limits. With no key it is new, and dies with its engine."""
    full_key = (object() if key is None else key, labels.database, labels.name, labels.role)
    with process.lock():
        pool = _all.get(full_key)
        if pool is None:
            pool = _all[full_key] = Pool(limits, labels, clock)
        has_changed, pool.limits = pool.limits != limits, limits
        pool.labels.engines += 1
        _closed.discard(pool)
        if key is not None:
            _kept.add(pool)
    if has_changed:
        pool.invalidate()
        pool.close_idle()
    return pool


def close(pool: Pool) -> None:
    """For a pool whose connection parameters are no longer in use."""
    with process.lock():
        _kept.discard(pool)
        _closed.add(pool)
        pool.labels.engines = 0
    pool.invalidate()
    pool.close_idle()


def every_pool() -> list[Pool]:
    with process.lock():
        return [pool for pool in _all.values() if pool not in _closed or pool.slots()]


def pool_stats() -> list[PoolStats]:
    """A snapshot of each pool of this process."""
    return [pool.snapshot() for pool in every_pool()]
