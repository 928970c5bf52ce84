"""The one definition of the metrics, which every exporter reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .. import process
from ..pool.stats import WAIT_BUCKETS, Counters
from .totals import PoolKey, PoolTotals, growth, own_pools, summed


@dataclass(frozen=True)
class Metric:
    name: str
    """The attribute of the statistics. One that holds a dict is reported by reason."""
    kind: Literal["gauge", "counter"]
    unit: str
    """What is counted, or "seconds"."""
    help: str

    def read(self, stats: Counters) -> Iterator[tuple[str | None, float]]:
        """Each reason, or None, with its value. An unknown value gives nothing."""
        value = getattr(stats, self.name)
        if isinstance(value, dict):
            yield from sorted(value.items())
        elif value is not None:
            yield None, value


METRICS = (
    Metric("max_open", "gauge", "connection", "The cap"),
    Metric("max_idle", "gauge", "connection", "Most connections kept while idle"),
    Metric("open", "gauge", "connection", "Connections that are open"),
    Metric("in_use", "gauge", "connection", "Connections on loan"),
    Metric("idle", "gauge", "connection", "Connections ready to be lent"),
    Metric("waiting", "gauge", "request", "Callers waiting now"),
    Metric("lag", "gauge", "seconds", "How far the reader was behind when last measured"),
    Metric("wait_count", "counter", "request", "Callers that had to wait"),
    Metric("wait_duration", "counter", "seconds", "Time spent waiting"),
    Metric("timeouts", "counter", "timeout", "Callers that gave up waiting"),
    Metric("loans", "counter", "loan", "Connections lent"),
    Metric("use_duration", "counter", "seconds", "Time that connections were on loan"),
    Metric("connects", "counter", "connection", "Connections opened"),
    Metric("connect_duration", "counter", "seconds", "Time spent opening connections"),
    Metric("connect_failures", "counter", "attempt", "Attempts to connect that failed"),
    Metric("max_idle_closed", "counter", "connection", "Connections closed by MAX_IDLE"),
    Metric("max_idle_time_closed", "counter", "connection", "Connections closed by MAX_IDLE_TIME"),
    Metric("max_lifetime_closed", "counter", "connection", "Connections closed by MAX_LIFETIME"),
    Metric("leaks", "counter", "loan", "Loans held longer than LEAK_AFTER"),
    Metric("pins", "counter", "loan", "Connections kept to the end of a request or task"),
    Metric("reads", "counter", "statement", "Plain reads"),
    Metric("writer_reads", "counter", "statement", "Reads that stayed on the writer despite a reader"),
    Metric("use_pool_ignored", "counter", "statement", "Statements that could not go to the pool that they asked for"),
    Metric("retries", "counter", "statement", "Statements that were safely run again"),
    Metric("outages", "counter", "outage", "Times that the server was lost"),
    Metric("failovers", "counter", "failover", "Times that the writer moved"),
)
WAIT_TIME_HELP = "How long callers waited, of those that had to"


def wait_times(counters: Counters) -> list[tuple[float, int]]:
    """Lengths of waits and how often each occurred, for exporters that want single observations.

    A pool keeps only buckets and a sum. These lengths fall in the same buckets and have the same sum.
    """
    longest = max(counters.wait_duration, 2 * WAIT_BUCKETS[-1])
    spans = zip((0.0, *WAIT_BUCKETS), (*WAIT_BUCKETS, longest), counters.wait_buckets, strict=True)
    used = [(low, high - low, count) for low, high, count in spans if count]
    if not used:
        return []
    above_floor = counters.wait_duration - sum(low * count for low, _, count in used)
    share = min(max(above_floor / sum(width * count for _, width, count in used), 1e-6), 1 - 1e-6)
    return [(low + share * width, count) for low, width, count in used]


class Deltas:
    """What this process's counters gained between one call of `take` and the next."""

    def __init__(self) -> None:
        process.register_after_fork(self)

    def after_fork(self) -> None:
        self._before: dict[PoolKey, PoolTotals] = {}

    def take(self) -> list[tuple[PoolTotals, Counters]]:
        process.notice_fork()
        before, self._before = self._before, {pool.key: pool for pool in summed(own_pools())}
        return [(pool, growth(pool, before.get(key))) for key, pool in self._before.items()]
