"""DATABASE_POOL in, one frozen typed object out."""

import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict

from . import values
from .aws import on_lambda, rds_host
from .errors import ConfigurationError

DEFAULT = "default"
"""The name of the default database, and of each database's unnamed pool."""


@dataclass(frozen=True)
class Limits:
    """What bounds one pool. Times are seconds, and 0 turns the two age limits off."""

    max_open: int = field(default_factory=lambda: 2 if on_lambda() else 10)
    max_idle: int | None = None
    max_lifetime: float = 1800.0
    max_idle_time: float = 300.0
    timeout: float = 10.0
    background_timeout: float = 120.0
    leak_after: float = 60.0

    @property
    def idle_cap(self) -> int:
        return self.max_open if self.max_idle is None else min(self.max_idle, self.max_open)


@dataclass(frozen=True)
class Service:
    """One kind of task in the fleet, at autoscaling's peak."""

    tasks: int = 1
    processes: int | None = None
    threads: int | None = None
    max_open: int | None = None
    surge: float = 2.0


@dataclass(frozen=True)
class DatabaseOptions:
    """The settings of one alias or bind. `pools` always has DEFAULT."""

    pools: Mapping[str, Limits]
    service: str
    reader: Mapping[str, str] | None = field(default=None, repr=False)
    """The libpq parameters in which the reader differs from the writer."""
    consistency: str = "session"
    max_lag: float = 5.0
    writer_tables: frozenset[str] | None = None
    session: Mapping[str, str] = field(default_factory=dict, repr=False)
    credentials: Literal["iam"] | Callable[[], Any] | None = field(default=None, repr=False)
    proxy: bool = False
    lease: str = "statement"
    reserved: int = 15

    @property
    def limits(self) -> Limits:
        return self.pools[DEFAULT]


@dataclass(frozen=True)
class Options:
    """DATABASE_POOL, checked. `database()` gives the settings of one alias or bind."""

    name: str
    services: Mapping[str, Service] = field(default_factory=dict)
    health_path: str | None = "/health/pool"
    health_token: str | None = field(default=None, repr=False)
    metrics: frozenset[str] = frozenset()
    cache: Any = field(default=None, repr=False)
    client_key: Callable[[Any], object] | None = None
    shared: Mapping[str, Any] = field(default_factory=dict, repr=False)
    databases: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, settings: object, *, project: str) -> Self:
        given = {} if values.is_unset(settings) else _read(settings, KEYS, "DATABASE_POOL")
        shared = {key: given.pop(key) for key in list(given) if key.upper() in _DATABASE_KEYS}
        return cls(**{"name": project, **given}, shared=shared)

    @property
    def has_reader(self) -> bool:
        return any(own and own.get("reader") for own in (self.shared, *self.databases.values()))

    def leaves_alone(self, name: str) -> bool:
        return self.databases.get(name, {}) is None

    def check_database_names(self, known: Iterable[str]) -> None:
        known = list(known)
        for name in self.databases.keys() - known:
            hint = values.nearest(name, known)
            raise ConfigurationError(f'DATABASE_POOL["DATABASES"] names no such database {name!r}: {hint}')

    def database(self, name: str, *, host: str | None, existing_cap: int | None = None) -> DatabaseOptions:
        given = {key: value for key, value in self.shared.items() if key != "reader" or name == DEFAULT}
        given |= self.databases.get(name) or {}
        if existing_cap:
            given.setdefault("max_open", existing_cap)
        limits = Limits(**{key: given.pop(key) for key in list(given) if key.upper() in _LIMIT_KEYS})
        named = {pool: replace(limits, **own) for pool, own in given.pop("pools", {}).items()}
        rds = rds_host(host)
        reader = given.get("reader")
        reader_rds = rds_host(reader.get("host")) if isinstance(reader, Mapping) else None
        given.setdefault("proxy", any(found and found.kind == "proxy" for found in (rds, reader_rds)))
        if given["proxy"] and given.get("session"):
            raise ConfigurationError(
                f"DATABASE_POOL: SESSION cannot work behind a proxy (database {name!r}), which shares "
                "sessions between clients: use ALTER ROLE ... SET, or the proxy's initialization query"
            )
        if reader == "auto":
            if given["proxy"] or rds is None or rds.kind != "writer":
                remedy = "the proxy's read-only endpoint" if given["proxy"] else "the reader's host"
                raise ConfigurationError(
                    f'DATABASE_POOL: READER "auto" needs an Aurora cluster endpoint with no proxy, and the '
                    f"host of database {name!r} is {host!r}: set READER to {remedy}"
                )
            given["reader"] = {"host": rds.reader}
        return DatabaseOptions(pools={DEFAULT: limits, **named}, service=self.name, **given)


