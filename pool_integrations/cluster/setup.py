"""A new connection's set-up, and the record of it that every reset restores.

PostgreSQL lists most of what a connect listener or a login trigger has done, but not custom settings. Their names
are taken from the SQL that was run. If that cannot be read to the end, the connection is never passed on.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import psycopg

from ..errors import ConfigurationError
from ..pg import network, server_info
from ..pg.connection import IDLE, PgConnection
from ..pg.server_info import ServerInfo
from ..sql.catalog import Catalog
from ..sql.effects import Effect, read_source
from ..sql.lookup import LOGIN_TRIGGERS, Node, text_array
from ..upstream.psycopg import Driver
from .spec import DatabaseSpec

Recorded = Sequence[tuple[bytes, Sequence[bytes]]]

_UTC = {"UTC", "Etc/UTC"}
_PASSED_ON = {
    "application_name",
    "client_encoding",
    "DateStyle",
    "IntervalStyle",
    "TimeZone",
    "standard_conforming_strings",
}
_CUSTOM_NAME = re.compile(r"[^\W\d][\w$]*(?:\.[^\W\d][\w$]*)+")

_SETTINGS = b"""SELECT name, setting FROM pg_catalog.pg_settings WHERE source = 'session' AND name !~ '^transaction_'
UNION ALL SELECT 'role', current_setting('role') WHERE current_setting('role') <> 'none'"""
_CUSTOM_SETTINGS = b"""SELECT name, current_setting(name, true) FROM (
    SELECT unnest(%s::text[]) EXCEPT SELECT lower(name) FROM pg_catalog.pg_settings) custom(name)"""
_CHANNELS = b"SELECT pg_catalog.pg_listening_channels()"
_HAS_OTHER_STATE = b"""SELECT pg_my_temp_schema() <> 0 OR EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable)
    OR EXISTS (SELECT FROM pg_catalog.pg_prepared_statements WHERE from_sql)
    OR EXISTS (SELECT FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""


def set_up(connection: PgConnection, spec: DatabaseSpec, deadline: float) -> dict[str, str]:
    """Apply the configured settings, which are also the result, and identify the server."""
    settings, factory = dict(spec.options.session), spec.factory
    zone, found = factory.timezone, connection.driver.info.parameter_status("TimeZone")
    # Each SET costs a proxy its sharing, so there it is sent only if values would be wrong without it.
    is_right = zone == found or (spec.options.proxy and {zone, found} <= _UTC)
    if zone and (not is_right or any(name.lower() == "timezone" for name in settings)):
        settings["TimeZone"] = zone
    if factory.role:
        settings["role"] = factory.role
    if connection.status != IDLE:
        connection.query(b"COMMIT", deadline)
    with _naming_refused(spec.options.session):
        [row] = connection.query(_assignments(connection, settings) + server_info.QUERY, deadline)
    connection.info = ServerInfo.from_row(row, network.address_of(connection.driver), connection.pgconn.backend_pid)
    connection.note_role_checked()
    return settings


def enable_reset(
    connection: PgConnection, configured: Mapping[str, str], recorded: Recorded, catalog: Catalog, deadline: float
) -> None:
    """Unless the session holds something that a reset would destroy and could not make again."""
    try:
        if (sources := _sources(connection, recorded, catalog)) is None:
            return
        queries = [_SETTINGS]
        if sources:
            names = {name.lower() for name in _CUSTOM_NAME.findall(" ".join(sources).replace('"', ""))}
            queries += [_CUSTOM_SETTINGS % text_array(connection, names), _CHANNELS, _HAS_OTHER_STATE]
        listed, *more = connection.query_all(b"; ".join(queries), deadline)
    except (psycopg.Error, UnicodeError):
        if connection.status != IDLE:
            raise
        return
    if connection.info.has_pooler:  # Its backend may hold other clients' settings, beside those that it passes on.
        ours = " ".join(sources).lower()
        listed = [row for row in listed if row[0] in _PASSED_ON or re.search(rf"\b{str(row[0]).lower()}\b", ours)]
    custom, channels, has_other_state = more or ([], [], [])
    if has_other_state != [("t",)]:
        found = [(str(name), value) for name, value in (*listed, *custom) if value is not None]
        settings = {name.lower(): value for name, value in (*found, *configured.items())}
        # The role goes last, as it may lack the right to make the others.
        in_order = sorted(settings.items(), key=lambda setting: setting[0] == "role")
        connection.enable_reset(in_order, [str(channel) for (channel,) in channels])


def _sources(connection: PgConnection, recorded: Recorded, catalog: Catalog) -> list[str] | None:
    """All the SQL that may have run on a new connection, with its parameters. None if some of it is hidden."""
    roots: set[Node] = {LOGIN_TRIGGERS} if connection.pgconn.server_version >= 170000 else set()
    sources = []
    for sql, params in recorded:
        text, *values = (part.decode(connection.driver.info.encoding, "replace") for part in (sql, *params))
        effect, names = read_source(re.sub(r"\$\d+", "''", text))
        if effect > Effect.NAMED_STATE:
            return None
        roots |= names
        sources += [text, *values]
    reached = catalog.reachable(roots, connection)
    if reached is None or any(each.effect > Effect.NAMED_STATE for each in reached):
        return None
    return sources + [each.source for each in reached if each.source]


def apply(settings: Mapping[str, str], driver: Driver, *, commit: bool) -> None:
    """SESSION alone, on a connection that no slot holds yet, and so is closed here if that fails."""
    try:
        connection = PgConnection(driver)
        with _naming_refused(settings):
            end = b"COMMIT" if commit else b"ROLLBACK"
            connection.query(b"BEGIN; " + _assignments(connection, settings) + end, math.inf)
    except BaseException:
        driver.close()
        raise


def _assignments(connection: PgConnection, settings: Mapping[str, str]) -> bytes:
    return b"".join(b"SELECT %s; " % connection.set_config(name, value) for name, value in settings.items())


@contextlib.contextmanager
def _naming_refused(settings: Mapping[str, str]) -> Iterator[None]:
    """Turn the server's refusal of one of SESSION's entries into an error that says where it came from."""
    try:
        yield
    except psycopg.Error as error:
        refusal = error.diag.message_primary if error.diag.severity_nonlocalized == "ERROR" else None
        if refusal and (named := [name for name in settings if name.lower() in refusal.lower()]):
            where = f'DATABASE_POOL["SESSION"]["{max(named, key=len)}"]'
            raise ConfigurationError(f"{where} is refused by the server ({refusal}): correct or remove it") from None
        raise
