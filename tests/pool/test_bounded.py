"""BoundedPool under a plain SQLAlchemy engine."""

import gc
import os
import pickle
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psycopg
import pytest
import sqlalchemy as sa
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from pool_integrations import BoundedPool, ConfigurationError, PoolTimeout, pool_stats
from pool_integrations.pg.connection import PgConnection
from pool_integrations.pool import bounded, reaper
from tests.servers import wait_until


class Interrupt(BaseException):
    """As gevent's Timeout is."""


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def make_engine(cluster, dbname):
    engines = []

    def make_engine(**options):
        url = cluster.writer.url(dbname).replace("postgresql:", "postgresql+psycopg:")
        engines.append(sa.create_engine(url, poolclass=BoundedPool, **options))
        return engines[-1]

    yield make_engine
    for engine in engines:
        engine.dispose()


@pytest.fixture
def sessions(cluster, dbname):
    sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND backend_type = 'client backend'"
    return lambda: cluster.primary.execute(sql, [dbname])[0][0]


def pid(engine):
    with engine.connect() as connection:
        return connection.connection.driver_connection.info.backend_pid


def stats(engine):
    return engine.pool.snapshot()


def test_it_appears_in_the_statistics(make_engine, dbname):
    engine = make_engine(max_open="3", pool_logging_name="plain")
    with engine.connect():
        [mine] = [each for each in pool_stats() if each.address.endswith(dbname)]
    assert (mine.name, mine.role, mine.max_open, mine.open, mine.in_use, mine.idle) == ("plain", "writer", 3, 1, 1, 0)
    assert mine.holders[0].site.startswith("tests/pool/test_bounded.py")


def test_queue_pools_arguments_carry_over(make_engine):
    limits = make_engine(pool_size=3, max_overflow=4, pool_timeout=2, pool_recycle=60, pool_pre_ping=True).pool.limits
    assert (limits.max_open, limits.timeout, limits.max_lifetime) == (7, 2, 60)


def test_bad_arguments_are_refused(make_engine):
    with pytest.raises(ConfigurationError, match="cannot be turned off"):
        make_engine(max_open=0)
    with pytest.raises(ConfigurationError, match="psycopg"):
        sa.create_engine("sqlite://", poolclass=BoundedPool)


def test_a_waiter_is_served_before_a_thread_that_comes_back(make_engine):
    engine, served = make_engine(max_open=1), []

    def take_a_turn(number):
        with engine.connect():
            served.append(number)

    with ThreadPoolExecutor(5) as threads, engine.connect() as first:
        for number in range(5):
            threads.submit(take_a_turn, number)
            wait_until(lambda number=number: stats(engine).waiting == number + 1)
        first.close()
        take_a_turn("came back")
    assert served == [0, 1, 2, 3, 4, "came back"]


def test_the_newest_idle_connection_is_reused(make_engine):
    engine = make_engine()
    with engine.connect() as last, engine.connect():
        returned_last = last.connection.driver_connection.info.backend_pid
    assert pid(engine) == returned_last


