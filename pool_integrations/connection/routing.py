"""Which plain reads must stay on the writer, and why. It does no I/O."""

import math

from ..cluster.replicas import ReplicaSet
from ..context.unit import Caller
from ..pool.stats import HoldReason
from ..sql.effects import Effect
from .execution import Execution, StatementOrigin
from .leases import LeaseSet


def writer_reason(leases: LeaseSet, replicas: ReplicaSet, execution: Execution) -> str | None:
    database, transaction, cursor = leases.database, leases.transaction, execution.cursor
    bound, options, writer = leases.bound, database.options, database.writer
    always_pins = options.lease == "request" or not (writer.defaults.can_reset or options.proxy)
    if always_pins or (bound is not None and bound.is_pinned):
        return "pinned"
    if bound is not None and bound.hold_reason is HoldReason.TRANSACTION:
        return "transaction"
    if not (transaction.autocommit or transaction.can_defer_begin(cursor.origin, writer.latest)):
        return "transaction"
    if not execution.statement.words.isdisjoint(database.writer_tables):
        return "writer_table"
    if reason := unit_reason(leases, replicas, execution.caller):
        return reason
    if cursor.origin is not StatementOrigin.ORM or execution.is_many:
        return "raw_sql"
    if any(lease.endpoint is writer for lease in leases.leases):
        return "used_writer"
    return "server_cursor" if cursor.is_named and options.proxy else None


def unit_reason(leases: LeaseSet, replicas: ReplicaSet, caller: Caller) -> str | None:
    unit, scope = caller.unit, caller.scope
    if scope.role == "writer":
        return "use_writer"
    if replicas.is_off or (scope.role is None and not unit.may_use_reader):
        return "method" if unit.is_request and not replicas.is_off else "background"
    if leases.retained(unit):
        return "pinned"
    if caller.state.writer_at > (scope.since if unit.is_background else -math.inf):
        return "used_writer"
    return None


def effect_reason(effect: Effect | None, autocommit: bool) -> str | None:
    if effect is None or effect is Effect.NONE or (effect is Effect.TRANSACTION and autocommit):
        return None
    return "transaction" if effect <= Effect.WRITE else "pinned"
