"""SQLAlchemy's dialect compliance suite, on BoundedPool and on the Flask adapter's pool."""

from pool_integrations.testing import LocalCluster

from .environments import Environment
from .outcomes import compare, run_pytest

SERIES = {"sqlalchemy-2.0": "sqlalchemy>=2.0,<2.1", "sqlalchemy-2.1": "sqlalchemy>=2.1,<2.2"}
SET_UP = "CREATE SCHEMA test_schema; CREATE SCHEMA test_schema_2; CREATE EXTENSION hstore; CREATE EXTENSION btree_gist"
ALLOWED = {
    "*AutocommitIsolationTest*.test_autocommit_block*": "counts the calls of rollback() on close; "
    "the Flask adapter's pool rolls back only a transaction that is open"
}


def run(options):
    with LocalCluster(standbys=0) as cluster:
        for name, requirement in SERIES.items():
            environment = Environment(name, requirement, "flask", "greenlet", "pytest")
            print(environment.describe("python", "sqlalchemy", "psycopg"), flush=True)
            stock, _ = _outcomes(environment, cluster, "stock")
            for pool in ("bounded", "flask"):
                ours, log = _outcomes(environment, cluster, pool)
                yield compare(f"{name} {pool}", ours, stock, ALLOWED, log)


def _outcomes(environment, cluster, pool):
    cluster.primary.execute("DROP DATABASE IF EXISTS test WITH (FORCE)")
    cluster.create_database("test")
    cluster.primary.execute(SET_UP, dbname="test")
    url = cluster.primary.url("test").replace("postgresql:", "postgresql+psycopg:")
    arguments = ["test/dialect/test_suite.py", "-p", "sqlalchemy_suite_plugin", "--maxfail=0", "--dburi", url]
    # PYTHONNOUSERSITE is how the suite is told to use the installed SQLAlchemy.
    return run_pytest(environment, pool, arguments, cwd=environment.source("sqlalchemy"), POOL=pool, PYTHONNOUSERSITE=1)
