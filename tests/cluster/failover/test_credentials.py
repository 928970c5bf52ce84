"""CREDENTIALS: a login is fetched for each new connection."""

import datetime
import uuid
from unittest import mock

import boto3
import pytest
from psycopg import sql

from pool_integrations import PoolTimeout
from pool_integrations.testing import LocalCluster
from tests.aurora import aurora_names
from tests.servers import wait_until
from tests.sites import SCHEMA

from .ledger import LOGIN, ROLE, Load, audit


def whoami(store):
    return store.read("current_user::text")


def set_password(cluster, role, password):
    cluster.primary.execute(sql.SQL("ALTER ROLE {} PASSWORD {}").format(sql.Identifier(role), password))
    cluster.wait_for_replay()


@pytest.fixture
def secret(cluster, ledger_site):
    """A login as a secrets store keeps it, for a new role with the ledger's rights."""
    user = f"app_{uuid.uuid4().hex[:8]}"
    cluster.primary.execute(f"CREATE ROLE {user} LOGIN PASSWORD 'first-secret' IN ROLE {ROLE}")
    return {"username": user, "password": "first-secret"}


@pytest.mark.parametrize("rotated", ["password", "user"])
def test_rotation_under_load_fails_no_request(make_site, cluster, dbname, secret, reader, rotated, caplog):
    site = make_site(reader=reader, user="unused", CREDENTIALS=lambda: dict(secret), MAX_OPEN=3, MAX_LIFETIME=0.2)
    with Load(site) as load:
        if rotated == "password":
            set_password(cluster, secret["username"], "second-secret")
            wait_until(lambda: site.stats().connect_failures >= 2)  # The store lags behind the server.
            secret["password"] = "second-secret"
        else:
            old = secret["username"]
            secret.update(username=ROLE, password=LOGIN["password"])
            cluster.primary.execute(f"ALTER ROLE {old} NOLOGIN")
        connects = site.stats().connects
        wait_until(lambda: site.stats().connects > connects + 3)
        load.wait_for_everyone()
    assert load.failures == []
    wait_until(lambda: site.get(whoami) == site.post(whoami) == secret["username"])
    audit(cluster.primary, dbname, load.acknowledged)
    assert "-secret" not in caplog.text


def test_a_store_that_fails_for_a_moment_is_asked_again_and_never_quoted(make_site, cluster, secret, caplog):
    failures = []

    def fetch():
        if failures:
            raise failures.pop()
        return secret["username"], secret["password"]

    site = make_site(CREDENTIALS=fetch)
    site.get(whoami)
    failures += [RuntimeError("first-secret")] * 2
    cluster.writer.cut()
    assert site.get(whoami) == secret["username"]
    assert "RuntimeError" in caplog.text and "first-secret" not in caplog.text + repr(site.stats())


def test_a_login_that_never_worked_is_refused_at_once(make_site, secret):
    site = make_site(CREDENTIALS=lambda: (secret["username"], "wrong"))
    error = site.request(whoami).error
    assert "authentication failed" in str(error) and not isinstance(error, PoolTimeout)


def test_an_answer_of_the_wrong_shape_names_the_right_one(make_site):
    error = make_site(CREDENTIALS=lambda: "only-a-password").request(whoami).error
    assert "return (user, password)" in str(error) and "only-a-password" not in str(error)


@pytest.fixture(scope="module")
def tls_cluster():
    with LocalCluster(tls=True) as cluster:
        cluster.primary.execute(SCHEMA + "CREATE ROLE writing LOGIN SUPERUSER; CREATE ROLE reading LOGIN SUPERUSER")
        yield cluster


def test_iam_signs_a_new_token_for_each_host_and_connection(open_site, tls_cluster):
    """PostgreSQL stands in for IAM: each role's password is the token for one host at one moment."""
    rds = boto3.session.Session().client("rds", region_name="eu-west-1")

    def login(store):
        return store.read("(SELECT current_user || ' ' || ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid())")

    with aurora_names(tls_cluster) as names, mock.patch("botocore.auth.get_current_datetime") as clock:
        pool = {"CREDENTIALS": "iam", "READER": f"postgresql://reading@{names.reader_host}", "TIMEOUT": 5}
        site = open_site(mock.Mock(host=names.writer_host, port=names.port), "postgres", pool, user="writing")
        for minute in (0, 16):
            clock.return_value = datetime.datetime(2027, 1, 1, 12, minute)
            for role, host in (("writing", names.writer_host), ("reading", names.reader_host)):
                set_password(tls_cluster, role, rds.generate_db_auth_token(host, names.port, role))
            names.writer.cut()
            names.reader.cut()
            assert site.post(login) == "writing true"
            wait_until(lambda: site.get(login) == "reading true")
        assert site.stats().connects == 2


def test_iam_never_sends_a_token_without_tls(make_site, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    error = make_site(CREDENTIALS="iam", connect={"sslmode": "prefer"}).request(whoami).error
    assert "SSL was required" in str(error) and "X-Amz" not in str(error)
    with pytest.raises(Exception, match="needs TLS"):
        make_site(CREDENTIALS="iam", connect={"sslmode": "disable"})
