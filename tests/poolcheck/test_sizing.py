"""The arithmetic and the advice, with no server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pool_integrations.poolcheck.budget import Budget, PoolSpec, ServiceSpec
from pool_integrations.poolcheck.instances import instance
from tests.projects.helpers import REFERENCE, offline

WRITER, READER, INSTANCE, PROXY = (
    f"shop.{kind}abc.eu-west-1.rds.amazonaws.com" for kind in ("cluster-", "cluster-ro-", "", "proxy-")
)


def test_the_reference_case():
    result = offline(REFERENCE, {"MAX_OPEN": 20})
    expected = {"max_connections": 340, "reserved": 25, "available": 315, "needed": 300, "needed_during_deploy": 600}
    assert (expected | {"max_open_ceiling": 21, "max_open_suggested": 20}).items() <= result.server.items()
    assert (result.code, result.json["ok"], result.problems) == (0, True, {"over_limit_during_deploy": "warning"})


@pytest.mark.parametrize(
    ("flags", "code"), [("--max-open 21", 0), ("--max-open 22", 1), ("--strict", 1), ("--strict --surge 1", 0)]
)
def test_the_exit_code_gates_a_deploy(flags, code):
    result = offline(f"{REFERENCE} {flags}", {"MAX_OPEN": 20})
    assert (result.code, result.json["ok"]) == (code, code == 0)


def test_too_large_a_fleet_is_told_what_would_fit():
    finding = offline(f"{REFERENCE} --max-open 22").findings["over_limit"]
    assert "330" in finding["message"] and "315" in finding["message"] and "MAX_OPEN to 20" in finding["remedy"]


@pytest.mark.parametrize("max_open", [1, 10, 500])
def test_three_single_threaded_workers_need_three(max_open):
    server = offline(f"--service web=1x3x1 --max-open {max_open}").server
    assert (server["needed"], server["max_open_suggested"]) == (3, 1)


def test_aliases_and_named_pools_on_one_server_add_up():
    settings = {"MAX_OPEN": 5, "DATABASES": {"default": {"POOLS": {"reports": {"MAX_OPEN": 2}}}}}
    hosts = {"default": {"host": "a.invalid"}, "same": {"host": "a.invalid"}, "far": {"host": "b.invalid"}}

    def needed(flags):
        return [server["needed"] for server in offline(flags, settings, **hosts).json["servers"]]

    assert needed("--service web=2x3") == [6 * (5 + 2 + 5), 6 * 5]
    assert needed("--service web=2x3 --max-open 7") == [6 * (7 + 2 + 7), 6 * 7]


def test_a_service_has_its_own_cap_and_surge_and_a_flag_replaces_its_namesake():
    services = {"web": {"TASKS": 3, "SURGE": 1.25}, "jobs": {"TASKS": 2, "MAX_OPEN": 3}}
    server = offline("", {"SERVICES": services}).server
    assert (server["needed"], server["needed_during_deploy"]) == (30 + 6, 40 + 12)
    assert offline("--service web=1", {"SERVICES": services}).server["needed"] == 10 + 6


def test_a_fleet_that_fits_at_rest_fails_with_the_platforms_workers_and_a_deploy(monkeypatch):
    flags = "--max-connections 103 --reserved 3 --max-open 31 --service web=1"
    assert offline(flags).problems == {}
    monkeypatch.setenv("WEB_CONCURRENCY", "2")
    result = offline(flags)
    assert (result.server["needed_during_deploy"], result.problems) == (124, {"over_limit_during_deploy": "warning"})
    assert "WEB_CONCURRENCY" in result.findings["processes_assumed"]["message"]


def test_with_no_services_it_says_what_it_assumed_and_what_would_fit(monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "3")
    result = offline("--max-connections 100")
    assert (result.server["reserved"], result.server["needed"]) == (15 + 3, 30)
    assert "3 processes, from WEB_CONCURRENCY. 8 would fit" in result.findings["fleet_assumed"]["message"]


def test_losing_the_last_replica_is_a_warning_where_the_endpoint_falls_back():
    flags = "--max-connections 100 --reserved 10 --service web=6 --surge 1"
    assert offline(flags, {"READER": "auto"}, default={"host": WRITER}).problems == {
        "over_limit_without_replica": "warning"
    }
    assert offline(flags, {"READER": INSTANCE}, default={"host": WRITER}).problems == {}


@pytest.mark.parametrize(
    ("name", "real"),
    [
        ("db.t4g.micro", 79),
        ("db.t4g.small", 181),
        ("DB.T4G.Medium ", 405),
        ("t3.large", 844),
        ("db.r5.large", 1600),
        ("db.r6g.xlarge", 3479),
        ("db.x2g.large", 3479),
        ("db.r8g.48xlarge", 5000),
        ("serverless:0.5-1", 189),
        ("db.serverless:4", 823),
        ("serverless:2-16", 3360),
        ("serverless:0.5-16", 2000),
        ("serverless-v2:1-128", 5000),
    ],
)
def test_an_estimate_is_close_to_the_published_limit_and_never_above(name, real):
    assert 0.9 * real <= instance(name).max_connections <= real


def test_an_estimate_is_marked_and_allows_for_the_reserve_of_rds():
    server = offline("--instance-class db.t4g.medium").server
    assert (server["source"], server["reserved"]) == ("an estimate for db.t4g.medium", 15 + 9)


services = st.builds(
    ServiceSpec,
    st.just("web"),
    tasks=st.integers(1, 20),
    processes=st.integers(1, 4),
    threads=st.none() | st.integers(1, 16),
    max_open=st.none() | st.integers(1, 9),
)
named_pools = st.builds(PoolSpec, st.just("db"), st.just("named"), st.just("writer"), st.integers(1, 9), st.booleans())


@given(st.integers(1, 3000), st.lists(services, min_size=1, max_size=3), st.lists(named_pools, max_size=2))
def test_the_ceiling_is_the_last_cap_that_fits(limit, fleet, named):
    budget = Budget(limit, 10, (PoolSpec("db", "default", "writer", 10), *named), tuple(fleet))
    fitting = [cap for cap in range(1, budget.available + 1) if budget.need(cap) <= budget.available]
    assert budget.ceiling() == max(fitting, default=0)
    assert (budget.suggested in fitting) if fitting else budget.suggested == 0


@pytest.mark.parametrize(
    ("host", "settings", "problem"),
    [
        (WRITER, {"READER": "auto"}, None),
        (WRITER, {"MAX_OPEN": 20, "MAX_IDLE": 5}, None),
        (WRITER, {"MAX_OPEN": 20, "MAX_IDLE": 2}, "idle_churn"),
        (WRITER, {"POOLS": {"reports": {"MAX_IDLE": 0}}}, "idle_churn"),
        (WRITER, {"MAX_LIFETIME": 0}, "lifetime_off"),
        ("db.invalid", {"MAX_LIFETIME": 0}, None),
        (PROXY, {}, None),
        (PROXY, {"MAX_IDLE_TIME": 0, "MAX_LIFETIME": 3600}, "idle_timeout"),
        ("db-1.elb.eu-west-1.amazonaws.com", {"MAX_IDLE_TIME": 600}, "idle_timeout"),
        ("db.invalid", {"SESSION": {"idle_session_timeout": "1min"}}, "idle_timeout"),
        ("db.invalid", {"SESSION": {"idle_session_timeout": 0}}, None),
        (READER, {}, "writer_is_reader"),
        (READER, {"READER": WRITER}, "endpoints_swapped"),
        (INSTANCE, {"READER": READER}, "writer_is_instance"),
        (INSTANCE, {}, None),
        (WRITER, {"METRICS": "prometheus"}, "metrics_closed"),
    ],
)
def test_settings_get_a_warning_only_where_they_do_harm(host, settings, problem):
    assert list(offline("", settings, default={"host": host}).problems) == ([problem] if problem else [])


def test_an_alias_may_be_a_replica_on_purpose():
    assert offline(default={"host": WRITER}, replica={"host": READER}).problems == {}


@pytest.mark.parametrize(
    ("flags", "is_above"),
    [("web=1x3", False), ("web=1x4", True), ("web=1x4x2", False), ("worker=1x2", True), ("lambda=1", True)],
)
def test_max_open_is_compared_with_the_usual_range_of_a_task(flags, is_above):
    assert ("max_open_range" in offline(f"--service {flags}").findings) == is_above


def test_lambda_gets_a_small_pool_and_a_proxy(monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "shop")
    assert offline().problems == {}
    result = offline("", {"MAX_OPEN": 10})
    assert result.problems == {"max_open_range": "warning"}
    assert "Lambda" in result.findings["proxy_advised"]["message"]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--service web=100x4 --max-connections 300", "already need 400"),
        ("--service web=60 --surge 4", "steeply"),
        ("--service web=60", None),
        (f"{REFERENCE} --max-open 22", None),
    ],
)
def test_a_proxy_is_advised_only_where_it_is_needed(flags, why):
    advice = offline(flags).findings.get("proxy_advised")
    assert why in advice["message"] if why else advice is None


def test_behind_a_proxy_the_limit_is_the_proxys():
    crowded = offline("--max-connections 100 --service web=500", default={"host": PROXY})
    assert (crowded.code, crowded.problems) == (0, {})
    assert "behind_proxy" in crowded.findings and "proxy_not_needed" not in crowded.findings
    assert "proxy_not_needed" in offline("--service web=2", default={"host": PROXY}).findings
