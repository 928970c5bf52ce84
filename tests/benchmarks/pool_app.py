"""The bare pools, with no framework: each as a pair of functions, to borrow and to give back."""

from sqlalchemy import create_engine

from tests.benchmarks.contenders import CONNECTIONS, queue_pool_settings, sqlalchemy_url

# The same for all, so that only the pools differ.
DRIVER = {"autocommit": True, "prepare_threshold": None}


def build(contender, url, options):
    if contender.kind == "psycopg-pool":
        from psycopg_pool import ConnectionPool

        check = ConnectionPool.check_connection if contender.checked else None
        pool = ConnectionPool(url, min_size=CONNECTIONS, kwargs=DRIVER, check=check, open=True)
        return pool.getconn, pool.putconn
    if contender.is_ours:
        from pool_integrations import BoundedPool

        settings = {"poolclass": BoundedPool, "max_open": CONNECTIONS}
    else:
        settings = queue_pool_settings(contender)
    engine = create_engine(sqlalchemy_url(url), connect_args=DRIVER, isolation_level="AUTOCOMMIT", **settings)
    return engine.raw_connection, lambda connection: connection.close()
