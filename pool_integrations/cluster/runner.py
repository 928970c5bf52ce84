"""Runs one statement on the writer, and again only if it provably did nothing."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import sql

from .. import process
from ..pool.member import FAILED_TRANSACTION, IDLE, Member
from ..pool.stats import tally
from . import exchange
from .call import READ_ONLY_REFUSAL, Call
from .cursor import LogicalCursor, LogicalServerCursor
from .reads import Reads
from .session import READ_ONLY_FLAG, Session
from .statements import UNKNOWN, Statement, verdict
from .units import scope, thread_unit

MAX_RERUNS = 2
"""Of a cut-off read, which may be the very thing that kills its backend."""


class Runner(Reads):
    def run(self, cursor: LogicalCursor, query: Any, params: Any, options: dict[str, Any], is_many: bool) -> None:
        statement = verdict(query) if isinstance(query, str) else self._verdict_of(query)
        current, database = scope.get(), self.database
        unit = current.unit
        if unit is None or unit.ended:
            unit = thread_unit()
        visit = unit.visits.get(database.name) or unit.visit(database.name)
        call = Call(cursor, query, params, options, is_many, statement, unit, current, visit, time.monotonic())
        with self._lock:
            if self.is_closed or self.is_lost:
                self.check_open()
            if self.member is not None or self.side is not None:
                process.notice_fork()
            reader, reason = database.reader, None
            if reader is not None and statement.is_read:
                reason = self.objection(reader, call) or self.on_reader(reader, call)
                if reason is None:
                    return
            try:
                self._on_writer(call, reason)
            finally:
                self.settle()
                if reader is not None and (reason != "writer_table" or not self._reads_only_writer_tables(statement)):
                    visit.writer_at = time.monotonic()

    def _verdict_of(self, query: Any) -> Statement:
        try:
            if isinstance(query, bytes):
                return verdict(query.decode())
            if isinstance(query, sql.Composable):
                return verdict(query.as_string(self._adapters))
        except (psycopg.Error, UnicodeError):
            pass
        return UNKNOWN

    def _reads_only_writer_tables(self, statement: Statement) -> bool:
        return statement.names & self.database.writer.catalog.relations <= self.database.writer_tables

    def _on_writer(self, call: Call, reason: str | None) -> None:
        writer = self.database.writer
        cuts: list[psycopg.Error] = []
        while True:
            member = self.member or self.borrow(call.unit, call.visit, call.scope.pool, call.began)
            state: Session = member.session
            if member.site is None:
                member.site = sys._getframe(1)  # This frame would be copied on return, as the loan outlasts it.
            status = member.pgconn.transaction_status
            # Nothing that the caller relies on would be lost with this connection.
            is_fresh = status == IDLE and not state.pinned and not self._named
            is_read = is_guarded = False
            may_have_run = False
            try:
                is_read = self._judge(member, call, status)
                if is_read and status == IDLE and not state.pinned:
                    is_short = not call.cursor.is_named and self.needs_no_transaction(call.cursor, state)
                    is_guarded = bool(cuts) if self._autocommit else is_short
                may_have_run = True
                self._send(member, call, status, is_guarded)
                # A node that turns read-only says so with its next reply, and may be stale from then on.
                has_turned = is_fresh and member.pgconn.parameter_status(READ_ONLY_FLAG) != state.read_only_flag
                if not (has_turned and self._can_be_undone(member, call) and writer.is_demoted(member)):
                    if call.statement.is_read:
                        member.pool.slots.counters.reads += 1
                        if reason is not None:
                            tally(member.pool.slots.counters.writer_reads, reason)
                    return
            except psycopg.Error as error:
                if is_guarded and member.pgconn.transaction_status == FAILED_TRANSACTION:
                    member.connection.rollback()
                if member.connection.closed or member.silenced:
                    writer.lost(member, error)
                    if not is_fresh or (may_have_run and not is_read) or len(cuts) >= MAX_RERUNS:
                        self.is_lost = not is_fresh
                        raise
                    cuts.append(error)
                    call.began += time.monotonic() - max(member.lent_at, call.began)  # Running is not waiting.
                elif error.sqlstate != READ_ONLY_REFUSAL:
                    if (error.sqlstate or "").startswith("42"):
                        writer.catalog.forget()
                    raise
                elif is_guarded and self._autocommit:
                    raise cuts[0] from None  # It writes after all, and may have done so.
                elif is_guarded:
                    call.turned_out_to_write()
                    continue
                elif not self._was_refused_by_demotion(member, call, is_fresh):
                    raise
            self._drop_for_rerun(member, call.cursor)

    def _judge(self, member: Member, call: Call, status: int) -> bool:
        """Note the statement's pin and its write before it is sent. True if it is a plain read."""
        state: Session = member.session
        statement, visit, writer = call.statement, call.visit, self.database.writer
        if state.pinned and state.reset is None and (visit.wrote or self.database.reader is None):
            is_harmless = False  # The catalog's answer would change nothing, and the driver may be busy.
        else:
            is_harmless = status == FAILED_TRANSACTION or writer.catalog.is_harmless(statement.names, member)
        if is_harmless and statement.is_read:
            return not call.is_many
        is_own = self._uncommitted is not None or (state.last_writer is visit and visit.written_on is state)
        is_foreign = not is_own and not state.pinned
        if statement.reads_sequence and is_foreign and status != FAILED_TRANSACTION:
            # currval() must fail, not give another borrower's value.
            member.ask(b"DISCARD SEQUENCES", time.monotonic() + member.pool.slots.limits.timeout)
        if statement.pin or not is_harmless:
            self.note_pin(member, statement.pin or "function")
            if statement.outlives_reset or not statement.names.isdisjoint(writer.catalog.opaque):
                state.reset = None
            if statement.pin == "statement":
                writer.catalog.forget()
        may_fire = statement.writes and statement.names and not state.pinned and status != FAILED_TRANSACTION
        if may_fire and writer.catalog.writes_set_state(member):
            self.note_pin(member, "trigger")
        if statement.writes or (not is_harmless and statement.names):
            state.last_writer = self._uncommitted = visit
            visit.written_on = state
            if statement.writes and not writer.needs_primary and not state.cannot_write:
                writer.demand_primary()
        return False

    def _send(self, member: Member, call: Call, status: int, is_guarded: bool) -> None:
        driver, cursor = member.connection, call.cursor
        if isinstance(cursor, LogicalServerCursor):
            if is_guarded:
                driver.execute("BEGIN READ ONLY")
            cursor.bind(driver).execute(call.query, call.params, **call.options)
            self.track_named(cursor, member)
            if is_guarded:
                driver.commit()
            return
        around: exchange.Around | None
        if call.is_many:
            cursor.bind(driver).executemany(call.query, call.params, **call.options)
        else:
            if is_guarded:
                around = exchange.READ_ONLY_FOR_PROXY if self.database.options.proxy else exchange.READ_ONLY
            elif member.session.pinned or not call.statement.is_single:
                around = None
            elif self._autocommit or status != IDLE:
                around = exchange.ALONE
            else:
                around = (driver._get_tx_start_command(),), ()
            try:
                cursor.bind(driver, around).execute(call.query, call.params, **call.options)
            finally:
                if member.may_listen:
                    member.pass_on_notifications()
        cursor.detach_rows()

    def _can_be_undone(self, member: Member, call: Call) -> bool:
        is_uncommitted = call.statement.is_single and member.pgconn.transaction_status != IDLE
        return not call.is_many and (self._uncommitted is None or is_uncommitted)

    def _was_refused_by_demotion(self, member: Member, call: Call, is_fresh: bool) -> bool:
        """Whether a write that was refused as read-only should go again, to the next writer."""
        writer = self.database.writer
        is_repeatable = call.statement.is_single and (not call.is_many or isinstance(call.params, Sequence))
        if not is_fresh or not is_repeatable or self._modes[1]:
            member.session.role_in_doubt = True
            return False
        if not writer.may_find_primary(member, call.began):
            return False
        try:
            if member.pgconn.transaction_status != IDLE:
                member.connection.rollback()
            return writer.is_demoted(member)
        except psycopg.Error as error:
            writer.lost(member, error)
            return True

    def _drop_for_rerun(self, member: Member, cursor: LogicalCursor) -> None:
        member.pool.slots.counters.retries += 1
        self.member = self._uncommitted = None
        self._unwatch()
        if isinstance(cursor, LogicalServerCursor):
            self._drop_named(member, held_too=True)
            cursor.forget()
        member.pool.slots.discard(member)
