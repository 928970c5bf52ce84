"""The pool that an app's Engine sees, which hands out logical connections."""

from contextvars import ContextVar
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

from sqlalchemy.pool import PoolProxiedConnection

from ..cluster import Database, LogicalConnection
from ..pool import BoundedPool

session_is_asking: ContextVar[list[bool] | None] = ContextVar("pool_integrations.session_is_asking", default=None)
"""Holds one item while a session that began by itself asks for its connection. The checkout takes it."""


class Handle(PoolProxiedConnection):
    """What a checkout returns. Pool events fire on the physical connection behind it."""

    dbapi_connection: Any
    is_detached = False

    def __init__(self, logical: LogicalConnection) -> None:
        self.dbapi_connection = logical

    @property
    def driver_connection(self) -> Any:  # type: ignore[override]
        return self.dbapi_connection

    @property
    def is_valid(self) -> bool:
        return self.dbapi_connection is not None

    @cached_property
    def _connection_record(self) -> Any:
        """The dialect leaves its undoing of an isolation level here. Ours ends with the logical connection."""
        return SimpleNamespace(finalize_callback=[])

    @cached_property
    def info(self) -> dict[Any, Any]:
        """The physical connection's while one is checked out; else this handle's own, as listeners left it."""
        logical = self.dbapi_connection
        if self.is_detached:
            return {}
        if logical.holds_checkout and logical.member is not None:
            return logical.member.record.info  # type: ignore[no-any-return]
        return dict(logical.database.writer.latest.record_info)

    @property
    def record_info(self) -> Any:
        member = None if self.is_detached else self.dbapi_connection.member
        return None if member is None else member.record.record_info

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        return self.dbapi_connection.cursor(*args, **kwargs)

    def commit(self) -> None:
        self.dbapi_connection.commit()

    def rollback(self) -> None:
        self.dbapi_connection.rollback()

    def close(self) -> None:
        logical, self.dbapi_connection = self.dbapi_connection, None
        if logical is not None:
            logical.close()

    def _close_special(self, transaction_reset: bool = False) -> None:
        self.close()

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        logical = self.dbapi_connection
        if logical is not None and not self.is_detached:
            logical.invalidate(e, soft=soft)
        if not soft:
            self.close()

    def detach(self) -> None:
        if not self.is_detached:
            self.info = dict(self.info)
            self.dbapi_connection, self.is_detached = self.dbapi_connection.detach(), True

    def __getattr__(self, key: str) -> Any:
        return getattr(self.dbapi_connection, key)


class EnginePool(BoundedPool):
    def __init__(self, database: Database) -> None:
        origin = database.origin
        super().__init__(origin.creator, slots=database.writer.main.slots, dialect=origin.dialect)
        self.database, self.dispatch = database, origin.dispatch

    def connect(self) -> PoolProxiedConnection:
        database = self.database
        asking = session_is_asking.get()
        is_lazy = bool(asking and asking.pop()) and database.options.lease == "statement"
        if database.writer.latest is None:
            database.first_contact()  # The dialect must have met the server before it compiles anything.
        logical = LogicalConnection(database, database.autocommit, database.modes, None)
        logical.parks_pins, logical.short_reads = True, is_lazy
        if not is_lazy:
            logical.check_out_now()
        return Handle(logical)

    def _invalidate(
        self, connection: PoolProxiedConnection, exception: BaseException | None = None, _checkin: bool = True
    ) -> None:
        """The logical connection has retired the generation already, if the server is lost."""

    def dispose(self) -> None:
        self.database.retire()

    def recreate(self) -> Self:
        return self
