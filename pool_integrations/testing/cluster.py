"""LocalCluster: a primary and its streaming standbys, behind a writer and a reader endpoint."""

import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Self

from psycopg.sql import SQL, Identifier

from pool_integrations.testing.endpoint import Endpoint
from pool_integrations.testing.node import Node
from pool_integrations.testing.supervisor import Supervisor, wait_for

SETTINGS = {
    "unix_socket_directories": "",
    "timezone": "UTC",
    "default_text_search_config": "english",
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",  # In the data directory, so it is removed with it.
    "fsync": "off",
    "full_page_writes": "off",
    "wal_init_zero": "off",
    "wal_keep_size": "256MB",
    "wal_retrieve_retry_interval": "50ms",
    "log_checkpoints": "off",
}
ACCESS = """
host all,replication postgres 127.0.0.0/8 trust
host all all 127.0.0.0/8 scram-sha-256
"""


class LocalCluster:
    """Private PostgreSQL servers on loopback ports. They and their files end with this process.

    The superuser `postgres` needs no password, and every other role needs one. `settings` go to each
    node. With `tls`, the nodes also offer TLS, under the self-signed `certificate`.
    """

    primary: Node
    standbys: list[Node]
    writer: Endpoint
    reader: Endpoint
    directory: Path
    certificate: Path

    def __init__(self, settings: Mapping[str, object] | None = None, standbys: int = 1, tls: bool = False) -> None:
        self._settings = {**SETTINGS, **(settings or {})}
        self._standby_count = standbys
        self._tls = tls
        self._supervisor: Supervisor | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        if self._supervisor is None:
            self._supervisor = Supervisor()
            try:
                self._build(self._supervisor)
            except BaseException:
                self.stop()
                raise
        return self

    def stop(self) -> None:
        if self._supervisor:
            self._supervisor.stop()
            self._supervisor = None

    @property
    def standby(self) -> Node:
        if not self.standbys:
            raise RuntimeError("This cluster has no standby. Make it with LocalCluster(standbys=1).")
        return self.standbys[0]

    def endpoint(self, node: Node, host: str = "127.0.0.1", port: int = 0) -> Endpoint:
        return Endpoint(self._running(), node, host, port)

    def write_file(self, name: str, text: str) -> Path:
        """Put a file where the servers can read it."""
        self._running().write(self.directory / name, text)
        return self.directory / name

    def create_database(self, name: str) -> None:
        self.primary.execute(SQL("CREATE DATABASE {}").format(Identifier(name)))
        self.wait_for_replay()

    def wait_for_replay(self) -> None:
        """Wait until every running standby shows all that the primary has committed."""
        # The flushed WAL may end inside a record, where no replay can. Committing a message completes it.
        self.primary.execute("SELECT pg_logical_emit_message(true, 'local-cluster', '')")
        position = self.primary.execute("SELECT pg_current_wal_flush_lsn()")[0]
        for node in self.standbys:
            if node.running:
                replayed = partial(node.execute, "SELECT 1 WHERE pg_last_wal_replay_lsn() >= %s", position)
                wait_for(replayed, f"{node.name} to replay. If it is paused, call resume_replay() first")

    def failover(self, stale_for: float = 0.0, crash: bool = False) -> float:
        """Swap the primary and the first standby, as Aurora does. Gives when the name moved (monotonic).

        The writer endpoint leads to the old primary, back as a standby, for `stale_for` seconds.
        A crash may lose the last commits, as replication is asynchronous. A clean stop loses none.
        """
        old, new, others = self.primary, self.standby, self.standbys[1:]
        for node in self.standbys:
            node.start()
        for node in others:
            node.resume_replay()  # Or it would never reach the new primary's timeline.
        if old.running and not crash:
            for node in self.standbys:
                old.wait_for_streaming(node)  # A clean stop sends all WAL, but only to connected standbys.
            old.stop()
        else:
            crash = True
            old.kill()
        new.promote()
        for node in (old, *others):
            node.follow(new, clone=crash)
        time.sleep(stale_for)
        self.primary, self.standbys = new, [old, *others]
        moved = time.monotonic()
        self.writer.move(new)
        self.reader.move(*self.standbys)
        return moved

    def _running(self) -> Supervisor:
        if self._supervisor is None:
            raise RuntimeError("This cluster is not running. Call start(), or use it in a with statement.")
        return self._supervisor

    def _build(self, supervisor: Supervisor) -> None:
        self.directory = supervisor.directory
        settings = {"hba_file": self.write_file("pg_hba.conf", ACCESS), **self._settings}
        if self._tls:
            self.certificate, key = self.directory / "server.crt", self.directory / "server.key"
            request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=localhost"
            names = "-addext subjectAltName=DNS:localhost,IP:127.0.0.1"
            supervisor.run("openssl", *f"{request} {names}".split(), "-keyout", key, "-out", self.certificate)
            settings |= {"ssl": "on", "ssl_cert_file": self.certificate, "ssl_key_file": key}
        self.primary, *self.standbys = (
            Node(supervisor, f"node-{number + 1}", settings) for number in range(1 + self._standby_count)
        )
        self.primary.initialize()
        for node in self.standbys:
            node.follow(self.primary, clone=True)
        self.writer = self.endpoint(self.primary)
        self.reader = self.endpoint(self.primary)  # With no replica, Aurora's reader name leads here too.
        if self.standbys:
            self.reader.move(*self.standbys)
