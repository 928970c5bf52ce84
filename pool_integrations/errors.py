"""The exceptions that users catch."""

import re

import psycopg


class ConfigurationError(ValueError):
    """A setting that cannot work. The message names the key, the value and the remedy."""


class PoolTimeout(psycopg.OperationalError):
    """No usable connection came in time. The statement that needed it was not run."""


def describe(error: BaseException) -> str:
    """One line for logs and statistics. Only the driver's messages are known to hold no secret."""
    if not type(error).__module__.startswith(("psycopg", "pool_integrations")):
        return type(error).__name__
    return re.sub(r"\s+", " ", str(error).partition("\n")[0]).strip()[:300]
