"""Random kills, failovers, stalls and forks under a ledger, on Django and Flask at once.

python -m tests.soak [--seconds 600] [--seed N]
"""

import argparse
import gc
import logging
import os
import random
import signal
import statistics
import threading
import time
import traceback
from collections import Counter
from contextlib import ExitStack

import psutil

from pool_integrations import pool_stats
from pool_integrations.testing import LocalCluster
from tests.cluster.failover import ledger
from tests.cluster.failover.outages import OUTAGES, silence
from tests.servers import wait_until
from tests.sites import SCHEMA, build

DBNAME = "soak"
MAX_OPEN = 3
WRITERS = 3
FRAMEWORKS = ("django", "flask")
# Long enough for any one event, and short enough that silence is noticed in 3 s. Connections also age out.
POOL = {"MAX_OPEN": MAX_OPEN, "TIMEOUT": 9, "MAX_LIFETIME": 20}
MOST_GROWTH = {"threads": 2, "descriptors": 8, "MiB": 10}


class Soak:
    def __init__(self, cluster, seed):
        self.cluster, self.chance = cluster, random.Random(seed)
        # Which framework has the reader depends on the seed.
        pools = self.chance.sample([POOL, POOL | {"READER": cluster.reader.address}], 2)
        self.sites = [
            build(framework, cluster.writer.host, cluster.writer.port, DBNAME, pool, **ledger.LOGIN)
            for framework, pool in zip(FRAMEWORKS, pools, strict=True)
        ]
        self.loads = [ledger.Load(site, site.framework, WRITERS, pause=0.05, seed=seed) for site in self.sites]
        self.events, self.usage, self.written_by_children = Counter(), [], set()

    def run(self, seconds):
        with ExitStack() as stack:
            for load in self.loads:
                stack.enter_context(load)
            until, deck = time.monotonic() + seconds, []
            while time.monotonic() < until:
                deck = deck or self.chance.sample(kinds := [*OUTAGES, *self.mishaps], len(kinds))
                self.happen(deck.pop())
                self.check_cap(len(self.sites) * MAX_OPEN)
                self.usage.append(usage())
                time.sleep(self.chance.uniform(0, 0.5))
        wait_until(lambda: not any(stats.in_use for stats in pool_stats()))

    @property
    def mishaps(self):
        return [self.kill_a_backend, self.cut_everything, self.lose_a_commit, self.stall, self.lose_reader, self.fork]

    def happen(self, event):
        self.events[event.__name__] += 1
        if event in OUTAGES:
            with event(self.cluster, self.chance.uniform(0, 1.5) + (event is silence)):
                self.wait_for_everyone()
        else:
            event()
        self.wait_for_everyone()
        wrong = [failure for load in self.loads for failure in load.failures if failure.kind != "write"]
        wrong += [failure for load in self.loads for failure in load.failures if failure.is_timeout]
        assert not wrong, f"only a write in flight may fail, but in {event.__name__}: {wrong}"

    def wait_for_everyone(self):
        for load in self.loads:
            load.wait_for_everyone()

    def check_cap(self, cap):
        for endpoint in (self.cluster.writer, self.cluster.reader):
            assert endpoint.peak_connections <= cap, f"{endpoint.peak_connections} connections, with a cap of {cap}"
            endpoint.reset_peak()

    def kill_a_backend(self):
        sql = "SELECT pg_terminate_backend(pid) FROM (SELECT pid FROM pg_stat_activity WHERE datname = %s LIMIT 1) one"
        self.chance.choice([self.cluster.primary, self.cluster.standby]).execute(sql, [DBNAME])

    def cut_everything(self):
        self.cluster.writer.cut()
        self.cluster.reader.cut()

    def lose_a_commit(self):
        self.cluster.writer.lose_reply(self.chance.choice([b"COMMIT", b"INSERT"]))

    def stall(self):
        endpoint = self.chance.choice([self.cluster.writer, self.cluster.reader])
        endpoint.stall()
        time.sleep(self.chance.uniform(0.1, 4.5))
        endpoint.resume()

    def lose_reader(self):
        self.cluster.standby.kill()
        time.sleep(self.chance.uniform(0, 1))
        self.cluster.standby.start()
        self.cluster.primary.wait_for_streaming(self.cluster.standby)

    def fork(self):
        """While the other threads are in the middle of their statements."""
        site, entry = self.chance.choice(self.sites), f"child {self.events['fork']}"
        if (pid := os.fork()) == 0:
            signal.alarm(30)
            try:
                site.post(lambda store: ledger.transfer(store, entry, 1, 2))
                site.database.invalidate()
                gc.collect()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0, "a forked child could not write"
        self.written_by_children.add(entry)
        self.check_cap(len(self.sites) * MAX_OPEN + 1)


def usage():
    gc.collect()
    process = psutil.Process()
    return {
        "threads": threading.active_count(),
        "descriptors": process.num_fds(),
        "MiB": process.memory_info().rss / 2**20,
    }


def soak(seconds, seed):
    with LocalCluster() as cluster:
        cluster.create_database(DBNAME)
        cluster.primary.execute(SCHEMA + ledger.TABLES, dbname=DBNAME)
        cluster.wait_for_replay()
        run = Soak(cluster, seed)
        run.run(seconds)
        acknowledged = run.written_by_children.union(*(load.acknowledged for load in run.loads))
        ledger.audit(cluster.primary, DBNAME, acknowledged)
    print(f"{run.events.total()} events:", ", ".join(f"{name} {count}" for name, count in sorted(run.events.items())))
    in_flight = sum(len(load.failures) for load in run.loads)
    print(f"{len(acknowledged)} writes acknowledged, {in_flight} failed in flight. No read failed.")
    print("None lost, none doubled, and the cap held.")
    # The first quarter is the warm-up. A median leaves out the dial or knock that a sample happens to meet.
    quarter = max(len(run.usage) // 4, 1)
    for name, allowed in MOST_GROWTH.items():
        series = [sample[name] for sample in run.usage]
        early, late = statistics.median(series[quarter : 2 * quarter] or series), statistics.median(series[-quarter:])
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        assert late - early <= allowed, f"{name} grew"


def main():
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="picks the events and their order")
    arguments = parser.parse_args()
    print(f"Soaking for {arguments.seconds:g} s with --seed {arguments.seed}", flush=True)
    logging.disable()  # Failed requests are expected, and are judged by the ledger.
    soak(arguments.seconds, arguments.seed)


if __name__ == "__main__":
    main()
