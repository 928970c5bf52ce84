"""Runs one statement: on the reader if it may, else on the writer, and again only if it provably did nothing."""

import dataclasses
import sys
import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import IsolationLevel, sql

from .. import process
from ..pool.member import FAILED_TRANSACTION, IDLE, Member
from ..pool.stats import tally
from . import pipelined
from .cursor import ORM, RAW, LogicalCursor, LogicalServerCursor
from .loans import Loans
from .reader import MARGIN, Reader
from .session import READ_ONLY_FLAG, RUN_ID, Session
from .statements import UNKNOWN, Statement, verdict
from .units import Scope, Unit, Visit, scope, thread_unit

MAX_RERUNS = 2
"""Of a cut-off read, which may be the very thing that kills its backend."""
READ_ONLY_REFUSAL = "25006"
_NAMING_THE_REPLICA: pipelined.Around = (b"BEGIN READ ONLY", f"SELECT {RUN_ID}".encode()), (b"COMMIT",)

_REFUSED = "refused"

Call = tuple[str, Any, Any, dict[str, Any]]
"""The real cursor's method, the query, its parameters and its keyword options."""


def _as_write(statement: Statement) -> Statement:
    """For a read that the server refused as read-only: something in it writes after all."""
    return dataclasses.replace(statement, is_read=False, writes=True)


