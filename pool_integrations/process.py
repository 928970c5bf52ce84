"""State that belongs to one process, and must be built again in a forked child."""

import contextlib
import functools
import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

LONGEST_FORK_DELAY = 1.0
MAX_CLIENTS = 1024
"""Most sets of arguments for which `per_process` keeps a client. The oldest goes first."""


class ProcessBound(Protocol):
    def after_fork(self) -> None:
        """Forget what the parent had, locks included, without any I/O."""


_pid = os.getpid()
_bound: weakref.WeakSet[ProcessBound] = weakref.WeakSet()
# One lock a pid: an inherited lock may be held by a thread that the child does not have.
_locks: dict[int, threading.RLock] = {}


def register_after_fork(state: ProcessBound) -> None:
    """Calls `after_fork` now too, so that one method builds the state for every process."""
    with lock():
        state.after_fork()
        _bound.add(state)


def lock() -> threading.RLock:
    """The lock for this process's registries."""
    notice_fork()
    return _locks.setdefault(_pid, threading.RLock())


def notice_fork() -> None:
    """Call before touching bound state. The pid is the only sign of a fork that uWSGI leaves."""
    global _pid
    if _pid != (pid := os.getpid()):
        with _locks.setdefault(pid, threading.RLock()):
            if _pid != pid:
                for state in list(_bound):
                    state.after_fork()
                _locks.pop(_pid, None)
                _pid = pid


class _ForkBarrier:
    """Our threads call into libraries that have locks, and a child would inherit one that is held for good."""

    def __init__(self) -> None:
        register_after_fork(self)

    def after_fork(self) -> None:
        self.working: dict[threading.Lock, int] = {}
        self.forking: set[int] = set()

    def before_fork(self) -> None:
        self.forking.add(own := threading.get_ident())
        deadline = time.monotonic() + LONGEST_FORK_DELAY
        for work, thread in self.working.copy().items():
            if thread != own and work.acquire(timeout=max(deadline - time.monotonic(), 0)):
                work.release()

    def after_fork_in_parent(self) -> None:
        self.forking.discard(threading.get_ident())


_barrier = _ForkBarrier()
os.register_at_fork(
    before=_barrier.before_fork, after_in_parent=_barrier.after_fork_in_parent, after_in_child=notice_fork
)


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """For a helper thread's work: it does not begin during a fork, and a fork waits for its end."""
    working, work = _barrier.working, threading.Lock()
    deadline = time.monotonic() + 2 * LONGEST_FORK_DELAY
    while True:
        with work:
            working[work] = threading.get_ident()
            try:
                if not _barrier.forking or time.monotonic() > deadline:
                    yield
                    return
            finally:
                del working[work]
        time.sleep(0.001)


class _Clients:
    def __init__(self) -> None:
        self.built: dict[Hashable, Any] = {}
        self.inherited: list[Any] = []
        register_after_fork(self)

    def after_fork(self) -> None:
        # Kept, since a client's finalizer may shut down a socket that the parent still uses.
        self.inherited.extend(self.built.values())
        self.built = {}
        self.building: weakref.WeakValueDictionary[Hashable, threading.RLock] = weakref.WeakValueDictionary()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        with lock():
            building = self.building.setdefault(key, threading.RLock())
        with building:
            if key in self.built:
                return self.built[key]  # type: ignore[no-any-return]
            client = build()
            with lock():
                if len(self.built) >= MAX_CLIENTS:
                    del self.built[next(iter(self.built))]
                self.built[key] = client
            return client


def _frozen(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return dict, frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list, tuple(map(_frozen, value))
    if isinstance(value, set):
        return frozenset(value)
    if not isinstance(value, Hashable):
        raise TypeError(f"per_process cannot compare {type(value).__name__} arguments: pass hashable values")
    return value


def per_process(factory: Callable[P, T]) -> Callable[P, T]:
    """Build a client once for each process and set of arguments. A build that raises is not kept."""
    if inspect.iscoroutinefunction(factory):
        raise TypeError("per_process needs a plain function: a coroutine can be awaited only once")
    clients = _Clients()
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def client(*args: P.args, **kwargs: P.kwargs) -> T:
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        return clients.get(_frozen(arguments.arguments), lambda: factory(*args, **kwargs))

    return client
