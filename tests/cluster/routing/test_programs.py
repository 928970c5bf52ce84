"""Random ORM programs give one client the same results with a lagging reader as without one."""

import contextlib
import random

import pytest

from tests.servers import wait_until

from .probes import browser
from .programs import NAMES, STEPS

REQUESTS = 80


class Undo(Exception):
    pass


def random_step(chance, depth=0):
    if depth < 2 and chance.random() < 0.15:
        return chance.choice(["commit", "roll back"]), [random_step(chance, depth + 1) for _ in range(2)]
    reads = [name for name in NAMES if name.startswith("read")]
    return chance.choice(chance.choice([reads, NAMES])), chance.randrange(4)


def run_step(steps, store, name, argument):
    if name in NAMES:
        return getattr(steps, name)(argument)
    with contextlib.suppress(Undo), store.transaction():
        seen = [run_step(steps, store, *step) for step in argument]
        if name == "roll back":
            raise Undo
    return seen


@pytest.mark.parametrize(("seed", "keeps_cookies"), [(1, True), (2, False)])
def test_a_lagging_reader_changes_no_result(routed, admin, cluster, framework, seed, keeps_cookies):
    chance = random.Random(seed)
    program = [
        (chance.choice(["GET", "GET", "GET", "POST"]), [random_step(chance) for _ in range(chance.randint(1, 3))])
        for _ in range(REQUESTS)
    ]

    def run(site, before_request):
        jar = browser() if keeps_cookies else None
        for method, request in program:
            before_request()
            yield site.get(
                lambda store: [run_step(STEPS[framework], store, *step) for step in request],  # noqa: B023
                method,
                jar=jar,
            )

    expected = list(run(routed(READER=None), lambda: None))
    admin("TRUNCATE item, shelf RESTART IDENTITY")
    site = routed(MAX_LAG=60)
    with cluster.standby.connect() as standby, cluster.primary.connect() as primary:

        def sometimes_catch_up():
            if chance.random() < 0.4:
                primary.execute("SELECT pg_logical_emit_message(true, 'flush', '')")
                position = primary.execute("SELECT pg_current_wal_flush_lsn()").fetchone()
                standby.execute("SELECT pg_wal_replay_resume()")
                wait_until(lambda: standby.execute("SELECT pg_last_wal_replay_lsn() >= %s", position).fetchone()[0])
            standby.execute("SELECT pg_wal_replay_pause()")

        for number, seen in enumerate(run(site, sometimes_catch_up)):
            assert seen == expected[number], f"request {number}: {program[number]}"
    assert site.stats("reader").reads >= 10
    assert site.stats().writer_reads["own_write" if keeps_cookies else "request_start"] >= 5
