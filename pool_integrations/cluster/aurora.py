"""Aurora's instances, so that a new writer is reached before its name moves."""

import contextlib
import re

import psycopg

from ..aws import RdsHost
from ..pg.connection import IDLE, PgConnection

_INSTANCES = b"""SELECT server_id, session_id = 'MASTER_SESSION_ID', server_id = aurora_db_instance_identifier()
FROM aurora_replica_status()
WHERE session_id = 'MASTER_SESSION_ID' OR last_update_timestamp IS NULL
   OR last_update_timestamp > now() - interval '300 seconds'"""

TRUST_INSTANCE_FOR = 120.0
"""Seconds for which new connections go straight to the instance; by then the name has moved."""


class Topology:
    def __init__(self, cluster: RdsHost) -> None:
        self.cluster = cluster
        self.instances: list[str] = []
        self.named_writer: str | None = None
        self.instance: str | None = None
        """The host to connect to in place of the cluster's name."""
        self.found_at = 0.0
        self._turn = 0

    def next_host(self, now: float) -> str | None:
        return self.instance if now - self.found_at < TRUST_INSTANCE_FOR else None

    def try_another(self, now: float) -> None:
        """After a failed connect: the writer that a node named, else the instances and the name in turn."""
        if self.named_writer not in (None, self.instance):
            self.instance = self.named_writer
        else:
            self._turn += 1
            turns = [None, *self.instances]
            self.instance = turns[self._turn % len(turns)]
        self.named_writer, self.found_at = None, now

    def learn(self, connection: PgConnection, deadline: float) -> bool:
        """Ask any node for the instances. True if it names itself as the writer."""
        rows = []
        with contextlib.suppress(psycopg.DatabaseError):
            rows = [row for row in connection.query(_INSTANCES, deadline) if re.fullmatch(r"[\w-]+", row[0] or "")]
        if connection.status != IDLE:
            raise psycopg.OperationalError("the connection was lost while reading Aurora's topology")
        if rows:
            self.instances = sorted(self.cluster.instance(str(name)) for name, _, _ in rows)
        writers = [(str(name), is_here == "t") for name, is_writer, is_here in rows if is_writer == "t"]
        self.named_writer = next((self.cluster.instance(name) for name, is_here in writers if not is_here), None)
        return any(is_here for _, is_here in writers)
