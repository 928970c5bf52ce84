"""The three exporters."""

import bisect
import json
import re
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from pool_integrations import metrics
from pool_integrations.config import Options
from pool_integrations.errors import ConfigurationError
from pool_integrations.metrics import cloudwatch, prometheus
from pool_integrations.metrics.definitions import METRICS, wait_times
from pool_integrations.pool.stats import WAIT_BUCKETS, Counters
from tests.projects import run
from tests.projects.helpers import pool

MANUAL = Path(__file__).parents[2] / "docs/health-and-metrics.md"


def waited(waits):
    counters = Counters(wait_count=len(waits), wait_duration=sum(waits))
    for wait in waits:
        counters.wait_buckets[bisect.bisect_left(WAIT_BUCKETS, wait)] += 1
    return counters


def busy_pool(waits=(0.002, 0.3, 40), **more):
    return pool(**vars(waited(waits)) | {"pins": {"set": 2}, "writer_reads": {"lag": 5}, "lag": 0.25} | more)


def assert_is_emf(line):
    """The rules of AWS's specification. Gives the event."""
    event = json.loads(line, parse_constant=pytest.fail)
    assert len(line.encode()) < 4096, "a longer write to a pipe may be torn"
    assert type(event["_aws"]["Timestamp"]) is int and abs(event["_aws"]["Timestamp"] / 1000 - time.time()) < 600
    [directive] = event["_aws"]["CloudWatchMetrics"]
    assert re.fullmatch(r"[ -~]{1,255}", directive["Namespace"]) and 1 <= len(directive["Metrics"]) <= 100
    [dimensions] = directive["Dimensions"]
    assert len(dimensions) <= 30
    for key in dimensions:
        assert re.fullmatch(r"[ -~]{1,1024}", event[key]) and event[key].strip()
    for metric in directive["Metrics"]:
        values = value if isinstance(value := event[metric["Name"]], list) else [value]
        assert 1 <= len(values) <= 100 and all(type(value) in (int, float) for value in values)
        assert metric["Unit"] in ("Count", "Seconds") and metric["Name"] not in dimensions
    return event


@given(st.lists(st.floats(0.0001, 120), max_size=30))
def test_single_waits_are_rebuilt_with_the_same_buckets_and_sum(waits):
    rebuilt = waited([length for length, count in wait_times(waited(waits)) for _ in range(count)])
    assert rebuilt.wait_buckets == waited(waits).wait_buckets
    assert rebuilt.wait_duration == pytest.approx(sum(waits), rel=1e-3)


def test_prometheus_reads_what_is_written_whatever_the_names():
    name = 'a"b\\c\nd'
    families = text_string_to_metric_families(prometheus.render([busy_pool(name=name, service="shop")]).decode())
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["pool"] for sample in samples} == {name}
    values = {(one.name, one.labels.get("reason") or one.labels.get("le")): one.value for one in samples}
    assert {
        ("db_pool_open", None): 3,
        ("db_pool_lag_seconds", None): 0.25,
        ("db_pool_wait_count_total", None): 3,
        ("db_pool_pins_total", "set"): 2,
        ("db_pool_writer_reads_total", "lag"): 5,
        ("db_pool_failovers_total", None): 0,
        ("db_pool_wait_time_seconds_bucket", "0.5"): 2,
        ("db_pool_wait_time_seconds_bucket", "+Inf"): 3,
    }.items() <= values.items()


@given(st.text(max_size=2000), st.lists(st.floats(0.0001, 120), max_size=12), st.sampled_from([1, 9, 500]))
def test_every_event_keeps_the_rules_of_emf(name, waits, times):
    stats = busy_pool(waits * times, name=name)
    main, *by_reason = (assert_is_emf(json.dumps(event)) for event in cloudwatch.events(name, stats, stats))
    assert main["WaitCount"] == len(waits) * times
    assert [(event["Reason"], event.get("Pins"), event.get("WriterReads")) for event in by_reason] == [
        ("set", 2, None),
        ("lag", None, 5),
    ]


@pytest.mark.parametrize("framework", ["django", "flask"])
def test_on_lambda_each_request_ends_with_its_own_counts(project, framework):
    site = project(framework, METRICS="cloudwatch", env={"AWS_LAMBDA_FUNCTION_NAME": "shop"}).serve()
    loans = []
    for _ in range(3):
        site.http.get("/sleep").raise_for_status()
        loans = [assert_is_emf(line)["Loans"] for line in site.server.output().splitlines() if "_aws" in line]
    assert loans[0] >= 1 and loans[-2:] == [1, 1]


QUERY = """
import time, django_app
from django.db import connection
from pool_integrations.metrics import cloudwatch
def query():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
"""


def test_emf_comes_on_a_timer_and_at_exit_but_not_from_a_command_that_prints_its_result(project):
    assert cloudwatch.INTERVAL == 15
    env = project("django", METRICS="cloudwatch").env
    program = f"{QUERY}query(); cloudwatch._emitter.due = 0; time.sleep(1); query(); query()"
    first, last = map(assert_is_emf, run("-c", program, env=env).stdout.splitlines())
    assert (first["Service"], first["Connects"], last["Connects"], last["Loans"]) == ("shop", 1, 0, 2)
    for done in (run("-c", program, "dumpdata", env=env), run("-c", f"{QUERY}query()", env=env)):
        assert (done.returncode, done.stdout) == (0, "")


OTEL = f"""{QUERY}
from concurrent.futures import ThreadPoolExecutor
from opentelemetry.metrics import set_meter_provider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
list(ThreadPoolExecutor(2).map(lambda _: connection.cursor().execute("SELECT pg_sleep(0.3)"), range(2)))
time.sleep(1)
print(reader.get_metrics_data().to_json())
"""


def test_opentelemetry_gets_the_conventional_names(project):
    done = run("-c", OTEL, env=project("django", METRICS="otel", MAX_OPEN=1).env)
    assert done.stdout, done.stderr
    [scope] = json.loads(done.stdout)["resource_metrics"][0]["scope_metrics"]
    metrics = {one["name"].removeprefix("db.client.connection."): one for one in scope["metrics"]}
    points = {name: metric["data"]["data_points"] for name, metric in metrics.items()}
    states = {point["attributes"]["db.client.connection.state"]: point["value"] for point in points["count"]}
    assert (states, metrics["count"]["unit"]) == ({"idle": 1, "used": 0}, "{connection}")
    assert [points[name][0]["value"] for name in ("max", "idle.max", "pending_requests", "timeouts")] == [1, 1, 0, 0]
    assert points["wait_time"][0]["count"] == points["wait_count"][0]["value"] >= 1
    assert points["create_time"][0]["attributes"] == {"db.client.connection.pool.name": "default/default/writer"}


def test_a_missing_extra_stops_start_up(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ConfigurationError, match=r"pool-integrations\[prometheus\]"):
        metrics.start(Options.read({"METRICS": "prometheus"}, project="shop"))


def test_the_manual_lists_every_metric_and_its_alarms_use_real_ones():
    manual, stats = MANUAL.read_text(), busy_pool()
    assert [metric.name for metric in METRICS if f"`{metric.name}`" not in manual] == []
    exported = set(re.findall(r"db_pool_\w+", prometheus.render([stats]).decode()))
    assert {"db_pool_wait_count_total"} < set(re.findall(r"db_pool_\w+", manual)) <= exported
    emitted = next(cloudwatch.events("shop", stats, stats)).keys()
    assert {"WaitCount", "WaitDuration"} <= set(re.findall(r"--metric-name (\w+)", manual)) <= emitted
