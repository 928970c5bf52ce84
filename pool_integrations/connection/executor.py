"""Runs one statement: on the reader if it may, else on the writer, and again only if it provably did nothing."""

import enum
import sys
import time
from collections.abc import Sequence

import psycopg

from ..cluster.replicas import ReplicaSet
from ..config import DEFAULT
from ..pg.connection import FAILED_TRANSACTION, IDLE, ResetFailed
from ..pg.pipeline import Shape
from ..pool.slot import Slot
from ..pool.stats import tally
from ..sql.effects import Effect
from ..upstream import psycopg as upstream
from . import batch, routing
from .execution import Execution
from .lease import Lease
from .leases import LeaseSet

READ_ONLY_REFUSAL = "25006"
MAX_RERUNS = 2
"""Of a cut-off read, which may be the very thing that kills its backend."""
_UNDEFINED = ("42883", "42P01")
_RECOVERY_CONFLICTS = ("40001", "40P01", "57P04")


def execute(leases: LeaseSet, execution: Execution) -> None:
    database, statement, reason = leases.database, execution.statement, None
    with leases.lock:
        if leases.leases or leases.is_closed:
            leases.refresh()
        try:
            if (replicas := database.replicas) is not None and statement.is_read:
                reason = routing.writer_reason(leases, replicas, execution) or _on_reader(leases, replicas, execution)
                if reason is None:
                    return
                leases.release_unused()
            try:
                _WriterRun(leases, execution, reason).run()
            finally:
                if replicas is not None:
                    relations = database.writer.catalog.relations(statement.names) if reason == "writer_table" else None
                    if relations is None or not relations <= database.writer_tables:
                        execution.caller.state.writer_at = time.monotonic()
        finally:
            leases.release_unused()


def _effect(lease: Lease, execution: Execution, may_ask: bool) -> Effect | None:
    catalog, names = lease.endpoint.catalog, execution.statement.names
    effect = catalog.known_effect(names, execution.query, execution.caller.started_at)
    return catalog.look_up(names, execution.query, lease.connection) if effect is None and may_ask else effect


def _on_reader(leases: LeaseSet, replicas: ReplicaSet, execution: Execution) -> str | None:
    """None if the reader ran it, else why not."""
    caller, endpoint, autocommit = execution.caller, replicas.endpoint, leases.transaction.autocommit
    known = endpoint.catalog.known_effect(execution.statement.names, execution.query, caller.started_at)
    if reason := routing.effect_reason(known, autocommit):
        return reason
    token = replicas.token_for(caller)
    if reason := routing.unit_reason(leases, replicas, caller):  # CLIENT_KEY may have used the writer.
        return reason
    lease = leases.on_pool(endpoint, caller)
    with lease.in_use:
        is_new = lease.slot is None
        if (
            (reason := replicas.acquire(lease, lease.pool, caller, token))
            or (slot := lease.slot) is None
            or slot.connection is None
        ):
            return reason
        slot.site, began = slot.site or sys._getframe(1), time.monotonic()
        try:
            if is_new and not leases.check_out(lease, slot.connection):
                return "reader_error"
            reason = routing.effect_reason(known or _effect(lease, execution, True), autocommit)
            if reason := reason or _read(lease, replicas, execution, autocommit):
                return reason
        except psycopg.errors.QueryCanceled:
            raise
        except psycopg.Error as error:
            # A recovery conflict ends one session, and says nothing of the server.
            if _is_lost(slot) and error.sqlstate not in _RECOVERY_CONFLICTS and not isinstance(error, ResetFailed):
                endpoint.lost(lease.pool, slot, error)
            elif error.sqlstate in _UNDEFINED:
                endpoint.catalog.forget_names(execution.statement.names)
            elif error.sqlstate == READ_ONLY_REFUSAL:
                execution.turned_out_to_write()
            caller.started_at += time.monotonic() - began  # Running is not waiting.
            return "reader_error"
        caller.state.read_at = time.monotonic()
        lease.pool.counters.reads += 1
        return None


