"""Run the example shops under gunicorn on a LocalCluster, for the demo and the tests."""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.servers import free_port, serve

ROOT = Path(__file__).parent.parent
# For each framework: its command line, the command that makes the tables, and the WSGI application.
FRAMEWORKS = {
    "django": (["manage.py"], "migrate", "config.wsgi"),
    "flask": (["-m", "flask", "--app", "shop"], "init-db", "shop:create_app()"),
}


class Shop:
    def __init__(self, framework, cluster, dbname):
        self.framework, self.dbname = framework, dbname
        self.directory = ROOT / f"example_{framework}"
        self._command_line, self._set_up, self._application = FRAMEWORKS[framework]
        self.token = secrets.token_urlsafe()
        self.environment = {
            "DJANGO_SETTINGS_MODULE": "config.settings",
            "SECRET_KEY": secrets.token_urlsafe(),
            "DATABASE_URL": cluster.writer.url(dbname),
            "DATABASE_READER": cluster.reader.address,
            "HEALTH_TOKEN": self.token,
        }
        self._cluster = cluster

    def python(self, *arguments):
        """Run Python in the shop's directory and environment. Gives the output, or fails with it."""
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.directory,
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode:
            raise RuntimeError(f"{' '.join(arguments)} ended with {result.returncode}:\n{result.stdout}")
        return result.stdout

    def command(self, *arguments):
        return self.python(*self._command_line, *arguments)

    @contextmanager
    def serving(self):
        self.command(self._set_up)
        self._cluster.wait_for_replay()
        port = free_port()
        argv = ["gunicorn", self._application, f"--bind=127.0.0.1:{port}", "--workers=2", "--threads=8"]
        with serve([*argv, "--preload"], port, env=self.environment, cwd=self.directory) as self.server:
            yield self
