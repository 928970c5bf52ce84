"""The owner's handle on the supervisor process (`daemon.py`), which runs PostgreSQL's programs for it."""

import errno
import json
import os
import pwd
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PATIENCE = 60.0
PACKAGED = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "opt/homebrew/opt/postgresql@*/bin")


def free_port(host: str = "127.0.0.1") -> int:
    """A port below the ephemeral range, so that no outgoing connection takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(10000, 32768)
        with socket.socket() as probe:
            try:
                probe.bind((host, port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return port


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {PATIENCE:.0f} s for {what}.")
        time.sleep(0.01)


def find_binaries() -> Path:
    """The directory of PostgreSQL's server programs: from PATH, else the newest packaged one."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    found = [path.parent for pattern in PACKAGED for path in Path("/").glob(f"{pattern}/initdb")]
    if not found:
        raise RuntimeError(
            "LocalCluster needs PostgreSQL's server programs and found no initdb. "
            "Install them (Debian and Ubuntu: apt-get install postgresql), or add their directory to PATH."
        )
    return max(found, key=lambda path: [int(number) for number in re.findall(r"\d+", str(path))])


def server_account() -> dict[str, Any]:
    """Popen's arguments for a server that, like PostgreSQL, refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Supervisor:
    def __init__(self) -> None:
        self.binaries = find_binaries()
        self._account = server_account()
        self._owner = os.getpid()
        # Loaded as a bare package, so that it starts without importing SQLAlchemy or psycopg.
        launch = (
            "import sys, types; package = sys.modules['testing'] = types.ModuleType('testing'); "
            "package.__path__ = [sys.argv[2]]; import testing.daemon; testing.daemon.main()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-ISc", launch, str(self._owner), str(Path(__file__).parent)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if not name.startswith("PG")},
            start_new_session=True,  # Ctrl-C is for the owner, which may still want its cluster.
        )
        assert self._process.stdout
        with self._process.stdout as output:
            root = output.readline().decode().strip()
        if not root:
            raise RuntimeError("LocalCluster's supervisor did not start. Its error is on standard error.")
        self._control = f"{root}/control"
        self.directory = Path(root, "postgres")
        self.directory.mkdir(0o700)
        self._hand_over(self.directory)

    def call(self, command: str, *arguments: object) -> Any:
        # A connection for each call: safe across threads, forks and interruptions with no lock.
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(self._control)
            control.sendall(json.dumps([command, *arguments]).encode() + b"\n")
            with control.makefile("rb") as answer:
                reply = json.load(answer)
        if "error" in reply:
            raise RuntimeError(f"LocalCluster could not {command}: {reply['error']}")
        return reply["result"]

    def spawn(self, program: Path | str, *arguments: object, log: Path) -> int:
        argv = [str(part) for part in (program, *arguments)]
        return int(self.call("spawn", argv, str(log), self._account))

    def is_running(self, pid: int) -> bool:
        return self.call("exit_code", pid) is None

    def run(self, program: Path | str, *arguments: object) -> None:
        log = self.directory / f"{Path(program).name}.log"
        pid = self.spawn(program, *arguments, log=log)
        wait_for(lambda: not self.is_running(pid), f"{program} to finish")
        if self.call("exit_code", pid):
            raise RuntimeError(f"{program} failed:\n{log.read_text()}")

    def write(self, path: Path, text: str) -> None:
        """Replace a file that PostgreSQL reads, in one step."""
        draft = path.with_name(f"{path.name}.draft")
        draft.write_text(text)
        self._hand_over(draft)
        draft.replace(path)

    def stop(self) -> None:
        if os.getpid() == self._owner:  # A forked child leaves its parent's cluster alone.
            self._process.terminate()
            self._process.wait()

    def _hand_over(self, path: Path) -> None:
        if self._account:
            os.chown(path, self._account["user"], self._account["group"])
