"""An exception may land anywhere, as one from a signal handler does: Celery's soft time limit, or an alarm."""

import contextlib
import dis
import functools
import gc
import logging
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pool_integrations
from pool_integrations import use_reader
from tests.servers import wait_until
from tests.sites.flask_site import db

SOURCE = str(Path(pool_integrations.__file__).parent)
CAP = 2
LOOK = "concat_ws('|', 6 * 7, current_setting('lock_timeout'), now() > clock_timestamp() - interval '1 s')"

# An exception that lands in a finalizer is dropped, and a driver's object that it strands is collected unclosed.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")


class Interrupt(Exception):
    pass


def reads(store):
    return store.names(), list(store.iterate_names()), store.sql("SELECT 1; SELECT 2")


def writes(store):
    with store.transaction():
        store.add("in a transaction")
    store.sql("SET lock_timeout = '9s'")
    store.sql("DELETE FROM item WHERE pg_try_advisory_lock(1)")


@functools.cache
def can_be_struck(code):
    """The offsets at which a line begins its work. A tracer also stops where no handler could ever run: on an
    instruction that does nothing, and between the end of a `with` block and the call that leaves it."""
    instructions = list(dis.get_instructions(code))
    exits = {each.positions.lineno: each.offset for each in instructions if each.opname.startswith("BEFORE_WITH")}
    exits |= {each.positions.lineno: each.offset for each in instructions if each.opname == "LOAD_SPECIAL"}
    return {
        each.offset
        for each in instructions
        if each.opname != "NOP" and each.offset <= exits.get(each.positions.lineno, each.offset)
    }


@contextlib.contextmanager
def on_each_line(action):
    def trace(frame, event, _):
        # An exception in Flask's own push leaves its context behind, with or without our handler of that signal.
        if not frame.f_code.co_filename.startswith(SOURCE) or frame.f_code.co_name == "_begin_context":
            return None
        if event == "line" and frame.f_lasti in can_be_struck(frame.f_code):
            action((frame.f_code.co_filename, frame.f_lineno))
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def strike(place, visit):
    visits = 0

    def action(here):
        nonlocal visits
        visits += here == place
        if here == place and visits == visit:
            raise Interrupt

    return on_each_line(action)


def assert_whole(site, threads):
    """Every slot can be had at once, by other threads, and each gives a right answer from a clean session."""
    together = threading.Barrier(CAP)
    assert not db.session.registry.registry  # A later request could be given a session that was left here.

    def view(store):
        with store.transaction():
            seen = store.read(LOOK)
            together.wait(5)
            return seen

    assert site.get(lambda store: store.read(LOOK)) == "42|0|t"
    assert [reply.result() for reply in [threads.submit(site.post, view) for _ in range(CAP)]] == ["42|0|t"] * CAP
    for endpoint in site.database.endpoints:
        wait_until(lambda: site.stats(endpoint.role).in_use == site.stats(endpoint.role).waiting == 0)  # noqa: B023


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("work", ["reads", "writes", "routed reads", "cold", "queued", "background"])
def test_an_exception_at_any_line_leaves_the_pool_whole(make_site, cluster, admin, work):
    admin("INSERT INTO item (name) VALUES ('a'), ('b'), ('c')")
    site = make_site(MAX_OPEN=CAP, TIMEOUT=10, reader=work == "routed reads")

    def hold_until_someone_waits(store):
        with store.transaction():
            store.names()
            wait_until(lambda: site.stats().waiting or not is_running.is_set())

    def run(tracing):
        holders = []
        is_running.set()
        if work == "cold":
            site.database.invalidate()
        elif work == "queued":
            holders = [threads.submit(site.post, hold_until_someone_waits) for _ in range(CAP)]
            wait_until(lambda: len(site.stats().holders) == CAP)
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            if work == "background":
                store = stack.enter_context(site.background())
                with tracing, use_reader():
                    writes(store)
            else:
                with tracing:
                    site.request({"writes": writes, "queued": lambda store: store.names()}.get(work, reads))
        is_running.clear()
        for holder in holders:
            holder.result()

    with ThreadPoolExecutor(CAP) as threads:
        is_running, visits = threading.Event(), []
        for _ in range(2):
            visits.clear()
            run(on_each_line(visits.append))
        assert len(set(visits)) > 250
        for place in dict.fromkeys(visits):
            for visit in {1, visits.count(place)}:
                run(strike(place, visit))
                try:
                    assert_whole(site, threads)
                except Exception as error:
                    pytest.fail(f"after visit {visit} of {place[0]}:{place[1]}: {error!r}")
    assert cluster.writer.peak_connections <= CAP


@pytest.mark.timeout(600, method="thread")
def test_real_signals_leave_the_pool_whole(make_site, cluster, request):
    site, moments = make_site(MAX_OPEN=CAP, TIMEOUT=10), random.Random(11)

    def interrupt(*_):
        raise Interrupt

    def view(store):
        try:
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, 0.002))
            for _ in range(100):
                store.names()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    request.addfinalizer(functools.partial(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt)))
    with ThreadPoolExecutor(CAP) as threads:
        for number in range(request.config.getoption("signals")):
            with contextlib.suppress(Exception):
                site.request(view)
            assert site.get(lambda store: store.read(LOOK)) == "42|0|t", number
        gc.collect()
        assert_whole(site, threads)
    assert cluster.writer.peak_connections <= CAP


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("can_cancel", [True, False])
def test_an_abandoned_statement_keeps_its_slot_until_its_session_is_gone(
    make_site, cluster, backends, monkeypatch, request, can_cancel
):
    site = make_site(MAX_OPEN=1, TIMEOUT=30)
    site.get(lambda store: store.names())
    if not can_cancel:  # As behind RDS Proxy.
        monkeypatch.setattr("psycopg.Connection.cancel_safe", lambda *_, **__: None)

    def interrupt(*_):
        raise Interrupt

    def view(store):
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        store.names()

    request.addfinalizer(functools.partial(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt)))
    with cluster.primary.connect(site.dbname) as migration, ThreadPoolExecutor() as threads:
        migration.execute("BEGIN; LOCK item")
        [first] = backends()
        with contextlib.suppress(Exception):
            site.request(view)
        following = threads.submit(site.get, lambda store: store.read("pg_backend_pid()"))
        if not can_cancel:
            time.sleep(1)
            assert (following.done(), backends()) == (False, {first})
            migration.execute("COMMIT")
        assert {following.result(10)} == backends() != {first}
