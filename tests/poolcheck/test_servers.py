"""What poolcheck reads from real servers."""

import uuid
from contextlib import ExitStack

import psycopg
import pytest

from pool_integrations.poolcheck.server import read_server_limits
from pool_integrations.testing import LocalCluster
from tests.projects.helpers import app_with, at, poolcheck
from tests.servers import free_port, pgbouncer, wait_until


@pytest.fixture(scope="module")
def small():
    with LocalCluster({"max_connections": 30, "superuser_reserved_connections": 4}) as cluster:
        yield cluster


@pytest.fixture
def hold(small):
    """`hold(3, "name")` keeps connections open for the test."""
    with ExitStack() as stack:

        def hold(count, name, dbname="postgres"):
            params = at(small.primary, dbname, application_name=name)
            return [stack.enter_context(psycopg.connect(**params, autocommit=True)) for _ in range(count)]

        yield hold
    with small.primary.connect() as connection:
        wait_until(lambda: not read_server_limits(connection).clients)


def live(cluster, flags="", settings=None, **params):
    return poolcheck(flags, app_with(settings, default=at(cluster.writer, "postgres") | params))


def test_two_services_that_fit_only_singly_fail(small):
    def code(*names):
        return live(small, "", {"RESERVED": 2, "MAX_OPEN": 15, "SERVICES": dict.fromkeys(names, 1)}).code

    assert [code("web"), code("jobs"), code("web", "jobs")] == [0, 0, 1]


def test_the_servers_own_reserve_is_added_unless_the_flag_gives_the_total(small):
    server = live(small).server
    assert (server["max_connections"], server["reserved"], server["available"]) == (30, 19, 11)
    assert live(small, "--reserved 5").server["available"] == 25


def test_a_healthy_set_up_gets_no_warning(small):
    result = live(small, "--strict --service web=1", {"MAX_OPEN": 5, "READER": small.reader.address})
    assert (result.code, result.problems) == (0, {})
    assert [(server["role"], server["needed"]) for server in result.json["servers"]] == [("writer", 5), ("reader", 5)]


def test_names_that_lead_to_one_server_add_up(small):
    aliases = {"default": at(small.writer, "postgres"), "other": at(small.primary, "postgres")}
    result = poolcheck("--service web=1", app_with({"MAX_OPEN": 3, "READER": small.primary.address}, **aliases))
    assert [server["needed"] for server in result.json["servers"]] == [9]


def test_endpoints_are_judged_by_where_they_lead(small):
    swapped = live(small, "", {"MAX_OPEN": 2, "READER": small.writer.address}, port=small.reader.port)
    assert (swapped.code, swapped.problems) == (1, {"endpoints_swapped": "error"})
    assert live(small, "", {"MAX_OPEN": 2}, port=small.reader.port).problems == {"writer_is_reader": "warning"}


def test_a_reader_on_another_database_is_an_error(small):
    result = live(small, "--max-open 2", {"READER": f"postgres://{small.reader.address}/template1"})
    assert (result.code, result.problems) == (1, {"reader_other_database": "error"})


def test_writer_tables_that_do_not_exist_are_named(small):
    small.primary.execute('CREATE TABLE "Member" (); CREATE TABLE login ()')
    settings = {"READER": small.reader.address, "WRITER_TABLES": ["Member", "LOGIN", "itme"]}
    assert live(small, "--max-open 2", settings).findings["writer_table_unknown"]["message"].endswith("have: itme.")


@pytest.mark.parametrize("kind", ["role", "database"])
def test_the_limit_of_a_role_or_database_binds(small, kind):
    name = f"app_{uuid.uuid4().hex[:8]}"
    small.primary.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'secret'")
    small.primary.execute(f"CREATE DATABASE {name}")
    small.primary.execute(f"ALTER {kind} {name} CONNECTION LIMIT 6")
    result = live(small, "--service web=2 --max-open 4", user=name, password="secret", dbname=name)
    assert (result.code, result.server["available"], result.server["max_open_ceiling"]) == (1, 6, 3)
    assert f"{kind} {name}" in result.findings["over_limit"]["message"]


