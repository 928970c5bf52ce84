"""Takes over the project's PostgreSQL aliases, and keeps the `Database` of each."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import connections
from django.db.utils import load_backend

from .. import metrics
from ..cluster import Database, clients
from ..config import Options, settings_in
from ..errors import ConfigurationError

MIDDLEWARE = "pool_integrations.django.middleware.PoolMiddleware"
TAKEN_OVER = {
    "django.db.backends.postgresql",
    "django.db.backends.postgresql_psycopg2",
    "django.contrib.gis.db.backends.postgis",
    "django_prometheus.db.backends.postgresql",
    "django_prometheus.db.backends.postgis",
}


@contextlib.contextmanager
def as_improperly_configured() -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise ImproperlyConfigured(str(error)) from None


@functools.cache
def options() -> Options:
    module = getattr(settings, "SETTINGS_MODULE", None) or os.environ.get("DJANGO_SETTINGS_MODULE") or "django"
    with as_improperly_configured():
        for alias, own in settings.DATABASES.items():
            if "DATABASE_POOL" in own:
                raise ConfigurationError(f"DATABASE_POOL is not read inside DATABASES[{alias!r}]: move it to the top")
        return Options.read(settings_in(lambda name: getattr(settings, name, None)), project=module.partition(".")[0])


def _forget_options(setting: str, **_: Any) -> None:
    if setting == "DATABASE_POOL":
        options.cache_clear()


setting_changed.connect(_forget_options)


def wire() -> None:
    """Idempotent, as overriding INSTALLED_APPS builds the app's config again."""
    _hide_reader_passwords(getattr(settings, "DATABASE_POOL", None))
    with as_improperly_configured():
        options().check_database_names(connections.settings)
        if "create_connection" not in vars(connections):
            connections.create_connection = _create_connection  # type: ignore[method-assign]
            for made_too_early in connections.all(initialized_only=True):
                if _is_taken_over(made_too_early.alias):
                    made_too_early.close()
                    del connections[made_too_early.alias]
        metrics.start(options())
    if options().has_reader:
        from .routing import mark_querysets

        mark_querysets()
    if MIDDLEWARE not in settings.MIDDLEWARE:
        settings.MIDDLEWARE = [MIDDLEWARE, *settings.MIDDLEWARE]


class _Unprinted(str):
    def __repr__(self) -> str:
        return "'********'"


def _hide_reader_passwords(given: object) -> None:
    """Django's error pages and mails print the settings, and hide only those whose key looks secret."""
    if isinstance(given, dict):
        for key, value in given.items():
            if isinstance(value, str) and "://" in value:
                given[key] = _Unprinted(value)
            _hide_reader_passwords(value)


def _is_taken_over(alias: str) -> bool:
    return connections.settings[alias]["ENGINE"] in TAKEN_OVER and not options().leaves_alone(alias)


def _create_connection(alias: str) -> Any:
    """ENGINE stays as the project wrote it, since other code compares that string."""
    alias = str(alias)  # It may be a routing mark.
    if not _is_taken_over(alias):
        return type(connections).create_connection(connections, alias)
    own = connections.settings[alias]
    return _pooled_class(own["ENGINE"])(own, alias)


@functools.cache
def _pooled_class(engine: str) -> Any:
    from .backend.base import DatabaseWrapper, Pooled, StockWrapper

    original = load_backend(engine).DatabaseWrapper
    if original is StockWrapper:
        return DatabaseWrapper
    return type("DatabaseWrapper", (Pooled, original), {"__module__": __name__, "original": original})


def _wrappers() -> list[Any]:
    loaded = []
    for alias in connections:
        # A broken alias that is never used does no harm on stock Django either.
        with contextlib.suppress(ImproperlyConfigured):
            loaded.append(connections[alias])
    return loaded


def databases() -> list[Database]:
    found = (_database_of(wrapper) for wrapper in _wrappers() if getattr(wrapper, "is_pooled", False))
    return [database for database in found if database is not None]


def _database_of(wrapper: Any) -> Database | None:
    try:
        params = wrapper.get_connection_params()
    except ImproperlyConfigured:  # Such as an empty NAME while an image is built. Django says so at first use.
        return None
    return wrapper.database(params)  # type: ignore[no-any-return]


def unpooled() -> dict[str, str]:
    """The PostgreSQL aliases that have no pool, each with the reason."""
    return {
        wrapper.alias: 'DATABASE_POOL["DATABASES"] leaves it alone'
        if options().leaves_alone(wrapper.alias)
        else f"its ENGINE, {wrapper.settings_dict['ENGINE']}, is not one that can be taken over"
        for wrapper in _wrappers()
        if wrapper.vendor == "postgresql" and not getattr(wrapper, "is_pooled", False)
    }


def shared_cache() -> Any:
    """Looked up on each use, as Django's caches belong to a thread."""
    from django.core.cache import caches

    cache = options().cache
    if not isinstance(cache, str):
        return cache
    if cache not in settings.CACHES:
        shown = f" = {cache!r}" if cache.isidentifier() else ""  # A URL may hold a password.
        aliases = ", ".join(settings.CACHES)
        raise ConfigurationError(f'DATABASE_POOL["CACHE"]{shown} is not in CACHES: use one of {aliases}')
    return caches[cache]


def check_settings() -> None:
    """Bad settings must stop start-up, and system checks do not run under gunicorn.

    Not part of `wire`, since loading a backend may define models, as PostGIS's does.
    """
    for alias in filter(_is_taken_over, connections):
        _database_of(_create_connection(alias))
    with as_improperly_configured():
        if options().cache is not None:
            clients.check_cache(shared_cache())
