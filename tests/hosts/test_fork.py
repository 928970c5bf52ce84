"""A forked child gets connections of its own, and leaves its parent's alone."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pool_integrations.pool import reaper
from tests.servers import wait_until


def backend(store):
    return store.read("pg_backend_pid()")


@pytest.mark.parametrize("reader", [False, True], ids=["alone", "reader"])
def test_four_children_and_their_parent_each_have_their_own_connection(make_site, fork, reader):
    site = make_site(reader=reader, MAX_OPEN=1, CONSISTENCY="eventual", MAX_LAG=60)

    def echoes(word):
        assert all(site.get(lambda store: store.read(f"'{word}'::text")) == word for _ in range(20))
        return site.post(backend), site.get(backend)

    parent = echoes("parent")
    children = [fork(echoes) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda child: child.ask(f"child {child.process.pid}"), children))
    assert len(set().union(parent, *answers)) == (10 if reader else 5)
    assert echoes("parent") == parent


def test_a_child_that_cleans_up_leaves_its_parents_transaction_open(make_site, fork, admin, framework):
    site = make_site()

    def clean_up():
        if framework == "django":
            from django.db import connections

            connections.close_all()
        else:
            from tests.sites.flask_site import db

            db.session.remove()
            site.engine.dispose()
        gc.collect()

    with site.background() as store, store.transaction():
        store.add("before")
        fork(clean_up).ask()
        store.add("after")
    assert admin("SELECT name FROM item ORDER BY id") == [("before",), ("after",)]


def test_a_child_cannot_write_into_its_parents_transaction(make_site, fork, admin):
    site = make_site()

    def write():
        with pytest.raises(site.OperationalError):
            store.add("child")

    with site.background() as store, store.transaction():
        store.add("parent")
        fork(write).ask()
    assert admin("SELECT name FROM item") == [("parent",)]


def test_a_child_forked_from_a_full_pool_starts_with_an_empty_one(make_site, fork):
    site, done = make_site(MAX_OPEN=1), threading.Event()

    def hold(store):
        with store.transaction():
            pid = backend(store)
            done.wait(30)
            return pid

    with ThreadPoolExecutor() as threads:
        holders = [threads.submit(site.post, hold) for _ in range(2)]
        wait_until(lambda: site.stats().waiting and site.stats().holders)
        child = fork(lambda: (site.post(backend), site.stats()))
        try:
            pid, stats = child.ask()
        finally:
            done.set()
    assert (stats.open, stats.waiting, stats.wait_count) == (1, 0, 0)
    assert pid not in {holder.result() for holder in holders}


def test_idle_connections_are_closed_in_a_child_too(make_site, fork, backends):
    site = make_site(MAX_IDLE_TIME=0.3)
    site.get(backend)
    pid = fork(lambda: site.get(backend)).ask()
    wait_until(lambda: pid not in backends())


def test_a_child_inherits_no_lock_from_our_thread(make_site, fork, monkeypatch):
    site, lock, is_held = make_site(), threading.Lock(), threading.Event()
    site.get(backend)

    def chore():
        with lock:  # As `tempfile` has for its first call.
            is_held.set()
            time.sleep(0.3)

    monkeypatch.setattr(reaper._reaper, "chores", {chore: True})
    assert is_held.wait(10)
    assert fork(lock.locked).ask() is False
