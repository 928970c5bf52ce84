"""On the Aurora stand-in, a new writer is reached by its instance endpoint before the cluster's name moves."""

import time
from types import SimpleNamespace

import pytest

from pool_integrations import PoolTimeout
from pool_integrations.cluster import aurora
from tests.aurora import aurora_names, dress_as_aurora
from tests.servers import wait_until

from . import ledger
from .outages import crash, demotion, replaced_primary


def port(store):
    return store.read("inet_server_port()")


@pytest.fixture
def status(cluster, dbname, admin):
    admin(ledger.TABLES)
    return dress_as_aurora(cluster, dbname)


@pytest.fixture
def names(cluster, status):
    with aurora_names(cluster) as names:
        yield names


@pytest.fixture
def aurora_site(open_site, names, dbname):
    address = SimpleNamespace(host=names.writer_host, port=names.port)
    return lambda **pool: open_site(address, dbname, pool, **ledger.LOGIN)


@pytest.mark.parametrize("outage", [demotion, crash])
def test_writes_resume_though_the_name_never_moves(aurora_site, names, cluster, dbname, reader, outage):
    site = aurora_site(MAX_OPEN=3, TIMEOUT=20, READER="auto" if reader else None)
    with ledger.Load(site) as load, outage(cluster, 0):
        load.wait_for_everyone()
    assert all(failure.kind == "write" and not failure.is_timeout for failure in load.failures), load.failures
    assert len(load.failures) <= 3
    ledger.audit(cluster.primary, dbname, load.acknowledged)
    assert 1 <= names.instances[cluster.primary].peak_connections <= 3
    assert site.stats().failovers == 1


def test_the_new_writer_is_found_while_the_old_one_is_silent(aurora_site, names, cluster):
    site = aurora_site(TIMEOUT=4.5)
    site.post(port)
    names.writer.stall()
    names.instances[cluster.primary].stall()
    with replaced_primary(cluster, 0):
        assert site.post(port) == cluster.primary.port


def test_a_process_that_starts_on_the_stale_name_finds_the_writer(aurora_site, names, cluster):
    names.writer.move(cluster.standby)
    assert aurora_site().post(port) == cluster.primary.port


def test_an_instance_that_does_not_confirm_its_role_is_not_used(aurora_site, names, cluster, status):
    site = aurora_site(TIMEOUT=0.7)
    site.post(port)
    status.hide_rows(True)
    names.writer.move(cluster.standby)
    names.writer.cut()
    assert isinstance(site.request(port, "POST").error, PoolTimeout)
    assert names.instances[cluster.primary].peak_connections == 1
    names.writer.move(cluster.primary)
    wait_until(lambda: site.request(port, "POST").value == cluster.primary.port)


def test_a_role_that_may_not_read_the_topology_waits_for_the_name(aurora_site, names, cluster, admin, later):
    admin("REVOKE EXECUTE ON FUNCTION aurora_replica_status FROM public")
    cluster.wait_for_replay()
    site = aurora_site()
    site.post(port)
    names.writer.move(cluster.standby)
    names.writer.cut()
    later(0.3, lambda: names.writer.move(cluster.primary))
    assert site.post(port) == cluster.primary.port
    assert not any(endpoint.peak_connections for endpoint in names.instances.values())


def test_new_connections_go_back_to_the_clusters_name(aurora_site, names, cluster, monkeypatch):
    monkeypatch.setattr(aurora, "TRUST_INSTANCE_FOR", 0.5)
    names.writer.move(cluster.standby)
    site = aurora_site()
    site.post(port)
    names.writer.move(cluster.primary)
    time.sleep(0.5)
    names.instances[cluster.primary].cut()
    names.instances[cluster.primary].reset_peak()
    assert site.post(port) == cluster.primary.port
    assert names.instances[cluster.primary].peak_connections == 0
