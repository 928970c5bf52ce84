"""Routing on the Aurora stand-in, where there are no WAL positions."""

import time
import uuid

import pytest

from pool_integrations.config import Options
from pool_integrations.errors import ConfigurationError
from tests.aurora import aurora_names, dress_as_aurora
from tests.servers import wait_until

from .probes import adding, browser, counted, names, node_name, on_standby, pause, reads_of, wait_for_reader


@pytest.fixture(scope="module")
def _dressed(cluster):
    cluster.create_database(name := f"aurora_{uuid.uuid4().hex[:8]}")
    return name, dress_as_aurora(cluster, name)


@pytest.fixture
def dbname(_dressed):
    return _dressed[0]


@pytest.fixture(autouse=True)
def status(request):
    if "routed" not in request.fixturenames and "admin" not in request.fixturenames:
        return None
    status = request.getfixturevalue("_dressed")[1]
    status.report_lag(10)
    status.hide_rows(False)
    status.report_sample_age(0.5)
    return status


@pytest.mark.parametrize("framework", ["django"])
def test_a_client_stays_on_the_writer_for_max_lag_and_the_margin(routed, cluster, monkeypatch):
    monkeypatch.setattr("pool_integrations.cluster.replicas.MARGIN", 0.4)
    wait_for_reader(site := routed(MAX_LAG=0.3))
    jar, began = browser(), time.monotonic()
    site.post(adding("mine"), jar=jar)
    wait_for_reader(site, jar=jar)
    assert time.monotonic() - began >= 0.7
    assert site.stats().writer_reads["own_write"] > 0
    assert site.stats("reader").lag == pytest.approx(0.01)


def test_the_requests_start_means_the_writer(routed):
    wait_for_reader(site := routed())
    assert reads_of(site, names, jar={}) == {"request_start": 1}
    assert reads_of(routed(CONSISTENCY="strong"), names) == {"request_start": 1}
    assert reads_of(routed(CONSISTENCY="eventual"), names, jar={}) == {"reader": 1}


@pytest.mark.parametrize(
    ("knob", "value", "reason"),
    [("report_lag", 9000, "lag"), ("report_lag", None, "lag_unknown"), ("hide_rows", True, "lag_unknown")],
)
def test_a_replica_that_reports_too_much_lag_or_none_is_not_used_until_it_mends(routed, status, knob, value, reason):
    getattr(status, knob)(value)
    site = routed()
    assert reads_of(site, names) == {reason: 1}
    assert site.request(path="/health/pool").status == 200
    status.report_lag(10)
    status.hide_rows(False)
    wait_for_reader(site)


@pytest.mark.parametrize("framework", ["django"])
def test_lag_that_appears_later_is_noticed_well_within_max_lag(routed, status):
    wait_for_reader(site := routed(MAX_LAG=60))
    status.report_lag(90_000)
    wait_until(lambda: reads_of(site, names) == {"lag": 1}, timeout=5)


def test_a_stale_sample_counts_as_lag(routed, status, admin):
    """Before 13.9 an instance's own row has a timestamp too."""
    [(stock,)] = admin("SELECT pg_get_functiondef('aurora_replica_status'::regproc)")
    admin(stock.replace("name <> current_setting('cluster_name')", "true"))
    try:
        assert reads_of(routed(), names) == {"reader": 1}
        status.report_sample_age(30)
        assert reads_of(routed(), names) == {"lag": 1}
    finally:
        admin(stock)


def test_a_reader_endpoint_that_lands_on_the_writer_is_normal(routed, cluster):
    cluster.reader.move(cluster.primary)
    site = routed()
    with counted(site) as reads:
        assert site.get(node_name, jar=browser()) == cluster.primary.name
    assert reads == {"reader": 1}
    assert b'"ok"' in site.request(path="/health/pool").body


def test_reads_inside_a_server_side_cursor_leave_it_open(routed, admin):
    admin("INSERT INTO item (name) SELECT generate_series(1, 5)")
    wait_for_reader(site := routed())
    rows = site.get(lambda store: [(name, on_standby(store)) for name in store.iterate_names()], jar=browser())
    assert rows == [(name, True) for name in "12345"]


def test_a_request_keeps_to_one_replica(routed, cluster, admin):
    """The primary plays the replica that is ahead: the lag that both report cannot tell them apart."""
    pause(site := routed(MAX_LAG=60), cluster.standby)
    admin("INSERT INTO item (name) VALUES ('new')")

    def read_on(node, store):
        cluster.reader.move(node)
        site.database.replicas.endpoint.invalidate()
        return store.names()

    with counted(site) as reads:
        seen = site.get(
            lambda store: [read_on(node, store) for node in (cluster.primary, cluster.standby)], jar=browser()
        )
    assert (seen, reads) == ([["new"], ["new"]], {"reader": 1, "other_replica": 1})


def test_auto_reaches_the_clusters_reader_endpoint(cluster, admin, dbname, open_site):
    cluster.wait_for_replay()
    with aurora_names(cluster) as aurora:
        writer = type("Address", (), {"host": aurora.writer_host, "port": aurora.port})
        site = open_site(writer, dbname, {"READER": "auto"})
        try:
            assert site.get(node_name, jar=browser()) == cluster.standby.name
            assert aurora.reader.round_trips > 0
        finally:
            site.database.close()  # While the names still resolve here.


def auto_reader(host):
    return Options.read({"READER": "auto"}, project="shop").database("default", host=host).reader["host"]


@pytest.mark.parametrize(
    "suffix",
    [
        "eu-west-1.rds.amazonaws.com",
        "eu-west-1.rds.amazonaws.com.",
        "rds.cn-north-1.amazonaws.com.cn",
        "cn-north-1.rds.amazonaws.com.cn",
        "us-gov-west-1.rds.amazonaws.com",
        "rds.us-gov-west-1.amazonaws.com",
        "rds.us-iso-east-1.c2s.ic.gov",
        "rds.us-isob-east-1.sc2s.sgov.gov",
        "us-east-1.rds-fips.amazonaws.com",
        *(f"eusc-de-east-1.rds.amazonaws.{end}" for end in ("eu", "au", "uk")),
    ],
)
def test_auto_derives_the_reader_from_each_form_of_cluster_name(suffix):
    assert auto_reader(f"My-cluster-1.cluster-abc123.{suffix}") == f"my-cluster-1.cluster-ro-abc123.{suffix}"


@pytest.mark.parametrize(
    "host",
    [
        *(
            f"shop.{kind}abc123.eu-west-1.rds.amazonaws.com"
            for kind in ("", "cluster-ro-", "cluster-custom-", "shardgrp-", "proxy-", "endpoint.proxy-")
        ),
        "shop.global-abc123.global.rds.amazonaws.com",
        "db.example.test",
        None,
    ],
)
def test_auto_refuses_any_other_name_and_says_what_to_set(host):
    with pytest.raises(ConfigurationError, match="set READER to"):
        auto_reader(host)
