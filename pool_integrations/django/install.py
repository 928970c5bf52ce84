"""Takes over the project's PostgreSQL aliases."""

import contextlib
import functools
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from .. import metrics
from ..cluster.database import Database
from ..upstream.django import WrapperHooks
from ..web.sticky import check_cache
from .databases import database_for
from .settings import as_improperly_configured, hide_reader_passwords, options, shared_cache

MIDDLEWARE = "pool_integrations.django.middleware.PoolMiddleware"
TAKEN_OVER = {
    "django.db.backends.postgresql",
    "django.db.backends.postgresql_psycopg2",
    "django.contrib.gis.db.backends.postgis",
    "django_prometheus.db.backends.postgresql",
    "django_prometheus.db.backends.postgis",
}


def install() -> None:
    """Idempotent, as overriding INSTALLED_APPS builds the app's config again."""
    hide_reader_passwords(getattr(settings, "DATABASE_POOL", None))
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
        from .orm import mark_querysets

        mark_querysets()
    if MIDDLEWARE not in settings.MIDDLEWARE:
        settings.MIDDLEWARE = [MIDDLEWARE, *settings.MIDDLEWARE]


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
    from .backend.base import DatabaseWrapper, PooledWrapperMixin, StockWrapper

    original = load_backend(engine).DatabaseWrapper
    if original is StockWrapper:
        return DatabaseWrapper
    return type("DatabaseWrapper", (PooledWrapperMixin, original), {"__module__": __name__, "original": original})


def _wrappers() -> list[BaseDatabaseWrapper]:
    loaded = []
    for alias in connections:
        # A broken alias that is never used does no harm on stock Django either.
        with contextlib.suppress(ImproperlyConfigured):
            loaded.append(connections[alias])
    return loaded


def databases() -> list[Database]:
    return [database for wrapper in _wrappers() if (database := _database_of(wrapper)) is not None]


def _database_of(wrapper: BaseDatabaseWrapper) -> Database | None:
    if not _is_pooled(wrapper):
        return None
    try:
        params = wrapper.get_connection_params()
    except ImproperlyConfigured:  # Such as an empty NAME while an image is built. Django says so at first use.
        return None
    return database_for(wrapper, params)


def _is_pooled(wrapper: BaseDatabaseWrapper) -> bool:
    return isinstance(wrapper, WrapperHooks) and wrapper.is_pooled


def unpooled() -> dict[str, str]:
    """The PostgreSQL aliases that have no pool, each with the reason."""
    return {
        wrapper.alias: 'DATABASE_POOL["DATABASES"] leaves it alone'
        if options().leaves_alone(wrapper.alias)
        else f"its ENGINE, {wrapper.settings_dict['ENGINE']}, is not one that can be taken over"
        for wrapper in _wrappers()
        if wrapper.vendor == "postgresql" and not _is_pooled(wrapper)
    }


def check_settings() -> None:
    """Bad settings must stop start-up, and system checks do not run under gunicorn.

    Not part of `install`, since loading a backend may define models, as PostGIS's does.
    """
    for alias in filter(_is_taken_over, connections):
        _database_of(_create_connection(alias))
    with as_improperly_configured():
        if options().cache is not None:
            check_cache(shared_cache())
