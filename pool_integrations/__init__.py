"""A bounded pool, read routing and failover for Django and Flask on PostgreSQL and Aurora."""

from .context.overrides import use_pool, use_reader, use_writer
from .errors import ConfigurationError, PoolTimeout
from .pool import BoundedPool, PoolStats, pool_stats
from .process import per_process

__all__ = [
    "BoundedPool",
    "ConfigurationError",
    "PoolStats",
    "PoolTimeout",
    "per_process",
    "pool_stats",
    "use_pool",
    "use_reader",
    "use_writer",
]
