"""Continuous reads and writes against a ledger in which a lost, doubled or torn write shows."""

import random
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass

from pool_integrations import PoolTimeout
from tests.servers import wait_until

ROLE = "ledger"
LOGIN = {"user": ROLE, "password": "ledger-password"}
ACCOUNTS = 20
# The journal is the sites' `item` table. A name is "<clerk> <number> <from> <to>", and nothing makes it unique.
TABLES = f"""
DO $$ BEGIN CREATE ROLE {ROLE} LOGIN PASSWORD '{LOGIN["password"]}'; EXCEPTION WHEN duplicate_object THEN END $$;
CREATE TABLE account AS SELECT id, 0 AS balance FROM generate_series(1, {ACCOUNTS}) id;
GRANT ALL ON ALL TABLES IN SCHEMA public TO {ROLE};
GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {ROLE};
"""


@dataclass
class Failure:
    kind: str
    began: float
    is_timeout: bool
    error: str


def total(store):
    return store.read("(SELECT sum(balance) FROM account)")


def transfer(store, entry, source, target):
    with store.transaction():
        total(store)
        store.sql(f"UPDATE account SET balance = balance - 1 WHERE id = {source}")
        store.sql(f"UPDATE account SET balance = balance + 1 WHERE id = {target}")
        store.add(f"{entry} {source} {target}")


def memo(store, entry, source, _):
    """One statement, which Django sends with no transaction around it."""
    store.add(f"{entry} {source} {source}")


class Load:
    """Each clerk is a thread that writes, or reads, one request after another. Only failures are kept."""

    def __init__(self, site, name="clerk", writers=3, readers=2, pause=0.01, seed=0):
        self.site, self.pause = site, pause
        self.failures = []
        self.sent = Counter()
        self.unacknowledged = set()
        self.acknowledged_at = deque(maxlen=2000)
        self.answered_at = {}
        self._stopping = threading.Event()
        work = [self._write] * writers + [self._read] * readers
        self._threads = [
            threading.Thread(target=self._run, args=(step, f"{name}{number}", seed), daemon=True)
            for number, step in enumerate(work)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.wait_for_everyone()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._stopping.set()
        deadline = time.monotonic() + 20
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        assert not any(thread.is_alive() for thread in self._threads), "a request hangs"

    def wait_for_everyone(self):
        """Until each clerk has made a new request that succeeded."""
        now = time.monotonic()
        try:
            wait_until(lambda: sum(at > now for at in list(self.answered_at.values())) == len(self._threads), 20)
        except TimeoutError:
            self._stopping.set()
            raise AssertionError(f"work has not resumed. The last failures: {self.failures[-3:]}") from None

    def first_write_after(self, moment):
        return wait_until(lambda: min((at for at in list(self.acknowledged_at) if at > moment), default=None), 20)

    def _run(self, step, clerk, seed):
        chance, jar = random.Random(f"{seed} {clerk}"), {}
        while not self._stopping.wait(self.pause):
            began = time.monotonic()
            try:
                step(clerk, chance, jar)
                self.answered_at[clerk] = began
            except Exception as error:
                kind = step.__name__[1:] if isinstance(error, self.site.OperationalError) else "other"
                kind = "write" if "read-only transaction" in str(error) and step == self._write else kind
                self.failures.append(Failure(kind, began, isinstance(error, PoolTimeout), repr(error)[:300]))

    def _write(self, clerk, chance, jar):
        self.sent[clerk] += 1
        entry, write = f"{clerk} {self.sent[clerk]}", chance.choice([transfer, memo])
        source, target = sorted(chance.sample(range(1, ACCOUNTS + 1), 2))  # In order, so no two deadlock.
        self.unacknowledged.add(entry)
        self.site.post(lambda store: write(store, entry, source, target), jar=jar)
        self.unacknowledged.remove(entry)
        self.acknowledged_at.append(time.monotonic())

    def _read(self, clerk, chance, jar):
        assert self.site.get(total, jar=jar) == 0

    @property
    def acknowledged(self):
        entries = {f"{clerk} {number + 1}" for clerk, count in self.sent.items() for number in range(count)}
        return entries - self.unacknowledged


def audit(node, dbname, acknowledged):
    """Every acknowledged write is there, none is there twice, and the balances follow from the journal."""
    journal = [name.split() for (name,) in node.execute("SELECT name FROM item", dbname=dbname)]
    entries = Counter(f"{clerk} {number}" for clerk, number, _, _ in journal)
    doubled, lost = [entry for entry, count in entries.items() if count > 1], acknowledged - entries.keys()
    assert not doubled, f"applied twice: {doubled}"
    assert not lost, f"acknowledged, but missing: {lost}"
    expected = dict.fromkeys(range(1, ACCOUNTS + 1), 0)
    for _, _, source, target in journal:
        expected[int(source)] -= 1
        expected[int(target)] += 1
    assert dict(node.execute("SELECT id, balance FROM account", dbname=dbname)) == expected
