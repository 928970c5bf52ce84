import pytest

from . import SCHEMA, build


@pytest.fixture(params=["django", "flask"])
def framework(request):
    """To run on one alone: `@pytest.mark.parametrize("framework", ["django"])`."""
    return request.param


@pytest.fixture
def open_site(framework):
    """`open_site(endpoint, dbname, pool, **options)`, for any server. The tables are the caller's to make."""
    sites = []

    def open_site(endpoint, dbname, pool, **options):
        sites.append(build(framework, endpoint.host, endpoint.port, dbname, pool, **options))
        return sites[-1]

    yield open_site
    for site in sites:
        site.close()


@pytest.fixture
def admin(cluster, dbname):
    """`admin(sql)` runs on the primary, in the test's database, which has the tables."""

    def admin(sql, params=None):
        return cluster.primary.execute(sql, params, dbname=dbname)

    admin(SCHEMA)
    return admin


@pytest.fixture
def make_site(cluster, dbname, admin, open_site):
    """`make_site(MAX_OPEN=1, reader=True, user=...)`: upper-case keys go into DATABASE_POOL."""

    def make_site(reader=False, **options):
        pool = {key: options.pop(key) for key in list(options) if key.isupper()}
        if reader:
            cluster.wait_for_replay()
            pool["READER"] = cluster.reader.address
        return open_site(cluster.writer, dbname, pool, **options)

    return make_site


@pytest.fixture
def backends(cluster, dbname):
    """The pids of the pools' sessions, as the server lists them."""

    def backends(node=None):
        sql = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND application_name LIKE 'pool:%%'"
        return {pid for (pid,) in (node or cluster.primary).execute(sql, [dbname])}

    return backends
