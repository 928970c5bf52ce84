"""The metrics as CloudWatch's Embedded Metric Format, on standard output."""

import atexit
import json
import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .. import process
from ..aws import on_lambda
from ..pool.stats import Counters
from .definitions import METRICS, Deltas, wait_times
from .totals import PoolTotals

NAMESPACE = "DatabasePool"
INTERVAL = 15.0
_IS_FROZEN_BETWEEN_REQUESTS = on_lambda()
_MAX_VALUES = 100  # With more, CloudWatch drops the whole event.
_PRINTS_ITS_RESULT = {"dumpdata", "inspectdb", "poolcheck", "shell", "shell_plus", "sqlmigrate"}


class _Emitter:
    def __init__(self) -> None:
        self.service: str | None = None
        self.deltas = Deltas()
        process.register_after_fork(self)

    def after_fork(self) -> None:
        self.lock = threading.Lock()
        self.due = time.monotonic() + INTERVAL
        self.has_emitted = self.has_served = False


_emitter = _Emitter()


def start(service: str) -> None:
    if _PRINTS_ITS_RESULT.isdisjoint(sys.argv[1:]):
        _emitter.service = service


def tick() -> None:
    if time.monotonic() >= _emitter.due:
        flush()


def request_finished() -> None:
    _emitter.has_served = True
    if _IS_FROZEN_BETWEEN_REQUESTS:
        flush()


def flush() -> None:
    process.notice_fork()
    if _emitter.service is None:
        return
    with _emitter.lock:
        _emitter.due, _emitter.has_emitted = time.monotonic() + INTERVAL, True
        for pool, grown in _emitter.deltas.take():
            for event in events(_emitter.service, pool, grown):
                # One write to the descriptor: Celery gives sys.stdout a log prefix, and workers share a pipe.
                with suppress(OSError):
                    os.write(1, json.dumps(event, separators=(",", ":")).encode() + b"\n")


@atexit.register
def _flush_last_counts() -> None:
    process.notice_fork()
    if _emitter.has_emitted or _emitter.has_served:  # A short command's output stays its own.
        flush()


def events(service: str, pool: PoolTotals, grown: Counters) -> Iterator[dict[str, Any]]:
    """One event for the pool, and one for each reason that has something to say."""
    by_reason: dict[str | None, dict[str, tuple[str, Any]]] = {None: {}}
    for metric in METRICS:
        unit = "Seconds" if metric.unit == "seconds" else "Count"
        for reason, value in metric.read(grown if metric.kind == "counter" else pool):
            by_reason.setdefault(reason, {})[metric.name.title().replace("_", "")] = unit, round(value, 6)
    if waits := _sample(wait_times(grown)):
        by_reason[None]["WaitTime"] = "Seconds", waits
    for reason, values in by_reason.items():
        names = {"Service": service, "Database": pool.database, "Pool": pool.name, "Role": pool.role}
        names |= {"Reason": reason} if reason else {}
        declared = [{"Name": name, "Unit": unit} for name, (unit, _) in values.items()]
        directive = {"Namespace": NAMESPACE, "Dimensions": [list(names)], "Metrics": declared}
        yield {
            "_aws": {"Timestamp": int(time.time() * 1000), "CloudWatchMetrics": [directive]},
            **{key: re.sub(r"[^ -~]", "_", name).strip()[:255] or "_" for key, name in names.items()},
            **{name: value for name, (_, value) in values.items()},
        }


def _sample(waits: list[tuple[float, int]]) -> list[float]:
    """Thinned in proportion, where there are too many, and never without the longest."""
    total = sum(count for _, count in waits)
    share = 1.0 if total <= _MAX_VALUES else (_MAX_VALUES - len(waits)) / total
    return [round(length, 6) for length, count in waits for _ in range(math.ceil(count * share))]
