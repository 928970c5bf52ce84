"""How long work waits for a server that is away, and what it gets when the wait ends."""

import contextlib
import time
from types import SimpleNamespace

import psycopg
import pytest

from pool_integrations import PoolTimeout, use_pool
from pool_integrations.pool import reaper
from pool_integrations.pool.bounded import PING_AFTER
from tests.servers import wait_until

from .ledger import LOGIN, ROLE
from .outages import replaced_primary

SLACK = 0.7
"""For a busy machine."""


def read(store):
    return store.names()


def write(store):
    return store.add("written")


def timed(action):
    began = time.monotonic()
    return action(), time.monotonic() - began


@pytest.mark.parametrize("state", ["cold", "idle"])
def test_no_wait_outlasts_the_timeout_when_the_network_is_silent(make_site, cluster, later, reader, state):
    site = make_site(reader=reader, MAX_OPEN=2, TIMEOUT=1.5, CONSISTENCY="eventual")
    if state == "idle":
        site.get(read)
        time.sleep(PING_AFTER + 0.05)
    cluster.writer.stall()
    cluster.reader.stall()
    for request in [later(0, lambda: timed(lambda: site.request(read))) for _ in range(4)]:
        reply, waited = request.result()
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert waited < 1.5 + SLACK
    assert site.stats().open <= 2


def test_no_wait_outlasts_the_timeout_when_the_network_crawls(make_site, cluster):
    site = make_site(TIMEOUT=0.5)
    cluster.writer.delay(0.6)
    reply, waited = timed(lambda: site.request(read))
    assert (reply.status, waited < 0.5 + SLACK) == (503, True)
    cluster.writer.delay(0)


def test_no_wait_outlasts_the_timeout_when_the_name_look_up_hangs(open_site, cluster, dbname, admin, monkeypatch):
    def hang(*_, **__):
        time.sleep(1.5)
        raise OSError("no answer")

    site = open_site(SimpleNamespace(host="localhost", port=cluster.writer.port), dbname, {"TIMEOUT": 0.3})
    with monkeypatch.context() as patch:
        patch.setattr("socket.getaddrinfo", hang)
        reply, waited = timed(lambda: site.request(read))
    assert (reply.status, waited < 0.3 + SLACK) == (503, True)
    wait_until(lambda: site.request(read).status == 200 and not site.stats().in_use)


@pytest.mark.parametrize("framework", ["django"])
def test_a_command_connects_over_a_slow_link(make_site, cluster, warnings):
    site = make_site()
    cluster.writer.delay(0.45)
    with site.background() as store:
        assert store.sql("SELECT 1") == [(1,)]
    assert warnings() == []


def test_a_statement_sent_to_a_silent_server_is_cut_off(make_site, cluster, admin):
    site = make_site(TIMEOUT=1.5)
    site.post(write)
    cluster.writer.stall()
    reply, waited = timed(lambda: site.request(write, "POST"))
    assert isinstance(reply.error, site.OperationalError) and waited < 3


def test_a_slow_statement_is_not_taken_for_silence(make_site, warnings):
    site = make_site(TIMEOUT=1)
    site.get(lambda store: store.read("pg_sleep(1.8)::text"))
    assert (site.stats().retries, warnings()) == (0, [])


def test_a_dial_at_a_silent_server_does_not_hold_up_the_new_one(make_site, cluster, later):
    site = make_site(MAX_OPEN=1, TIMEOUT=3)
    cluster.writer.stall()
    later(0.3, lambda: cluster.writer.move(cluster.primary))
    site.post(write)


def test_a_read_on_a_silent_server_is_cut_off_though_its_address_leads_to_a_new_one(make_site, cluster, later):
    site = make_site(MAX_OPEN=2, TIMEOUT=3)
    old = cluster.primary
    with replaced_primary(cluster, 0):
        cluster.writer.move(old)
        site.get(read)
        cluster.writer.stall()
        cluster.writer.move(cluster.primary)
        stuck = later(0, lambda: site.get(read))
        try:
            wait_until(lambda: site.stats().in_use)
            site.post(write)
            assert stuck.result(3) in ([], ["written"])
        finally:
            cluster.writer.resume()


def test_after_the_timeout_requests_fail_at_once_and_recover_by_themselves(make_site, cluster, warnings, reader):
    site = make_site(reader=reader, TIMEOUT=1.5)
    site.post(write)
    cluster.primary.stop()
    first, waited = timed(lambda: site.request(write, "POST"))
    assert 1.4 < waited < 1.5 + SLACK
    assert isinstance(first.error, PoolTimeout) and isinstance(first.error, site.OperationalError)
    assert "last connect failure" in str(first.error)
    time.sleep(0.1)
    for _ in range(5):
        reply, waited = timed(lambda: site.request(write, "POST"))
        assert (reply.status, reply.headers["Retry-After"], waited < 1) == (503, "1", True)
    assert site.request(path="/health/pool").status == 503
    cluster.primary.start()
    wait_until(lambda: site.request(write, "POST").status == 200, 2)
    assert site.request(path="/health/pool").status == 200


