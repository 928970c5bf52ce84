"""The statistics that workers share."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pool_integrations.metrics import store, workers
from pool_integrations.metrics.totals import summed
from tests.poolcheck.test_commands import SCRIPT
from tests.projects import found, run
from tests.projects.helpers import app_with, pool
from tests.servers import wait_until

SHOP = app_with(default={"host": "localhost", "port": 5432, "dbname": "shop"}).databases
AT_SHOP = "app@127.0.0.1:5432/shop"


@pytest.fixture
def dead_pid():
    with subprocess.Popen(["true"]) as process:
        pass
    return process.pid


def publish(pid, number, *, age=0, service="shop", **stats):
    store.write(service, f"{pid}-{number}", [pool(**{"address": AT_SHOP} | stats)])
    [path] = store.root().glob(f"*/{pid}-{number}.json")
    os.utime(path, (time.time() - age,) * 2)
    return path


def total(name):
    return sum(getattr(pool, name) for worker in store.read("shop") for pool in worker.pools)


def test_only_running_workers_of_this_app_are_summed(dead_pid):
    publish(os.getpid(), 1, pins={"set": 1}, lag=0.5)
    publish(os.getpid(), 2, pins={"set": 2, "driver": 1}, lag=2.0)
    publish(os.getpid(), 3, age=60)
    publish(os.getpid(), 4, service="../blog")
    publish(os.getpid(), 5, address="app@127.0.0.1:5432/test_shop")
    publish(os.getpid(), 6).write_text('[{"from": "another version"}]')
    publish(dead_pid, 7)
    [shop] = workers.running("shop", SHOP)
    assert (shop.workers, shop.open, shop.max_open, shop.pins, shop.lag) == (2, 6, 8, {"set": 3, "driver": 1}, 2.0)
    assert [(pool.service, pool.workers) for pool in workers.running_on(SHOP[0].params)] == [
        ("../blog", 1),
        ("shop", 2),
    ]


def test_ended_workers_leave_their_counters_and_no_file(dead_pid):
    frozen = publish(os.getpid(), 0, age=60, loans=1)
    for generation in range(1, 4):
        path = publish(dead_pid, generation, age=60, loans=10)
        before = total("loans")
        store.tidy("shop")
        assert (total("loans"), total("open"), path.exists()) == (before, 0, False)
    assert total("loans") == 31 and frozen.exists()


def test_a_worker_that_is_half_folded_counts_once(dead_pid):
    publish(dead_pid, 1, age=60, loans=10)
    store.tidy("shop")
    publish(dead_pid, 1, age=60, loans=10)
    assert total("loans") == 10
    store.tidy("shop")
    assert total("loans") == 10


def test_the_directory_of_a_service_that_is_long_gone_is_removed(dead_pid):
    publish(os.getpid(), 1)
    old = publish(dead_pid, 2, service="blog").parent
    os.utime(old, (0, 0))
    store.tidy("shop")
    assert store.services() == ["shop"]


@pytest.mark.parametrize("trap", ["open to all", "a link", "another user's"])
def test_a_directory_that_is_not_private_is_neither_read_nor_written(tmp_path, monkeypatch, trap):
    path = publish(os.getpid(), 1)
    root = store.root()
    assert root.stat().st_mode & 0o777 == 0o700
    if trap == "open to all":
        root.chmod(0o777)
    elif trap == "a link":
        root.symlink_to(root.rename(tmp_path / "elsewhere"))
    else:
        other = os.geteuid() + 1
        path = root.rename(tmp_path / f"pool-integrations-{other}") / path.relative_to(root)
        monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(PermissionError, match="TMPDIR"):
        store.read("shop")
    with pytest.raises(PermissionError):
        store.write("shop", "1-1", summed([]))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("framework", ["django", "flask"])
def test_three_workers_with_too_small_a_pool(project, framework, cluster, dbname):
    site = project(framework, MAX_OPEN=2).serve(workers=3)
    pids = set()
    with ThreadPoolExecutor(24) as threads:

        def all_have_served():
            pids.update(threads.map(lambda _: site.http.get("/sleep?for=0.03").raise_for_status().text, range(48)))
            return len(pids) == 3

        wait_until(all_have_served, timeout=60)
    sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND application_name LIKE 'pool:%%'"
    [(on_server,)] = cluster.primary.execute(sql, [dbname])
    time.sleep(1)
    report = site.poolcheck()
    [summed_pool], [fleet] = report["pools"], report["fleet"]
    assert (summed_pool["workers"], summed_pool["max_open"], summed_pool["open"]) == (3, 6, on_server)
    assert (fleet["workers"], fleet["open"]) == (3, on_server)
    assert [name for name, finding in found(report).items() if finding["level"] != "info"] == ["waiting_pool_small"]
    assert "3 processes, as running on this host" in found(report)["fleet_assumed"]["message"]
    assert site.private("/health/pool").json()["pools"][0]["open"] == on_server

    script = run(SCRIPT, cluster.writer.url(dbname)).stdout
    assert "waiting_pool_small" in script and "3 tasks × 1 process × 2 connections" in script
    assert project(framework, database="postgres").poolcheck()["pools"] == []
    assert project(framework, NAME="blog").poolcheck()["pools"] == []


def test_a_burst_shows_at_once_and_its_idle_connections_then_go(project, cluster, dbname):
    site = project("flask", MAX_OPEN=4, MAX_IDLE_TIME=1).serve()

    def published():
        return sum(pool.open for pool in workers.running_on({"dbname": dbname}))

    with ThreadPoolExecutor(4) as threads:
        threads.map(site.http.get, ["/sleep?for=1"] * 4)
        wait_until(lambda: published() == 4)
    wait_until(lambda: not cluster.primary.execute("SELECT 1 FROM pg_stat_activity WHERE datname = %s", [dbname]))
    wait_until(lambda: published() == 0)
    [path] = store.root().glob("shop/*.json")
    writes = set()
    wait_until(lambda: writes.add(path.stat().st_mtime) or len(writes) == 5)
    assert min(later - earlier for earlier, later in pairwise(sorted(writes))) < 1


def test_recent_counts_are_those_of_the_last_minute(monkeypatch):
    second = 0
    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: second))
    monkeypatch.setattr(workers, "own_pools", lambda: [pool(timeouts=int(second >= 5), loans=second)])
    publisher, recent = workers._Publisher(), {}
    for second in range(100):
        recent[second] = publisher.publish()[0].recent
    assert [recent[second].timeouts for second in (4, 5, 60, 80)] == [0, 1, 1, 0]
    assert 60 <= recent[99].loans <= 70


def test_prometheus_counters_survive_recycled_and_killed_workers(project):
    site = project("flask", METRICS="prometheus").serve("--preload", "--max-requests=6", "--threads=1", workers=2)

    def loans():
        families = text_string_to_metric_families(site.private("/health/pool/metrics").text)
        return sum(sample.value for family in families if family.name == "db_pool_loans" for sample in family.samples)

    pids, counts = [], []
    for _ in range(15):
        pids.append(site.http.get("/sleep").text)
        counts.append(loans())
    assert len(set(pids)) > 2 and counts == sorted(counts)
    wait_until(lambda: loans() >= 15)
    running = wait_until(lambda: site.http.get("/sleep") and [one for one in store.read("shop") if one.running])
    before = loans()
    for worker in running:
        os.kill(int(worker.id.partition("-")[0]), signal.SIGKILL)
    wait_until(lambda: not any(worker.running for worker in store.read("shop")))
    assert loans() >= before
