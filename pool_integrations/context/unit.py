"""Units of work: a request, a task, an app context, or else the thread."""

import math
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .. import process
from ..config import DEFAULT, Limits

TIMEOUTS_AFTER_A_WRITE = 3
"""A request that has written waits so many times TIMEOUT, since giving up would leave it half done."""


class Resource(Protocol):
    def unit_ended(self, unit: "UnitOfWork") -> None: ...


class FreshnessToken(NamedTuple):
    since: float
    """The reader must hold all that was committed before this moment of the monotonic clock."""
    wrote_at: float
    """The same on the wall clock, for servers that have no positions."""
    reason: str = "own_write"


ANY_AGE = FreshnessToken(-math.inf, -math.inf)


class SessionUser:
    """Stands for whoever may see a session's state. A connection is reset before it serves another."""

    ended = False


class DatabaseState:
    """What one unit has done with one database."""

    __slots__ = ("has_unrecorded_write", "last_written", "read_at", "replica", "user", "writer_at", "wrote")

    def __init__(self) -> None:
        self.wrote = self.has_unrecorded_write = False
        self.writer_at = self.read_at = -math.inf
        self.replica: str | None = None
        self.last_written: object = None
        """The connection of its latest write."""
        self.user = SessionUser()

    def end_session(self) -> None:
        self.user.ended, self.user = True, SessionUser()


class UnitOfWork:
    is_request = is_thread = may_use_reader = False
    is_background = True
    """A thread or an app context, which may run one command or many jobs."""
    wrote = ended = timed_out = False
    active_at = math.inf
    """When its last loan ended."""
    client_token: Callable[[float], FreshnessToken] | None = None
    """What a request's client must see, given the request's start."""
    body_scope: "Scope | None" = None
    """The overrides of a view whose response does its queries after the view has returned."""

    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.states: dict[str, DatabaseState] = {}
        self.resources: set[Resource] = set()

    def state(self, database: str) -> DatabaseState:
        return self.states.get(database) or self.states.setdefault(database, DatabaseState())

    def timeout(self, limits: Limits) -> float:
        if not self.is_request:
            return limits.background_timeout
        return limits.timeout * TIMEOUTS_AFTER_A_WRITE if self.wrote else limits.timeout

    def priority(self, now: float) -> tuple[float, float]:
        """For a pool's queue: when this work began, and for how long it has been away from the database."""
        if not self.is_request:
            return now, 0.0
        return (-math.inf, 0.0) if self.wrote else (self.started_at, max(now - self.active_at, 0.0))

    def end(self) -> None:
        """Safe to repeat, which finishes an end that was interrupted."""
        self.ended = True
        if self.resources:
            process.notice_fork()
            for resource in list(self.resources):
                resource.unit_ended(self)
        for state in list(self.states.values()):
            state.user.ended = True


class Task(UnitOfWork):
    is_background = False


class _UntrackedWrites:
    wrote_at = -math.inf
    """When this process last wrote outside any request or task. A view may have been waiting for that write."""


untracked_writes = _UntrackedWrites()


@dataclass(slots=True)
class Scope:
    """Never changed, as contexts share it. It is not frozen only because that is slower to build."""

    unit: UnitOfWork | None = None
    role: str | None = None
    """"writer" or "reader", under `use_writer` and `use_reader`."""
    pool: str = DEFAULT
    since: float = -math.inf
    """When the outermost `use_reader` began, which stands in for the start of a job in the background."""


scope: ContextVar[Scope] = ContextVar("pool_integrations.scope", default=Scope())  # noqa: B039


class Caller:
    """The work that wants a connection to one database."""

    __slots__ = ("scope", "started_at", "state", "unit")

    def __init__(self, database: str) -> None:
        self.scope = current = scope.get()
        self.unit = unit = thread_unit() if current.unit is None or current.unit.ended else current.unit
        self.state = unit.states.get(database) or unit.state(database)
        self.started_at = time.monotonic()
        """All of a statement's waits share one timeout, counted from here."""

    def deadline(self, limits: Limits) -> float:
        return self.started_at + self.unit.timeout(limits)


class _ThreadLife:
    """Owned by the thread's locals alone, so it dies with the thread and not at a collection."""

    def __init__(self) -> None:
        self.unit = UnitOfWork()
        self.unit.is_thread = True

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.unit.end()


# By class, since gevent replaces `threading.local` after a preloaded app has imported this module.
_locals: dict[type, threading.local] = {}


def thread_unit() -> UnitOfWork:
    local = _locals.get(threading.local) or _locals.setdefault(threading.local, threading.local())
    try:
        return local.life.unit  # type: ignore[no-any-return]
    except AttributeError:
        local.life = life = _ThreadLife()
        return life.unit


def current_unit() -> UnitOfWork:
    unit = scope.get().unit
    return thread_unit() if unit is None or unit.ended else unit
