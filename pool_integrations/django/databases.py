"""The `Database` of each alias, for the connection parameters that the alias has now."""

import hashlib
from dataclasses import dataclass
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import process
from ..cluster.database import Database
from ..cluster.spec import ConnectionFactory, DatabaseSpec
from ..config import DatabaseOptions, Options
from .settings import as_improperly_configured, options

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
    own["CONN_HEALTH_CHECKS"] = False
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
    return options().database(memo["alias"], host=params.get("host"), existing_cap=memo["cap"])


def database_for(wrapper: BaseDatabaseWrapper, params: dict[str, Any]) -> Database:
    own, alias = wrapper.settings_dict, wrapper.alias
    role, zone = own["OPTIONS"].get("assume_role"), wrapper.timezone_name
    entry = _entries.get(alias)
    if entry is not None and _still_fits(entry, params, role, zone):
        return entry.database
    with process.lock(), as_improperly_configured():
        entry = _entries.get(alias)
        if entry is not None and _still_fits(entry, params, role, zone):
            return entry.database
        effective = sorted((key, str(value)) for key, value in params.items() if key not in ("context", "password"))
        key = hashlib.sha256(repr((effective, role, zone)).encode()).digest()
        if entry is not None:
            entry.database.close()
        factory = ConnectionFactory(timezone=zone, role=role, writer_tables=login_tables)
        database = Database(DatabaseSpec(alias, options_of(own, params), params, key, factory))
        if database.replicas is not None:
            # The test runner gives the alias another NAME.
            database.replicas.is_off = own["NAME"] != own[MEMO]["name"]
        _entries[alias] = _Entry(options(), database)
        return database


def _still_fits(entry: _Entry, params: dict[str, Any], role: str | None, zone: str) -> bool:
    spec = entry.database.spec
    if entry.options is not options() or (spec.factory.role, spec.factory.timezone) != (role, zone):
        return False
    if spec.params == params:
        return True
    if is_new_password := {**spec.params, "password": ""} == {**params, "password": ""}:
        spec.params = params
    return is_new_password


def invalidate_all() -> None:
    for entry in list(_entries.values()):
        entry.database.invalidate()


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
