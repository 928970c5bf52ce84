"""Units of work: a request, a task, an app context, or else the thread."""

import math
import sys
import threading
import time
import weakref
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from .. import process
from ..config import DEFAULT, Limits

if TYPE_CHECKING:
    from ..pool.member import Member
    from .clients import Client

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class Holder(Protocol):
    def unit_ended(self, unit: "Unit") -> None: ...


class Visit:
    """What one unit has done with one database."""

    __slots__ = ("needs_cookie", "parked", "read_at", "replica", "writer_at", "written_on", "wrote")

    def __init__(self) -> None:
        self.wrote = self.needs_cookie = False
        self.writer_at = self.read_at = -math.inf
        self.replica: str | None = None
        self.written_on: object = None
        self.parked: list[Member] = []
        """Connections that the unit keeps while no logical connection has them."""

    def give_back(self, *, pinned_too: bool) -> None:
        for member in list(self.parked):
            if (pinned_too or not member.session.pinned) and self.unpark(member):
                member.pool.take_back(member)  # type: ignore[attr-defined]

    def unpark(self, member: "Member") -> bool:
        """Atomic, as several threads may serve one request."""
        try:
            self.parked.remove(member)
        except ValueError:
            return False
        return True


class Unit:
    is_request = is_thread = False
    is_command = True
    """A thread or an app context, which may run one command or many jobs."""
    keeps_writes = ended = timed_out = False
    client: "Client | None" = None
    active_at = math.inf
    """When its last loan ended."""

    def __init__(self, method: str | None = None) -> None:
        self.may_use_reader = method in SAFE_METHODS
        self.started = self.noted_at = time.monotonic()
        self.visits: dict[str, Visit] = {}
        self.holders: dict[int, weakref.ref[Holder]] = {}
        """The logical connections that hold a loan between statements."""

    def visit(self, database: str) -> Visit:
        return self.visits.get(database) or self.visits.setdefault(database, Visit())

    def patience(self, limits: Limits) -> float:
        return limits.timeout if self.is_request else limits.background_timeout

    def standing(self, now: float) -> tuple[float, float]:
        """For a pool's queue: the age of this work, and for how long it has been away from the database."""
        return (self.started, max(now - self.active_at, 0.0)) if self.is_request else (now, 0.0)

    def give_back_unpinned(self) -> None:
        for visit in list(self.visits.values()):
            if visit.parked:
                visit.give_back(pinned_too=False)

    def enter(self) -> "Scope":
        """Make this the current unit, free of overrides. Gives the scope to restore."""
        outer = scope.get()
        scope.set(Scope(self))
        return outer

    def end(self) -> None:
        self.ended, self.keeps_writes = True, False
        if not (self.visits or self.holders):
            return
        process.notice_fork()
        try:
            for reference in list(self.holders.values()):
                if (holder := reference()) is not None:
                    holder.unit_ended(self)
        finally:
            for visit in list(self.visits.values()):
                if visit.parked:
                    visit.give_back(pinned_too=True)


class Task(Unit):
    is_command = False


class Request(Unit):
    is_request = keeps_writes = True
    is_command = False
    body_scope: "Scope | None" = None
    """The overrides of a view whose response does its queries after the view has returned."""

    def view_returned(self) -> None:
        self.keeps_writes = False
        if self.visits:
            self.give_back_unpinned()

    def overload_headers(self) -> dict[str, str]:
        """For the 503. A client may repeat only a request that wrote nothing."""
        retry = {} if any(visit.wrote for visit in self.visits.values()) else {"Retry-After": "1"}
        return {"Content-Type": "text/plain; charset=utf-8", "Cache-Control": "no-store", **retry}


class _Strays:
    wrote_at = -math.inf
    """When this process last wrote outside any request or task. A view may have been waiting for that write."""


strays = _Strays()

OVERLOAD_BODY = "The database is busy or unavailable.\n"


@dataclass(slots=True)
class Scope:
    """Never changed, as contexts share it. It is not frozen only because that is slower to build."""

    unit: Unit | None = None
    wish: str | None = None
    """"writer" or "reader", under `use_writer` and `use_reader`."""
    pool: str = DEFAULT
    since: float = -math.inf
    """When the outermost `use_reader` began, which stands in for the start of a job inside a command."""


scope: ContextVar[Scope] = ContextVar("pool_integrations.scope", default=Scope())  # noqa: B039


class _ThreadLife:
    """Owned by the thread's locals alone, so it dies with the thread and not at a collection."""

    def __init__(self) -> None:
        self.unit = Unit()
        self.unit.is_thread = True

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.unit.end()


# By class, since gevent replaces `threading.local` after a preloaded app has imported this module.
_locals: dict[type, threading.local] = {}


def thread_unit() -> Unit:
    local = _locals.get(threading.local) or _locals.setdefault(threading.local, threading.local())
    try:
        return local.life.unit  # type: ignore[no-any-return]
    except AttributeError:
        local.life = life = _ThreadLife()
        return life.unit


def current_unit() -> Unit:
    unit = scope.get().unit
    return thread_unit() if unit is None or unit.ended else unit
