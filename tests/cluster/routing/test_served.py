"""Routing under gunicorn, where the worker that reads is often not the one that wrote."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.servers import wait_until

from .served import KINDS, Client, gunicorn


def test_in_a_thousand_rounds_with_replay_paused_no_client_misses_its_own_write(
    framework, cluster, dbname, admin, redis
):
    cluster.wait_for_replay()
    pool = {"READER": cluster.standby.address, "MAX_LAG": 300}
    with gunicorn(framework, cluster.primary, dbname, pool, redis, "--workers", 2, "--preload") as server:
        clients = [Client(server, kind) for kind in KINDS]
        for client in clients:
            wait_until(client.reads_from_standby)
        bystander, warmed = Client(server, "cookies"), set()

        def warm(_):
            worker, (_, is_standby) = bystander.send("GET", "/last")
            return is_standby and warmed.add(worker)

        def rounds(client):
            for _ in range(334):
                writer, written = client.send("POST", "/add")
                reader, (seen, _) = client.send("GET", "/last")
                assert seen >= written, client.kind
                yield writer != reader

        with ThreadPoolExecutor(3) as threads:
            wait_until(lambda: list(threads.map(warm, range(6))) and len(warmed) == 2)
            cluster.standby.pause_replay()
            crossings = list(threads.map(lambda client: sum(rounds(client)), clients))
        assert min(crossings) >= 10
        assert bystander.send("GET", "/last")[1] == [0, 1]  # The paused standby was in use all along.


def test_under_gevent_requests_keep_their_own_routing_and_max_lag_holds(framework, cluster, dbname, admin):
    cluster.wait_for_replay()
    pool = {"READER": cluster.standby.address, "MAX_LAG": 0.5}
    with gunicorn(framework, cluster.primary, dbname, pool, None, "--worker-class", "gevent") as server:
        client = Client(server, "cookies")
        wait_until(client.reads_from_standby)
        with ThreadPoolExecutor(8) as threads:
            places = list(threads.map(client.reads_from_standby, ["/last", "/last-on-writer"] * 20))
        assert sum(places[::2]) >= 10 and not any(places[1::2])
        cluster.standby.pause_replay()
        written = Client(server, "neither").send("POST", "/add")[1]
        time.sleep(0.5)
        assert [Client(server, kind).send("GET", "/last")[1] for kind in KINDS] == [[written, 0]] * 3
