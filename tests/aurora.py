"""A stand-in for Aurora PostgreSQL on a LocalCluster, made from AWS's documentation. Nothing reaches AWS."""

import json
import socket
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from psycopg import sql

from tests.servers import free_port

SUFFIX = "abc123.eu-west-1.rds.amazonaws.com"

REFUSED = {
    "pg_current_wal_lsn": ("pg_lsn", "55000"),
    "pg_current_wal_insert_lsn": ("pg_lsn", "55000"),
    "pg_current_wal_flush_lsn": ("pg_lsn", "55000"),
    "pg_last_wal_replay_lsn": ("pg_lsn", "0A000"),
    "pg_last_wal_receive_lsn": ("pg_lsn", "0A000"),
    "pg_last_xact_replay_timestamp": ("timestamptz", "0A000"),
}
# A built-in is called by its OID whatever its body says, so it has to give up its name.
REFUSE = """
ALTER FUNCTION pg_catalog.{name}() RENAME TO hidden_{name};
CREATE FUNCTION pg_catalog.{name}() RETURNS {returns} LANGUAGE plpgsql AS $$
BEGIN RAISE 'Function {name}() is currently not supported for Aurora' USING ERRCODE = '{code}'; END $$
"""
# The knobs are in a file, which a standby can read while its replay is paused.
STATUS = """
CREATE FUNCTION pg_catalog.aurora_db_instance_identifier() RETURNS text LANGUAGE sql
AS $$ SELECT current_setting('cluster_name') $$;

CREATE FUNCTION pg_catalog.aurora_replica_status() RETURNS TABLE (
    server_id text, session_id text, durable_lsn bigint, highest_lsn_rcvd bigint, current_read_lsn bigint,
    replica_lag_in_msec float8, last_update_timestamp timestamptz, cpu float8, is_current boolean
) LANGUAGE sql SECURITY DEFINER AS $$
    SELECT name,
           CASE WHEN writer THEN 'MASTER_SESSION_ID' ELSE md5(name)::uuid::text END,
           1000::bigint,
           CASE WHEN NOT writer THEN 1000::bigint END,
           CASE WHEN NOT writer THEN 1000::bigint END,
           CASE WHEN NOT writer THEN (knobs->>'lag')::float8 END,
           CASE WHEN name <> current_setting('cluster_name')
                THEN clock_timestamp() - (knobs->>'sample_age')::float8 * interval '1 second' END,
           0::float8,
           true
    FROM (SELECT pg_read_file({knobs})::json) AS file(knobs),
         json_each_text(knobs->'ports') AS node(name, port),
         LATERAL (SELECT port = CASE WHEN pg_is_in_recovery()
                                THEN substring(current_setting('primary_conninfo') FROM 'port=([0-9]+)')
                                ELSE current_setting('port') END) AS role(writer)
    WHERE NOT (knobs->>'hidden')::boolean
$$
"""


class AuroraStatus:
    """What `aurora_replica_status()` says. At first: 10 ms of lag, in rows sampled half a second ago."""

    def __init__(self, cluster, dbname):
        self._cluster, self._name = cluster, f"aurora-{dbname}.json"
        self._knobs = {"ports": {node.name: node.port for node in (cluster.primary, *cluster.standbys)}}
        self._turn(lag=10, sample_age=0.5, hidden=False)

    def report_lag(self, milliseconds):
        """Every replica's lag, whatever it really is. None reports NULL."""
        self._turn(lag=milliseconds)

    def report_sample_age(self, seconds):
        """The age of the other instances' rows. None reports NULL, as one's own row always does."""
        self._turn(sample_age=seconds)

    def hide_rows(self, hidden):
        self._turn(hidden=hidden)

    def _turn(self, **knobs):
        self._knobs |= knobs
        self.path = self._cluster.write_file(self._name, json.dumps(self._knobs))


def dress_as_aurora(cluster, dbname):
    """Give one database Aurora's functions and take away those it lacks. A node's `name` is its server_id."""
    assert dbname != "postgres", "LocalCluster needs the real WAL functions there. Use another database."
    status = AuroraStatus(cluster, dbname)
    with cluster.primary.connect(dbname) as connection:
        for name, (returns, code) in REFUSED.items():
            connection.execute(REFUSE.format(name=name, returns=returns, code=code))
        connection.execute(sql.SQL(STATUS).format(knobs=str(status.path)))
    cluster.wait_for_replay()
    return status


@contextmanager
def aurora_names(cluster):
    """Resolve an Aurora cluster's names, in this process, to loopback endpoints that share one `port`.

    Gives `writer_host`, `reader_host`, their endpoints `writer` and `reader`, which only the test moves,
    and `instance_hosts` and `instances` (endpoints), both by node.
    """
    nodes = [cluster.primary, *cluster.standbys]
    names = SimpleNamespace(
        port=free_port("127.0.1.1"),
        writer_host=f"shop.cluster-{SUFFIX}",
        reader_host=f"shop.cluster-ro-{SUFFIX}",
        instance_hosts={node: f"{node.name}.{SUFFIX}" for node in nodes},
    )
    addresses = {}
    resolve = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        name = (host.decode() if isinstance(host, bytes) else host or "").lower().rstrip(".")
        if "amazonaws" in name and name not in addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(addresses.get(name, host), *args, **kwargs)

    with ExitStack() as stack:

        def publish(host, node):
            addresses[host] = f"127.0.1.{len(addresses) + 1}"
            endpoint = cluster.endpoint(node, addresses[host], names.port)
            stack.callback(endpoint.close)
            return endpoint

        names.writer = publish(names.writer_host, cluster.primary)
        names.reader = publish(names.reader_host, cluster.primary)
        names.reader.move(*cluster.standbys or nodes)
        names.instances = {node: publish(host, node) for node, host in names.instance_hosts.items()}
        stack.enter_context(mock.patch("socket.getaddrinfo", getaddrinfo))
        yield names
