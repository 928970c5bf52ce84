"""per_process, with a real Redis client."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from pool_integrations import per_process
from tests.servers import free_port, redis_server


@pytest.fixture(scope="module")
def url():
    with redis_server() as server:
        yield server.url


@pytest.fixture
def builds():
    return []


@pytest.fixture
def connect(builds):
    @per_process
    def connect(url, db=0, **options):
        builds.append(url)
        time.sleep(0.05)
        return redis.Redis.from_url(url, db=db, single_connection_client=True, **options)

    return connect


def test_the_same_arguments_give_the_same_client_however_they_are_spelled(connect, url):
    first = connect(url).client_id()
    assert {connect(url, 0).client_id(), connect(db=0, url=url).client_id()} == {first}
    assert connect(url, db=1).client_id() != first
    assert connect(url, socket_keepalive_options={}) is connect(url, socket_keepalive_options={})


def test_threads_that_race_get_one_client(connect, builds, url):
    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        ids = set(threads.map(lambda _: (together.wait(), connect(url).client_id())[1], range(8)))
    assert (len(ids), len(builds)) == (1, 1)


def test_a_child_builds_its_own_client_and_leaves_its_parents_open(connect, fork, url):
    parent = connect(url).client_id()
    child = fork(lambda: (gc.collect(), connect(url).client_id())[1])
    assert child.ask() == child.ask() != parent
    assert connect(url).client_id() == parent


def test_a_child_forked_during_a_build_does_not_wait_for_it(fork, url):
    building, done = threading.Event(), threading.Event()

    @per_process
    def connect():
        if not building.is_set():
            building.set()
            done.wait(30)
        return redis.Redis.from_url(url)

    with ThreadPoolExecutor() as threads:
        threads.submit(connect)
        building.wait(30)
        try:
            assert fork(lambda: connect().ping()).ask()
        finally:
            done.set()


def test_a_failed_build_is_not_kept(url):
    urls = [url, f"redis://127.0.0.1:{free_port()}"]
    connect = per_process(lambda: redis.Redis.from_url(urls.pop(), single_connection_client=True))
    with pytest.raises(redis.ConnectionError):
        connect()
    assert connect().ping() and connect() is connect()
