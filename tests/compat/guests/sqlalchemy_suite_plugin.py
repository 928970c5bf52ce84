"""Gives the engines of SQLAlchemy's suite the pool that POOL names: "stock", "bounded" or "flask"."""

import os

import sqlalchemy
from pool_integrations import BoundedPool, pool_stats
from pool_integrations.config import Options
from pool_integrations.sqlalchemy.engine import take_over

POOL = os.environ["POOL"]
create_stock_engine = sqlalchemy.create_engine


def create_engine(url, **options):
    if POOL == "bounded":
        options.setdefault("poolclass", BoundedPool)
    engine = create_stock_engine(url, **options)
    if POOL == "flask" and "poolclass" not in options:
        take_over("default", engine, options, Options.read(None, project="compat"))
    return engine


sqlalchemy.create_engine = create_engine


def pytest_runtest_teardown():
    global was_pooled
    was_pooled = was_pooled or any(stats.loans for stats in pool_stats())


def pytest_sessionfinish():
    assert was_pooled == (POOL != "stock")


was_pooled = False
