"""A private PostgreSQL primary and standby behind movable endpoints, for rehearsing failures."""

from pool_integrations.testing.cluster import LocalCluster
from pool_integrations.testing.endpoint import Endpoint
from pool_integrations.testing.node import Node

__all__ = ["Endpoint", "LocalCluster", "Node"]
