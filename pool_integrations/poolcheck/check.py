"""One run of poolcheck: gather settings, facts and statistics, and draw the findings."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import psycopg

from ..cluster import labels
from ..config import DEFAULT, Options, Service
from ..errors import ConfigurationError
from ..metrics import workers
from ..metrics.target import Target, endpoints_of
from ..metrics.totals import PoolTotals
from . import plan
from .budget import PoolSpec, following_max_open
from .findings import WORST_FIRST, Finding, capacity, settings
from .findings.fleet import ObservedProcesses, fleet, fleet_findings
from .findings.symptoms import symptoms
from .server import ActivityRow, ServerLimits, read_server_limits


class CannotCheck(Exception):
    """The message is the one line that the user gets."""


@dataclass(frozen=True)
class App:
    options: Options
    databases: Sequence[Target]
    unpooled: Mapping[str, str] = field(default_factory=dict)
    has_settings: bool = True
    """False for a bare URL, whose workers may have any NAME and settings."""


@dataclass(frozen=True)
class Overrides:
    given: plan.ServerOverrides = field(default_factory=plan.ServerOverrides)
    max_open: int | None = None
    services: Mapping[str, Service] = field(default_factory=dict)
    surge: float | None = None
    offline: bool = False
    strict: bool = False


@dataclass(frozen=True)
class FleetPool:
    """One pool's connections from every host, as the servers see them."""

    service: str
    database: str
    name: str
    role: str
    workers: int
    open: int
    active: int
    idle_in_transaction: int


@dataclass(frozen=True)
class Report:
    servers: Sequence[plan.Server]
    pools: Sequence[PoolTotals]
    fleet: Sequence[FleetPool]
    findings: Sequence[Finding]
    strict: bool = False

    @property
    def ok(self) -> bool:
        failing = ("error", "warning") if self.strict else ("error",)
        return not any(finding.level in failing for finding in self.findings)

    def as_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "findings": [asdict(finding) for finding in self.findings],
            "pools": [pool.as_dict() for pool in self.pools],
            "fleet": [asdict(pool) for pool in self.fleet],
            "servers": [
                {
                    "address": server.address,
                    "role": server.role,
                    "proxy": server.is_proxied,
                    "max_connections": server.max_connections,
                    "source": server.source,
                    "limited_by": server.budget.limited_by,
                    "limit": server.budget.limit,
                    "reserved": server.budget.reserved,
                    "other_applications": server.budget.others,
                    "available": server.budget.available,
                    "needed": server.budget.needed,
                    "needed_during_deploy": server.budget.needed_during_deploy,
                    "max_open_ceiling": server.ceiling(),
                    "max_open_suggested": server.suggested,
                }
                for server in self.servers
            ],
        }


def check(app: App, overrides: Overrides) -> Report:
    findings: list[Finding] = []
    facts = {} if overrides.offline else _ask_servers(app, findings)
    endpoints = [
        _endpoint(app, database, role, facts.get((database.name, role)), overrides.max_open)
        for database in app.databases
        for role in endpoints_of(database)
        if overrides.offline or (database.name, role) in facts
    ]
    findings += settings_findings(app, facts)
    if not endpoints:
        findings.append(
            Finding("nothing_pooled", "info", "No database is pooled.", "Only PostgreSQL databases are pooled.")
        )
        return Report([], [], [], findings, overrides.strict)

    pools = _running_pools(app)
    by_server = {endpoint.facts.identity: endpoint.facts for endpoint in endpoints if endpoint.facts}
    ours = {(client.application, client.dbname) for endpoint in endpoints for client in endpoint.ours}
    labelled = [
        (label, client)
        for server in by_server.values()
        for client in server.clients
        if (client.application, client.dbname) in ours and (label := labels.parse(client.application))
    ]
    concurrency = os.environ.get("WEB_CONCURRENCY", "").strip()
    seen = ObservedProcesses(
        on_host=max((pool.workers for pool in pools), default=0),
        on_server=len({label.worker for label, _ in labelled} - {""}),
        web_concurrency=int(concurrency) if concurrency.isdecimal() else 0,
    )
    services = {**app.options.services, **overrides.services}
    tasks = fleet(services, seen, overrides.surge)
    if not app.has_settings and not overrides.max_open and pools:
        endpoints = [_with_running_cap(endpoint, pools) for endpoint in endpoints]
    try:
        servers = plan.servers(endpoints, following_max_open(tasks) if overrides.max_open else tasks, overrides.given)
    except ValueError as error:
        raise CannotCheck(str(error)) from None

    for server in servers:
        findings += capacity.server_findings(server, overrides.given.instance, seen.running)
    ceiling = min((server.ceiling() for server in servers if not server.is_proxied), default=None)
    known = {database.name: database.options for database in app.databases if app.has_settings}
    findings += symptoms(pools, known, ceiling)
    findings += fleet_findings(services, seen, servers)
    findings += capacity.range_findings(servers) if services else ()
    findings.sort(key=lambda finding: WORST_FIRST.index(finding.level))
    return Report(servers, pools, _fleet_pools(labelled), findings, overrides.strict)