def _read(lease: Lease, replicas: ReplicaSet, execution: Execution, autocommit: bool) -> str | None:
    connection, cursor, is_proxied = lease.connection, execution.cursor, lease.database.options.proxy
    info, began, withhold = connection.info, time.monotonic(), cursor.withhold
    if cursor.is_named and not info.in_recovery:
        return "server_cursor"
    # Only a standby refuses a hidden write by itself, and Aurora's may forward it.
    needs_guard = not cursor.is_named and (is_proxied or info.is_aurora or not info.in_recovery)
    # Behind a proxy, only inside one transaction do a probe and a read surely reach the same replica.
    probe = (replicas.freshness.question(info.is_aurora, with_lineage=True),) if is_proxied else ()
    was_idle = connection.status == IDLE  # A checkout listener may have begun a transaction.
    sent = batch.build(lease, execution, read_only=needs_guard, probe=probe)
    # WITH HOLD needs no transaction, which a nested read's failure or a recovery conflict would end.
    cursor.withhold = cursor.is_named
    upstream.set_autocommit(connection.driver, autocommit or cursor.is_named)
    try:
        batch.send(lease, execution, sent)
    except BaseException:
        cursor.withhold = withhold
        raise
    finally:
        upstream.set_autocommit(connection.driver, True)  # For a named cursor that shares the connection.
    if (needs_guard and sent.was_skipped) or (was_idle and connection.status != IDLE):
        return "transaction"  # That of a custom cursor.
    if is_proxied and sent.result_before is not None:
        [row] = connection.rows_of(sent.result_before)
        return replicas.check_afterwards(execution.caller, info, lease.pool, row, began)
    execution.caller.state.replica = info.start_time
    return None


def _is_lost(slot: Slot) -> bool:
    return slot.is_unresponsive or slot.driver is None or slot.driver.closed


class _Next(enum.Enum):
    DONE = enum.auto()
    SAME_CONNECTION = enum.auto()
    NEW_CONNECTION = enum.auto()


