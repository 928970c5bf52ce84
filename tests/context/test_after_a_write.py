"""A request that has written holds no connection, but is not left half done by a full pool."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.servers import wait_until


def test_views_that_write_and_then_wait_on_a_thread_do_not_deadlock(make_site):
    site, together = make_site(MAX_OPEN=2, TIMEOUT=2, BACKGROUND_TIMEOUT=2), threading.Barrier(6)

    def job():
        with site.background() as store:
            return len(store.names())

    def view(store):
        store.add("a")
        together.wait(10)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(job).result()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(site.post, [view] * 6)) == [6] * 6


def test_it_goes_to_the_front_of_the_queue_and_outwaits_the_timeout(make_site):
    site, served = make_site(MAX_OPEN=1, TIMEOUT=1), {}
    may_go_on = {"older": threading.Event(), "wrote": threading.Event()}

    def view(name):
        def run(store):
            store.add("a") if name == "wrote" else store.names()
            served[name] = None
            may_go_on[name].wait(30)
            served[name] = store.read("clock_timestamp()")

        return run

    with ThreadPoolExecutor() as threads:
        replies = []
        for name in may_go_on:
            replies.append(threads.submit(site.post, view(name)))
            wait_until(lambda: name in served)  # noqa: B023
        with site.background() as store, store.transaction():
            store.add("holds the only connection")
            may_go_on["wrote"].set()
            time.sleep(1.2)
            may_go_on["older"].set()
            wait_until(lambda: site.stats().waiting == 2)
            time.sleep(0.1)
    assert [reply.exception() for reply in replies] == [None, None]
    assert served["wrote"] < served["older"]


def test_once_lastval_has_followed_a_write_it_holds_under_any_load(make_site):
    site = make_site(MAX_OPEN=2)

    def view(store):
        number = store.add("a")
        time.sleep(0.005)
        return store.read("lastval()") == number

    assert site.post(view)
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(site.post, [view] * 40))
