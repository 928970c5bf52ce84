"""The pools of this process."""

import weakref
from collections.abc import Hashable

from .. import process
from ..config import Limits
from .slots import Slots
from .stats import PoolStats

_all: weakref.WeakValueDictionary[Hashable, Slots] = weakref.WeakValueDictionary()
_superseded: weakref.WeakSet[Slots] = weakref.WeakSet()
# Keeps an app's pool from one build of the app to the next.
_kept: set[Slots] = set()


def slots_for(key: Hashable | None, limits: Limits, database: str, name: str, role: str) -> Slots:
    """The one `Slots` for a key, under its newest limits. With no key they are new, and die with their pool."""
    full_key = (object() if key is None else key, database, name, role)
    with process.lock():
        slots = _all.get(full_key)
        if slots is None:
            slots = _all[full_key] = Slots(limits, database, name, role)
        changed, slots.limits = slots.limits != limits, limits
        slots.engines += 1
        _superseded.discard(slots)
        if key is not None:
            _kept.add(slots)
    if changed:
        slots.retire()
    return slots


def supersede(slots: Slots) -> None:
    """Close a pool whose connection parameters are no longer in use."""
    with process.lock():
        _kept.discard(slots)
        _superseded.add(slots)
        slots.engines = 0
    slots.retire()


def every_pool() -> list[Slots]:
    with process.lock():
        return [slots for slots in _all.values() if slots.members or slots not in _superseded]


def pool_stats() -> list[PoolStats]:
    """A snapshot of each pool of this process."""
    return [slots.snapshot() for slots in every_pool()]
