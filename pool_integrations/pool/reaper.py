"""The one background thread. Checkout does not rely on it, as Lambda freezes it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from .. import process
from .registry import every_pool

logger = logging.getLogger("pool_integrations")

TICK = 0.25


def _tend_pools() -> None:
    for pool in every_pool():
        pool.tend()


class _Reaper:
    def __init__(self) -> None:
        self.chores: dict[Callable[[], object], bool] = {_tend_pools: True}
        """Each chore, and whether it worked last time."""
        process.register_after_fork(self)

    def after_fork(self) -> None:
        self.thread: threading.Thread | None = None

    def run(self) -> None:
        thread = self.thread
        while self.thread is thread:  # A greenlet outlives a fork.
            time.sleep(TICK)
            for chore, worked in list(self.chores.items()):
                try:
                    with process.delaying_forks():
                        chore()
                    self.chores[chore] = True
                except Exception:
                    self.chores[chore] = False
                    if worked:
                        logger.exception("a chore of the pool's reaper failed; it will be tried again")


_reaper = _Reaper()


def every_tick(chore: Callable[[], object]) -> None:
    _reaper.chores.setdefault(chore, True)


def ensure_running() -> None:
    with process.lock():
        if _reaper.thread is not None and (_reaper.thread.ident is None or _reaper.thread.is_alive()):
            return
        thread = _reaper.thread = threading.Thread(target=_reaper.run, name="pool-reaper", daemon=True)
    # Python starts no threads once it is shutting down.
    with contextlib.suppress(RuntimeError):
        thread.start()
