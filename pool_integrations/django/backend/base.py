"""Django's PostgreSQL wrapper on a logical connection.

It plugs into the wrapper's private `pool` property, which subclasses such as PostGIS's respect.
"""

import functools
import time
from typing import Any

import django.db
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.backends.postgresql import base as stock
from django.db.backends.postgresql.psycopg_any import register_tzloader
from django.db.backends.signals import connection_created
from django.db.utils import DatabaseErrorWrapper
from psycopg.adapt import AdaptersMap

from ... import process
from ...cluster import credentials
from ...connection.cursor import LogicalCursor
from ...connection.execution import StatementOrigin
from ...connection.lease import Loss
from ...connection.leases import LeaseSet, Policy
from ...connection.logical import LogicalConnection
from ...connection.transaction import Transaction
from ...context.unit import UnitOfWork, current_unit, scope
from ...errors import PoolTimeout
from ...upstream import django as upstream
from .. import databases
from ..orm import marking
from ..settings import options

_POLICY = Policy()
StockWrapper = stock.DatabaseWrapper


class DjangoTimeout(django.db.OperationalError, PoolTimeout):
    """A PoolTimeout as Django raises it, so that either name catches it."""


class _Errors(DatabaseErrorWrapper):
    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        if exc_type is None or exc_type is DjangoTimeout:
            return
        if issubclass(exc_type, PoolTimeout):
            raise DjangoTimeout(*exc_value.args).with_traceback(traceback) from exc_value
        super().__exit__(exc_type, exc_value, traceback)


class _PoolShim:
    """What the stock wrapper takes for its pool."""

    def __init__(self, connection: LogicalConnection) -> None:
        self.connection = connection

    def open(self) -> None:
        pass

    def getconn(self) -> LogicalConnection:
        return self.connection


@functools.cache
def _operations(original: Any) -> Any:
    class DatabaseOperations(original):  # type: ignore[misc]
        connection: PooledWrapperMixin

        def compiler(self, compiler_name: str) -> Any:
            found = super().compiler(compiler_name)
            is_select = compiler_name in ("SQLCompiler", "SQLAggregateCompiler")
            return marking(found) if is_select and self.connection.has_reader else found

        def compose_sql(self, sql: Any, params: Any) -> str:
            with self.connection.cursor() as cursor:
                return cursor.mogrify(sql, params)  # type: ignore[no-any-return]

    return DatabaseOperations


