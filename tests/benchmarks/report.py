"""How long poolcheck takes offline, and summing a host's workers: python -m tests.benchmarks.report"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pool_integrations.metrics import store, workers
from pool_integrations.metrics.totals import PoolTotals, growth
from pool_integrations.pool.stats import Holder

RUNS = 15
WORKERS = 200
OFFLINE = "--max-connections 340 --reserved 25 --max-open 20 --service web=10 --service worker=4 --service cron=1"


def clocks():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime


def timed(action):
    """Milliseconds on the clock, and of CPU, which a busy machine disturbs less."""
    before = clocks()
    action()
    return [(end - start) * 1000 for start, end in zip(before, clocks(), strict=True)]


def answer_offline():
    script = Path(sys.executable).with_name("poolcheck")
    return timed(lambda: subprocess.run([script, "--offline", *OFFLINE.split()], check=True, capture_output=True))


def busy_pool(role):
    pool = PoolTotals(
        **{"database": "default", "name": "default", "role": role, "address": "shop@db.invalid:5432/shop"},
        **{"max_open": 10, "max_idle": 10, "open": 10, "in_use": 5, "idle": 5, "waiting": 0, "loans": 10**6},
        holders=tuple(Holder(f"shop/views.py:{line}", line / 1000, "statement", True) for line in range(5)),
        pins={"set": 50},
        pin_sites={f"set at shop/views.py:{line}": 10 for line in range(5)},
        writer_reads={"method": 900, "own_write": 80, "transaction": 7},
    )
    pool.recent = growth(pool, None)
    return pool


def sum_workers():
    for number in range(WORKERS):  # Under the pid of a process that is running.
        store.write("shop", f"{os.getpid()}-{number}", [busy_pool("writer"), busy_pool("reader")])
    pools = []
    times = timed(lambda: pools.extend(workers.running("shop", [])))
    assert [pool.workers for pool in pools] == [WORKERS, WORKERS]
    return times


def main():
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TMPDIR"] = tempfile.tempdir = os.environ["PYTHONPYCACHEPREFIX"] = directory
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        answer_offline()  # Compiles the bytecode, as pip does when it installs.
        for title, measure in (
            ("poolcheck --offline, from start to exit", answer_offline),
            (f"reading and summing {WORKERS} workers with two pools each", sum_workers),
        ):
            elapsed, cpu = map(statistics.median, zip(*(measure() for _ in range(RUNS)), strict=True))
            print(f"{title}: {elapsed:.0f} ms, with {cpu:.0f} ms of CPU (median of {RUNS})")


if __name__ == "__main__":
    main()
