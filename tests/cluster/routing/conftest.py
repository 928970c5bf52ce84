"""These tests share one database, emptied each time, since making one takes longer than most of them run."""

import uuid

import pytest

from pool_integrations.testing import LocalCluster
from tests.conftest import SETTINGS
from tests.servers import redis_server
from tests.sites import SCHEMA

EMPTY = "DROP SCHEMA IF EXISTS public, tenant CASCADE; CREATE SCHEMA public;"


@pytest.fixture(scope="package")
def dbname(cluster):
    cluster.create_database(name := f"routing_{uuid.uuid4().hex[:8]}")
    return name


@pytest.fixture
def admin(cluster, dbname):
    def admin(sql, params=None):
        return cluster.primary.execute(sql, params, dbname=dbname)

    admin(EMPTY + SCHEMA)
    return admin


@pytest.fixture
def open_routed(open_site):
    """`open_routed(writer, reader, dbname, MAX_LAG=1, alias=...)`: upper-case keys go into DATABASE_POOL."""

    def open_routed(writer, reader, dbname, **options):
        pool = {"READER": reader.address} | {key: options.pop(key) for key in list(options) if key.isupper()}
        # Equal parameters would share a pool, and so its counters, with an earlier test.
        return open_site(writer, dbname, pool, connect={"application_name": uuid.uuid4().hex}, **options)

    return open_routed


@pytest.fixture
def routed(cluster, dbname, admin, open_routed):
    """Builds a site whose reader has caught up."""

    def routed(**options):
        cluster.wait_for_replay()
        return open_routed(cluster.writer, cluster.reader, dbname, **options)

    return routed


@pytest.fixture(scope="package")
def _two_standbys():
    with LocalCluster(SETTINGS, standbys=2) as cluster:
        cluster.create_database("shop")
        yield cluster


@pytest.fixture
def trio(_two_standbys):
    """A primary and two standbys, with the tables in "shop". A test may stop a standby."""
    cluster = _two_standbys
    cluster.primary.execute(EMPTY + SCHEMA, dbname="shop")
    cluster.wait_for_replay()
    yield cluster
    for node in cluster.standbys:
        node.start()
        node.resume_replay()
    cluster.reader.move(*cluster.standbys)


@pytest.fixture(scope="package")
def redis():
    with redis_server() as server:
        yield server
