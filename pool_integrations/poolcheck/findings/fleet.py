"""The fleet to size for: as declared, or else as far as it can be seen."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...config import Service
from ..budget import ServiceSpec
from ..plan import Server
from . import Finding, counted


@dataclass(frozen=True)
class ObservedProcesses:
    """Processes, by where they show."""

    on_host: int = 0
    on_server: int = 0
    web_concurrency: int = 0

    @property
    def running(self) -> int:
        return max(self.on_host, self.on_server)


def fleet(services: Mapping[str, Service], seen: ObservedProcesses, surge: float | None) -> tuple[ServiceSpec, ...]:
    if not services:
        processes = max(seen.running, seen.web_concurrency, 1)
        return (ServiceSpec("assumed", tasks=processes, surge=surge or Service.surge),)
    return tuple(
        ServiceSpec(
            name,
            service.tasks,
            service.processes or seen.web_concurrency or 1,
            service.threads,
            service.max_open,
            surge or service.surge,
        )
        for name, service in services.items()
    )


def fleet_findings(
    services: Mapping[str, Service], seen: ObservedProcesses, servers: Sequence[Server]
) -> Iterator[Finding]:
    tasks = servers[0].budget.fleet
    if not services:
        [assumed] = tasks
        basis = {
            1: "for lack of any sign of more",
            seen.web_concurrency: "from WEB_CONCURRENCY",
            seen.on_server: "as seen in pg_stat_activity",
            seen.on_host: "as running on this host",
        }[assumed.tasks]
        budgets = [budget for server in servers if not server.is_proxied for budget in server.budgets]
        most = min((budget.available // budget.per_process(assumed) for budget in budgets), default=None)
        fit = "" if most is None else f" {most:,} would fit, or {int(most / assumed.surge):,} with room to deploy."
        yield Finding(
            "fleet_assumed",
            "info",
            f"No services are declared, so the fleet is taken as {counted(assumed.tasks, 'process')}, {basis}.{fit}",
            "Declare autoscaling's peak in SERVICES, or with --service web=TASKSxPROCESSESxTHREADS.",
        )
        return
    unsaid = [name for name, service in services.items() if service.processes is None]
    if unsaid and seen.web_concurrency > 1:
        yield Finding(
            "processes_assumed",
            "info",
            f"Each task of {', '.join(unsaid)} is taken to run {seen.web_concurrency} processes, from WEB_CONCURRENCY.",
            "Give PROCESSES for each service.",
        )
    most = sum(service.tasks_during_deploy * service.processes for service in tasks)
    if seen.running > most:
        yield Finding(
            "fleet_larger",
            "warning",
            f"{counted(seen.running, 'process')} use the database now, but the declared services come to "
            f"{most:,} even during a deploy. The budget is too low.",
            "Correct TASKS and PROCESSES, and declare every service: workers and scheduled jobs too.",
        )
