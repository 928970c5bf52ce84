"""use_writer, use_reader and use_pool, in requests, tasks, threads, coroutines and streams."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery

from pool_integrations import PoolTimeout, use_pool, use_reader, use_writer
from pool_integrations.errors import ConfigurationError
from pool_integrations.web.celery import follow_celery
from tests.servers import wait_until

from .probes import adding, browser, counted, names, on_standby, pause, reads_of, wait_for_reader


@pytest.fixture
def site(routed):
    wait_for_reader(site := routed(MAX_LAG=60))
    return site


def test_overrides_nest_and_the_innermost_wins(site):
    def view(store):
        with use_writer():
            with use_reader():
                with pytest.raises(KeyError), use_writer():
                    raise KeyError
                inner = on_standby(store)
            return inner, on_standby(store)

    assert site.post(view, jar=browser()) == (True, False)


def test_an_override_ends_with_its_block(site):
    def view(store):
        with use_writer():
            pass
        return on_standby(store)

    assert site.get(view, jar=browser()) is True
    assert reads_of(site, lambda store: (use_reader(names)(store), names(store)), "POST") == {"reader": 1, "method": 1}


def test_an_override_that_was_never_closed_does_not_reach_the_next_request(site):
    site.get(lambda store: use_writer().__enter__())
    assert reads_of(site, names) == {"reader": 1}


def test_use_reader_does_not_lose_a_write(site, cluster):
    cluster.standby.pause_replay()
    jar = browser()
    assert site.post(use_reader(lambda store: store.add("mine") and store.names()), jar=jar) == ["mine"]
    assert site.post(use_reader(names), jar=jar) == ["mine"]


def test_commands_use_the_writer_and_under_use_reader_see_all_that_came_before(site, cluster):
    cluster.standby.pause_replay()
    site.post(adding("enqueued"))
    for wish, reason in ((lambda view: view, "background"), (use_reader, "request_start")):
        with counted(site) as reads, site.background() as store:
            assert wish(names)(store) == ["enqueued"]
        assert reads == {reason: 1}


@pytest.fixture
def task(site):
    """Runs a function as a Celery task, with the signals that a worker sends."""
    follow_celery()

    @Celery(set_as_current=False, fixups=[]).task(shared=False)
    def job(function):
        with site.background() as store:
            return function(store)

    return lambda function: job.apply([function], throw=True).result


def test_a_task_sees_what_was_written_before_it_and_one_write_does_not_keep_later_tasks_on_the_writer(
    site, task, cluster
):
    assert task(on_standby) is False
    wait_until(lambda: task(use_reader(on_standby)))
    cluster.standby.pause_replay()
    task(adding("job"))
    assert task(names) == task(use_reader(names)) == ["job"]
    cluster.standby.resume_replay()
    wait_until(lambda: task(use_reader(on_standby)))


def test_an_eager_tasks_write_is_its_callers(site, task, cluster):
    cluster.standby.pause_replay()
    jar = browser()
    assert site.get(lambda store: task(adding("eager")) and store.names(), jar=jar) == ["eager"]
    assert site.get(names, jar=jar) == ["eager"]


def test_each_use_reader_block_of_a_long_running_loop_starts_afresh(site, cluster, admin):
    """A management command or a Flask command that works off a queue is one unit of work for days."""
    with site.background() as store:
        store.add("first job")
        wait_until(lambda: use_reader(on_standby)(store), timeout=3)
        cluster.standby.pause_replay()
        admin("INSERT INTO item (name) VALUES ('enqueued')")
        assert use_reader(names)(store) == ["first job", "enqueued"]


def test_one_override_object_serves_many_threads_at_once(site):
    shared, together = use_writer(), threading.Barrier(4)

    def overridden(store):
        with shared:
            return plain(store)

    def plain(store):
        together.wait(10)
        place = on_standby(store)
        together.wait(10)
        return place

    with ThreadPoolExecutor(4) as threads:
        places = threads.map(lambda view: site.get(view, jar=browser()), [overridden, plain] * 2)
        assert list(places) == [False, True] * 2


def test_a_streamed_body_keeps_its_requests_routing(site, cluster):
    def view(store):
        yield repr((store.names(), on_standby(store))).encode()

    cluster.standby.pause_replay()
    jar = browser()
    site.post(adding("mine"), jar=jar)
    assert site.request(view, jar=jar).body == b"(['mine'], False)"
    assert site.request(view, jar=browser()).body == b"([], True)"
    assert site.request(view, "POST", jar=browser()).body == b"(['mine'], False)"


def test_a_streamed_body_reads_back_what_the_view_wrote(site, cluster):
    def view(store):
        store.add("mine")
        return (repr(store.names()).encode() for _ in range(1))

    cluster.standby.pause_replay()
    assert site.request(view, jar=browser()).body == b"['mine']"


def test_a_decorated_generator_keeps_its_override_to_itself(site):
    @use_writer
    def rows(store):
        yield
        yield on_standby(store)

    def view(store):
        next(generator := rows(store))
        return on_standby(store), next(generator)

    assert site.get(view, jar=browser()) == (True, False)


@pytest.mark.parametrize("override", [use_writer, use_pool("reports")], ids=["use_writer", "use_pool"])
def test_an_override_on_a_view_covers_the_body_that_it_streams(routed, override):
    wait_for_reader(site := routed(POOLS={"reports": {"MAX_OPEN": 1}}))

    @override
    def view(store):
        return (str(on_standby(store)).encode() for _ in range(1))

    with counted(site) as reads:
        assert site.request(view, jar=browser()).status == 200
    assert "reader" not in reads  # The default pool's reader, that is.


def test_interleaved_coroutines_keep_their_own_overrides(site):
    async def read(store, turn, own):
        await turn.wait()
        place = await asyncio.to_thread(in_its_own_session)
        own.set()
        return place

    def in_its_own_session():
        with site.background() as store:
            return on_standby(store)

    async def both(store):
        first, second = asyncio.Event(), asyncio.Event()
        tasks = asyncio.gather(use_writer(read)(store, second, second), read(store, first, second))
        await asyncio.sleep(0)
        first.set()
        return await tasks

    assert site.get(lambda store: asyncio.run(both(store)), jar=browser()) == [False, True]


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_flood_of_slow_reports_cannot_take_an_orders_connection(routed, cluster, dbname, method):
    site = routed(MAX_OPEN=1, TIMEOUT=30, POOLS={"reports": {"MAX_OPEN": 1}})
    wait_for_reader(site)
    cluster.writer.reset_peak()
    report = use_pool("reports")(lambda store: store.read("pg_sleep(30)::text"))
    cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = %s"
    with ThreadPoolExecutor(4) as threads:
        reports = [threads.submit(site.request, report, method, jar=browser()) for _ in range(4)]
        try:
            wait_until(lambda: site.stats(name="reports").waiting >= 2)
            site.post(adding("order"))
            assert reads_of(site, names) == {"reader": 1}
            assert site.stats().wait_count == site.stats("reader").wait_count == 0
        finally:
            while not all(report.done() for report in reports):
                for node in (cluster.primary, cluster.standby):
                    node.execute(cancel, [dbname])
    assert cluster.writer.peak_connections <= 2


def test_a_write_in_one_pool_is_read_back_in_another(routed, cluster):
    pause(site := routed(MAX_LAG=60, POOLS={"reports": {"MAX_OPEN": 1}}), cluster.standby)
    report, jar = use_pool("reports")(names), browser()
    assert site.get(lambda store: store.add("mine") and report(store), jar=jar) == ["mine"]
    assert site.get(report, jar=jar) == ["mine"]
    assert site.stats(name="reports").writer_reads == {"used_writer": 1, "own_write": 1}


def test_a_full_named_pool_times_out_under_its_own_name_and_limit(routed):
    site = routed(POOLS={"reports": {"MAX_OPEN": 1, "TIMEOUT": 0.2}})

    @use_pool("reports")
    def holder(store):
        with store.transaction(), ThreadPoolExecutor(1) as thread:
            store.add("held")
            return thread.submit(site.request, use_pool("reports")(names), "POST").result()

    reply = site.post(holder)
    assert (reply.status, isinstance(reply.error, PoolTimeout)) == (503, True)
    assert "reports" in str(reply.error)


def test_a_misspelt_pool_names_the_nearest(routed):
    site = routed(POOLS={"reports": {"MAX_OPEN": 1}})
    for method in ("GET", "POST"):
        error = site.request(use_pool("reprots")(names), method, jar=browser()).error
        assert isinstance(error, ConfigurationError) and "reports" in str(error)
