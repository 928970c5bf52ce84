"""The one place that decides what travels with a statement, and sends it."""

from ..pg.connection import IDLE
from ..pg.pipeline import Batch
from ..upstream import psycopg as upstream
from .execution import Execution
from .lease import Lease

Commands = tuple[bytes, ...]


def build(lease: Lease, execution: Execution, *, read_only: bool = False, probe: Commands = ()) -> Batch:
    """`read_only` runs it in a transaction of its own, which cannot write. The connection adds its pending reset."""
    connection = lease.connection
    status = connection.pgconn.transaction_status
    before: Commands = ()
    after: Commands = ()
    if read_only and lease.database.options.proxy:  # SET would pin it.
        before, after = (b"BEGIN READ ONLY", *probe), (b"COMMIT",)
    elif read_only:  # It lasts for the statement's implicit transaction.
        before = (b"SET transaction_read_only = on", *probe)
    elif status == IDLE and not connection.driver.autocommit and lease.endpoint.role == "writer":
        before = (upstream.begin_command(connection.driver),)
    return Batch(connection, execution.query, execution.statement.shape, before, after)


def send(lease: Lease, execution: Execution, batch: Batch) -> None:
    connection, cursor, has_failed = lease.connection, execution.cursor, True
    try:
        if execution.is_many:  # psycopg's own pipeline takes the reset and BEGIN along.
            cursor.bind(connection.driver, None).executemany(execution.query, execution.params, **execution.options)
        else:
            real = cursor.bind(connection.driver, None if lease.uses_driver else batch)
            real.execute(execution.query, execution.params, **execution.options)
        has_failed = False
        lease.add_cursor(cursor) if cursor.is_named else cursor.detach()
    except BaseException:
        if cursor.is_named:
            cursor.detach()
        raise
    finally:
        connection.finish_queued_reset(has_failed=has_failed)
        if connection.may_listen or lease.is_pinned:
            connection.pass_on_notifications()
