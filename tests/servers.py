"""Real servers for tests and benchmarks, each on loopback and ended with its `with` block."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pool_integrations.testing.supervisor import free_port, server_account

__all__ = ["free_port", "pgbouncer", "redis_server", "serve", "wait_until"]

HOST = "127.0.0.1"
# This environment's gunicorn comes first, activated or not. Debian keeps pgbouncer off a user's PATH.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
# Every gunicorn would share one control socket in the home directory.
ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "GUNICORN_CMD_ARGS": "--no-control-socket"}


def wait_until(predicate, timeout=10):
    """Give the predicate's first true result, or fail."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still false after {timeout} s: {predicate}")
        time.sleep(0.01)
    return result


@dataclass
class Server:
    pid: int
    port: int | None
    url: str
    log: Path
    host: str = HOST

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    def output(self):
        return self.log.read_text(errors="replace")


@contextmanager
def serve(argv, port, env=None, cwd=None, *, scheme="http", **popen):
    """Run a server until it listens on `port` (None: do not wait). `env` adds to this process's."""
    program = shutil.which(argv[0], path=PATH)
    if program is None:
        raise FileNotFoundError(f"{argv[0]} is not installed. ./dev test installs it.")
    with tempfile.NamedTemporaryFile("ab", prefix="server-", suffix=".log") as log:
        process = subprocess.Popen(
            [program, *map(str, argv[1:])],
            env=os.environ | ENVIRONMENT | (env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            **popen,
        )
        server = Server(process.pid, port, f"{scheme}://{HOST}:{port}", Path(log.name))

        def listening():
            if process.poll() is not None:
                raise RuntimeError(f"{argv[0]} ended with {process.returncode}:\n{server.output()}")
            with socket.socket() as probe:
                return probe.connect_ex((HOST, port)) == 0

        try:
            if port is not None:
                wait_until(listening, timeout=60)
            yield server
        finally:
            # SIGINT is the quick stop of all these servers, and lets them remove their own files.
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(3)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            last_words = server.output()
            server.output = lambda: last_words


@contextmanager
def redis_server():
    port = free_port()
    with tempfile.TemporaryDirectory() as directory:
        argv = ["redis-server", "--bind", HOST, "--port", port, "--save", ""]
        with serve(argv, port, cwd=directory, scheme="redis") as server:
            yield server


@contextmanager
def pgbouncer(node, pool_size=2):
    """PgBouncer in transaction mode before every database of a node or endpoint. Add `/dbname` to its url."""
    port = free_port()
    with tempfile.NamedTemporaryFile("w", dir="/tmp", prefix="pgbouncer-", suffix=".ini") as config:
        config.write(
            f"[databases]\n* = host={node.host} port={node.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {pool_size}\nmax_client_conn = 500\n"
            "server_login_retry = 1\n"
        )
        config.flush()
        os.chmod(config.name, 0o644)
        with serve(["pgbouncer", config.name], port, cwd="/", **server_account()) as server:
            server.url = f"postgresql://postgres@{server.address}"
            yield server
