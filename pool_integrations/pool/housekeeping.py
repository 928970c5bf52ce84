"""The one background thread. Checkout does not rely on it, as Lambda freezes it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from .. import process
from . import silence
from .registry import every_pool

logger = logging.getLogger("pool_integrations")

TICK = 0.25


def _tend_pools() -> None:
    for slots in every_pool():
        if slots.members:
            slots.close_idle()
            slots.report_leaks()
            silence.watch(slots)


class _Housekeeper:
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
                    chore()
                    self.chores[chore] = True
                except Exception:
                    self.chores[chore] = False
                    if worked:
                        logger.exception("pool housekeeping failed; it will be tried again")


_keeper = _Housekeeper()


def every_tick(chore: Callable[[], object]) -> None:
    _keeper.chores.setdefault(chore, True)


def ensure_running() -> None:
    with process.lock():
        if _keeper.thread is not None and (_keeper.thread.ident is None or _keeper.thread.is_alive()):
            return
        thread = _keeper.thread = threading.Thread(target=_keeper.run, name="pool-housekeeping", daemon=True)
    # Python starts no threads once it is shutting down.
    with contextlib.suppress(RuntimeError):
        thread.start()
