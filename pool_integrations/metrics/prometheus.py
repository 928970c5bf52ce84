"""The metrics in Prometheus's text format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.core import Metric as Family

from ..pool.stats import WAIT_BUCKETS
from .definitions import METRICS, WAIT_TIME_HELP
from .totals import PoolTotals

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LABELS = ("service", "database", "pool", "role")


@dataclass
class _Collector:
    pools: Sequence[PoolTotals]

    def collect(self) -> Iterator[Family]:
        for metric in METRICS:
            name = f"db_pool_{metric.name}{'_seconds' if metric.unit == 'seconds' else ''}"
            family = Family(name, metric.help, metric.kind)
            for pool in self.pools:
                for reason, value in metric.read(pool):
                    labels = dict(zip(_LABELS, pool.key, strict=True)) | ({"reason": reason} if reason else {})
                    family.add_sample(f"{name}_total" if metric.kind == "counter" else name, labels, value)
            yield family
        waits = HistogramMetricFamily("db_pool_wait_time_seconds", WAIT_TIME_HELP, labels=_LABELS)
        bounds = [*map(str, WAIT_BUCKETS), "+Inf"]
        for pool in self.pools:
            buckets = zip(bounds, accumulate(pool.wait_buckets), strict=True)
            waits.add_metric(pool.key, list(buckets), pool.wait_duration)
        yield waits


def render(pools: Sequence[PoolTotals]) -> bytes:
    return generate_latest(_Collector(pools))
