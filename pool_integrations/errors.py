"""The exceptions that users catch."""

import psycopg


class ConfigurationError(ValueError):
    """A setting that cannot work. The message names the key, the value and the remedy."""


class PoolTimeout(psycopg.OperationalError):
    """No usable connection came in time. The statement that needed it was not run."""
