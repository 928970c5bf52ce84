"""The workers' shared statistics, and the exporters."""

import contextlib
import tempfile
from collections.abc import Callable
from importlib.util import find_spec

from ..config import Options
from ..errors import ConfigurationError
from ..pool import reaper
from . import workers

_EXTRAS = {"prometheus": "prometheus_client", "otel": "opentelemetry"}
_after_request: set[Callable[[], None]] = set()


def start(options: Options) -> None:
    """Arrange for this process to report. Nothing runs until it first uses a pool."""
    for extra in sorted(options.metrics & _EXTRAS.keys()):
        if find_spec(_EXTRAS[extra]) is None:
            raise ConfigurationError(
                f'DATABASE_POOL["METRICS"] has "{extra}", which is not installed: '
                f'pip install "pool-integrations[{extra}]"'
            )
    with contextlib.suppress(OSError):  # Its first call takes a lock, and uWSGI forks without waiting for our thread.
        tempfile.gettempdir()
    workers.publish_as(options.name)
    reaper.every_tick(workers.tick)
    if "cloudwatch" in options.metrics:
        from . import cloudwatch

        cloudwatch.start(options.name)
        reaper.every_tick(cloudwatch.tick)
        _after_request.add(cloudwatch.request_finished)
    if "otel" in options.metrics:
        from . import otel

        reaper.every_tick(otel.instruments().tick)


def request_finished() -> None:
    for callback in _after_request:
        callback()