def settings_findings(app: App, facts: Mapping[tuple[str, str], ServerLimits] | None = None) -> Iterator[Finding]:
    yield from settings.app_findings(app.options, app.unpooled)
    for database in app.databases:
        writer, reader = ((facts or {}).get((database.name, role)) for role in ("writer", "reader"))
        host = str(database.params.get("host") or "")
        yield from settings.database_findings(database.name, database.options, host, writer, reader)


def _ask_servers(app: App, findings: list[Finding]) -> dict[tuple[str, str], ServerLimits]:
    facts = {}
    for database in app.databases:
        for role in endpoints_of(database):
            try:
                with database.connect_directly(role) as connection:
                    facts[database.name, role] = read_server_limits(connection, database.options.writer_tables or ())
            except ConfigurationError:
                raise
            except Exception as error:  # CREDENTIALS is the user's code, and may raise anything.
                cause = str(error).strip().partition("\n")[0] if isinstance(error, psycopg.Error) else ""
                problem = f"the {role} of database {database.name!r}: {cause or type(error).__name__}"
                if role == "writer":
                    raise CannotCheck(f"cannot reach {' '.join(problem.split())}") from None
                findings.append(
                    Finding(
                        "reader_unreachable",
                        "warning",
                        f"Cannot reach {' '.join(problem.split())}. Its limit is not checked.",
                        "Check READER and the replica. Meanwhile the writer serves the reads.",
                    )
                )
    return facts


def _endpoint(app: App, database: Target, role: str, facts: ServerLimits | None, max_open: int | None) -> plan.Endpoint:
    given = {**app.options.shared, **(app.options.databases.get(database.name) or {})}.get("pools", {})
    demands = []
    for pool, limits in database.options.pools.items():
        follows = pool == DEFAULT or "max_open" not in given.get(pool, {})
        cap = max_open if max_open and follows else limits.max_open
        demands.append(PoolSpec(database.name, pool, role, cap, follows))
    params = endpoints_of(database)[role]
    # Other services of the fleet have other NAMEs, but the same database.
    ours = frozenset(
        client
        for client in (facts.clients if facts else ())
        if facts
        and client.dbname == facts.dbname
        and (labels.parse(client.application) or client.application == (params.get("application_name") or None))
    )
    host, port = (str(params.get(key) or "") for key in ("host", "port"))
    return plan.Endpoint(database.name, role, host, port, database.options, tuple(demands), facts, ours)


def _with_running_cap(endpoint: plan.Endpoint, pools: Sequence[PoolTotals]) -> plan.Endpoint:
    """With no settings to read, the workers say which pools a process has."""
    demands = {
        pool.key[1:]: PoolSpec(*pool.key[1:], pool.max_open // pool.workers, pool.name == DEFAULT)
        for pool in sorted(pools, key=lambda pool: pool.max_open // pool.workers)
        if pool.role == "writer"
    }
    return replace(endpoint, demands=tuple(demands.values()) or endpoint.demands)


def _running_pools(app: App) -> list[PoolTotals]:
    try:
        if app.has_settings:
            return workers.running(app.options.name, app.databases)
        return workers.running_on(app.databases[0].params) if app.databases[0].params else []
    except OSError:  # Such as a read-only file system, where no worker can publish either.
        return []


def _fleet_pools(labelled: Sequence[tuple[labels.Label, ActivityRow]]) -> list[FleetPool]:
    groups: dict[tuple[str, str, str, str], list[tuple[str, ActivityRow]]] = {}
    for label, client in labelled:
        groups.setdefault(label[:4], []).append((label.worker, client))
    return [
        FleetPool(
            *key,
            workers=len({worker for worker, _ in group} - {""}),
            open=sum(client.connections for _, client in group),
            active=sum(client.active for _, client in group),
            idle_in_transaction=sum(client.idle_in_transaction for _, client in group),
        )
        for key, group in sorted(groups.items(), key=lambda item: (item[0][:3], item[0][3] != "writer"))
    ]
