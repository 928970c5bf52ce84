"""LocalCluster, and the stand-ins that the other tests rest on."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

import psutil
import psycopg
import pytest
import redis

from pool_integrations.testing import LocalCluster
from tests.aurora import REFUSED, aurora_names, dress_as_aurora
from tests.servers import pgbouncer, redis_server, wait_until


def connect(endpoint, dbname="postgres", **options):
    return psycopg.connect(endpoint.url(dbname), autocommit=True, **options)


def ask(connection, expression):
    return connection.execute(f"SELECT {expression}").fetchone()[0]


def node_behind(endpoint):
    with connect(endpoint) as connection:
        return ask(connection, "current_setting('cluster_name')")


def test_a_paused_standby_shows_a_write_only_once_resumed(cluster, dbname):
    cluster.standby.pause_replay()
    assert cluster.primary.execute("CREATE TABLE t ()", dbname=dbname) == []
    with connect(cluster.reader, dbname) as reader:
        assert ask(reader, "to_regclass('t')") is None
        cluster.standby.resume_replay()
        cluster.wait_for_replay()
        assert ask(reader, "to_regclass('t')") == "t"


def test_a_move_takes_new_connections_in_turn_and_leaves_the_old(cluster):
    with connect(cluster.writer) as old:
        cluster.writer.move(cluster.standby, cluster.primary)
        assert [node_behind(cluster.writer) for _ in range(3)] == ["node-2", "node-1", "node-2"]
        assert ask(old, "pg_is_in_recovery()") is False
        cluster.writer.cut()
        with pytest.raises(psycopg.OperationalError):
            ask(old, "1")


@pytest.mark.parametrize("delay", [0, 0.001])
def test_large_messages_arrive_whole(cluster, delay):
    cluster.writer.delay(delay)
    payload = os.urandom(8_000_000)
    with connect(cluster.writer) as connection:
        assert connection.execute("SELECT %b", [payload], binary=True).fetchone()[0] == payload


def test_a_delay_is_paid_once_by_messages_sent_together(cluster):
    with connect(cluster.writer) as connection:
        cluster.writer.delay(0.3)
        started = time.monotonic()
        with connection.pipeline() as pipeline:
            for _ in range(20):
                connection.execute("SELECT 1", prepare=False)
                pipeline.pgconn.flush()
                time.sleep(0.002)
        assert 0.3 <= time.monotonic() - started < 3


def test_stalled_connections_stay_silent_after_a_move_until_resumed(cluster):
    with connect(cluster.writer) as old, ThreadPoolExecutor() as threads:
        cluster.writer.stall()
        answer = threads.submit(ask, old, "1")
        with socket.create_connection((cluster.writer.host, cluster.writer.port), timeout=0.2) as new:
            new.sendall(bytes.fromhex("0000000804d2162f"))  # SSLRequest
            with pytest.raises(TimeoutError):
                new.recv(1)
            cluster.writer.move(cluster.standby)
            assert node_behind(cluster.writer) == "node-2"
            assert not answer.done()
            cluster.writer.resume()
            new.settimeout(10)
            assert new.recv(1) == b"N"
        assert answer.result(10) == 1


def test_a_lost_reply_is_lost_once_and_after_the_commit(cluster, dbname):
    cluster.primary.execute("CREATE TABLE t (n int)", dbname=dbname)
    insert = "INSERT INTO t SELECT 1 FROM pg_sleep(0.1)"
    cluster.writer.lose_reply(b"INSERT")
    with connect(cluster.writer, dbname) as connection, pytest.raises(psycopg.OperationalError):
        connection.execute(insert)
    with connect(cluster.writer, dbname) as connection:
        connection.execute(insert)
        assert ask(connection, "count(*) FROM t") == 2


def test_round_trips_and_the_peak_count_only_what_sessions_do(cluster):
    endpoint = cluster.endpoint(cluster.primary, "127.0.0.9")
    for _ in range(30):
        connect(endpoint, sslmode="disable").close()
    assert endpoint.peak_connections == 1
    with connect(endpoint) as first, connect(endpoint):
        before = endpoint.round_trips
        assert [ask(first, n) for n in range(3)] == [0, 1, 2]
        assert endpoint.round_trips - before == 3
        first.cancel_safe()
    assert endpoint.peak_connections == 2
    wait_until(lambda: endpoint.reset_peak() or endpoint.peak_connections == 0)


def test_an_endpoint_is_refused_off_loopback(cluster):
    with pytest.raises(ValueError, match="must be 127"):
        cluster.endpoint(cluster.primary, "0.0.0.0")


def test_a_bad_setting_is_reported_in_the_servers_words():
    with pytest.raises(RuntimeError, match="max_conections"):
        LocalCluster({"max_conections": 5}).start()


def test_settings_passwords_tls_and_a_stopped_node():
    with LocalCluster(standbys=0, tls=True) as cluster:
        node = cluster.primary
        for name, value, default in [
            ("default_transaction_read_only", "on", "off"),
            ("max_connections", 7, 100),
        ]:
            node.set(name, value)
            assert node.execute(f"SHOW {name}") == [(str(value),)]
            node.set(name, None)
            assert node.execute(f"SHOW {name}") == [(str(default),)]
        node.execute("CREATE ROLE app LOGIN PASSWORD 'right'")
        tls = {"sslmode": "verify-full", "sslrootcert": str(cluster.certificate)}
        connect(cluster.reader, user="app", password="right", **tls).close()
        assert cluster.reader.peak_connections == 1
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            connect(cluster.writer, user="app", password="wrong")
        node.kill()
        with pytest.raises(psycopg.OperationalError, match="closed the connection"):
            connect(cluster.writer)


def test_clean_failovers_lose_no_acknowledged_commit(own_cluster):
    own_cluster.primary.execute("CREATE TABLE t (n serial)")
    acknowledged, done = set(), Event()

    def write():
        while not done.wait(0.01):
            with suppress(psycopg.Error), connect(own_cluster.writer) as connection:
                while not done.wait(0.001):
                    acknowledged.add(connection.execute("INSERT INTO t DEFAULT VALUES RETURNING n").fetchone())

    with ThreadPoolExecutor() as threads:
        threads.submit(write)
        try:
            for _ in range(3):
                enough = len(acknowledged) + 20
                wait_until(lambda enough=enough: len(acknowledged) > enough)
                own_cluster.failover()
        finally:
            done.set()
    own_cluster.wait_for_replay()
    assert acknowledged <= set(own_cluster.standby.execute("SELECT n FROM t"))


def test_the_writers_name_is_stale_for_a_while_and_every_standby_follows():
    with LocalCluster(standbys=2) as cluster, ThreadPoolExecutor() as threads:
        cluster.create_database("shop")
        dress_as_aurora(cluster, "shop")
        old, new = cluster.primary, cluster.standby

        def demoted():
            with suppress(psycopg.OperationalError), connect(cluster.writer) as connection:
                return ask(connection, "pg_is_in_recovery()")

        moved = threads.submit(cluster.failover, stale_for=1, crash=True)
        wait_until(demoted, timeout=60)
        assert time.monotonic() < moved.result()
        assert (cluster.primary, cluster.standby, node_behind(cluster.writer)) == (new, old, new.name)
        for node in cluster.standbys:
            node.pause_replay()
        cluster.failover()
        cluster.standby.stop()
        cluster.failover()
        cluster.create_database("later")
        master = "SELECT server_id FROM aurora_replica_status() WHERE session_id = 'MASTER_SESSION_ID'"
        for node in (cluster.primary, *cluster.standbys):
            assert node.execute("SELECT current_database()", dbname="later") == [("later",)]
            assert node.execute(master, dbname="shop") == [(new.name,)]


OWNER = """
import os, sys
from pool_integrations.testing import LocalCluster
with LocalCluster(standbys=0) as cluster:
    if os.fork() == 0:
        sys.exit()  # Leaves the with block.
    os.wait()
    if os.fork() == 0:
        sys.stdin.read()  # Outlives the owner.
        os._exit(0)
    print(cluster.directory.parent, cluster.primary.execute("SELECT 1"), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_owner_whatever_its_forks_do(ending):
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{OWNER}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        directory, rows = owner.stdout.readline().split()
        assert rows == "[(1,)]"
        [supervisor] = [child for child in psutil.Process(owner.pid).children() if child.children()]
        processes = [supervisor, *supervisor.children(recursive=True)]
        owner.send_signal(ending)

        def ended(process):
            with suppress(psutil.NoSuchProcess):
                return process.status() == psutil.STATUS_ZOMBIE
            return True

        wait_until(lambda: all(map(ended, processes)), timeout=30)
        assert not Path(directory).exists()


def test_the_aurora_stand_in_reports_what_it_is_told_and_has_no_wal_positions(cluster, dbname):
    aurora = dress_as_aurora(cluster, dbname)
    cluster.standby.pause_replay()
    aurora.report_lag(7000)
    aurora.report_sample_age(60)
    status = """SELECT server_id = aurora_db_instance_identifier(), session_id = 'MASTER_SESSION_ID',
        replica_lag_in_msec, last_update_timestamp < now() - interval '59 s' FROM aurora_replica_status()"""
    assert cluster.standby.execute(status, dbname=dbname) == [
        (False, True, None, True),
        (True, False, 7000, None),
    ]
    aurora.hide_rows(True)
    assert cluster.standby.execute(status, dbname=dbname) == []
    for name, (_, code) in REFUSED.items():
        with pytest.raises(psycopg.Error, match="Aurora") as refusal:
            cluster.primary.execute(f"SELECT pg_catalog.{name}()", dbname=dbname)
        assert refusal.value.sqlstate == code


def test_aurora_names_lead_to_their_nodes(cluster):
    with aurora_names(cluster) as names:
        hosts = {names.writer_host: cluster.primary, names.reader_host: cluster.standby}
        for host, node in (hosts | {host: node for node, host in names.instance_hosts.items()}).items():
            with psycopg.connect(host=host, port=names.port, user="postgres") as connection:
                assert ask(connection, "current_setting('cluster_name')") == node.name
        with pytest.raises(socket.gaierror):
            socket.getaddrinfo(f"other.{names.writer_host}", names.port)


def test_pgbouncer_and_redis_answer(cluster):
    with pgbouncer(cluster.primary, pool_size=1) as proxy, redis_server() as cache:
        url = f"{proxy.url}/postgres"
        with psycopg.connect(url, autocommit=True) as one, psycopg.connect(url, autocommit=True) as other:
            assert ask(one, "pg_backend_pid()") == ask(other, "pg_backend_pid()")
        assert redis.Redis.from_url(cache.url).ping()