def test_a_timeout_is_caught_by_every_name_for_it(make_engine):
    engine = make_engine(max_open=1, pool_timeout=1)
    with engine.connect(), pytest.raises(PoolTimeout, match="1 of MAX_OPEN 1") as caught:
        engine.connect()
    assert isinstance(caught.value, sa.exc.OperationalError) and isinstance(caught.value, sa.exc.TimeoutError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert (stats(engine).timeouts, stats(engine).wait_count, stats(engine).waiting) == (1, 1, 0)


def test_the_cap_holds_while_connects_are_slow(make_engine, cluster):
    engine = make_engine(max_open=5)
    cluster.writer.delay(0.02)
    with ThreadPoolExecutor(50) as threads:
        assert len(set(threads.map(lambda _: pid(engine), range(100)))) <= 5
    assert cluster.writer.peak_connections <= 5


def test_the_cap_holds_across_dispose(make_engine, sessions):
    engine = make_engine(max_open=2, pool_timeout=0.1)
    with engine.connect(), engine.connect():
        engine.dispose()
        with pytest.raises(PoolTimeout):
            engine.connect()
    assert sessions() == 0
    assert engine.pool.size() == 2 and pid(engine)


def test_a_failed_connect_wakes_the_next_waiter(make_engine):
    engine, failing, go_on = make_engine(max_open=1, pool_timeout=30), [True], threading.Event()

    @sa.event.listens_for(engine, "do_connect")
    def fail_once(*_):
        if failing and failing.pop() and go_on.wait(10):
            raise psycopg.OperationalError("refused")

    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(pid, engine)
        wait_until(lambda: not failing)
        second = threads.submit(pid, engine)
        wait_until(lambda: stats(engine).waiting)
        go_on.set()
        assert second.result(10) and isinstance(first.exception(), sa.exc.OperationalError)


def test_no_wait_outlasts_the_timeout_on_a_silent_network(make_engine, cluster, monkeypatch):
    monkeypatch.setattr(bounded, "PING_AFTER", 0)
    engine = make_engine(pool_timeout=0.3)
    pid(engine)
    cluster.writer.stall()
    for _ in ("ping", "connect"):
        began = time.monotonic()
        with pytest.raises(PoolTimeout):
            engine.connect()
        assert time.monotonic() - began < 2


def test_a_silent_server_is_sent_no_cancel(make_engine, cluster, monkeypatch):
    """Before libpq 17 it would stop the whole process."""
    cancels = []
    monkeypatch.setattr("psycopg.Connection.cancel_safe", lambda *_, **__: cancels.append(1))
    monkeypatch.setattr(bounded, "PING_AFTER", 0)
    engine = make_engine(pool_timeout=0.3)
    with engine.connect() as connection:
        driver = connection.connection.driver_connection
    cluster.writer.stall()
    with pytest.raises(PoolTimeout):
        engine.connect()
    wait_until(lambda: driver.closed)
    assert not cancels


def test_idle_connections_close_after_a_burst(make_engine, sessions, clock):
    engine = make_engine(max_open=5, max_idle=3, max_idle_time=300, clock=clock)
    for connection in [engine.connect() for _ in range(5)]:
        connection.close()
    clock.now += 299
    engine.pool.close_idle()
    assert (sessions(), stats(engine).max_idle_closed) == (3, 2)
    clock.now += 1
    wait_until(lambda: sessions() == 0)
    assert stats(engine).max_idle_time_closed == 3


@pytest.mark.parametrize("limit", ["max_lifetime", "max_idle_time"])
def test_age_limits_hold_with_the_reaper_stopped(make_engine, monkeypatch, clock, limit):
    monkeypatch.setattr(reaper._reaper, "chores", {})
    engine = make_engine(**{limit: 100}, clock=clock)
    first = pid(engine)
    clock.now += 89
    assert pid(engine) == first
    clock.now += 100
    assert pid(engine) != first
    assert getattr(stats(engine), f"{limit}_closed") == 1


def test_a_lifetime_never_interrupts_a_loan(make_engine, clock):
    engine = make_engine(max_lifetime=100, clock=clock)
    with engine.connect() as connection:
        clock.now += 200
        engine.pool.close_idle()
        assert connection.scalar(sa.text("SELECT 1")) == 1
    wait_until(lambda: stats(engine).open == 0)
    assert stats(engine).max_lifetime_closed == 1


def test_connections_of_one_burst_expire_over_the_last_tenth_of_their_lifetime(make_engine, clock):
    engine, start = make_engine(max_open=30, max_lifetime=100_000, max_idle_time=0, clock=clock), clock.now
    for connection in [engine.connect() for _ in range(30)]:
        connection.close()
    closed = []
    for age in (89_990, 95_000, 100_000):
        clock.now = start + age
        engine.pool.close_idle()
        closed.append(stats(engine).max_lifetime_closed)
    assert closed[0] == 0 < closed[1] < closed[2] == 30


def test_a_slot_is_not_reused_until_its_session_is_gone(make_engine, cluster, dbname, sessions):
    """A backend drops its temporary tables as it exits, which another session's lock can hold up."""
    engine = make_engine(max_open=1, pool_timeout=30)
    with cluster.primary.connect(dbname) as blocker, ThreadPoolExecutor() as threads:
        with engine.connect() as connection:
            connection.exec_driver_sql("CREATE TEMP TABLE t ()")
            connection.commit()
            blocker.execute("BEGIN; LOCK pg_depend")
            engine.dispose()
        waiter = threads.submit(pid, engine)
        wait_until(lambda: stats(engine).waiting)
        assert not wait([waiter], timeout=0.4).done
        blocker.execute("COMMIT")
        assert waiter.result() and sessions() == 2


@pytest.mark.parametrize("may_listen", [True, False])
@pytest.mark.parametrize("end", ["with last words", "without"])
def test_a_warm_checkout_costs_no_round_trip_and_finds_a_closed_socket(
    make_engine, cluster, monkeypatch, end, may_listen
):
    monkeypatch.setattr(bounded, "PING_AFTER", 60)
    engine = make_engine()
    first = pid(engine)
    before = cluster.writer.round_trips
    engine.connect().close()
    assert cluster.writer.round_trips == before
    if end == "without":
        cluster.writer.cut()
    else:
        cluster.primary.execute("SELECT pg_terminate_backend(%s, 5000)", [first])
    [slot] = engine.pool.slots()
    slot.connection.may_listen = may_listen
    assert select.select([slot.driver], [], [], 10)[0]
    assert pid(engine) != first


def test_a_connection_that_comes_back_in_pipeline_mode_is_closed(make_engine):
    engine = make_engine(max_open=1)
    with engine.connect() as connection:
        pgconn = connection.connection.driver_connection.pgconn
        first = pgconn.backend_pid
        pgconn.enter_pipeline_mode()
    assert pid(engine) != first


def test_keepalives_are_on_and_prepared_statements_off(make_engine):
    with make_engine(connect_args={"keepalives_idle": 7}).connect() as connection:
        driver = connection.connection.driver_connection
        assert driver.prepare_threshold is None
        assert driver.info.get_parameters().items() >= {"keepalives_idle": "7", "tcp_user_timeout": "20000"}.items()


def test_a_connection_that_is_dropped_or_detached_frees_its_slot(make_engine):
    engine = make_engine(max_open=1, pool_timeout=1)
    engine.raw_connection().cursor().execute("SELECT 1")
    gc.collect()
    with engine.connect() as connection:
        connection.detach()
        assert pid(engine) != connection.scalar(sa.text("SELECT pg_backend_pid()"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_leaves_the_parents_connections_alone(make_engine):
    engine = make_engine(max_open=2)
    with engine.connect() as open_transaction:
        open_transaction.execute(sa.text("SET LOCAL lock_timeout = '9s'"))
        parents = pid(engine)
        if (child := os.fork()) == 0:
            try:
                open_transaction.invalidate()
                os._exit(0 if pid(engine) != parents and stats(engine).open == 1 else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert (open_transaction.scalar(sa.text("SHOW lock_timeout")), pid(engine)) == ("9s", parents)


def test_the_cap_holds_and_no_slot_is_lost(make_engine, cluster, sessions, monkeypatch):
    cap = 3
    monkeypatch.setattr(bounded, "PING_AFTER", 0)
    monkeypatch.setattr(bounded, "RECONNECT_PAUSE", 0)
    faults = {}

    def strike(step):
        if fault := faults.pop(step, None):
            raise fault("injected")

    query = PgConnection.query
    monkeypatch.setattr(PgConnection, "query", lambda *args: strike("ping") or query(*args))
    steps = ["do_connect", "connect", "ping", "checkout", "reset", "close"]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.engine, self.loans = make_engine(max_open=cap, max_idle=2, pool_timeout=20), []
            self.engine.connect().close()
            for step in set(steps) - {"ping"}:
                sa.event.listen(self.engine, step, lambda *_, step=step: strike(step))

        @rule(step=st.sampled_from(steps), fault=st.sampled_from([Interrupt, psycopg.OperationalError]))
        def arm(self, step, fault):
            faults[step] = fault

        def attempt(self, action):
            try:
                return action()
            except (Interrupt, psycopg.OperationalError) as error:
                assert "injected" in str(error)

        @precondition(lambda self: len(self.loans) < cap)
        @rule(count=st.integers(1, cap))
        def borrow(self, count):
            for _ in range(min(count, cap - len(self.loans))):
                if loan := self.attempt(self.engine.pool.connect):
                    self.loans.append(loan)

        @precondition(lambda self: len(self.loans) == cap)
        @rule()
        def time_out(self):
            now = time.monotonic()
            with self.engine.pool.loan() as loan:
                assert self.engine.pool.acquire(loan, now, now + 0.002, now + 0.002) is None

        @precondition(lambda self: len(self.loans) == cap)
        @rule()
        def hand_over(self):
            with ThreadPoolExecutor(1) as threads:
                waiter = threads.submit(self.attempt, self.engine.pool.connect)
                wait_until(lambda: stats(self.engine).waiting)
                self.give_back("close")
                self.loans += filter(None, [waiter.result(10)])

        @precondition(lambda self: self.loans)
        @rule(how=st.sampled_from(["close", "invalidate"]))
        def give_back(self, how):
            self.attempt(getattr(self.loans.pop(0), how))
            gc.collect(0)

        @rule()
        def retire(self):
            self.attempt(self.engine.dispose)

        @invariant()
        def bounded_and_whole(self):
            assert cluster.writer.peak_connections <= cap and sessions() <= cap
            wait_until(lambda: stats(self.engine).in_use == len(self.loans))
            assert stats(self.engine).waiting == 0

        def teardown(self):
            faults.clear()
            for loan in self.loans:
                loan.close()
            for loan in [self.engine.pool.connect() for _ in range(cap)]:
                loan.close()
            self.engine.dispose()
            wait_until(lambda: sessions() == 0)

    run_state_machine_as_test(Machine, settings=settings(max_examples=30, stateful_step_count=20))
