"""The `Database` of each alias, for the connection parameters that the alias has now."""

import hashlib
from dataclasses import dataclass
from typing import Any

from django.apps import apps
from django.conf import settings

from .. import process
from ..cluster import Database, Origin
from ..config import DatabaseOptions, Options
from . import wiring

MEMO = "POOL_INTEGRATIONS"
"""A key of the alias's settings, so that copies of a connection carry what was there at start-up."""

_LOGIN_APPS = {"auth", "sessions", "authtoken", "knox", "oauth2_provider", "token_blacklist"}


@dataclass(frozen=True)
class _Entry:
    options: Options
    database: Database


_entries: dict[str, _Entry] = {}


def prepare(own: dict[str, Any], alias: str) -> None:
    """Supersede the alias's own pool settings. Celery closes any pool that OPTIONS names after each task."""
    own["CONN_MAX_AGE"], own["CONN_HEALTH_CHECKS"] = 0, False
    if MEMO not in own:
        native = own["OPTIONS"].get("pool")
        sizes = native if isinstance(native, dict) else {}
        cap = (sizes.get("max_size") or sizes.get("min_size") or 4) if native else None
        own[MEMO] = {"alias": alias, "name": own["NAME"], "cap": cap and int(cap)}
    if "pool" in own["OPTIONS"]:
        # A copy, as aliases often share one OPTIONS dict.
        own["OPTIONS"] = {key: value for key, value in own["OPTIONS"].items() if key != "pool"}


def options_of(own: dict[str, Any], params: dict[str, Any]) -> DatabaseOptions:
    memo = own[MEMO]
    return wiring.options().database(memo["alias"], host=params.get("host"), existing_cap=memo["cap"])


def database_for(wrapper: Any, params: dict[str, Any]) -> Database:
    own, alias = wrapper.settings_dict, wrapper.alias
    role, zone = own["OPTIONS"].get("assume_role"), wrapper.timezone_name
    entry = _entries.get(alias)
    if entry is not None and _still_fits(entry, params, role, zone):
        return entry.database
    with process.lock(), wiring.as_improperly_configured():
        entry = _entries.get(alias)
        if entry is not None and _still_fits(entry, params, role, zone):
            return entry.database
        effective = sorted((key, str(value)) for key, value in params.items() if key not in ("context", "password"))
        key = hashlib.sha256(repr((effective, role, zone)).encode()).digest()
        if entry is not None:
            entry.database.supersede()
        origin = Origin(timezone=zone, role=role, writer_tables=login_tables)
        database = Database(alias, options_of(own, params), params, key, origin)
        if database.reader is not None:
            # The test runner gives the alias another NAME.
            database.reader.is_off = own["NAME"] != own[MEMO]["name"]
        _entries[alias] = _Entry(wiring.options(), database)
        return database


def _still_fits(entry: _Entry, params: dict[str, Any], role: str | None, zone: str) -> bool:
    database = entry.database
    if entry.options is not wiring.options() or (database.origin.role, database.origin.timezone) != (
        role,
        zone,
    ):
        return False
    if database.params != params and {**database.params, "password": ""} == {**params, "password": ""}:
        database.params = params
    return database.params == params


def retire_all() -> None:
    for entry in list(_entries.values()):
        entry.database.retire()


def login_tables() -> frozenset[str]:
    """The default WRITER_TABLES."""
    user = settings.AUTH_USER_MODEL.lower()
    tables = {"django_session", "django_content_type"}
    for model in apps.get_models(include_auto_created=True):
        owner = model._meta.auto_created or model
        if owner._meta.app_label in _LOGIN_APPS or owner._meta.label_lower == user:  # type: ignore[union-attr]
            tables.add(model._meta.db_table.rpartition(".")[2].strip('"'))
    caches = settings.CACHES.values()
    return frozenset(tables | {own["LOCATION"] for own in caches if own["BACKEND"].endswith(".DatabaseCache")})
