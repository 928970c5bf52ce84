"""Writer and reader, the logical connection, freshness and failover. It knows no framework."""

from .database import Database, Origin
from .logical import LogicalConnection

__all__ = ["Database", "LogicalConnection", "Origin"]
