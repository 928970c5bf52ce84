"""One statement on its way to a server."""

import enum
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..context.unit import Caller
from ..pg.pipeline import Batch
from ..sql.classify import StatementInfo
from ..upstream.psycopg import Cursor, Driver


class StatementOrigin(enum.Enum):
    CURSOR = enum.auto()
    SESSION_TEXT = enum.auto()
    """Text SQL in a SQLAlchemy session, or a read that it makes for a write."""
    ORM = enum.auto()
    """An ordinary read of the ORM or Core."""


class StatementCursor(Protocol):
    """What the executor needs of a logical cursor."""

    origin: StatementOrigin
    is_named: bool
    withhold: bool

    def bind(self, driver: Driver, batch: Batch | None) -> Cursor:
        """Make the real cursor for the next statement."""

    def detach(self) -> None:
        """The connection is about to serve others."""


@dataclass(slots=True)
class Execution:
    cursor: StatementCursor
    query: Any
    params: Any
    options: dict[str, Any]
    is_many: bool
    statement: StatementInfo
    caller: Caller

    def turned_out_to_write(self) -> None:
        self.statement = replace(self.statement, is_read=False, writes=True)
