"""What a server says about its limits and its clients. Any role may ask."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.rows import tuple_row

_RESERVES = (
    "superuser_reserved_connections",
    "reserved_connections",
    "rds.rds_superuser_reserved_connections",
    "rds.rds_reserved_connections",
)
_SETTINGS = "SELECT name, setting FROM pg_catalog.pg_settings WHERE name = ANY(%s)"
_TABLES = "SELECT relname::text FROM pg_catalog.pg_class WHERE relname = ANY(%s::name[])"
_IDENTITY = """
    SELECT pg_postmaster_start_time()::text || current_setting('port'), pg_is_in_recovery(),
           rolname::text, datname::text,
           CASE WHEN rolsuper THEN -1 ELSE rolconnlimit END, CASE WHEN rolsuper THEN -1 ELSE datconnlimit END
    FROM pg_catalog.pg_roles, pg_catalog.pg_database
    WHERE rolname = session_user AND datname = current_database()"""
# Other roles' state and backend_type are NULL without pg_read_all_stats.
_CLIENTS = """
    SELECT application_name, usename::text, datname::text, count(*),
           count(*) FILTER (WHERE state = 'active'), count(*) FILTER (WHERE state LIKE 'idle in%')
    FROM pg_catalog.pg_stat_activity
    WHERE coalesce(backend_type, 'client backend') = 'client backend'
      AND datname IS NOT NULL AND usename IS NOT NULL AND application_name <> 'poolcheck'
    GROUP BY 1, 2, 3"""


@dataclass(frozen=True)
class ActivityRow:
    """The connections that share an application name, role and database."""

    application: str
    user: str
    dbname: str
    connections: int
    active: int = 0
    idle_in_transaction: int = 0


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    identity: str
    """The same for any two connections to one running server, whatever names led to it."""
    max_connections: int
    reserves: Mapping[str, int] = field(default_factory=dict)
    is_replica: bool = False
    user: str = ""
    dbname: str = ""
    role_limit: int | None = None
    database_limit: int | None = None
    idle_session_timeout: float = 0.0
    on_rds: bool = False
    on_aurora: bool = False
    clients: tuple[ActivityRow, ...] = ()
    tables: frozenset[str] = frozenset()
    """Those that exist, of the ones that were asked about."""


def read_server_limits(connection: psycopg.Connection[Any], tables: Iterable[str] = ()) -> ServerLimits:
    names = [*_RESERVES, "max_connections", "idle_session_timeout", "rds.extensions"]
    # In a transaction, as behind a pooler the session is the app's next.
    with connection.transaction(), connection.cursor(row_factory=tuple_row) as cursor:
        # Under a pool's name, one poolcheck would count another as a worker.
        cursor.execute("SET LOCAL application_name = 'poolcheck'")
        # A role that the login takes on could not see the state of the login's own sessions.
        cursor.execute("SET LOCAL ROLE NONE")
        settings: dict[str, str] = dict(cursor.execute(_SETTINGS, [names], prepare=False).fetchall())
        [(identity, is_replica, user, dbname, role_limit, database_limit)] = cursor.execute(_IDENTITY)
        clients = tuple(ActivityRow(*row) for row in cursor.execute(_CLIENTS))
        existing = frozenset(name for (name,) in cursor.execute(_TABLES, [list(tables)]))
    return ServerLimits(
        identity=identity,
        max_connections=int(settings["max_connections"]),
        reserves={name: int(settings[name]) for name in _RESERVES if name in settings},
        is_replica=is_replica,
        user=user,
        dbname=dbname,
        role_limit=role_limit if role_limit >= 0 else None,
        database_limit=database_limit if database_limit >= 0 else None,
        idle_session_timeout=int(settings.get("idle_session_timeout", 0)) / 1000,
        on_rds="rds.extensions" in settings,
        on_aurora="aurora_stat_utils" in settings.get("rds.extensions", ""),
        clients=clients,
        tables=existing,
    )
