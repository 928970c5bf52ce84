"""The test sites for gunicorn: `tests.cluster.routing.served:app()`, and the means to start it and talk to it."""

import http.client
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

from tests.servers import free_port, serve

KINDS = ("cookies", "token", "neither")


def app():
    """POST /add writes a row. GET /last tells the newest id; /last-on-writer does so under `use_writer`."""
    from redis import Redis

    from pool_integrations import use_writer
    from tests.sites import Call, build, calls

    framework, host, port, dbname, pool, redis = json.loads(os.environ["ROUTED_SITE"])
    site = build(framework, host, port, dbname, pool | ({"CACHE": Redis.from_url(redis)} if redis else {}))

    def last(store):
        time.sleep(0)  # Lets another greenlet run.
        return store.read("ARRAY[(SELECT coalesce(max(id), 0) FROM item), pg_is_in_recovery()::int]")

    views = {"/add": lambda store: store.add("row"), "/last": last, "/last-on-writer": use_writer(last)}

    def wsgi(environ, start_response):
        call = Call(views[environ["PATH_INFO"]])
        calls[id(call)], environ["PATH_INFO"] = call, f"/run/{id(call)}"

        def start(status, headers, *error):
            answer = json.dumps([os.getpid(), calls.pop(id(call)).value])
            return start_response(status, [*headers, ("Answer", answer)], *error)

        return site.wsgi(environ, start)

    return wsgi


@contextmanager
def gunicorn(framework, writer, dbname, pool, redis, *flags):
    port = free_port()
    site = json.dumps([framework, writer.host, writer.port, dbname, pool, redis and redis.url])
    argv = ["gunicorn", "--bind", f"127.0.0.1:{port}", *flags, f"{__name__}:app()"]
    with serve(argv, port, {"ROUTED_SITE": site}, cwd=Path(__file__).parents[3]) as server:
        yield server


class Client:
    """Of one kind: it keeps "cookies", sends a "token", or does "neither". Each request is a new connection."""

    def __init__(self, server, kind):
        self.server, self.kind = server, kind
        self.headers = {
            "cookies": {"Cookie": "theme=dark"},
            "token": {"Authorization": f"Bearer {os.urandom(8).hex()}"},
            "neither": {},
        }[kind]

    def send(self, method, path):
        """The worker's pid, and the view's value."""
        connection = http.client.HTTPConnection(self.server.address, timeout=60)
        try:
            connection.request(method, path, headers=self.headers)
            response = connection.getresponse()
            response.read()
        finally:
            connection.close()
        assert response.status == 200, self.server.output()
        if self.kind == "cookies" and (cookie := response.getheader("Set-Cookie")):
            self.headers = {"Cookie": f"theme=dark; {cookie.partition(';')[0]}"}
        return json.loads(response.getheader("Answer"))

    def reads_from_standby(self, path="/last"):
        _, (_, is_standby) = self.send("GET", path)
        return bool(is_standby)