def settings_in(look_up: Callable[[str], object]) -> object:
    """DATABASE_POOL, from among an app's settings. Under a near name it would be ignored without a word."""
    if (found := look_up("DATABASE_POOL")) is None:
        for name in ("DATABASE_POOLS", "DATABASES_POOL"):
            if isinstance(other := look_up(name), Mapping) and not KEYS.keys().isdisjoint(other):
                raise ConfigurationError(f"{name} is not read: rename it to DATABASE_POOL")
    return found


def read_limits(settings: Mapping[str, object], where: str) -> Limits:
    return Limits(**_read(settings, _LIMIT_KEYS, where))


_Reader = Callable[[Any], Any]
_NEVER_SHOWN = {"HEALTH_TOKEN", "READER", "CREDENTIALS", "CACHE", "SESSION"}
_IN_OTHER_POOLS = (
    dict.fromkeys(("MAX_SIZE", "POOL_SIZE", "SIZE", "MAX_OVERFLOW", "MAX_CONNS", "MAX_CONNECTIONS"), "MAX_OPEN")
    | dict.fromkeys(("MAX_AGE", "CONN_MAX_AGE", "RECYCLE", "POOL_RECYCLE"), "MAX_LIFETIME")
    | dict.fromkeys(("REPLICA", "REPLICAS", "READ_REPLICA"), "READER")
)
"""Names whose nearest spelling here would mean something else."""


class _Nested:
    """A reader of a dict of dicts, which reports its own errors under their full path."""

    def __init__(self, read_entry: Callable[[Any, str], Any]) -> None:
        self.read_entry = read_entry

    def __call__(self, value: object, where: str = "") -> dict[str, Any]:
        entries = values.mapping(value).items()
        named = [(DEFAULT if name is None else values.text(name), entry) for name, entry in entries]
        return {name: self.read_entry(entry, f'{where}["{name}"]') for name, entry in named}


def _read(settings: object, keys: Mapping[str, _Reader], where: str) -> dict[str, Any]:
    if not isinstance(settings, Mapping):
        raise ConfigurationError(f"{where} is of type {type(settings).__name__}: give a dict of {', '.join(keys)}")
    result: dict[str, Any] = {}
    for typed, value in settings.items():
        key = str(typed).strip().upper()
        # A misspelt key may hold a secret, so its text is shown only if it is a number.
        harmless = isinstance(value, int | float | timedelta) or (
            isinstance(value, str) and (value.isdigit() and len(value) < 6 if key not in keys else "@" not in value)
        )
        shown = f" = {value!r}" if harmless and key not in _NEVER_SHOWN else ""
        path = f'{where}["{typed}"]'
        if key not in keys:
            hint = values.nearest(_IN_OTHER_POOLS.get(key, key), keys)
            raise ConfigurationError(f"{path}{shown} is not a setting here: {hint}")
        read = keys[key]
        try:
            if _is_off(key, value):
                result[key.lower()] = None
            elif not values.is_unset(value):
                result[key.lower()] = read(value, path) if isinstance(read, _Nested) else read(value)
        except ConfigurationError:
            raise
        except ValueError as error:
            raise ConfigurationError(f"{path}{shown} cannot be used: {error}") from None
    return result


def _is_off(key: str, value: object) -> bool:
    return key in ("HEALTH_PATH", "READER") and str(value).strip().lower() in ("none", "false")


def _reader(value: object) -> str | dict[str, str]:
    address = values.text(value)
    if address.lower() == "auto":
        return "auto"
    if "://" in address:
        url = re.sub(r"^(postgres(ql)?|postgis|pgsql|psql)(\+\w+)?://", "postgresql://", address)
        try:
            params = {key: str(part) for key, part in conninfo_to_dict(url).items()}
        except psycopg.Error:
            params = {}
        # A bare "@" or "/" in the password would move part of it into the host, port or name, which errors show.
        is_misread = "@" in params.get("host", "") or re.match(r"\w+://[^/]*/[^?]*@", url)
        if not params.get("host") or is_misread or not params.get("port", "0").replace(",", "").isdigit():
            raise ValueError("give a URL like postgresql://user:password@host:5432/name, percent-encoded")
        return params
    if address.startswith("/") or re.fullmatch(r"[0-9a-fA-F]*(:[0-9a-fA-F]*){2,}", address):
        return {"host": address}
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::(\d{1,5}))?/?", address)
    if match is None or not 0 < int(match[3] or 1) < 65536:
        shown = "" if re.search("[@=]", address) else f", not {address!r}"
        raise ValueError(f'give a host, host:port, a postgresql:// URL or "auto"{shown}')
    return {"host": match[1] or match[2]} | ({"port": match[3]} if match[3] else {})