class PooledWrapperMixin(upstream.WrapperHooks, StockWrapper):
    original = StockWrapper
    next_cursor_is_routable = has_reader = False
    pool: Any = None
    connection: LogicalConnection
    """Or None while it is closed; or psycopg's, for an alias that is not pooled."""
    _connects_lazily = _is_persistent = False
    _leases: LeaseSet | None = None
    _opened_by: UnitOfWork | None = None

    def __init__(self, settings_dict: dict[str, Any], alias: str = django.db.DEFAULT_DB_ALIAS) -> None:
        super().__init__(settings_dict, str(alias))
        self.is_pooled = alias != NO_DB_ALIAS and not options().leaves_alone(alias)
        if self.is_pooled:
            databases.prepare(settings_dict, self.alias)
            self.pool = True
            self.ops.__class__ = _operations(self.ops.__class__)  # type: ignore[arg-type]
            self.has_reader = options().has_reader

    @functools.cached_property
    def wrap_database_errors(self) -> DatabaseErrorWrapper:
        return _Errors(self)

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        if not self.is_pooled:
            if databases.MEMO in self.settings_dict and (
                login := databases.options_of(self.settings_dict, conn_params).credentials
            ):
                credentials.apply(login, conn_params)
            return super().get_new_connection(conn_params)
        database = databases.database_for(self, conn_params)
        # Wait-for-the-database loops call connect() or ensure_connection(), or open a first cursor.
        if not self._connects_lazily or database.writer.latest is None:
            database.ensure_connected()
        adapters = AdaptersMap(conn_params["context"].adapters)
        self._opened_by, self._is_persistent = current_unit(), False
        leases = self._leases = LeaseSet(
            database, Transaction(True, (None, None, None)), _POLICY, adapters, self._opened_by
        )
        connection = LogicalConnection(leases)
        try:
            self.pool = _PoolShim(connection)
            super().get_new_connection(conn_params)
        finally:
            self.pool = True
            if leases.leases:  # PostGIS looks its types up through the driver, once.
                leases.release()
        leases.pin_label = "connection_created"
        return connection

    def connect(self) -> None:
        super().connect()
        # The signal's sender is this class; handlers may have asked for the one that it replaces.
        for receiver in upstream.receivers_only_of(self.original, type(self)) if connection_created.receivers else ():
            receiver(signal=connection_created, sender=self.original, connection=self)
        if self._leases is not None:
            self._leases.pin_label = None

    def close_if_health_check_failed(self) -> None:
        """Django calls this before each cursor and transaction."""
        leases = self._leases
        may_be_spent = leases is not None and (leases.leases or self._is_persistent) and self.connection is not None
        if may_be_spent and not self.in_atomic_block and self._is_spent():
            self.close()
        if self.health_check_enabled:
            BaseDatabaseWrapper.close_if_health_check_failed(self)

    def _is_spent(self) -> bool:
        """Whether its session is over, or is another's. The unit that lost the session gets an error instead."""
        if self._is_persistent and not current_unit().is_background:
            return True
        process.notice_fork()
        return any(
            (lease.loss is Loss.EXPIRED_SESSION and lease.unit is not scope.get().unit)
            or (lease.slot is not None and lease.slot.is_inherited)
            for lease in (self._leases.leases if self._leases else ())
        )

    def _connect_lazily(self) -> None:
        try:
            self._connects_lazily = True
            self.ensure_connection()
        finally:
            self._connects_lazily = False

    def get_autocommit(self) -> bool:
        self._connect_lazily()
        return self.autocommit

    def set_autocommit(self, *args: Any, **kwargs: Any) -> None:
        self.close_if_health_check_failed()
        if self.connection is None:
            self._connect_lazily()
        super().set_autocommit(*args, **kwargs)

    def make_pooled_cursor(self, name: str | None) -> Any:
        is_routable, self.next_cursor_is_routable = self.next_cursor_is_routable, False
        self.close_if_health_check_failed()
        self._connect_lazily()
        with self.wrap_database_errors:
            cursor: LogicalCursor = self.create_cursor(name)
        if is_routable:
            cursor.origin = StatementOrigin.ORM
        return cursor

    def create_cursor(self, name: str | None = None) -> Any:
        if not name or not self.is_pooled:
            return super().create_cursor(name)
        binds_on_server = self.settings_dict["OPTIONS"].get("server_side_binding") is True
        self.connection.own_server_cursor_factory = None if binds_on_server else stock.ServerSideCursor
        cursor = self.connection.cursor(name, scrollable=False, withhold=self.connection.autocommit)
        register_tzloader(self.timezone, cursor)
        return cursor

    def close_pooled(self) -> None:
        if self.connection is not None:
            with self.wrap_database_errors:
                self.connection.close()
            if self._leases is not None and (state := current_unit().states.get(self._leases.database.name)):
                state.end_session()

    def close_if_unusable_or_obsolete(self) -> None:
        """CONN_MAX_AGE keeps no session past its request or task. It does keep a worker's, with its locks."""
        if self.connection is None:
            return
        unit, is_obsolete = self._opened_by, self.close_at is not None and time.monotonic() >= self.close_at
        if unit is not None and (is_obsolete or unit.ended):
            self.close()  # The stock checks would first wait for a connection.
        else:
            super().close_if_unusable_or_obsolete()
            self._is_persistent = unit is not None and unit.is_background

    def close_pool(self) -> None:
        """Before a test database is cloned or dropped. Other aliases, such as mirrors, may be on it too."""
        databases.invalidate_all()


class DatabaseWrapper(PooledWrapperMixin):
    pass
