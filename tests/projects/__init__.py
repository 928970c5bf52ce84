"""Small projects that run in processes of their own, as a user would run them."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from pool_integrations.metrics import workers
from tests.servers import free_port, serve, wait_until

APPS = Path(__file__).parent / "apps"
TOKEN = "open-sesame"


@pytest.fixture(autouse=True)
def own_host(tmp_path, monkeypatch):
    """Each test has a temporary directory, and so a set of workers, to itself."""
    monkeypatch.setattr(workers, "_services", set())  # Apps that earlier tests built in this process.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("WEB_CONCURRENCY", "DATABASE_URL", "COLUMNS", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


@dataclass
class Project:
    """One of `apps/`, run in processes of its own as a user would."""

    framework: str
    env: dict
    stack: ExitStack

    def serve(self, *flags, workers=1, asgi=False):
        port = free_port()
        argv = ["gunicorn", f"{self.framework}_app:app", f"-b127.0.0.1:{port}", f"-w{workers}", "--threads=8"]
        if asgi:
            argv = ["uvicorn", "django_app:asgi", f"--port={port}"]
        self.server = self.stack.enter_context(serve([*argv, *flags], port, self.env, APPS))
        self.http = self.stack.enter_context(
            httpx.Client(base_url=self.server.url, timeout=30, trust_env=False, headers={"Connection": "close"})
        )
        assert self.http.get("/health/pool/live").status_code == 200
        return self

    def private(self, path):
        return self.http.get(path, headers={"Authorization": f"Bearer {TOKEN}"})

    def command(self, *arguments):
        program = ["django_app.py"] if self.framework == "django" else ["-m", "flask", "--app", "flask_app"]
        return run(*program, *arguments, env=self.env)

    def poolcheck(self, *flags):
        done = self.command("poolcheck", "--json", *flags)
        assert done.returncode in (0, 1) and done.stdout, done.stderr
        return json.loads(done.stdout)

    def report_when(self, predicate):
        return wait_until(lambda: predicate(report := self.poolcheck()) and report, timeout=30)


def run(*arguments, env=None):
    argv = [sys.executable, *map(str, arguments)]
    return subprocess.run(argv, env=os.environ | (env or {}), cwd=APPS, capture_output=True, text=True, timeout=60)


def found(report):
    return {finding["id"]: finding for finding in report["findings"]}


@pytest.fixture
def project(cluster, dbname):
    with ExitStack() as stack:

        def project(framework, *, at=None, database=dbname, env=None, **pool):
            at = at or cluster.writer
            given = {
                "DB_PORT": str(at.port),
                "DB_NAME": database,
                "POOL": json.dumps({"NAME": "shop", "HEALTH_TOKEN": TOKEN} | pool),
            }
            return Project(framework, given | (env or {}), stack)

        yield project
