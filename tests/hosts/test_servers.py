"""Both frameworks under real web servers and Celery, each with a query made at import."""

import itertools
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.servers import free_port, redis_server, serve, wait_until

ROOT = Path(__file__).parents[2]
WORKERS = MAX_OPEN = 2
GUNICORN = "gunicorn --bind 127.0.0.1:{port} --workers {workers} {app}:wsgi"
COMMANDS = {
    "gunicorn sync": f"{GUNICORN} --preload",
    "gunicorn threads": f"{GUNICORN} --preload --threads 4",
    "gunicorn gevent": f"{GUNICORN} --preload --worker-class gevent --config python:tests.hosts.patch_first",
    "gunicorn gevent, patched late": f"{GUNICORN} --preload --worker-class gevent",
    "uwsgi": "uwsgi --http-socket 127.0.0.1:{port} --processes {workers} --module {app}:wsgi --home {home}",
    "uvicorn": "uvicorn --port {port} --workers {workers} {app}:{interface}",
}


@pytest.fixture
def host(framework, environment):
    def host(name, workers, **pool):
        port, interface = free_port(), "asgi" if framework == "django" else "wsgi --interface wsgi"
        app = f"tests.hosts.{framework}_app"
        command = COMMANDS[name].format(port=port, workers=workers, app=app, home=sys.prefix, interface=interface)
        return serve(command.split(), port, environment(**pool), ROOT)

    return host


@pytest.fixture(scope="module")
def client():
    with httpx.Client(timeout=30, headers={"Connection": "close"}, trust_env=False) as client:
        yield client


def backends_by_process(replies):
    found = defaultdict(set)
    for reply in replies:
        found[reply["process"]].add(reply["backend"])
        found[reply["at_import"]["process"]].add(reply["at_import"]["backend"])
    return found


def are_disjoint(sets):
    return all(one.isdisjoint(other) for one, other in itertools.combinations(sets, 2))


# Stock Django cannot run on gevent at all when it is imported before the patch.
@pytest.mark.parametrize(
    ("framework", "name"),
    [(framework, name) for name in COMMANDS for framework in (["flask"] if "late" in name else ["django", "flask"])],
)
def test_workers_have_their_own_connections_and_outlive_a_stale_name(host, client, cluster, admin, name):
    numbers = itertools.count()

    def burst(method, view):
        def ask(echo):
            reply = client.request(method, f"{server.url}/{view}/{echo}")
            assert reply.status_code == 200, server.output()
            assert reply.json()["echo"] == echo
            return reply.json()

        return list(threads.map(ask, [f"echo-{next(numbers)}" for _ in range(12)]))

    cluster.wait_for_replay()
    with host(name, WORKERS, MAX_OPEN=MAX_OPEN) as server, ThreadPoolExecutor(12) as threads:
        reads = []
        wait_until(lambda: reads.extend(burst("GET", "who")) or len({r["process"] for r in reads}) == WORKERS, 60)
        writes = burst("POST", "write")
        owned = backends_by_process(reads + writes)
        assert are_disjoint(owned.values()) and max(map(len, owned.values())) <= MAX_OPEN

        cluster.writer.move(cluster.standby)
        cluster.writer.cut()
        threading.Timer(0.5, cluster.writer.move, [cluster.primary]).start()
        writes += burst("POST", "write")
    assert sorted(admin("SELECT name FROM item")) == sorted((reply["echo"],) for reply in writes)
    assert cluster.writer.peak_connections <= WORKERS * MAX_OPEN + 1  # The master keeps the one from its import.


@pytest.mark.parametrize("framework", ["flask"])
@pytest.mark.parametrize("name", ["uwsgi", "gunicorn gevent"])
def test_a_silent_server_does_not_hang_a_worker_whose_threads_are_unusual(host, client, cluster, name):
    with host(name, 2 if name == "uwsgi" else 1, TIMEOUT=1) as server:
        wait_until(lambda: client.post(f"{server.url}/write/warm").status_code == 200)
        cluster.writer.stall()
        began = time.monotonic()
        assert client.get(f"{server.url}/who/stalled", timeout=6).status_code == 503
        assert time.monotonic() - began < 4
        cluster.writer.resume()
        wait_until(lambda: client.post(f"{server.url}/write/again").status_code == 200)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_celery_reuses_one_connection_across_tasks(environment, cluster, pool):
    from celery import Celery

    command = f"celery -A tests.hosts.tasks worker --pool {pool} -c 2 --without-mingle --without-gossip".split()
    with (
        redis_server() as redis,
        serve(command, None, environment() | {"REDIS_URL": redis.url}, ROOT) as worker,
        Celery(broker=redis.url, backend=redis.url, set_as_current=False, fixups=[]) as app,
    ):

        def run(echo):
            reply = app.send_task("who", [echo]).get(timeout=60)
            assert reply["echo"] == echo, worker.output()
            return reply

        owned = backends_by_process([run(f"task-{number}") for number in range(20)])
        assert are_disjoint(owned.values()) and {len(backends) for backends in owned.values()} == {1}
        assert (len(owned) > 1) == (pool == "prefork")
        cluster.writer.cut()
        assert run("after the cut")["backend"] not in set().union(*owned.values())
