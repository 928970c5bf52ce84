"""What an adapter says about one database: where it is, and how its connections are made."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from sqlalchemy.pool import Pool

from ..config import DatabaseOptions
from ..pool.slot import Slot


class ConnectionHooks(Protocol):
    """How SQLAlchemy's pool events hear of loans. Django has none."""

    def checkout(self, pool: Pool, slot: Slot, is_new_user: bool) -> bool:
        """False refuses the connection."""

    def checkin(self, slot: Slot) -> None: ...

    def connected(self, slot: Slot) -> None: ...


@dataclass(frozen=True)
class ConnectionFactory:
    stock_pool: Pool | None = None
    """An engine's own pool, whose creator and listeners we use. With none, the parameters are all there is."""
    hooks: ConnectionHooks | None = None
    timezone: str | None = None
    role: str | None = None
    writer_tables: Callable[[], frozenset[str]] = frozenset


@dataclass
class DatabaseSpec:
    name: str
    options: DatabaseOptions
    params: Mapping[str, Any] = field(repr=False)
    """libpq's, for the writer. The adapter replaces them when the password changes."""
    key: Hashable = field(repr=False)
    """Databases with equal keys share their pools."""
    factory: ConnectionFactory
