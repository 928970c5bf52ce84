"""DATABASE_POOL, read from Django's settings."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed

from ..config import Options, settings_in
from ..errors import ConfigurationError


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


class _Unprinted(str):
    def __repr__(self) -> str:
        return "'********'"


def hide_reader_passwords(given: object) -> None:
    """Django's error pages and mails print the settings, and hide only those whose key looks secret."""
    if isinstance(given, dict):
        for key, value in given.items():
            if isinstance(value, str) and "://" in value:
                given[key] = _Unprinted(value)
            hide_reader_passwords(value)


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
