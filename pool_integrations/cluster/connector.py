"""How one pool of an endpoint connects: to which host, with which login, and with what set-up."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

import psycopg
from sqlalchemy.pool import ConnectionPoolEntry

from ..pg import network
from ..pg.connection import PgConnection, ServerUnresponsive
from ..pool import BoundedPool
from ..pool.bounded import complete_params
from ..pool.connector import add_default_params, default_silence_limit
from ..pool.slot import Slot
from ..pool.stats import PoolLabels, address_of
from ..upstream import sqlalchemy as upstream
from ..upstream.psycopg import Driver, record_statements
from . import credentials, labels, setup
from .endpoint import SHORTEST_WAIT, Endpoint

READER_SILENCE = 1.0
FIRST_CONNECT_TIMEOUT = 30
"""For a server that answers a probe but has never let us in: a slow link, or a paused Aurora waking up."""


class RoleCheck(Protocol):
    """Decides where an endpoint's connections go, and which nodes may serve it."""

    def set_host(self, params: dict[str, Any]) -> None: ...

    def accept(self, slot: Slot, connection: PgConnection, pool: BoundedPool, deadline: float) -> None:
        """Raises if a new connection's node will not do."""

    def connect_failed(self) -> None: ...

    def is_replaced(self, slot: Slot, pool: BoundedPool) -> bool: ...


class EndpointConnector:
    def __init__(self, endpoint: Endpoint, role_check: RoleCheck, name: str) -> None:
        self._role_check = role_check
        self._endpoint, self._spec, self._probes = endpoint, endpoint.spec, 0
        spec, stock = self._spec, self._spec.factory.stock_pool
        where = {**spec.params, **(spec.options.reader or {} if endpoint.role == "reader" else {})}
        address = address_of(*map(where.get, ("user", "host", "port", "dbname")))
        shared = spec.key, spec.options.pools[name], PoolLabels(spec.name, name, endpoint.role, address)
        dialect = stock and upstream.dialect_of(stock)
        self.pool = BoundedPool(self._create_with_session, shared=shared, connector=self, dialect=dialect)
        if stock is not None:
            # Shared, not copied, so that listeners added to the engine later apply here too.
            self.pool.dispatch = stock.dispatch

    def _create(self, record: ConnectionPoolEntry) -> Driver:
        if (stock := self._spec.factory.stock_pool) is not None:
            return upstream.creator_of(stock)(record)  # type: ignore[no-any-return]
        complete_params(record, params := dict(self._spec.params))
        return psycopg.connect(**params)  # Looked up on each call, as instrumentation replaces it.

    def _create_with_session(self, connection_record: ConnectionPoolEntry) -> Driver:
        driver = self._create(connection_record)
        if self._spec.options.session and self._spec.factory.stock_pool is not None:
            # Ahead of the listeners too, so that the dialect finds the right default schema.
            setup.apply(self._spec.options.session, driver, commit=True)
        return driver

    def connect_directly(self) -> Driver:
        """A connection outside the pool, on which SESSION has been tried and undone."""
        driver = self._create(self.pool.new_record(Slot(self, generation=-1, is_probe=False)))
        driver.autocommit, driver.prepare_threshold = True, None
        setup.apply(self._spec.options.session, driver, commit=False)
        return driver

    @property
    def silence_limit(self) -> float:
        return READER_SILENCE if self._endpoint.role == "reader" else default_silence_limit(self.pool.limits)

    def connect_wait(self, usual: float) -> float:
        return max(0.5, 4 * usual) if usual else math.inf

    def before_connect(self, slot: Slot, params: dict[str, Any]) -> None:
        options, own = self._spec.options, self.pool.labels
        name = labels.label(options.service, own.database, own.name, own.role, proxy=options.proxy)
        params.setdefault("fallback_application_name", "poolcheck" if slot.owner is None else name)
        if slot.is_probe and self._endpoint.latest is None:
            params.setdefault("connect_timeout", FIRST_CONNECT_TIMEOUT)
        add_default_params(params, self.silence_limit)
        self._role_check.set_host(params)
        if self.pool.outage.failing_since is not None:
            self._probe(params)
        if options.credentials is not None:
            credentials.apply(options.credentials, params)

    def _probe(self, params: dict[str, Any]) -> None:
        """A connect to a silent server would hold the only slot that may connect, while the name may have moved."""
        host, port = str(params.get("hostaddr") or params.get("host") or "/"), str(params.get("port") or 5432)
        if host[0] in "/@" or "," in host or not port.isdigit():
            return
        self._probes += 1
        # Now and then a long wait, so that a server that is merely slow still gets its turn.
        is_patient = self._probes % (50 if self._endpoint.latest else 4) == 0
        if not network.tcp_probe(host, int(port), 2.0 if is_patient else max(SHORTEST_WAIT, self.pool.connect_time)):
            raise ServerUnresponsive(f"{host}:{port} does not answer")

    def connect(self, slot: Slot, create: Callable[[], PgConnection]) -> PgConnection:
        endpoint, spec = self._endpoint, self._spec
        with contextlib.ExitStack() as stack:
            # Django's creator is our own, and runs no SQL.
            recorded = stack.enter_context(record_statements()) if spec.factory.stock_pool else []
            connection = create()
        deadline = time.monotonic() + max(self.pool.limits.timeout, 5.0)
        configured = setup.set_up(connection, spec, deadline)
        self._role_check.accept(slot, connection, self.pool, deadline)
        if not spec.options.proxy:  # A reset would pin RDS Proxy to one backend.
            setup.enable_reset(connection, configured, recorded, endpoint.catalog, deadline)
        if spec.factory.hooks is not None:
            spec.factory.hooks.connected(slot)
        endpoint.connected(connection)
        return connection

    def connect_failed(self, error: BaseException) -> None:
        self._role_check.connect_failed()
        self._endpoint.connect_failed(self.pool, error)

    def server_lost(self, slot: Slot, error: BaseException) -> None:
        self._endpoint.lost(self.pool, slot, error)

    def is_replaced(self, slot: Slot) -> bool:
        return self._role_check.is_replaced(slot, self.pool)
