"""Sessions that an engine's own listener has made LISTEN, which no pin shows."""

import contextlib
import select

import pytest
import sqlalchemy as sa

from pool_integrations.pool import bounded
from pool_integrations.testing import LocalCluster
from tests.sites import SCHEMA
from tests.sites.flask_site import db

pytestmark = pytest.mark.parametrize("framework", ["flask"])


def listen(connection, *_):
    connection.execute("LISTEN news")
    connection.commit()


@pytest.mark.parametrize("statement", ["SELECT 1", "SELECT 1 / 0"])
@pytest.mark.parametrize("isolation", ["AUTOCOMMIT", "READ COMMITTED"])
@pytest.mark.parametrize("hook", ["connect", "checkout"])
def test_a_notification_that_comes_with_a_reply_is_passed_on(make_site, admin, statement, isolation, hook):
    site = make_site()
    sa.event.listen(site.engine, hook, listen)
    with site.background(), db.engine.connect().execution_options(isolation_level=isolation) as connection:
        connection.exec_driver_sql("SELECT 1")
        connection.commit()
        admin("NOTIFY news, 'extra'")
        driver = site.pool().slots()[0].driver
        received = []
        driver.add_notify_handler(received.append)  # Before psycopg 3.2.4, notifies() keeps no backlog.
        assert select.select([driver], [], [], 10)[0]
        with contextlib.suppress(sa.exc.DataError):
            connection.exec_driver_sql(statement)
        assert [each.payload for each in received] == ["extra"]


@pytest.mark.parametrize("listens", [True, False])
def test_a_goodbye_over_tls_is_seen_behind_a_notification(open_site, monkeypatch, listens):
    monkeypatch.setattr(bounded, "PING_AFTER", 60)
    with LocalCluster(tls=True, standbys=0) as cluster:
        cluster.primary.execute(SCHEMA)
        site = open_site(cluster.primary, "postgres", {}, connect={"sslmode": "require"})
        if listens:
            sa.event.listen(site.engine, "connect", listen)
        site.post(lambda store: store.add("first"))
        [slot] = site.pool().slots()
        cluster.primary.execute("NOTIFY news")
        assert bool(select.select([slot.driver], [], [], 10 * listens)[0]) == listens
        cluster.primary.execute("SELECT pg_terminate_backend(%s, 5000)", [slot.driver.pgconn.backend_pid])
        assert site.post(lambda store: (store.add("second"), store.names())[1]) == ["first", "second"]
