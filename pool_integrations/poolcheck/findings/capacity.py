"""Findings about the fleet's size."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ...aws import on_lambda
from ...config import DEFAULT
from ..budget import ServiceSpec
from ..instances import Instance
from ..plan import Server
from . import Finding, counted

_NEAR_LIMIT = 0.85
_FAR_ABOVE = 4
_STEEP_SURGE, _STEEP_GROWTH, _STEEP_PROCESSES = 3, 5, 50
_BATCH_WORDS = ("batch", "celery", "cron", "job", "worker")


def server_findings(server: Server, instance: Instance | None, seen_processes: int) -> Iterator[Finding]:
    yield from _proxy(server, seen_processes)
    if not server.is_proxied:
        yield from _fit(server)
    yield from _load(server, instance)


def _fit(server: Server) -> Iterator[Finding]:
    budget, lost = server.budget, server.without_replicas
    has = f"{server.address} has {budget.available:,} available under {budget.limited_by}"
    if budget.needed > budget.available:
        yield Finding(
            "over_limit",
            "error",
            f"At peak the fleet can open {counted(budget.needed, 'connection')}, but {has}.",
            _shrink(server.suggested, "run fewer processes, or raise the limit"),
        )
        return
    if over := [other for other in server.budgets if other.needed_during_deploy > other.available]:
        yield Finding(
            "over_limit_during_deploy",
            "warning",
            f"While old and new tasks overlap, the fleet can open {over[0].needed_during_deploy:,} connections, "
            f"but {server.address} has {over[0].available:,} available under {over[0].limited_by}.",
            _shrink(server.ceiling(deploy=True), "or replace fewer tasks at a time and say so with SURGE"),
        )
    if lost and lost.needed > lost.available:
        yield Finding(
            "over_limit_without_replica",
            "warning",
            "If the last replica is lost, a reader endpoint leads to the writer. The fleet can then open "
            f"{lost.needed:,} connections, but {server.address} has {lost.available:,} available.",
            _shrink(lost.suggested, "or keep two replicas"),
        )
    main = server.budgets[0]
    if main.taken or (main.others and main.needed + main.others > main.limit - main.reserved):
        names: Counter[str] = Counter()
        for client in server.others:
            names[client.application or f"unnamed, as {client.user}"] += client.connections
        listed = ", ".join(f"{name} ({count})" for name, count in names.most_common(3))
        # Someone's psql is what the reserve is for. Half of it gone at peak is not.
        crowded = main.needed + main.others > main.limit - main.reserved + main.spare // 2
        yield Finding(
            "other_applications",
            "warning" if crowded else "info",
            f"Other applications hold {counted(main.others, 'connection')} on {server.address}: {listed}. "
            f"They use up {min(main.others, main.spare)} of the {main.spare} reserved for migrations and people.",
            "Add their peak to RESERVED, so that the budget does not depend on when it is checked.",
        )


def _shrink(max_open: int, otherwise: str) -> str:
    if max_open:
        return f"Set MAX_OPEN to {max_open}, {otherwise}."
    return f"No MAX_OPEN is small enough: use a proxy, {otherwise}."


def _proxy(server: Server, seen_processes: int) -> Iterator[Finding]:
    budget = server.budget
    processes = sum(service.tasks * service.processes for service in budget.fleet)
    reason = None
    if any(map(_is_lambda, budget.fleet)):
        reason = "Lambda opens connections for each concurrent invocation, and frozen ones stay open"
    elif not server.ceiling() and processes > 1 and budget.available:
        reason = f"the smallest pools already need {budget.need(1):,} of {budget.available:,} connections"
    elif processes >= _STEEP_PROCESSES and 0 < seen_processes * _STEEP_GROWTH <= processes:
        reason = f"the fleet scales steeply, from {seen_processes:,} processes now to {processes:,}"
    elif processes >= _STEEP_PROCESSES and any(service.surge >= _STEEP_SURGE for service in budget.fleet):
        reason = f"the fleet scales steeply, from {processes:,} processes to {_STEEP_SURGE} times that or more"
    if server.is_proxied:
        yield Finding(
            "behind_proxy",
            "info",
            f"{server.address} is a proxy, which keeps the server's limit. The fleet can open "
            f"{counted(budget.needed, 'connection')} to it, and {budget.needed_during_deploy:,} during a deploy.",
            "Check the proxy's own limits: MaxConnectionsPercent, or max_client_conn and default_pool_size.",
        )
        if not reason and budget.needed_during_deploy <= budget.available:
            yield Finding(
                "proxy_not_needed",
                "info",
                f"This fleet is steady and would fit without a proxy: {budget.needed_during_deploy:,} of "
                f"{budget.available:,} connections during a deploy.",
                "Unless the proxy serves another purpose, connect directly and save its latency and cost.",
            )
    elif reason and server.role == "writer":
        yield Finding(
            "proxy_advised",
            "info",
            f"A proxy would help before {server.address}: {reason}.",
            "Use RDS Proxy, or PgBouncer in transaction mode with PROXY set.",
        )


def _load(server: Server, instance: Instance | None) -> Iterator[Finding]:
    clients = server.facts.clients if server.facts else ()
    if facts := server.facts:
        total = sum(client.connections for client in clients)
        usable = facts.max_connections - sum(facts.reserves.values())
        if total >= _NEAR_LIMIT * usable:
            ours = sum(client.connections for client in server.ours)
            yield Finding(
                "server_near_limit",
                "warning",
                f"{server.address} has {total:,} connections now, of {usable:,} that ordinary roles may open. "
                f"{ours:,} are this fleet's.",
                "Stop or shrink the largest user in pg_stat_activity before new tasks are refused.",
            )
    if instance and server.role == "writer":
        useful, active = instance.useful_concurrency, sum(client.active for client in clients)
        is_now = active > _FAR_ABOVE * useful
        if is_now or (not server.is_proxied and server.budget.needed > _FAR_ABOVE * useful):
            count = f"{active:,} statements run" if is_now else f"Up to {server.budget.needed:,} statements could run"
            yield Finding(
                "too_many_active",
                "warning" if is_now else "info",
                f"{count} at once on {instance.name}, which does its best work with about {useful} "
                f"(2 × {counted(instance.cores, 'core')} + 1 disk).",
                "If the server's CPU is saturated, lower MAX_OPEN: waiting in the pool is cheaper.",
            )


def range_findings(servers: Sequence[Server]) -> Iterator[Finding]:
    """Each service's largest main pool against what such tasks usually need."""
    mains = [demand for server in servers for demand in server.budgets[0].demands if demand.pool == DEFAULT]
    above = []
    for service in servers[0].budget.fleet if mains else ():
        per_task = service.processes * max(map(service.share, mains))
        is_batch = any(word in service.name.lower() for word in _BATCH_WORDS)
        if service.tasks and per_task > (2 if _is_lambda(service) else 10 if is_batch else 30):
            above.append(f"{service.name} {per_task}")
    if above:
        yield Finding(
            "max_open_range",
            "info",
            f"Connections for each task are above the usual: {', '.join(above)}. A fast read API needs 10–25, "
            "mixed work 20–30, batch work 5–10 and Lambda 1–2.",
            "Lower MAX_OPEN for that service, unless its callers wait.",
        )


def _is_lambda(service: ServiceSpec) -> bool:
    return on_lambda() or "lambda" in service.name.lower()
