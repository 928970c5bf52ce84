"""One PostgreSQL server of a LocalCluster."""

import shutil
import signal
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg.abc import Params
from psycopg.sql import SQL, Composed, Identifier

from pool_integrations.testing.supervisor import Supervisor, free_port, wait_for

SHUTDOWN_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}


class Address:
    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port
        self.address = f"{host}:{port}"

    def url(self, dbname: str = "postgres") -> str:
        return f"postgresql://postgres@{self.address}/{quote(dbname, safe='')}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.address}>"


class Node(Address):
    """Its methods reach the server directly, whatever the endpoints are doing."""

    def __init__(self, supervisor: Supervisor, name: str, settings: Mapping[str, object]) -> None:
        super().__init__("127.0.0.1", free_port())
        self.name = name
        self.log = supervisor.directory / f"{name}.log"
        self._supervisor = supervisor
        self._data = supervisor.directory / name
        # Outside the data directory, so that a clone does not inherit it.
        self._config = supervisor.directory / f"{name}.conf"
        self._settings = {**settings, "listen_addresses": self.host, "port": self.port, "cluster_name": name}
        self._pid: int | None = None

    def connect(self, dbname: str = "postgres") -> psycopg.Connection[tuple[Any, ...]]:
        return psycopg.connect(self.url(dbname), autocommit=True, connect_timeout=30)

    def execute(
        self, sql: str | Composed, params: Params | None = None, dbname: str = "postgres"
    ) -> list[tuple[Any, ...]]:
        with self.connect(dbname) as connection:
            cursor = connection.execute(sql, params)
            return cursor.fetchall() if cursor.description else []

    def set(self, name: str, value: object) -> None:
        """Change a setting, or reset it with None. One that needs a restart gets one."""
        if value is None:
            self.execute(SQL("ALTER SYSTEM RESET {}").format(Identifier(name)))
        else:
            self.execute(SQL("ALTER SYSTEM SET {} = {}").format(Identifier(name), str(value)))
        if self.execute("SELECT 1 FROM pg_settings WHERE name = %s AND context = 'postmaster'", [name]):
            self.restart()
        else:
            self._reload()

    @property
    def running(self) -> bool:
        return self._pid is not None and self._supervisor.is_running(self._pid)

    def start(self) -> None:
        if not self.running:
            postgres = self._supervisor.binaries / "postgres"
            self._pid = self._supervisor.spawn(
                postgres, "-D", self._data, f"--config-file={self._config}", log=self.log
            )
            wait_for(self._accepts_connections, f"{self.name} to start")

    def stop(self, mode: str = "fast") -> None:
        if mode not in SHUTDOWN_SIGNALS:
            raise ValueError(f"The mode must be one of {', '.join(SHUTDOWN_SIGNALS)}, not {mode!r}.")
        if self.running:
            self._supervisor.call("send_signal", self._pid, SHUTDOWN_SIGNALS[mode])
            wait_for(lambda: not self.running, f"{self.name} to stop")

    def restart(self) -> None:
        self.stop()
        self.start()

    def kill(self) -> None:
        """Crash: sessions end with no error message, and nothing more is flushed or sent to a standby."""
        self.stop("immediate")

    def promote(self) -> None:
        self.execute("SELECT pg_promote(wait => false)")
        wait_for(lambda: not self._ask("pg_is_in_recovery()"), f"{self.name} to be promoted")

    def pause_replay(self) -> None:
        self.execute("SELECT pg_wal_replay_pause()")
        wait_for(lambda: self._ask("pg_get_wal_replay_pause_state()") == "paused", "replay to pause")

    def resume_replay(self) -> None:
        self.execute("SELECT pg_wal_replay_resume()")

    def initialize(self) -> None:
        """Start as a new, empty primary."""
        options = ["--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync", "--wal-segsize=1"]
        self._supervisor.run(self._supervisor.binaries / "initdb", *options, self._data)
        self._configure()
        self.start()

    def follow(self, primary: "Node", *, clone: bool = False) -> None:
        """Become a streaming standby. A node that is new, or has WAL that `primary` lacks, needs `clone`."""
        if clone:
            self._clone(primary)
        self._configure(primary_conninfo=f"host={primary.host} port={primary.port} user=postgres")
        if self.running:
            self._reload()
        else:
            self._supervisor.write(self._data / "standby.signal", "")
            self.start()
        primary.wait_for_streaming(self)

    def wait_for_streaming(self, standby: "Node") -> None:
        query = "SELECT 1 FROM pg_stat_replication WHERE application_name = %s AND state = 'streaming'"
        wait_for(lambda: self.execute(query, [standby.name]), f"{standby.name} to stream from {self.name}")

    def _clone(self, primary: "Node") -> None:
        self.kill()
        altered = self._data / "postgresql.auto.conf"
        own_settings = ""
        if self._data.exists():
            own_settings = altered.read_text()
            shutil.rmtree(self._data)
        options = ["--checkpoint=fast", "--wal-method=fetch", "--no-sync", "--no-manifest"]
        backup = self._supervisor.binaries / "pg_basebackup"
        self._supervisor.run(backup, *options, "-d", primary.url(), "-D", self._data)
        self._supervisor.write(altered, own_settings)

    def _configure(self, **more: str) -> None:
        quoted = {name: str(value).replace("'", "''") for name, value in (self._settings | more).items()}
        self._supervisor.write(self._config, "".join(f"{name} = '{text}'\n" for name, text in quoted.items()))

    def _reload(self) -> None:
        [(before, _)] = self.execute("SELECT pg_conf_load_time(), pg_reload_conf()")
        wait_for(lambda: self._ask("pg_conf_load_time()") != before, f"{self.name} to reload its settings")

    def _accepts_connections(self) -> bool:
        if not self.running:
            raise RuntimeError(f"PostgreSQL did not start:\n{self.log.read_text(errors='replace')[-2000:]}")
        return psycopg.pq.PGconn.ping(self.url().encode()) == psycopg.pq.Ping.OK

    def _ask(self, expression: str) -> Any:
        return self.execute(f"SELECT {expression}")[0][0]
