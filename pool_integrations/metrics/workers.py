"""Each worker publishes its statistics, and any process of the host can sum them."""

import atexit
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .. import process
from . import store
from .target import Target, endpoints_of
from .totals import PoolKey, PoolTotals, growth, own_pools, summed

RECENT = 60.0
"""Seconds that `PoolTotals.recent` looks back."""
_PUBLISH_EVERY = 0.45
_REMEMBER_EVERY = 10.0
_TIDY_EVERY = 60.0
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}

logger = logging.getLogger("pool_integrations")


class _Publisher:
    def __init__(self) -> None:
        process.register_after_fork(self)

    def after_fork(self) -> None:
        self.id = f"{os.getpid()}-{os.urandom(4).hex()}"
        self.lock = threading.Lock()
        self.history: deque[dict[tuple[PoolKey, str], PoolTotals]] = deque(
            [{}], maxlen=round(RECENT / _REMEMBER_EVERY) + 1
        )
        self.publish_at = self.remember_at = self.tidy_at = 0.0
        self.has_warned = False

    def publish(self, *, tidy: bool = False) -> list[PoolTotals]:
        with self.lock:
            now = time.monotonic()
            self.publish_at = now + _PUBLISH_EVERY
            pools = own_pools()
            for pool in pools:
                pool.recent = growth(pool, self.history[0].get((pool.key, pool.address)))
            if now >= self.remember_at:
                self.remember_at = now + _REMEMBER_EVERY
                self.history.append({(pool.key, pool.address): pool for pool in pools})
            try:
                for service in tuple(_services):
                    store.write(service, self.id, pools)
                    if tidy:
                        store.tidy(service)
            except OSError as error:
                if not self.has_warned:
                    logger.warning("Pool statistics cannot be shared with poolcheck: %s", error)
                self.has_warned = True
            return pools


_services: set[str] = set()
_publisher = _Publisher()


def _own() -> _Publisher:
    process.notice_fork()
    return _publisher


def publish_as(service: str) -> None:
    _services.add(service)


def tick() -> None:
    own, now = _own(), time.monotonic()
    if now >= own.publish_at:
        if tidy := now >= own.tidy_at:
            own.tidy_at = now + _TIDY_EVERY
        own.publish(tidy=tidy)


@atexit.register
def _publish_last_counts() -> None:
    if _own().publish_at:
        _own().publish()


def of_host(service: str, databases: Iterable[Target], *, ended: bool = False) -> list[PoolTotals]:
    """The app's pools, summed over this worker and the others. `ended` adds the counters of past ones."""
    # Published first: a sum must not show counts that would vanish if this process were killed.
    own = store.Worker(_own().id, True, [replace(pool, service=service) for pool in _own().publish()])
    try:
        others = _others(service)
    except OSError:
        others = []
    return _sum([own, *(worker for worker in others if worker.running or ended)], databases)


def running(service: str, databases: Iterable[Target]) -> list[PoolTotals]:
    """The app's pools, summed over the other running processes of this host."""
    return _sum([worker for worker in _others(service) if worker.running], databases)


def running_on(params: Mapping[str, Any]) -> list[PoolTotals]:
    """The same for every app that uses one database, whatever its NAME and alias."""
    pools = []
    for service in store.services():
        for worker in _others(service):
            aliases = {pool.database for pool in worker.pools if _is_at(pool.address, params)}
            pools += [pool for pool in worker.pools if worker.running and pool.database in aliases]
    return summed(pools)


def _others(service: str) -> list[store.Worker]:
    return [worker for worker in store.read(service) if worker.id != _own().id]


def _sum(workers: Iterable[store.Worker], databases: Iterable[Target]) -> list[PoolTotals]:
    """Leaves out apps that have the same NAME and other databases, such as a test run."""
    endpoints = {database.name: endpoints_of(database).values() for database in databases}
    pools = []
    for worker in workers:
        aliased = [pool for pool in worker.pools if pool.database in endpoints]
        ours = [
            pool
            for pool in aliased
            if not pool.address or any(_is_at(pool.address, params) for params in endpoints[pool.database])
        ]
        if len(ours) == len(aliased) or any(pool.address for pool in ours):
            pools += ours + [pool for pool in worker.pools if pool.database not in endpoints]
    return summed(pools)


def _is_at(address: str, params: Mapping[str, Any]) -> bool:
    """Whether user@host:port/dbname agrees with all that the parameters say, the user aside."""
    server, _, dbname = address.rpartition("/")
    host, _, port = server.rpartition("@")[2].rpartition(":")
    for key, found in (("host", host), ("port", port), ("dbname", dbname)):
        given = str(params.get(key) or "")
        allowed = {given, *given.split(",")}
        if given and found not in (allowed | _LOOPBACK if allowed & _LOOPBACK else allowed):
            return False
    return bool(address)
