"""The arithmetic: what a fleet can open, against what a server allows."""

import bisect
import math
from dataclasses import dataclass, replace

HEADROOM = 0.03
"""The share of the available connections that the suggested MAX_OPEN leaves free."""


@dataclass(frozen=True)
class PoolSpec:
    """One pool, which every process has."""

    database: str
    pool: str
    role: str
    max_open: int
    follows_max_open: bool = True
    """False for a named pool with a cap of its own."""


@dataclass(frozen=True)
class ServiceSpec:
    """One service at autoscaling's peak."""

    name: str
    tasks: int
    processes: int = 1
    threads: int | None = None
    max_open: int | None = None
    surge: float = 2.0

    @property
    def tasks_during_deploy(self) -> int:
        return math.ceil(round(self.tasks * self.surge, 6))

    def share(self, demand: PoolSpec, max_open: int | None = None) -> int:
        """What one process can open in a pool, with MAX_OPEN as it is or as given."""
        cap = (self.max_open or max_open if demand.follows_max_open else None) or demand.max_open
        return min(cap, self.threads or cap)


@dataclass(frozen=True)
class Budget:
    """One limit, of a server, a role or a database, and the pools that draw on it."""

    limit: int
    reserved: int
    demands: tuple[PoolSpec, ...]
    fleet: tuple[ServiceSpec, ...]
    limited_by: str = "max_connections"
    others: int = 0
    """Connections that other applications hold now."""
    spare: int = 0
    """The part of `reserved` that anyone may use. Other applications count against it first."""

    @property
    def taken(self) -> int:
        return max(self.others - self.spare, 0)

    @property
    def available(self) -> int:
        return max(self.limit - self.reserved - self.taken, 0)

    @property
    def needed(self) -> int:
        return self.need()

    @property
    def needed_during_deploy(self) -> int:
        return self.need(deploy=True)

    def per_process(self, service: ServiceSpec, max_open: int | None = None) -> int:
        return sum(service.share(demand, max_open) for demand in self.demands)

    def need(self, max_open: int | None = None, *, deploy: bool = False) -> int:
        fleet = self.fleet if max_open is None else following_max_open(self.fleet)
        return sum(
            (service.tasks_during_deploy if deploy else service.tasks)
            * service.processes
            * self.per_process(service, max_open)
            for service in fleet
        )

    def ceiling(self, *, deploy: bool = False, headroom: float = 0) -> int:
        """The largest MAX_OPEN that fits, or 0 if none does."""
        caps = range(1, self.available + 1)
        room = self.available * (1 - headroom)
        return bisect.bisect_right(caps, room, key=lambda cap: self.need(cap, deploy=deploy))

    @property
    def suggested(self) -> int:
        """The ceiling less some headroom, and no more than the fleet's threads can use."""
        cap = self.ceiling(headroom=HEADROOM) or min(self.ceiling(), 1)
        return min(cap, 1 + bisect.bisect_left(range(1, cap + 1), self.need(cap), key=self.need))


def following_max_open(fleet: tuple[ServiceSpec, ...]) -> tuple[ServiceSpec, ...]:
    """The fleet under another MAX_OPEN. A service keeps its own, unless that would leave nothing to change."""
    if all(service.max_open for service in fleet):
        return tuple(replace(service, max_open=None) for service in fleet)
    return fleet
