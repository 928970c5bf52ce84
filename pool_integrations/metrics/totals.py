"""Sums and differences of pool statistics."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ..pool import pool_stats
from ..pool.stats import Counters, Holder, PoolStats

_COUNTERS = tuple(counter.name for counter in fields(Counters))
_GAUGES = ("max_open", "max_idle", "open", "in_use", "idle", "waiting", "workers")
_OLDEST_HOLDERS = 5

PoolKey = tuple[str, str, str, str]


@dataclass(kw_only=True)
class PoolTotals(PoolStats):
    """One pool, summed over processes. `lag`, `down_for`, `engines` and `copies` are the worst of them."""

    service: str = ""
    workers: int = 1
    copies: int = 1
    """How many separate pools one process has with this name and address."""
    recent: Counters = field(default_factory=Counters)
    """The counters' growth in about the last minute."""

    @property
    def key(self) -> PoolKey:
        return self.service, self.database, self.name, self.role

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"holders": [vars(held) for held in self.holders], "recent": vars(self.recent)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], service: str) -> Self:
        holders = tuple(Holder(**holder) for holder in data["holders"])
        return cls(**{**data, "service": service, "holders": holders, "recent": Counters(**data["recent"])})

    def ended(self) -> "PoolTotals":
        """What is left when the process has gone: its counters."""
        return PoolTotals(
            **{name: getattr(self, name) for name in (*_COUNTERS, "service", "database", "name", "role")},
            **dict.fromkeys(_GAUGES, 0),  # type: ignore[arg-type]
            address=self.address,
        )


def own_pools() -> list[PoolTotals]:
    """This process's pools, with those that differ in nothing but identity merged."""
    groups: dict[tuple[PoolKey, str], list[PoolTotals]] = {}
    for stats in pool_stats():
        pool = PoolTotals(**{part.name: getattr(stats, part.name) for part in fields(PoolStats)})
        groups.setdefault((pool.key, pool.address), []).append(pool)
    merged = []
    for group in groups.values():
        merged.append(total := _sum(group))
        total.workers, total.copies = 1, len(group)
    return merged


def summed(pools: Iterable[PoolTotals]) -> list[PoolTotals]:
    groups: dict[PoolKey, list[PoolTotals]] = {}
    for pool in pools:
        groups.setdefault(pool.key, []).append(pool)
    writer_first = sorted(groups, key=lambda key: (key[:3], key[3] != "writer"))
    return [_sum(groups[key]) for key in writer_first]


def growth(now: Counters, before: Counters | None) -> Counters:
    """Never negative: a pool that was thrown away takes its counters with it."""
    before = before or Counters()
    grown: dict[str, Any] = {}
    for name in _COUNTERS:
        new, old = getattr(now, name), getattr(before, name)
        if isinstance(new, dict):
            grown[name] = dict(Counter(new) - Counter(old))
        elif isinstance(new, list):
            grown[name] = [max(a - b, 0) for a, b in zip(new, old, strict=True)]
        else:
            grown[name] = max(new - old, 0)
    return Counters(**grown)


def _sum(group: list[PoolTotals]) -> PoolTotals:
    def worst(name: str) -> Any:
        return max((value for pool in group if (value := getattr(pool, name)) is not None), default=None)

    holders = sorted((held for pool in group for held in pool.holders), key=lambda held: -held.seconds)
    return PoolTotals(
        **_add(group, _COUNTERS + _GAUGES),
        **{name: worst(name) for name in ("lag", "down_for", "last_failure", "address", "engines", "copies")},
        **{name: getattr(group[0], name) for name in ("service", "database", "name", "role")},
        holders=tuple(holders[:_OLDEST_HOLDERS]),
        recent=Counters(**_add([pool.recent for pool in group], _COUNTERS)),
    )


def _add(group: Iterable[Counters], names: Iterable[str]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for name in names:
        parts = [getattr(counters, name) for counters in group]
        if isinstance(parts[0], dict):
            by_key: dict[str, float] = totals.setdefault(name, {})
            for part in parts:
                for key, value in part.items():
                    by_key[key] = by_key.get(key, 0) + value
        elif isinstance(parts[0], list):
            totals[name] = [sum(column) for column in zip(*parts, strict=True)]
        else:
            totals[name] = sum(parts)
    return totals
