"""A physical connection's session: its set-up, what it is connected to, and its reset."""

import contextlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from psycopg import Connection, Error, IsolationLevel, sql

from ..errors import ConfigurationError
from ..pool.member import IDLE, Member

Modes = tuple[IsolationLevel | None, bool | None, bool | None]
"""A transaction's isolation level, read-only and deferrable settings."""

RUN_ID = "extract(epoch FROM pg_postmaster_start_time())::text"
READ_ONLY_FLAG = b"default_transaction_read_only"

# Read-only by the client's or the role's own choice is not a demotion.
_CANNOT_WRITE = """pg_is_in_recovery() OR CASE WHEN current_setting('default_transaction_read_only')::bool
    THEN (SELECT source NOT IN ('client', 'session', 'user', 'database user') FROM pg_catalog.pg_settings
          WHERE name = 'default_transaction_read_only') ELSE false END"""
_IDENTIFY = f"""SELECT {RUN_ID}, concat(inet_server_addr(), ':', inet_server_port()), current_database(),
    pg_is_in_recovery(), {_CANNOT_WRITE}, current_setting('default_transaction_isolation') LIKE 'read %',
    to_regproc('aurora_replica_status') IS NOT NULL
        OR current_setting('rds.extensions', true) LIKE '%aurora_stat_utils%',
    EXISTS (SELECT pg_listening_channels())""".encode()

# What DISCARD ALL does to visible state, spelled out so that the set-up can share its message.
_RESET = (
    b"SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; CLOSE ALL; DEALLOCATE ALL; UNLISTEN *; "
    b"SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES; "
)


@dataclass(slots=True)
class Session:
    run_id: str
    """Names one run of one server."""
    node: str
    dbname: str
    address: tuple[str, int] | None
    in_recovery: bool
    cannot_write: bool
    read_committed: bool
    aurora: bool
    read_only_flag: bytes | None
    modes: Modes
    reset: bytes | None
    """None if a reset could not restore the set-up, so the connection must be closed instead."""
    record_info: dict[Any, Any]
    pinned: bool = False
    open_cursors: int = 0
    role_in_doubt: bool = False
    last_writer: object = None
    is_checked_out: bool = False
    """As far as an engine's listeners have been told."""
    yields_from: Any = None
    """The visit that has parked it, if a caller who finds the pool full may take it away."""


def assignments(settings: Iterable[tuple[str, str]], connection: Connection[Any]) -> bytes:
    assignment = sql.SQL("SELECT pg_catalog.set_config({}, {}, false); ")
    return b"".join(assignment.format(name, value).as_bytes(connection) for name, value in settings)


@contextlib.contextmanager
def naming_refused(settings: Mapping[str, str]) -> Iterator[None]:
    """Turn the server's refusal of one of SESSION's entries into an error that says where it came from."""
    try:
        yield
    except Error as error:
        refusal = error.diag.message_primary if error.diag.severity_nonlocalized == "ERROR" else None
        if refusal and (named := [name for name in settings if name.lower() in refusal.lower()]):
            where = f'DATABASE_POOL["SESSION"]["{max(named, key=len)}"]'
            raise ConfigurationError(f"{where} is refused by the server ({refusal}): correct or remove it") from None
        raise


def apply(settings: Mapping[str, str], connection: Connection[Any]) -> None:
    """SESSION alone, on a connection that no slot holds yet, and so is closed here if that fails."""
    try:
        with naming_refused(settings):
            connection.execute(assignments(settings.items(), connection))
        connection.commit()
    except BaseException:
        connection.close()
        raise


def set_up(member: Member, settings: list[tuple[str, str]], deadline: float, *, resettable: bool) -> Session:
    connection = member.connection
    if member.pgconn.transaction_status != IDLE:
        member.ask(b"COMMIT", deadline)
    setup = assignments(settings, connection)
    [(run_id, node, dbname, *flags)] = member.ask(setup + _IDENTIFY, deadline)
    in_recovery, cannot_write, read_committed, aurora, member.may_listen = (flag == "t" for flag in flags)
    return Session(
        run_id=str(run_id),
        node=str(node),
        dbname=str(dbname),
        address=member.address,
        in_recovery=in_recovery,
        cannot_write=cannot_write,
        read_committed=read_committed,
        aurora=aurora,
        read_only_flag=member.pgconn.parameter_status(READ_ONLY_FLAG),
        modes=(connection.isolation_level, connection.read_only, connection.deferrable),
        reset=_RESET + setup if resettable else None,
        record_info=dict(member.record.info),
    )


def cannot_write(member: Member, deadline: float) -> bool:
    [(answer,)] = member.ask(f"SELECT {_CANNOT_WRITE}".encode(), deadline)
    member.session.read_only_flag = member.pgconn.parameter_status(READ_ONLY_FLAG)
    return answer == "t"


def start_reset(member: Member) -> None:
    session: Session = member.session
    assert session.reset is not None
    # No reset undoes setseed(), after which random() would give the next borrower a known sequence.
    member.tell(session.reset + b"SELECT pg_catalog.setseed(%r)" % (secrets.randbits(53) / 2**52 - 1))
    session.pinned, session.open_cursors, session.last_writer = False, 0, None
    # Listeners keep notes of session state here, which would now be false.
    member.record.info.clear()
    member.record.info.update(session.record_info)
