"""Each kind of outage, for the tests, the soak and the benchmark.

`with outage(cluster, seconds) as moved:` is entered once the writer's name leads to a working primary again, and
`moved` is that moment. Afterwards the cluster is whole, and ready for the next.
"""

import time
from contextlib import contextmanager

from .ledger import ROLE


@contextmanager
def demotion(cluster, seconds):
    """The old primary comes back as a standby, and the name stays on it."""
    yield cluster.failover(stale_for=seconds)


@contextmanager
def crash(cluster, seconds):
    # Replication is synchronous for the occasion, so that a missing write can only be the pool's doing.
    old = cluster.primary
    old.set("synchronous_standby_names", "*")
    time.sleep(0.1)
    cluster.wait_for_replay()
    try:
        yield cluster.failover(stale_for=seconds, crash=True)
    finally:
        old.set("synchronous_standby_names", None)


@contextmanager
def read_only(cluster, seconds):
    """The old primary keeps its sockets, answers pings and refuses writes."""
    old = cluster.primary
    old.set("default_transaction_read_only", "on")
    try:
        with replaced_primary(cluster, seconds) as moved:
            yield moved
    finally:
        old.set("default_transaction_read_only", None)


@contextmanager
def silence(cluster, seconds):
    """Nothing comes back, and no socket closes."""
    cluster.writer.stall()
    with replaced_primary(cluster, seconds) as moved:
        yield moved
    cluster.writer.resume()


@contextmanager
def restart(cluster, seconds):
    cluster.primary.stop()
    time.sleep(seconds)
    cluster.primary.start()
    yield time.monotonic()


@contextmanager
def too_many_connections(cluster, seconds):
    cluster.primary.execute(f"ALTER ROLE {ROLE} CONNECTION LIMIT 0")
    cluster.writer.cut()
    time.sleep(seconds)
    cluster.primary.execute(f"ALTER ROLE {ROLE} CONNECTION LIMIT -1")
    yield time.monotonic()


@contextmanager
def replaced_primary(cluster, seconds):
    """Promote the standby and move the name, while the old primary runs on."""
    old, new = cluster.primary, cluster.standby
    time.sleep(seconds)
    cluster.wait_for_replay()
    new.promote()
    cluster.primary, cluster.standbys = new, [old]
    moved = time.monotonic()
    cluster.writer.move(new)
    try:
        yield moved
    finally:
        old.follow(new, clone=True)
        cluster.reader.move(old)


OUTAGES = [demotion, crash, read_only, silence, restart, too_many_connections]
