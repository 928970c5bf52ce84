"""What a new connection finds out about its server."""

from dataclasses import dataclass
from typing import Self

from .network import Address

Row = tuple[str | None, ...]

START_TIME = "extract(epoch FROM pg_postmaster_start_time())::text"
# Read-only by the client's or the role's own choice is not a demotion.
IS_READ_ONLY = """pg_is_in_recovery() OR CASE WHEN current_setting('default_transaction_read_only')::bool
    THEN (SELECT source NOT IN ('client', 'session', 'user', 'database user') FROM pg_catalog.pg_settings
          WHERE name = 'default_transaction_read_only') ELSE false END"""
QUERY = f"""SELECT {START_TIME}, concat(inet_server_addr(), ':', inet_server_port()), current_database(),
    current_schemas(true), pg_backend_pid(), pg_is_in_recovery(), {IS_READ_ONLY},
    current_setting('default_transaction_isolation') LIKE 'read %',
    to_regproc('aurora_replica_status') IS NOT NULL
        OR current_setting('rds.extensions', true) LIKE '%aurora_stat_utils%'""".encode()


@dataclass(frozen=True, slots=True)
class ServerInfo:
    address: Address | None
    start_time: str
    """Names one run of one server."""
    node: str
    dbname: str
    schemas: str
    """The search path, as an array literal."""
    has_pooler: bool
    """Whether the login was answered by something other than this backend."""
    in_recovery: bool
    is_read_only: bool
    is_read_committed: bool
    is_aurora: bool

    @classmethod
    def from_row(cls, row: Row, address: Address | None, pid_at_login: int) -> Self:
        start_time, node, dbname, schemas = map(str, row[:4])
        has_pooler = row[4] != str(pid_at_login)
        return cls(address, start_time, node, dbname, schemas, has_pooler, *(flag == "t" for flag in row[5:]))
