"""The supervisor process. It owns a cluster's directory, programs and relays, and ends them with its parent.

It watches its parent's pid, not a pipe, which a forked child of the parent would hold open.
"""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .relay import Listener, Loop


class Daemon:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.stopping = False
        self.loop = Loop()
        self.programs: dict[int, subprocess.Popen[bytes]] = {}
        self.listeners: list[Listener] = []
        self.control = socket.socket(socket.AF_UNIX)

    def serve(self, owner: int) -> None:
        self.control.bind(str(self.directory / "control"))
        self.control.listen(128)
        self.loop.watch(self.control, self.answer)
        self.directory.chmod(0o711)  # PostgreSQL may run as another user. The umask keeps the socket ours.
        print(self.directory, flush=True)
        next_look = 0.0
        while not self.stopping:
            self.loop.run_once(0.1)
            if (now := time.monotonic()) > next_look:
                next_look = now + 0.1
                self.stopping |= os.getppid() != owner

    def answer(self) -> None:
        with suppress(OSError, ValueError), self.control.accept()[0] as caller:  # It may be interrupted.
            caller.settimeout(5)
            with caller.makefile("rb") as lines:
                command, *arguments = json.loads(lines.readline())
            try:
                reply = {"result": getattr(self, command)(*arguments)}
            except Exception as error:
                reply = {"error": str(error)}
            caller.sendall(json.dumps(reply).encode())

    def spawn(self, argv: list[str], log: str, account: dict[str, Any]) -> int:
        with open(log, "ab") as output:
            program = subprocess.Popen(
                argv, stdout=output, stderr=output, cwd=self.directory, start_new_session=True, **account
            )
        self.programs[program.pid] = program
        return program.pid

    def exit_code(self, pid: int) -> int | None:
        return self.programs[pid].poll()

    def send_signal(self, pid: int, number: int) -> None:
        self.programs[pid].send_signal(number)

    def listen(self, host: str, port: int, targets: list[tuple[str, int]]) -> int:
        self.listeners.append(Listener(self.loop, host, port))
        self.listeners[-1].move(targets)
        return len(self.listeners) - 1

    def relay(self, index: int, command: str, *arguments: Any) -> Any:
        return getattr(self.listeners[index], command)(*arguments)

    def stop(self, *_: object) -> None:
        self.stopping = True

    def clean_up(self) -> None:
        running = [program for program in self.programs.values() if program.poll() is None]
        for program in running:
            # PostgreSQL's immediate shutdown. SIGKILL would leave its shared memory behind.
            os.killpg(program.pid, signal.SIGQUIT)
        for program in running:
            try:
                program.wait(20)
            except subprocess.TimeoutExpired:
                os.killpg(program.pid, signal.SIGKILL)
        shutil.rmtree(self.directory)


def main() -> None:
    os.umask(0o077)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 10240), hard_limit))
    # Not TMPDIR: it may be closed to PostgreSQL's user, or too long for a socket's name.
    daemon = Daemon(Path(tempfile.mkdtemp(prefix="local-cluster-", dir="/tmp")))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, daemon.stop)
    try:
        daemon.serve(owner=int(sys.argv[1]))
    finally:
        daemon.clean_up()


if __name__ == "__main__":
    main()