class Runner(Loans):
    short_reads = False
    """Whether reads may precede the transaction, as in a SQLAlchemy session that began by itself."""

    def run(self, cursor: LogicalCursor, method: str, query: Any, params: Any, options: dict[str, Any]) -> None:
        statement = verdict(query) if isinstance(query, str) else self._verdict_of(query)
        current = scope.get()
        unit = current.unit
        if unit is None or unit.ended:
            unit = thread_unit()
        visit = unit.visits.get(self.database.name) or unit.visit(self.database.name)
        call = method, query, params, options
        with self._lock:
            if self.is_closed or self.is_lost:
                self.check_open()
            if self.member is not None or self.side is not None:
                process.notice_fork()
            reader, reason = self.database.reader, None
            if reader is not None and statement.is_read:
                reason = self._objection(reader, cursor, statement, call, unit, current, visit)
                reason = reason or self._on_reader(reader, cursor, statement, call, unit, current, visit)
                if reason is None:
                    return
                if reason == _REFUSED:
                    statement = _as_write(statement)
            try:
                self._on_writer(cursor, statement, call, unit, visit, reason)
            finally:
                if reason != "writer_table" or not self._reads_only_writer_tables(statement):
                    visit.writer_at = time.monotonic()
                self.settle()

    def _verdict_of(self, query: Any) -> Statement:
        try:
            if isinstance(query, bytes):
                return verdict(query.decode())
            if isinstance(query, sql.Composable):
                return verdict(query.as_string(self._adapters))
        except (psycopg.Error, UnicodeError):
            pass
        return UNKNOWN

    def _is_outside_transaction(self, cursor: LogicalCursor, state: Session | None) -> bool:
        """For a plain read, while no transaction is open."""
        if self._autocommit:
            return True
        if not self.short_reads or cursor.source == RAW:
            return False
        if (level := self._modes[0]) is not None:
            return level <= IsolationLevel.READ_COMMITTED
        return state is not None and state.read_committed

    def _objection(
        self,
        reader: Reader,
        cursor: LogicalCursor,
        statement: Statement,
        call: Call,
        unit: Unit,
        current: Scope,
        visit: Visit,
    ) -> str | None:
        member, database = self.member, self.database
        if self.is_pinned or database.options.lease == "request":
            return "pinned"
        in_transaction = member is not None and member.pgconn.transaction_status != IDLE
        if in_transaction or not self._is_outside_transaction(cursor, database.writer.latest):
            return "transaction"
        if not statement.names.isdisjoint(database.writer_tables):
            return "writer_table"
        if reason := reader.objection(unit, current, visit):
            return reason
        if cursor.source != ORM or call[0] != "execute":
            return "raw_sql"
        if member is not None:
            return "used_writer"
        return "server_cursor" if cursor.is_named and database.options.proxy else None

    def _reads_only_writer_tables(self, statement: Statement) -> bool:
        return statement.names & self.database.writer.catalog.relations <= self.database.writer_tables

    def _on_reader(
        self,
        reader: Reader,
        cursor: LogicalCursor,
        statement: Statement,
        call: Call,
        unit: Unit,
        current: Scope,
        visit: Visit,
    ) -> str | None:
        """None if the reader ran it, else why not."""
        catalog = reader.route.catalog
        if not statement.names.isdisjoint(catalog.unsafe) and time.monotonic() < catalog.expires_at:
            return "pinned"
        member = reader.lend(unit, current, visit, self.side)
        if isinstance(member, str):
            return member
        is_new_loan = member is not self.side
        try:
            if is_new_loan and not self.check_out(member):
                return "reader_error"
        except psycopg.Error:
            return "reader_error"
        member.site = member.site or sys._getframe()
        self.side = member
        try:
            return self._read(reader, member, cursor, statement, call, visit)
        except psycopg.errors.QueryCanceled:
            raise
        except psycopg.Error as error:
            reader.failed(member, error)
            return _REFUSED if error.sqlstate == READ_ONLY_REFUSAL else "reader_error"
        finally:
            self.settle_side()

    def _read(
        self,
        reader: Reader,
        member: Member,
        cursor: LogicalCursor,
        statement: Statement,
        call: Call,
        visit: Visit,
    ) -> str | None:
        state: Session = member.session
        if not reader.route.catalog.is_harmless(statement.names, member):
            return "pinned"
        # Only a standby refuses a hidden write by itself; Aurora's may forward it.
        refuses_writes, proxy = state.in_recovery and not state.aurora, self.database.options.proxy
        around = _NAMING_THE_REPLICA if proxy else None if refuses_writes else pipelined.READ_ONLY
        member.connection._autocommit = True
        if isinstance(cursor, LogicalServerCursor):
            if not state.in_recovery:
                return "server_cursor"
            # WITH HOLD needs no transaction, which a nested read's failure or a recovery conflict would end.
            asked_for, cursor.withhold = cursor.withhold, True
            try:
                cursor.bind(member.connection).execute(call[1], call[2], **call[3])
            except BaseException:
                cursor.withhold = asked_for
                cursor.forget()
                raise
            self.track_named(cursor, member)
        else:
            cursor.bind(member.connection, around).execute(call[1], call[2], **call[3])
            cursor.detach_rows()
        now = time.monotonic()
        replica = cursor.real.result_before.get_value(0, 0).decode() if proxy else state.run_id
        if proxy and visit.replica not in (None, replica) and now - visit.read_at < reader.max_lag + MARGIN:
            return "other_replica"
        visit.replica, visit.read_at = replica, now
        member.pool.slots.counters.reads += 1
        return None

    def _on_writer(
        self,
        cursor: LogicalCursor,
        statement: Statement,
        call: Call,
        unit: Unit,
        visit: Visit,
        reason: str | None,
    ) -> None:
        writer = self.database.writer
        deadline: float | None = None
        cut_off: list[psycopg.Error] = []
        while True:
            member = self.member or self.borrow(unit, visit, deadline)
            state: Session = member.session
            member.site = member.site or sys._getframe()
            status = member.pgconn.transaction_status
            # Nothing that the caller relies on would be lost with this connection.
            is_fresh = status == IDLE and not state.pinned and not self._named
            is_sent = is_guarded = False
            try:
                is_plain = self._prepare(member, statement, status, visit)
                is_read = is_plain and statement.is_read
                if is_read and status == IDLE and not state.pinned and not cursor.is_named and call[0] == "execute":
                    is_guarded = bool(cut_off) if self._autocommit else self._is_outside_transaction(cursor, state)
                is_sent = True
                self._send(member, cursor, call, is_guarded, statement.is_single and status == IDLE)
                if not statement.is_read:
                    return
                # A node that turns read-only says so with its next reply, and may be stale from then on.
                if (
                    not (is_fresh and is_read)
                    or member.pgconn.parameter_status(READ_ONLY_FLAG) == state.read_only_flag
                    or not writer.is_demoted(member)
                ):
                    counters = member.pool.slots.counters
                    counters.reads += 1
                    if reason is not None:
                        tally(counters.writer_reads, reason)
                    return
            except psycopg.Error as error:
                if is_guarded and member.pgconn.transaction_status == FAILED_TRANSACTION:
                    member.connection.rollback()
                if member.connection.closed or member.silenced:
                    writer.lost(member, error)
                    is_rerunnable = is_sent and is_read and call[0] == "execute" and not cursor.is_named
                    if not is_fresh or (is_sent and not is_rerunnable) or len(cut_off) >= MAX_RERUNS:
                        self.is_lost = self.is_lost or not is_fresh
                        raise
                    cut_off.append(error)
                elif error.sqlstate != READ_ONLY_REFUSAL:
                    if (error.sqlstate or "").startswith("42"):
                        writer.catalog.forget()
                    raise
                elif is_guarded and self._autocommit:
                    raise cut_off[0] from None  # It writes after all, and may have done so.
                elif is_guarded:
                    statement = _as_write(statement)
                    continue
                elif not self._was_refused_by_demotion(member, statement, call, is_fresh, deadline):
                    raise
            deadline = deadline or self._deadline(member, unit)
            member.pool.slots.counters.retries += 1
            self.member, self._uncommitted, member.holder_id = None, None, 0
            if isinstance(cursor, LogicalServerCursor):
                self._drop_named(member, held_too=True)
                cursor.forget()
            member.pool.slots.discard(member)

    def _deadline(self, member: Member, unit: Unit) -> float:
        limits = member.pool.slots.limits
        is_patient = not unit.is_request and self.database.writer.needs_primary
        return time.monotonic() + (limits.background_timeout if is_patient else limits.timeout)

    def _prepare(self, member: Member, statement: Statement, status: int, visit: Visit) -> bool:
        """Judge the statement, and note its pin and its write before it is sent. True if it is plain."""
        state: Session = member.session
        writer = self.database.writer
        if state.pinned and (visit.needs_cookie or self.database.reader is None or state.reset is None):
            is_harmless = False  # The answer would change nothing.
        else:
            is_harmless = status == FAILED_TRANSACTION or writer.catalog.is_harmless(statement.names, member)
        if is_harmless and statement.is_read:
            return True
        if (
            statement.reads_sequence
            and state.last_writer is not visit
            and not state.pinned
            and status != FAILED_TRANSACTION
        ):
            # currval() must fail, not give another borrower's value.
            member.ask(b"DISCARD SEQUENCES", time.monotonic() + member.pool.slots.limits.timeout)
        if statement.pin or not is_harmless:
            self.note_pin(member, statement.pin or "function")
            if statement.outlives_reset:
                state.reset = None
            if statement.pin == "statement":
                writer.catalog.forget()
        if statement.writes or (not is_harmless and (statement.names or not statement.pin)):
            state.last_writer = visit
            self._uncommitted = visit
            if (
                statement.writes
                and not writer.needs_primary
                and not state.cannot_write
                and not writer.points_at_replicas
            ):
                writer.demand_primary()
        return is_harmless and not statement.pin

    def _send(self, member: Member, cursor: LogicalCursor, call: Call, is_guarded: bool, may_carry_begin: bool) -> None:
        driver = member.connection
        method, query, params, options = call
        around = None
        if is_guarded:
            around = pipelined.READ_ONLY_FOR_PROXY if self.database.options.proxy else pipelined.READ_ONLY
        elif (
            not self._autocommit
            and may_carry_begin
            and method == "execute"
            and not (cursor.is_named or member.session.pinned)
        ):
            around = (driver._get_tx_start_command(),), ()
        real = cursor.bind(driver, around)
        driver._autocommit = self._autocommit or around is not None
        try:
            getattr(real, method)(query, params, **options)
        finally:
            driver._autocommit = self._autocommit
        if isinstance(cursor, LogicalServerCursor):
            self.track_named(cursor, member)
        else:
            cursor.detach_rows()

    def _was_refused_by_demotion(
        self, member: Member, statement: Statement, call: Call, is_fresh: bool, deadline: float | None
    ) -> bool:
        """Whether a write that was refused as read-only should go again, to the next writer."""
        writer = self.database.writer
        is_repeatable = statement.is_single and (call[0] == "execute" or isinstance(call[2], Sequence))
        if not is_fresh or not is_repeatable or self._modes[1]:
            member.session.role_in_doubt = True
            return False
        if deadline is not None and time.monotonic() >= deadline:
            return False
        try:
            if member.pgconn.transaction_status != IDLE:
                member.connection.rollback()
            if not writer.is_demoted(member):
                return False
        except psycopg.Error as error:
            writer.lost(member, error)
        if not writer.needs_primary:
            time.sleep(0.1)  # No primary was ever seen here, so nothing else paces the search.
        return True
