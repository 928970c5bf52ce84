"""One alias or bind: its writer and its reader."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ..context.unit import Caller
from ..errors import ConfigurationError
from ..pg.server_info import ServerInfo
from ..upstream.psycopg import Driver
from . import credentials
from .connector import EndpointConnector, RoleCheck
from .endpoint import Endpoint
from .health import HealthProbe
from .primary import PrimaryCheck
from .replicas import ReaderCheck, ReplicaSet
from .spec import DatabaseSpec


class Database:
    def __init__(self, spec: DatabaseSpec) -> None:
        credentials.check(spec.options.credentials, spec.params)
        if spec.options.proxy and spec.factory.role:
            raise ConfigurationError(
                f"database {spec.name!r} is behind a proxy, where assume_role would pass its role to other clients: "
                "log in as that role, or use ALTER ROLE ... SET role"
            )
        self.spec, self.name, self.options = spec, spec.name, spec.options
        self.reads_sequences = False
        """Set once a request has called currval() or lastval() after its write's transaction."""
        self._connectors: dict[str, EndpointConnector] = {}
        self.endpoints: list[Endpoint] = []
        self.writer = Endpoint(spec, "writer")
        self.primary = PrimaryCheck(self.writer, self._after_failover)
        self._add(self.writer, self.primary)
        self._writer_probe = HealthProbe(self.writer, self.primary.is_demoted)
        self.replicas: ReplicaSet | None = None
        if spec.options.reader is not None:
            self._add(reader := Endpoint(spec, "reader"), ReaderCheck(self.writer))
            self.replicas = ReplicaSet(reader, self.writer, self.ensure_connected)

    def _add(self, endpoint: Endpoint, role_check: RoleCheck) -> None:
        self.endpoints.append(endpoint)
        for name in self.options.pools:
            connector = EndpointConnector(endpoint, role_check, name)
            self._connectors.setdefault(endpoint.role, connector)
            endpoint.add_pool(name, connector.pool)

    def _after_failover(self) -> None:
        """The reader's connections may be on the node that was promoted."""
        if self.replicas is not None:
            self.replicas.endpoint.invalidate()

    def __repr__(self) -> str:
        return f"<Database {self.name!r}>"

    @property
    def params(self) -> Mapping[str, Any]:
        return self.spec.params

    @cached_property
    def writer_tables(self) -> frozenset[str]:
        own = self.options.writer_tables
        return frozenset() if own == frozenset() else self.spec.factory.writer_tables().union(own or ())

    def ensure_connected(self) -> ServerInfo:
        """Borrow once and give back, to show that the writer is there."""
        with self.writer.main.loan() as loan:
            return self.writer.acquire(loan, self.writer.main, Caller(self.name)).info

    def health(self) -> str:
        down_for = self._writer_probe.down_for()
        if self.writer.latest is None or (down_for is not None and down_for > self.options.limits.timeout):
            return "down"
        if down_for is not None or (self.replicas is not None and self.replicas.is_degraded()):
            return "degraded"
        is_full = any(each.is_full() for endpoint in self.endpoints for each in endpoint.pools.values())
        return "degraded" if is_full else "ok"

    def connect_directly(self, role: str = "writer") -> Driver:
        """A connection outside the pools, for poolcheck."""
        return self._connectors[role].connect_directly()

    def invalidate(self) -> None:
        for endpoint in self.endpoints:
            endpoint.invalidate()
            endpoint.catalog.forget()

    def close(self) -> None:
        """When its parameters are no longer in use."""
        for endpoint in self.endpoints:
            for each in endpoint.pools.values():
                each.close()
