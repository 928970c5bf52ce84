import json
import multiprocessing
import traceback

import pytest


@pytest.fixture
def environment(cluster, dbname, admin, framework):
    """`environment(MAX_OPEN=1)` is what a server needs to load this framework's app."""

    def environment(**pool):
        own = {"DJANGO_SETTINGS_MODULE": "tests.hosts.django_settings"} if framework == "django" else {}
        return own | {
            "FRAMEWORK": framework,
            "DATABASE_URL": cluster.writer.url(dbname),
            "DATABASE_POOL": json.dumps(pool),
        }

    return environment


class Child:
    """A forked process that runs `work` each time it is asked."""

    def __init__(self, work):
        self._pipe, far_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=self._serve, args=(work, far_end))
        self.process.start()

    @staticmethod
    def _serve(work, pipe):
        while True:
            arguments = pipe.recv()
            try:
                pipe.send((work(*arguments), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))

    def ask(self, *arguments):
        self._pipe.send(arguments)
        assert self._pipe.poll(20), "the child hangs"
        value, error = self._pipe.recv()
        assert error is None, error
        return value


@pytest.fixture
def fork():
    children = []

    def fork(work):
        children.append(Child(work))
        return children[-1]

    yield fork
    for child in children:
        child.process.kill()
        child.process.join()
