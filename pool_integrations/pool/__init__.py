"""The pool and its statistics. It knows connections, not requests."""

from .bounded import BoundedPool
from .registry import pool_stats
from .stats import PoolStats

__all__ = ["BoundedPool", "PoolStats", "pool_stats"]
