"""The steps of connecting that depend on what the pool is for."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from ..config import Limits
from ..errors import describe
from ..pg import network
from ..pg.connection import PgConnection
from .pool import Pool
from .slot import Slot


class Connector(Protocol):
    @property
    def silence_limit(self) -> float:
        """For how long the server may leave a ping or a probe unanswered."""

    def connect_wait(self, usual: float) -> float:
        """For how long a caller waits on one connect before it tries another slot, given the last one's time."""

    def before_connect(self, slot: Slot, params: dict[str, Any]) -> None:
        """Complete libpq's parameters, in place."""

    def connect(self, slot: Slot, create: Callable[[], PgConnection]) -> PgConnection:
        """Call `create`, and set its connection up or refuse it."""

    def connect_failed(self, error: BaseException) -> None: ...

    def server_lost(self, slot: Slot, error: BaseException) -> None: ...

    def is_replaced(self, slot: Slot) -> bool:
        """Whether it is known that a stuck connection's address has come to lead to another server."""


class PlainConnector:
    """For a pool on its own, under a plain engine."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    @property
    def silence_limit(self) -> float:
        return default_silence_limit(self._pool.limits)

    def connect_wait(self, usual: float) -> float:
        return math.inf

    def before_connect(self, slot: Slot, params: dict[str, Any]) -> None:
        add_default_params(params, self.silence_limit)

    def connect(self, slot: Slot, create: Callable[[], PgConnection]) -> PgConnection:
        return create()

    def connect_failed(self, error: BaseException) -> None:
        self._pool.outage.failed(describe(error))

    def server_lost(self, slot: Slot, error: BaseException) -> None:
        if self._pool.is_current(slot):
            self.connect_failed(error)
            self._pool.invalidate(is_server_gone=True)
            self._pool.close_idle()

    def is_replaced(self, slot: Slot) -> bool:
        return False


def default_silence_limit(limits: Limits) -> float:
    return min(max(limits.timeout / 3, 1.0), 5.0)


def add_default_params(params: dict[str, Any], silence_limit: float) -> None:
    for key, value in {"connect_timeout": max(round(silence_limit), 2), **network.DEFAULT_PARAMS}.items():
        params.setdefault(key, value)
