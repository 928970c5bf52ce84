"""How a logical connection's transactions begin."""

from psycopg import IsolationLevel

from ..pg.connection import Modes, PgConnection
from ..pg.server_info import ServerInfo
from ..upstream import psycopg as upstream
from .execution import StatementOrigin


class Transaction:
    """Whether one is open, or has failed, is never copied here: the server says so through the lease."""

    __slots__ = ("autocommit", "lazy_begin", "modes")

    def __init__(self, autocommit: bool, modes: Modes, *, lazy_begin: bool = False) -> None:
        self.autocommit, self.modes = autocommit, modes
        self.lazy_begin = lazy_begin
        """Whether plain reads may come before BEGIN, as in a SQLAlchemy session that began by itself."""

    @property
    def is_read_only(self) -> bool:
        return bool(self.modes[1])

    def can_defer_begin(self, origin: StatementOrigin, server: ServerInfo | None) -> bool:
        """For a plain read. At READ COMMITTED it sees the same rows outside the transaction as inside."""
        if not self.lazy_begin or origin is StatementOrigin.CURSOR:
            return False
        if (level := self.modes[0]) is not None:
            return level <= IsolationLevel.READ_COMMITTED
        return server is not None and server.is_read_committed

    def apply_to(self, connection: PgConnection) -> None:
        upstream.set_autocommit(connection.driver, self.autocommit)
        if connection.modes != self.modes:
            connection.set_modes(self.modes)
