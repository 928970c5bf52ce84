"""One alias or bind: its writer, its reader and how their connections are made."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import psycopg

from ..config import DatabaseOptions
from ..errors import ConfigurationError
from ..pool.member import Member
from ..pool.registry import supersede
from . import credentials, session
from .idle_info import IdleInfo
from .reader import Reader
from .route import Route
from .units import current_unit
from .writer import WriterRoute

_UTC = {"UTC", "Etc/UTC"}


@dataclass(frozen=True)
class Origin:
    """How connections come about. With no creator they are dialled from the database's parameters."""

    creator: Any = None
    dialect: Any = None
    dispatch: Any = None
    timezone: str | None = None
    role: str | None = None
    writer_tables: Callable[[], frozenset[str]] = frozenset
    setup_key: Callable[[], Hashable | None] = tuple
    """Equal for origins that set a connection up alike; None if the app has set-up that cannot be replayed."""


class Database:
    def __init__(
        self, name: str, options: DatabaseOptions, params: Mapping[str, Any], key: Hashable, origin: Origin
    ) -> None:
        credentials.check(options.credentials, params)
        if options.proxy and origin.role:
            raise ConfigurationError(
                f"database {name!r} is behind a proxy, where assume_role would pass its role to other clients: "
                "log in as that role, or use ALTER ROLE ... SET role"
            )
        self.name, self.options, self.params, self.origin = name, options, params, origin
        self.key = key
        self.writer = WriterRoute(self)
        self.reader = Reader(self) if options.reader is not None else None
        self.info: IdleInfo | None = None
        self.autocommit = False
        self.modes: session.Modes = (None, None, None)
        self.cursor_factory: Any = params.get("cursor_factory", psycopg.Cursor)
        self._writer_tables: frozenset[str] | None = None

    def __repr__(self) -> str:
        return f"<Database {self.name!r}>"

    @property
    def routes(self) -> list[Route]:
        return [self.writer, self.reader.route] if self.reader else [self.writer]

    @property
    def writer_tables(self) -> frozenset[str]:
        if self._writer_tables is None:
            own = self.options.writer_tables
            self._writer_tables = frozenset() if own == frozenset() else self.origin.writer_tables().union(own or ())
        return self._writer_tables

    def set_up(self, member: Member, deadline: float) -> session.Session:
        settings = list(self.options.session.items())
        zone, found = self.origin.timezone, member.connection.info.parameter_status("TimeZone")
        # Each SET costs a proxy its sharing, so there it is sent only if values would be wrong without it.
        if zone and not (self.options.proxy and (zone == found or {zone, found} <= _UTC)):
            settings.append(("TimeZone", zone))
        if self.origin.role:
            settings.append(("role", self.origin.role))
        resettable = not self.options.proxy and self.origin.setup_key() is not None
        with session.naming_refused(self.options.session):
            return session.set_up(member, settings, deadline, resettable=resettable)

    def remember(self, member: Member) -> None:
        """Note what a new writer connection is like, for logical connections that hold none."""
        self.info = IdleInfo(member.connection.info)
        self.autocommit, self.modes = member.connection.autocommit, member.session.modes
        self.cursor_factory = member.connection.cursor_factory

    def first_contact(self) -> session.Session:
        """Borrow once and give back, to show that the writer is there."""
        member = self.writer.borrow(self.writer.main, current_unit(), time.monotonic())
        self.writer.main.take_back(member)
        return member.session  # type: ignore[no-any-return]

    def health(self) -> str:
        down_for = self.writer.down_for()
        if self.writer.latest is None or (down_for is not None and down_for > self.options.limits.timeout):
            return "down"
        reader = self.reader if self.reader and not self.reader.is_off else None
        if down_for is not None or (reader and (reader.route.down_for() is not None or reader.is_lagging)):
            return "degraded"
        return "degraded" if any(pool.slots.is_full for route in self.routes for pool in route.pools.values()) else "ok"

    def connect_directly(self, role: str = "writer") -> psycopg.Connection[Any]:
        """A connection outside the pools, for poolcheck."""
        pool = (self.reader.route if self.reader and role == "reader" else self.writer).main
        connection: Any = pool._invoke_creator(pool.new_record(Member(pool, generation=-1)))
        connection.autocommit, connection.prepare_threshold = True, None
        session.apply(self.options.session, connection)
        return connection  # type: ignore[no-any-return]

    def retire(self) -> None:
        for route in self.routes:
            route.retire()
            route.catalog.forget()

    def supersede(self) -> None:
        for route in self.routes:
            for pool in route.pools.values():
                supersede(pool.slots)