class _WriterRun:
    """One statement's attempts on the writer."""

    __slots__ = ("_cuts", "_execution", "_is_fresh", "_is_guarded", "_leases", "_may_have_written", "_reason")

    def __init__(self, leases: LeaseSet, execution: Execution, reason: str | None) -> None:
        self._leases, self._execution, self._reason = leases, execution, reason
        self._cuts: list[psycopg.Error] = []

    def run(self) -> None:
        leases, execution = self._leases, self._execution
        caller, then = execution.caller, _Next.NEW_CONNECTION
        while then is not _Next.DONE:
            lease = leases.on_writer(caller)
            with lease.in_use:
                # Nothing that the caller relies on would be lost with this connection.
                self._is_fresh = lease.slot is None or not (
                    lease.is_pinned or lease.has_cursors or lease.status != IDLE
                )
                if lease.slot is None:
                    leases.acquire(lease, caller, self._wrote_last if execution.statement.reads_sequence else None)
                    self._is_fresh = lease.connection.pgconn.transaction_status == IDLE
                elif caller.scope.pool != DEFAULT and lease.endpoint.pool(caller.scope.pool) is not lease.pool:
                    tally(lease.pool.counters.use_pool_ignored, str(lease.hold_reason))
                slot, then = lease.slot, _Next.SAME_CONNECTION
                assert slot is not None
                # Not this frame, which would be copied on return, as the loan outlasts it.
                slot.site = slot.site or sys._getframe(1)
                while then is _Next.SAME_CONNECTION:
                    began = time.monotonic()
                    try:
                        then = self._attempt(lease, slot)
                    except psycopg.Error as error:
                        then = self._after_error(lease, slot, error)
                        if _is_lost(slot):
                            caller.started_at += time.monotonic() - began  # Running is not waiting.
                if then is _Next.NEW_CONNECTION:
                    lease.pool.counters.retries += 1
                    lease.discard()

    def _wrote_last(self, slot: Slot) -> bool:
        return slot.connection is self._execution.caller.state.last_written

    def _attempt(self, lease: Lease, slot: Slot) -> _Next:
        execution, leases, connection = self._execution, self._leases, lease.connection
        statement, transaction, database = execution.statement, leases.transaction, leases.database
        is_idle = connection.pgconn.transaction_status == IDLE
        self._is_guarded = self._may_have_written = False
        # The driver may be busy, and its connection is closed afterwards whatever the catalog says.
        effect = Effect.NONE if lease.uses_driver else _effect(lease, execution, is_idle)
        is_read = statement.is_read and effect is not None and effect <= Effect.TRANSACTION and not execution.is_many
        if not is_read:
            if statement.reads_sequence:
                self._protect_sequences(lease)
            lease.note_statement(statement, effect, execution.query, execution.caller, leases.pin_label)
            if statement.writes and not database.primary.needs_primary and not connection.info.is_read_only:
                database.primary.demand_primary()
        elif transaction.autocommit:
            self._is_guarded = is_idle and bool(self._cuts)
        elif is_idle and effect is Effect.NONE and not (lease.is_pinned or execution.cursor.is_named):
            self._is_guarded = transaction.can_defer_begin(execution.cursor.origin, connection.info)
        self._may_have_written = not is_read
        batch.send(lease, execution, batch.build(lease, execution, read_only=self._is_guarded))
        # A node that has turned read-only may be stale from then on.
        may_go_again = self._is_fresh and connection.is_role_in_doubt and self._can_be_undone(lease)
        if may_go_again and database.primary.is_demoted(slot, connection, lease.pool):
            return _Next.NEW_CONNECTION
        if statement.is_read:
            lease.pool.counters.reads += 1
            if self._reason is not None:
                tally(lease.pool.counters.writer_reads, self._reason)
        return _Next.DONE

    def _protect_sequences(self, lease: Lease) -> None:
        """currval() and lastval() must fail sooner than give another's value."""
        caller, connection = self._execution.caller, lease.connection
        if caller.unit.is_request and caller.state.wrote:
            lease.database.reads_sequences = True
        may_be_anothers = not connection.can_reset and not lease.has_own_sequences(caller.state)
        if may_be_anothers and connection.status != FAILED_TRANSACTION:
            connection.query(b"DISCARD SEQUENCES", time.monotonic() + lease.pool.limits.timeout)

    def _can_be_undone(self, lease: Lease) -> bool:
        is_uncommitted = self._execution.statement.shape is Shape.ONE_QUERY and lease.status != IDLE
        return not self._execution.is_many and (is_uncommitted or not lease.has_uncommitted_write)

    def _after_error(self, lease: Lease, slot: Slot, error: psycopg.Error) -> _Next:
        """Raises, unless the statement can safely go again."""
        if isinstance(error, ResetFailed):
            return _Next.NEW_CONNECTION
        if self._is_guarded and lease.status == FAILED_TRANSACTION:
            lease.connection.driver.rollback()
        if _is_lost(slot):
            lease.endpoint.lost(lease.pool, slot, error)
            if not self._is_fresh or self._may_have_written or len(self._cuts) >= MAX_RERUNS:
                raise error
            self._cuts.append(error)
            return _Next.NEW_CONNECTION
        if error.sqlstate in _UNDEFINED:  # It may be created next, and is remembered as nothing.
            lease.endpoint.catalog.forget_names(self._execution.statement.names)
        if error.sqlstate != READ_ONLY_REFUSAL:
            raise error
        if self._is_guarded and self._leases.transaction.autocommit:
            raise self._cuts[0] from None  # It writes after all, and may have done so.
        if self._is_guarded:
            self._execution.turned_out_to_write()
            return _Next.SAME_CONNECTION
        if self._was_refused_by_demotion(lease, slot):
            return _Next.NEW_CONNECTION
        raise error

    def _was_refused_by_demotion(self, lease: Lease, slot: Slot) -> bool:
        """Whether a write that was refused as read-only should go again, to the next writer."""
        execution, connection, primary = self._execution, lease.connection, lease.database.primary
        is_repeatable = execution.statement.shape is Shape.ONE_QUERY and (
            not execution.is_many or isinstance(execution.params, Sequence)
        )
        if not self._is_fresh or not is_repeatable or self._leases.transaction.is_read_only:
            connection.needs_role_check = True
            return False
        if not primary.may_find_primary(connection, lease.pool, execution.caller.started_at):
            return False
        try:
            connection.driver.rollback()
            return primary.is_demoted(slot, connection, lease.pool)
        except psycopg.Error as error:
            lease.endpoint.lost(lease.pool, slot, error)
            return True
