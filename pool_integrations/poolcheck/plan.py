"""From settings and facts to one budget for each server."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..aws import rds_host
from ..config import DatabaseOptions
from .budget import Budget, PoolSpec, ServiceSpec
from .instances import Instance
from .server import ActivityRow, ServerLimits

_USUAL_RESERVE, _USUAL_RDS_RESERVE = 3, 9


@dataclass(frozen=True)
class Endpoint:
    """The writer or the reader of one database. Offline it has no facts."""

    database: str
    role: str
    host: str
    port: str
    options: DatabaseOptions
    demands: tuple[PoolSpec, ...]
    facts: ServerLimits | None = None
    ours: frozenset[ActivityRow] = frozenset()
    """Those of the server's clients that belong to the fleet."""

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port or 5432}" if self.host else f"the server{self.port and ' on port '}{self.port}"

    @property
    def kind(self) -> str | None:
        return rds.kind if (rds := rds_host(self.host)) else None


@dataclass(frozen=True)
class ServerOverrides:
    """What the command line says about the servers."""

    max_connections: int | None = None
    instance: Instance | None = None
    reserved: int | None = None


@dataclass(frozen=True)
class Server:
    endpoints: tuple[Endpoint, ...]
    max_connections: int
    source: str
    budgets: tuple[Budget, ...]
    """The server's own first, then those of roles and databases."""
    without_replicas: Budget | None = None
    """The budget once the reader endpoints lead here too."""

    @property
    def budget(self) -> Budget:
        """The tightest."""
        return max(self.budgets, key=lambda budget: budget.needed / (budget.available or 0.5))

    @property
    def address(self) -> str:
        return self.endpoints[0].address

    @property
    def role(self) -> str:
        return "writer" if any(endpoint.role == "writer" for endpoint in self.endpoints) else "reader"

    @property
    def facts(self) -> ServerLimits | None:
        return self.endpoints[0].facts

    @property
    def is_proxied(self) -> bool:
        return all(endpoint.options.proxy for endpoint in self.endpoints)

    @property
    def ours(self) -> frozenset[ActivityRow]:
        """As the first endpoint saw them: each endpoint's look at the server is a moment later."""
        names = {_name(client) for endpoint in self.endpoints for client in endpoint.ours}
        clients = self.facts.clients if self.facts else ()
        return frozenset(client for client in clients if _name(client) in names)

    @property
    def others(self) -> list[ActivityRow]:
        ours = self.ours
        return [client for client in (self.facts.clients if self.facts else ()) if client not in ours]

    def ceiling(self, *, deploy: bool = False) -> int:
        return min(budget.ceiling(deploy=deploy) for budget in self.budgets)

    @property
    def suggested(self) -> int:
        return min(budget.suggested for budget in self.budgets)


def servers(endpoints: Sequence[Endpoint], fleet: tuple[ServiceSpec, ...], given: ServerOverrides) -> list[Server]:
    groups: dict[str, list[Endpoint]] = {}
    for endpoint in endpoints:
        groups.setdefault(endpoint.facts.identity if endpoint.facts else endpoint.address, []).append(endpoint)
    return [_server(group, endpoints, fleet, given) for group in groups.values()]


def _server(
    group: list[Endpoint], every: Sequence[Endpoint], fleet: tuple[ServiceSpec, ...], given: ServerOverrides
) -> Server:
    facts = group[0].facts
    if given.max_connections:
        limit, source = given.max_connections, "as given"
    elif facts:
        limit, source = facts.max_connections, "from the server"
    elif given.instance:
        limit, source = given.instance.max_connections, f"an estimate for {given.instance.name}"
    else:
        raise ValueError("with no server to ask, give --max-connections or --instance-class")
    server = Server(tuple(group), limit, source, ())
    usual = _USUAL_RDS_RESERVE if given.instance or group[0].kind else _USUAL_RESERVE
    own_reserve = sum(facts.reserves.values()) if facts else usual
    reserved = given.reserved
    if reserved is None:
        reserved = own_reserve + max(endpoint.options.reserved for endpoint in group)
    # A proxy keeps its own connections, which are not the fleet's to count.
    direct = group if server.is_proxied else [endpoint for endpoint in group if not endpoint.options.proxy]
    others = sum(client.connections for client in server.others)
    main = Budget(limit, reserved, _demands(direct), fleet, others=others, spare=max(reserved - own_reserve, 0))
    written_here = {endpoint.database for endpoint in direct if endpoint.role == "writer"}
    # Only a cluster's reader endpoint falls back on the writer, but an unknown name may be a CNAME for one.
    falling_back = _demands(
        endpoint
        for endpoint in every
        if endpoint.database in written_here and endpoint not in group and endpoint.kind in ("reader", "custom", None)
    )
    return replace(
        server,
        budgets=(main, *_login_budgets(direct, server.others, fleet)),
        without_replicas=replace(main, demands=main.demands + falling_back) if falling_back else None,
    )


def _login_budgets(
    group: list[Endpoint], others: list[ActivityRow], fleet: tuple[ServiceSpec, ...]
) -> Iterator[Budget]:
    known = [(endpoint, endpoint.facts) for endpoint in group if endpoint.facts]
    limits: Mapping[tuple[str, str], Mapping[str, int | None]] = {
        ("role", "user"): {facts.user: facts.role_limit for _, facts in known},
        ("database", "dbname"): {facts.dbname: facts.database_limit for _, facts in known},
    }
    for (kind, attribute), by_name in limits.items():
        for name, limit in by_name.items():
            if limit is not None:
                demands = _demands(endpoint for endpoint, facts in known if getattr(facts, attribute) == name)
                taken = sum(client.connections for client in others if getattr(client, attribute) == name)
                yield Budget(limit, 0, demands, fleet, f"the limit of {kind} {name}", others=taken)


def _demands(endpoints: Iterable[Endpoint]) -> tuple[PoolSpec, ...]:
    return tuple(demand for endpoint in endpoints for demand in endpoint.demands)


def _name(client: ActivityRow) -> tuple[str, str, str]:
    return client.application, client.user, client.dbname