def test_other_applications_count_against_the_reserve_and_then_the_budget(small, hold):
    flags, settings = "--service web=1 --surge 1", {"RESERVED": 4, "MAX_OPEN": 22}
    hold(1, "psql")
    assert live(small, flags, settings).problems == {}
    hold(6, "metabase")
    hold(5, "pool:jobs:default:default:w:0a1b")
    result = live(small, flags, settings)
    assert (result.code, result.server["other_applications"], result.server["available"]) == (1, 7, 19)
    assert "metabase (6)" in live(small, f"{flags} --max-open 19", settings).findings["other_applications"]["message"]


def test_an_ordinary_role_sees_the_other_applications_too(small, hold):
    small.primary.execute("CREATE ROLE plain LOGIN PASSWORD 'secret'")
    hold(3, "metabase")
    assert live(small, user="plain", password="secret").server["other_applications"] == 3


def test_the_fleet_is_counted_from_the_server(small, hold):
    for worker in range(3):
        first, _ = hold(2, f"pool:shop:default:default:w:0{worker}")
    first.execute("BEGIN")
    result = live(small, "--service web=1 --max-open 2")
    [pool] = result.json["fleet"]
    assert (pool["service"], pool["workers"], pool["open"], pool["idle_in_transaction"]) == ("shop", 3, 6, 1)
    assert result.problems == {"fleet_larger": "warning"}
    assert "3 processes, as seen in pg_stat_activity" in live(small).findings["fleet_assumed"]["message"]


def test_a_crowded_busy_server_is_reported(small, hold):
    [blocker, *blocked] = hold(23, "pool:shop:default:default:w:0a")
    blocker.execute("SELECT pg_advisory_lock(1)")
    for connection in blocked:
        connection.pgconn.send_query(b"SELECT pg_advisory_xact_lock(1)")
    wait_until(lambda: small.primary.execute("SELECT count(*) FROM pg_locks WHERE NOT granted") == [(22,)])
    result = live(small, "--instance-class db.r6g.large --max-open 2")
    for connection in (blocker, *blocked):
        connection.close()
    assert result.problems == {"server_near_limit": "warning", "too_many_active": "warning"}
    assert result.server["max_connections"] == 30


def test_the_servers_idle_timeout_is_compared_with_the_pools(small):
    result = live(small, "--max-open 2", options="-c idle_session_timeout=60s")
    assert result.problems == {"idle_timeout": "warning"}
    assert "MAX_IDLE_TIME to 48" in result.findings["idle_timeout"]["remedy"]


def test_a_lost_reader_is_a_warning(small):
    result = live(small, "--max-open 2", {"READER": f"127.0.0.1:{free_port()}"})
    assert (result.code, result.problems) == (0, {"reader_unreachable": "warning"})


def test_it_works_through_pgbouncer(small):
    with pgbouncer(small.primary) as proxy:
        result = live(small, "--service web=100", {"PROXY": True}, port=proxy.port)
    assert (result.code, result.server["proxy"]) == (0, True)


@pytest.mark.parametrize("framework", ["flask"])
def test_it_leaves_nothing_on_a_poolers_backend(small, open_site):
    small.primary.execute("CREATE DATABASE pooled")
    small.primary.execute("ALTER DATABASE pooled SET role = pg_read_all_data")
    look = "SELECT current_user, current_setting('lock_timeout')"
    with pgbouncer(small.primary, pool_size=1) as proxy:
        site = open_site(proxy, "pooled", {"SESSION": {"lock_timeout": "9s"}})
        with site.database.connect_directly() as connection:
            read_server_limits(connection)
        with psycopg.connect(f"{proxy.url}/pooled") as app:
            assert app.execute(look).fetchone() == ("pg_read_all_data", "0")