def _callable(value: object) -> Any:
    if isinstance(value, str):
        try:
            value = pkgutil.resolve_name(value.strip())
        except (ImportError, AttributeError, ValueError):
            raise ValueError("give a callable, or a dotted path that can be imported") from None
    if not callable(value):
        raise ValueError("give a callable, or its dotted path")
    return value


def _credentials(value: object) -> Any:
    if str(value).strip().lower() == "iam":
        return "iam"
    try:
        return _callable(value)
    except ValueError:
        raise ValueError('give "iam", or a callable (or its dotted path) that returns (user, password)') from None


def _session(value: object) -> dict[str, str]:
    result = {}
    for name, setting in values.mapping(value).items():
        if not re.fullmatch(r"[A-Za-z_][\w$]*(\.[A-Za-z_][\w$]*)*", str(name).strip()):
            raise ValueError(f"{name!r} is not the name of a PostgreSQL setting")
        if isinstance(setting, timedelta):
            setting = f"{round(setting.total_seconds() * 1000)}ms"
        elif isinstance(setting, list | tuple):
            setting = ", ".join(map(str, setting))
        if not values.is_unset(setting):
            result[name.strip()] = str(setting)
    return result


def _health_path(value: object) -> str:
    if not (path := values.text(value).strip("/")) or re.search(r"[\s?#]|//", path):
        raise ValueError('give a path such as "/health/pool", or None to turn the URL off')
    return f"/{path}"


def _tables(value: object) -> frozenset[str]:
    names = (values.text(name).rpartition(".")[2].strip('"') for name in values.items(value))
    return frozenset(spelling for name in names for spelling in (name, name.lower()))


def _max_open(value: object) -> int:
    try:
        return values.positive_count(value)
    except ValueError as error:
        raise ValueError(f"{error}; the cap cannot be turned off") from None


def _max_idle(value: object) -> int:
    """As in Go's database/sql, zero or less keeps none."""
    return 0 if re.fullmatch(r"-\d+", str(value).strip()) else values.count(value)


def _service(entry: object, where: str) -> Service:
    return Service(**_read({"TASKS": entry} if isinstance(entry, int | str) else entry, _SERVICE_KEYS, where))


def _overrides(entry: object, where: str) -> dict[str, Any] | None:
    if isinstance(entry, bool | str) and str(entry).strip().lower() in ("false", "true"):
        return {} if values.flag(entry) else None
    return _read(entry, _DATABASE_KEYS, where)


_LIMIT_KEYS: dict[str, _Reader] = {
    "MAX_OPEN": _max_open,
    "MAX_IDLE": _max_idle,
    "MAX_LIFETIME": values.seconds_or_off,
    "MAX_IDLE_TIME": values.seconds_or_off,
    "TIMEOUT": values.positive_seconds,
    "BACKGROUND_TIMEOUT": values.positive_seconds,
    "LEAK_AFTER": values.positive_seconds,
}
_SERVICE_KEYS: dict[str, _Reader] = {
    "TASKS": values.count,
    "PROCESSES": values.positive_count,
    "THREADS": values.positive_count,
    "MAX_OPEN": _max_open,
    "SURGE": lambda value: values.number(value, least=1),
}
_DATABASE_KEYS: dict[str, _Reader] = _LIMIT_KEYS | {
    "READER": _reader,
    "RESERVED": values.count,
    "CONSISTENCY": values.choice("session", "strong", "eventual"),
    "MAX_LAG": values.positive_seconds,
    "WRITER_TABLES": _tables,
    "POOLS": _Nested(lambda entry, where: _read(entry, _LIMIT_KEYS, where)),
    "SESSION": _session,
    "CREDENTIALS": _credentials,
    "PROXY": values.flag,
    "LEASE": values.choice("statement", "request"),
}
KEYS: dict[str, _Reader] = _DATABASE_KEYS | {
    "SERVICES": _Nested(_service),
    "HEALTH_TOKEN": lambda value: values.text(str(value) if type(value) is int else value),
    "METRICS": lambda value: frozenset(map(values.choice("cloudwatch", "prometheus", "otel"), values.items(value))),
    "CACHE": lambda value: value.strip() if isinstance(value, str) else value,
    "CLIENT_KEY": _callable,
    "DATABASES": _Nested(_overrides),
    "NAME": values.text,
    "HEALTH_PATH": _health_path,
}
