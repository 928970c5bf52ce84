"""The time from the writer's name moving to the first acknowledged write, for each kind of outage.

python -m tests.benchmarks.failover [--runs 3]
"""

import argparse
import logging
import statistics

from pool_integrations.testing import LocalCluster
from tests.cluster.failover import ledger
from tests.cluster.failover.outages import OUTAGES
from tests.sites import SCHEMA, build

# Each outage's length and TIMEOUT. The long one outlasts its TIMEOUT, so requests have begun to fail at once.
LENGTHS = {"2 s": (2, 10), "long": (4, 1.5)}
FRAMEWORKS = ("django", "flask")


def resumption(cluster, framework, outage, seconds, timeout, reader):
    pool = {"MAX_OPEN": 4, "TIMEOUT": timeout, "READER": cluster.reader.address if reader else None}
    site = build(framework, cluster.writer.host, cluster.writer.port, "bench", pool, **ledger.LOGIN)
    with ledger.Load(site) as load, outage(cluster, seconds) as moved:
        resumed = load.first_write_after(moved)
        load.wait_for_everyone()
        load.stop()
    site.database.close()
    return resumed - moved


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3, help="of each cell; every second one has a READER")
    runs = parser.parse_args().runs
    logging.disable()
    columns = [(framework, length) for length in LENGTHS for framework in FRAMEWORKS]
    print(f"Seconds from the name moving to the first acknowledged write: median (worst) of {runs}\n")
    print("| Outage |", " | ".join(f"{framework.title()}, {length}" for framework, length in columns), "|")
    print("|---" * (1 + len(columns)) + "|")
    with LocalCluster() as cluster:
        cluster.create_database("bench")
        cluster.primary.execute(SCHEMA + ledger.TABLES, dbname="bench")
        cluster.wait_for_replay()
        for outage in OUTAGES:
            cells = []
            for framework, length in columns:
                times = [resumption(cluster, framework, outage, *LENGTHS[length], run % 2) for run in range(runs)]
                cells.append(f"{statistics.median(times):.2f} ({max(times):.2f})")
            print(f"| {outage.__name__.replace('_', ' ')} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
