"""The metrics of this process through OpenTelemetry's API. The app sets up the SDK."""

import functools
from collections.abc import Callable, Iterator

from opentelemetry.metrics import CallbackOptions, Meter, Observation, get_meter

from ..pool.stats import WAIT_BUCKETS
from .definitions import METRICS, WAIT_TIME_HELP, Deltas, Metric, wait_times
from .totals import PoolTotals, own_pools, summed

_PREFIX = "db.client.connection."
_CONVENTIONAL = {
    "max_open": "max",
    "max_idle": "idle.max",
    "waiting": "pending_requests",
    "in_use": "count",
    "idle": "count",
}
_STATES = {"in_use": "used", "idle": "idle"}


class Instruments:
    def __init__(self, meter: Meter) -> None:
        by_name: dict[str, list[Metric]] = {}
        for metric in METRICS:
            by_name.setdefault(_CONVENTIONAL.get(metric.name, metric.name), []).append(metric)
        for name, metrics in by_name.items():
            first = metrics[0]
            create: Callable[..., object] = meter.create_observable_counter
            if first.kind == "gauge" and first.unit == "seconds":
                create = meter.create_observable_gauge
            elif first.kind == "gauge":  # Connections add up over processes, and lag does not.
                create = meter.create_observable_up_down_counter
            unit = "s" if first.unit == "seconds" else f"{{{first.unit}}}"
            description = "Connections by state" if first.name in _STATES else first.help
            create(_PREFIX + name, [functools.partial(_observe, metrics)], unit, description)
        histogram = functools.partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=WAIT_BUCKETS
        )
        self._wait_time = histogram(_PREFIX + "wait_time", description=WAIT_TIME_HELP)
        self._create_time = histogram(_PREFIX + "create_time", description="Time to open a connection")
        self._deltas = Deltas()

    def tick(self) -> None:
        """Histograms cannot be observed, so they are fed here, off the request path."""
        for pool, grown in self._deltas.take():
            attributes = _attributes(pool)
            for length, count in wait_times(grown):
                for _ in range(count):
                    self._wait_time.record(length, attributes)
            for _ in range(grown.connects):
                self._create_time.record(grown.connect_duration / grown.connects, attributes)


@functools.cache
def instruments() -> Instruments:
    return Instruments(get_meter("pool_integrations"))


def _attributes(pool: PoolTotals) -> dict[str, str]:
    return {_PREFIX + "pool.name": f"{pool.database}/{pool.name}/{pool.role}"}


def _observe(metrics: list[Metric], _: CallbackOptions) -> Iterator[Observation]:
    for pool in summed(own_pools()):
        for metric in metrics:
            state = {_PREFIX + "state": _STATES[metric.name]} if metric.name in _STATES else {}
            for reason, value in metric.read(pool):
                yield Observation(value, _attributes(pool) | state | ({"reason": reason} if reason else {}))
