"""The error of a wait that came to nothing."""

import time
from typing import Any

from sqlalchemy import exc
from sqlalchemy.engine import ExceptionContext

from ..errors import PoolTimeout
from ..upstream.psycopg import init_error
from .pool import Pool


class EngineTimeout(PoolTimeout, exc.OperationalError, exc.TimeoutError):
    """A PoolTimeout as an Engine raises it: handlers written for a stock pool catch it too."""

    def __init__(self, timeout: PoolTimeout) -> None:
        self.statement = self.params = self.ismulti = None
        self.orig, self.hide_parameters, self.connection_invalidated = timeout, True, False
        self.detail: list[str] = []
        init_error(self)
        self.args = timeout.args

    def __str__(self) -> str:
        return str(self.orig)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.orig,)


def timed_out(pool: Pool, waited: float) -> PoolTimeout:
    pool.counters.timeouts += 1
    stats = pool.snapshot()
    lines = [
        f"no usable connection in the {pool.labels} after {waited:.1f} s: {stats.in_use} of MAX_OPEN "
        f"{stats.max_open} in use, {stats.idle} idle, {stats.waiting} waiting. Run poolcheck for the remedy."
    ]
    lines += [f"  held {held.seconds:.1f} s ({held.kind}) by {held.site}" for held in stats.holders[:3]]
    if stats.last_failure:
        ago = time.monotonic() - pool.outage.failed_at
        lines.append(f"  last connect failure, {ago:.1f} s ago: {stats.last_failure}")
    return PoolTimeout("\n".join(lines))


def keep_timeout_type(context: ExceptionContext) -> BaseException | None:
    if isinstance(context.original_exception, PoolTimeout):
        return EngineTimeout(context.original_exception)
    return None
