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

from ...cluster import Database, LogicalConnection, credentials
from ...cluster.cursor import ORM
from ...cluster.units import current_unit
from ...errors import PoolTimeout
from .. import aliases, wiring
from ..routing import marking

StockWrapper: Any = stock.DatabaseWrapper


class DjangoTimeout(django.db.OperationalError, PoolTimeout):
    """A PoolTimeout as Django raises it, so that either name catches it."""


class _Errors(DatabaseErrorWrapper):
    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        if exc_type is None or exc_type is DjangoTimeout:
            return
        if issubclass(exc_type, PoolTimeout):
            raise DjangoTimeout(*exc_value.args).with_traceback(traceback) from exc_value
        super().__exit__(exc_type, exc_value, traceback)


class _Source:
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
        def compiler(self, compiler_name: str) -> Any:
            found = super().compiler(compiler_name)
            is_select = compiler_name in ("SQLCompiler", "SQLAggregateCompiler")
            return marking(found) if is_select and self.connection.has_reader else found

        def compose_sql(self, sql: Any, params: Any) -> str:
            with self.connection.cursor() as cursor:
                return cursor.mogrify(sql, params)  # type: ignore[no-any-return]

    return DatabaseOperations


class Pooled(StockWrapper):  # type: ignore[misc]
    original = StockWrapper
    next_cursor_is_routable = has_reader = False
    pool: Any = None
    _connects_lazily = False

    def __init__(self, settings_dict: dict[str, Any], alias: str = django.db.DEFAULT_DB_ALIAS) -> None:
        super().__init__(settings_dict, str(alias))
        self.is_pooled = alias != NO_DB_ALIAS and not wiring.options().leaves_alone(alias)
        if self.is_pooled:
            aliases.prepare(settings_dict, self.alias)
            self.pool = True
            self.ops.__class__ = _operations(self.ops.__class__)
            self.has_reader = wiring.options().has_reader

    def database(self, params: dict[str, Any]) -> Database:
        return aliases.database_for(self, params)

    @functools.cached_property
    def wrap_database_errors(self) -> DatabaseErrorWrapper:
        return _Errors(self)

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        if not self.is_pooled:
            if aliases.MEMO in self.settings_dict and (
                login := aliases.options_of(self.settings_dict, conn_params).credentials
            ):
                credentials.apply(login, conn_params)
            return super().get_new_connection(conn_params)
        database = self.database(conn_params)
        # Wait-for-the-database loops call connect() or ensure_connection(), or open a first cursor.
        if not self._connects_lazily or database.writer.latest is None:
            database.first_contact()
        connection = LogicalConnection(database, True, (None, None, None), AdaptersMap(conn_params["context"].adapters))
        self.pool = _Source(connection)
        try:
            super().get_new_connection(conn_params)
        finally:
            self.pool = True
            if connection.member is not None:  # PostGIS looks its types up through the driver, once.
                connection.release()
        connection.pin_reason = "connection_created"
        return connection

    def connect(self) -> None:
        super().connect()
        # The signal's sender is this class; handlers may have asked for the one that it replaces.
        receivers = connection_created.receivers
        if receivers and any(key[1] == id(self.original) for key, *_ in receivers):
            signal: Any = connection_created
            served = signal._live_receivers(type(self))[0]
            for receiver in signal._live_receivers(self.original)[0]:
                if receiver not in served:
                    receiver(signal=connection_created, sender=self.original, connection=self)
        if self.is_pooled and self.connection is not None:
            self.connection.pin_reason = None

    def close_if_health_check_failed(self) -> None:
        """Django calls this before each cursor and transaction."""
        connection = self.connection
        may_be_spent = type(connection) is LogicalConnection and (connection.expired_with or connection.member)
        if may_be_spent and not self.in_atomic_block and connection.is_spent():
            self.close()
        if self.health_check_enabled:
            BaseDatabaseWrapper.close_if_health_check_failed(self)

    def _connect_lazily(self) -> None:
        self._connects_lazily = True
        try:
            self.ensure_connection()
        finally:
            self._connects_lazily = False

    def get_autocommit(self) -> bool:
        self._connect_lazily()
        return self.autocommit  # type: ignore[no-any-return]

    def set_autocommit(self, *args: Any, **kwargs: Any) -> None:
        self.close_if_health_check_failed()
        if self.connection is None:
            self._connect_lazily()
        super().set_autocommit(*args, **kwargs)

    def _cursor(self, name: str | None = None) -> Any:
        if not self.is_pooled:
            return super()._cursor(name)
        is_routable, self.next_cursor_is_routable = self.next_cursor_is_routable, False
        self.close_if_health_check_failed()
        self._connect_lazily()
        with self.wrap_database_errors:
            cursor = self.create_cursor(name)
            if is_routable:
                cursor.source = ORM
            return self._prepare_cursor(cursor)

    def create_cursor(self, name: str | None = None) -> Any:
        if not name or not self.is_pooled:
            return super().create_cursor(name)
        binds_on_server = self.settings_dict["OPTIONS"].get("server_side_binding") is True
        self.connection.own_server_cursor_factory = None if binds_on_server else stock.ServerSideCursor
        cursor = self.connection.cursor(name, scrollable=False, withhold=self.connection.autocommit)
        register_tzloader(self.timezone, cursor)
        return cursor

    def _close(self) -> None:
        if not self.is_pooled:
            return super()._close()  # type: ignore[no-any-return]
        if self.connection is not None:
            with self.wrap_database_errors:
                self.connection.close()
            current_unit().give_back_unpinned()

    def close_if_unusable_or_obsolete(self) -> None:
        if self.connection is None:
            return
        # With CONN_MAX_AGE 0 it is closed in any case, and the stock checks would first wait for a connection.
        if self.is_pooled and self.close_at is not None and time.monotonic() >= self.close_at:
            self.close()
        else:
            super().close_if_unusable_or_obsolete()

    def close_pool(self) -> None:
        """Before a test database is cloned or dropped. Other aliases, such as mirrors, may be on it too."""
        aliases.retire_all()


class DatabaseWrapper(Pooled):
    pass
