import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pool_integrations import pool_stats
from pool_integrations.testing import LocalCluster
from tests.servers import wait_until

from . import ledger


@pytest.fixture(scope="session")
def cluster():
    """In place of the shared one, as these tests stop and promote its nodes. Each leaves it whole."""
    with LocalCluster({"max_connections": 30}) as own:
        yield own


@pytest.fixture(autouse=True)
def _settle(cluster, dbname, open_site):
    yield
    for node in (cluster.primary, *cluster.standbys):
        node.start()
    for endpoint in (cluster.writer, cluster.reader):
        endpoint.resume()
    # A dial may outlast the request that began it. A loan may not.
    wait_until(lambda: not any(stats.in_use for stats in pool_stats() if stats.address.endswith(dbname)))


@pytest.fixture(params=[False, True], ids=["alone", "reader"])
def reader(request):
    return request.param


@pytest.fixture
def ledger_site(make_site, admin):
    """As `make_site`, with the ledger's tables and its ordinary role."""
    admin(ledger.TABLES)
    return lambda **options: make_site(**ledger.LOGIN, **options)


@pytest.fixture
def later():
    """`later(seconds, action)` runs it in another thread, and gives a future."""
    with ThreadPoolExecutor(20) as threads:
        yield lambda seconds, action: threads.submit(lambda: (time.sleep(seconds), action())[1])


@pytest.fixture
def warnings(caplog):
    """The lines that the pools, or SQLAlchemy's pool code, have logged as a warning or worse."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.levelno >= logging.WARNING and record.name.startswith(("pool_integrations", "sqlalchemy"))
    ]


@pytest.fixture
def kill_backends(cluster, dbname):
    sql = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
    return lambda node=None: (node or cluster.primary).execute(sql, [dbname])
