"""Findings about one database's settings. The server's facts sharpen them, where they are known."""

import math
import re
from collections.abc import Iterator, Mapping

from ... import values
from ...aws import on_lambda, rds_host
from ...config import DEFAULT, DatabaseOptions, Limits, Options
from ..server import ServerLimits
from . import Finding

_RDS_PROXY_IDLE = 1800.0
_NLB_IDLE = 350.0
_NLB_HOST = re.compile(r"\.(elb\.[a-z0-9-]+|vpce)\.amazonaws\.com(\.cn)?\.?$", re.IGNORECASE)


def app_findings(options: Options, unpooled: Mapping[str, str]) -> Iterator[Finding]:
    for alias, reason in unpooled.items():
        if not options.leaves_alone(alias):
            yield Finding(
                "not_pooled",
                "warning",
                f"Database {alias!r} is not pooled, so nothing caps or counts its connections: {reason}",
                f'Remove the cause, or say that it is meant with "DATABASES": {{"{alias}": False}}.',
            )
    if "prometheus" in options.metrics and not (options.health_token and options.health_path):
        yield Finding(
            "metrics_closed",
            "warning",
            'METRICS has "prometheus", but no URL serves them without HEALTH_TOKEN and HEALTH_PATH.',
            "Set HEALTH_TOKEN, keep HEALTH_PATH, and give Prometheus the token as a bearer token.",
        )


def database_findings(
    name: str,
    options: DatabaseOptions,
    host: str,
    writer: ServerLimits | None = None,
    reader: ServerLimits | None = None,
) -> Iterator[Finding]:
    reader_host = (options.reader or {}).get("host", "")
    yield from _endpoints(name, options, host, reader_host, writer, reader)
    if writer is not None:
        yield from _names(name, options, writer, reader)
    on_aws = bool(rds_host(host) or _NLB_HOST.search(host) or (writer and writer.on_rds))
    timeouts = _idle_timeouts(options, (host, reader_host), (writer, reader))
    for pool, limits in options.pools.items():
        title = f"database {name!r}" if pool == DEFAULT else f"pool {pool!r} of database {name!r}"
        yield from _limits(title, limits, on_aws, timeouts)


def _names(name: str, options: DatabaseOptions, writer: ServerLimits, reader: ServerLimits | None) -> Iterator[Finding]:
    if reader is not None and reader.dbname != writer.dbname:
        yield Finding(
            "reader_other_database",
            "error",
            f"The READER of database {name!r} leads to {reader.dbname!r}, and its host to {writer.dbname!r}. "
            "The reader is not used.",
            "Correct the name at the end of READER's URL, or leave it out.",
        )
    missing = {table.lower() for table in options.writer_tables or ()} - {table.lower() for table in writer.tables}
    if missing and options.reader is not None:
        yield Finding(
            "writer_table_unknown",
            "warning",
            f"WRITER_TABLES names what database {name!r} does not have: {', '.join(sorted(missing))}.",
            "Give each table's name as it is in the database, not its model's.",
        )


def _limits(title: str, limits: Limits, on_aws: bool, timeouts: Mapping[str, float]) -> Iterator[Finding]:
    if limits.idle_cap * 4 < limits.max_open:
        yield Finding(
            "idle_churn",
            "warning",
            f"MAX_IDLE is {limits.idle_cap} and MAX_OPEN {limits.max_open} for {title}: under load most "
            "connections are closed when they come back, and opened again for the next statement.",
            "Remove MAX_IDLE. MAX_IDLE_TIME already closes what a burst leaves behind.",
        )
    if not limits.idle_cap:
        return
    if on_aws and not limits.max_lifetime:
        yield Finding(
            "lifetime_off",
            "warning",
            f"MAX_LIFETIME is 0 for {title}, on AWS: busy connections never follow a moved endpoint or reach "
            "a new replica.",
            f"Remove MAX_LIFETIME, for the default of {Limits.max_lifetime:g} s.",
        )
    longest = min(limits.max_idle_time or math.inf, limits.max_lifetime or math.inf)
    for what, timeout in timeouts.items():
        if longest > timeout:
            kept = "for ever" if longest == math.inf else f"for {longest:g} s"
            yield Finding(
                "idle_timeout",
                "warning",
                f"Idle connections of {title} are kept {kept}, but {what} cuts them after {timeout:g} s.",
                f"Set MAX_IDLE_TIME to {timeout * 0.8:g} or less.",
            )


def _idle_timeouts(
    options: DatabaseOptions, hosts: tuple[str, ...], servers: tuple[ServerLimits | None, ...]
) -> dict[str, float]:
    timeouts = {}
    for host in hosts:
        if (rds := rds_host(host)) and rds.kind == "proxy":
            timeouts["RDS Proxy, by default,"] = _RDS_PROXY_IDLE
        if _NLB_HOST.search(host):
            timeouts["a Network Load Balancer, by default,"] = _NLB_IDLE
    own = [facts.idle_session_timeout for facts in servers if facts and not options.proxy]
    if setting := options.session.get("idle_session_timeout", "").strip():
        try:
            own = [values.seconds(f"{setting}ms" if setting.isdigit() else setting)]
        except ValueError:  # PostgreSQL has more units, for times too long to matter here.
            own = []
    if any(own):
        timeouts["the server's idle_session_timeout"] = min(filter(None, own))
    return timeouts


def _endpoints(
    name: str,
    options: DatabaseOptions,
    host: str,
    reader_host: str,
    writer: ServerLimits | None,
    reader: ServerLimits | None,
) -> Iterator[Finding]:
    kind, reader_kind = (rds.kind if (rds := rds_host(given)) else None for given in (host, reader_host))
    is_replica = kind == "reader" or bool(writer and writer.is_replica)
    if is_replica and (reader_kind == "writer" or (writer and writer.is_replica and reader and not reader.is_replica)):
        yield Finding(
            "endpoints_swapped",
            "error",
            f"The host of database {name!r} ({host}) leads to a replica, and its READER ({reader_host}) to the "
            "writer. Every write fails.",
            "Swap the two. If a failover has just happened, wait for the endpoints to move.",
        )
    elif is_replica and (name == DEFAULT or options.reader):  # Another alias may be a replica on purpose.
        yield Finding(
            "writer_is_reader",
            "warning",
            f"The host of database {name!r} ({host}) leads to a replica, which refuses writes.",
            "Use the cluster's writer endpoint as the host, and this one as READER.",
        )
    elif kind in ("instance", "custom") and not is_replica and (name == DEFAULT or options.reader):
        # Outside Aurora an instance's name does follow a Multi-AZ failover.
        in_cluster = kind == "custom" or reader_kind in ("reader", "custom") or (writer and writer.on_aurora)
        if in_cluster or writer is None:
            yield Finding(
                "writer_is_instance",
                "warning" if in_cluster else "info",
                f"The host of database {name!r} ({host}) is not a cluster endpoint. On Aurora it does not "
                "follow the writer after a failover.",
                "On Aurora, use the cluster endpoint: NAME.cluster-ID.REGION.rds.amazonaws.com.",
            )
    if on_lambda() and options.limits.max_open > 2:
        yield Finding(
            "max_open_range",
            "warning",
            f"MAX_OPEN is {options.limits.max_open} for database {name!r} on Lambda, where a process serves "
            "one request at a time. The usual range is 1–2.",
            "Remove MAX_OPEN, for Lambda's default of 2.",
        )
