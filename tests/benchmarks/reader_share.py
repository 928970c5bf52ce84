"""The share of reads that run on the standby: `python -m tests.benchmarks.reader_share`.

Each kind of client only reads, one GET after another, from two gunicorn workers with default settings and CACHE.
"""

import argparse
import os
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

from pool_integrations.testing import LocalCluster
from tests.cluster.routing.served import KINDS, Client, gunicorn
from tests.servers import redis_server
from tests.sites import SCHEMA


@contextmanager
def writing(node, per_second):
    """Commit single-row inserts at a steady pace. Gives an object that ends up with the `rate` reached."""
    stop, result = threading.Event(), SimpleNamespace(rate=0.0)

    def write():
        with node.connect("shop") as connection:
            began, count = time.monotonic(), 0
            while per_second and not stop.wait(began + count / per_second - time.monotonic()):
                connection.execute("INSERT INTO item (name) VALUES ('another client')")
                count += 1
            result.rate = count / (time.monotonic() - began)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield result
    finally:
        stop.set()
        thread.join()


def shares(server, seconds):
    """The kinds take turns, so that all meet the same conditions. Gives the rounds, and each kind's share."""
    clients, rounds, end = [Client(server, kind) for kind in KINDS], [], time.monotonic() + seconds
    while time.monotonic() < end:
        rounds.append([client.reads_from_standby() for client in clients])
    return len(rounds), [sum(places) / len(rounds) for places in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="for each row (default: 10)")
    seconds = parser.parse_args().seconds
    print("| Framework | Writes a second | Reads of each kind | Cookie | Token with `CACHE` | Neither |")
    print("|---|---|---|---|---|---|")
    with LocalCluster() as cluster, redis_server() as redis:
        cluster.create_database("shop")
        cluster.primary.execute(SCHEMA, dbname="shop")
        cluster.wait_for_replay()
        pool = {"READER": cluster.standby.address}
        for framework in ("django", "flask"):
            with gunicorn(framework, cluster.primary, "shop", pool, redis, "--workers", 2, "--preload") as server:
                Client(server, "cookies").reads_from_standby()  # Waits for the workers.
                for per_second in (0, 200):
                    with writing(cluster.primary, per_second) as writes:
                        reads, found = shares(server, seconds)
                    cells = [framework.title(), f"{writes.rate:.0f}", str(reads), *(f"{share:.1%}" for share in found)]
                    print(f"| {' | '.join(cells)} |")
    print(f"\n{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