def test_a_long_outage_is_not_logged_once_for_each_request(make_site, cluster, warnings):
    site = make_site(TIMEOUT=0.3)
    site.post(write)
    cluster.writer.move(cluster.standby)
    cluster.writer.cut()
    assert {site.request(write, "POST").status for _ in range(10)} == {503}
    assert 1 <= len(warnings()) <= 2


def test_a_request_that_has_written_is_not_invited_to_repeat(make_site, cluster):
    site = make_site(TIMEOUT=0.5)

    def view(store):
        write(store)
        cluster.writer.move(cluster.standby)
        cluster.writer.cut()
        write(store)

    reply = site.request(view, "POST")
    assert (reply.status, reply.headers.get("Retry-After")) == (503, None)


@pytest.mark.parametrize("pool", ["default", "reports"])
def test_a_short_outage_is_waited_for_however_old_the_last_one_is(make_site, cluster, later, pool):
    site = make_site(TIMEOUT=1.5, POOLS={"reports": {"MAX_OPEN": 1}})
    site.post(write)
    cluster.writer.lose_reply(b"written")
    assert site.request(write, "POST").status == 500
    time.sleep(1.6)
    cluster.writer.move(cluster.standby)
    later(0.4, lambda: cluster.writer.move(cluster.primary))
    site.post(use_pool(pool)(write))


@pytest.mark.parametrize("work", ["write", "read in flight"])
def test_background_work_waits_longer_than_a_request(make_site, cluster, later, work):
    site = make_site(TIMEOUT=0.3, BACKGROUND_TIMEOUT=20)
    with site.background() as store:
        read(store)
        if work == "write":
            cluster.primary.stop()
            later(1, cluster.primary.start)
            assert write(store) == 1
        else:
            later(0.15, lambda: (cluster.primary.stop(), time.sleep(1), cluster.primary.start()))
            assert store.read("pg_sleep(0.5)::text || 'done'") == "done"


def test_a_command_is_told_at_once_that_the_server_is_away(make_site, cluster):
    site = make_site()
    cluster.primary.stop()
    began = time.monotonic()
    with pytest.raises(site.OperationalError) as raised, site.background() as store:
        read(store)
    assert not isinstance(raised.value, PoolTimeout) and time.monotonic() - began < 3


@pytest.mark.parametrize("wrong", ["password", "database"])
def test_a_refused_login_or_unknown_database_is_raised_at_once(ledger_site, open_site, cluster, dbname, caplog, wrong):
    login = LOGIN | {"password": "not-the-secret"} if wrong == "password" else LOGIN
    site = open_site(cluster.writer, dbname if wrong == "password" else "missing", {}, **login)
    for _ in range(2):
        reply, waited = timed(lambda: site.request(read))
        assert isinstance(reply.error, site.OperationalError) and not isinstance(reply.error, PoolTimeout)
        assert waited < 3
    assert login["password"] not in caplog.text


def test_a_full_server_is_waited_for(make_site, cluster, later, warnings):
    site = make_site()
    with contextlib.ExitStack() as others:
        with pytest.raises(psycopg.OperationalError, match="too many clients"):
            while True:
                others.enter_context(cluster.primary.connect())
        request = later(0, lambda: site.post(write))
        wait_until(lambda: site.stats().connect_failures >= 3)
    assert request.result() == 1
    [line] = warnings()
    assert "too many clients" in line


def test_the_open_connections_serve_everyone_while_the_server_refuses_more(ledger_site, cluster, later, warnings):
    site = ledger_site(MAX_OPEN=5, TIMEOUT=2)
    cluster.primary.execute(f"ALTER ROLE {ROLE} CONNECTION LIMIT 1")
    try:
        until = time.monotonic() + 2.5

        def keep_asking():
            while time.monotonic() < until:
                site.get(lambda store: store.read("pg_sleep(0.02)::text"))

        for client in [later(0, keep_asking) for _ in range(5)]:
            client.result()
        assert site.request(path="/health/pool").status == 200
    finally:
        cluster.primary.execute(f"ALTER ROLE {ROLE} CONNECTION LIMIT -1")
    assert len(warnings()) == 1


def test_checkout_needs_no_housekeeping(make_site, kill_backends, backends, monkeypatch):
    monkeypatch.setattr(reaper._reaper, "chores", {})
    site = make_site(MAX_OPEN=1, MAX_IDLE_TIME=0.3)
    site.post(write)
    kill_backends()
    site.post(write)
    first = backends()
    time.sleep(0.4)
    site.post(write)
    assert (len(backends() - first), site.stats().max_idle_time_closed) == (1, 1)
