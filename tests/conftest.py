import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from pool_integrations.testing import LocalCluster

# No test may find real credentials or ask a metadata service for some. Servers under test inherit this.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)

settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

SETTINGS = {"max_connections": "200"}


@pytest.fixture(scope="session")
def cluster():
    """Shared by the tests of one process. To stop, promote or reconfigure a node, use `own_cluster`."""
    with LocalCluster(SETTINGS) as shared:
        yield shared


@pytest.fixture
def own_cluster():
    with LocalCluster(SETTINGS) as fresh:
        yield fresh


@pytest.fixture(autouse=True)
def _restore_cluster(request):
    shared = request.getfixturevalue("cluster") if "cluster" in request.fixturenames else None
    yield
    if shared:
        shared.standby.resume_replay()
        for endpoint, home in ((shared.writer, shared.primary), (shared.reader, shared.standby)):
            endpoint.lose_reply(None)
            endpoint.delay(0)
            endpoint.resume()
            endpoint.move(home)
            endpoint.reset_peak()


@pytest.fixture
def dbname(cluster):
    """An empty database on `cluster`, already on the standby."""
    name = f"db_{uuid.uuid4().hex[:12]}"
    cluster.create_database(name)
    yield name
    cluster.primary.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
