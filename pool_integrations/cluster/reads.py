"""Runs a plain read on the reader, or says why the writer must."""

import sys
import time

import psycopg
from psycopg import IsolationLevel

from ..pool.member import IDLE, Member
from . import exchange
from .call import READ_ONLY_REFUSAL, Call
from .cursor import ORM, RAW, LogicalCursor, LogicalServerCursor
from .loans import Loans
from .reader import Reader
from .session import Session


class Reads(Loans):
    short_reads = False
    """Whether reads may precede the transaction, as in a SQLAlchemy session that began by itself."""

    def needs_no_transaction(self, cursor: LogicalCursor, state: Session | None) -> bool:
        """For a plain read, while no transaction is open."""
        if self._autocommit:
            return True
        if not self.short_reads or cursor.source == RAW:
            return False
        if (level := self._modes[0]) is not None:
            return level <= IsolationLevel.READ_COMMITTED
        return state is not None and state.read_committed

    def objection(self, reader: Reader, call: Call) -> str | None:
        member, database, cursor = self.member, self.database, call.cursor
        if (member is not None and member.session.pinned) or database.options.lease == "request":
            return "pinned"
        in_transaction = member is not None and member.pgconn.transaction_status != IDLE
        if in_transaction or not self.needs_no_transaction(cursor, database.writer.latest):
            return "transaction"
        if not call.statement.names.isdisjoint(database.writer_tables):
            return "writer_table"
        if reason := reader.objection(call):
            return reason
        if cursor.source != ORM or call.is_many:
            return "raw_sql"
        if member is not None:
            return "used_writer"
        return "server_cursor" if cursor.is_named and database.options.proxy else None

    def on_reader(self, reader: Reader, call: Call) -> str | None:
        """None if the reader ran it, else why not."""
        catalog = reader.route.catalog
        if catalog.unsafe and call.began < catalog.expires_at and not call.statement.names.isdisjoint(catalog.unsafe):
            return "pinned"
        member = reader.lend(call, self.side)
        if isinstance(member, str):
            return member
        try:
            if member is not self.side and not self.check_out(member):
                return "reader_error"
        except psycopg.Error:
            return "reader_error"
        member.site = member.site or sys._getframe()
        self.side = member
        try:
            if not catalog.is_harmless(call.statement.names, member):
                return "pinned"
            if (reason := self._read(reader, member, call)) is None:
                call.visit.read_at = call.unit.active_at = time.monotonic()
                member.pool.slots.counters.reads += 1
            return reason
        except psycopg.errors.QueryCanceled:
            raise
        except psycopg.Error as error:
            reader.failed(member, error)
            if error.sqlstate == READ_ONLY_REFUSAL:
                call.turned_out_to_write()
            call.began += time.monotonic() - member.lent_at  # Running is not waiting.
            return "reader_error"
        finally:
            self.settle_side()

    def _read(self, reader: Reader, member: Member, call: Call) -> str | None:
        state: Session = member.session
        cursor, driver = call.cursor, member.connection
        is_proxied = self.database.options.proxy
        if isinstance(cursor, LogicalServerCursor):
            if not state.in_recovery:
                return "server_cursor"
            driver._autocommit = True
            self._declare(cursor, member, call)
        else:
            around: exchange.Around
            if is_proxied:  # Only inside one transaction do a probe and a read surely reach the same replica.
                around = (b"BEGIN READ ONLY", reader.freshness.question(state.aurora, with_lineage=True)), (b"COMMIT",)
            else:  # Only a standby refuses a hidden write by itself, and Aurora's may forward it.
                around = exchange.ALONE if state.in_recovery and not state.aurora else exchange.READ_ONLY
            driver._autocommit, was_idle = self._autocommit, member.pgconn.transaction_status == IDLE
            try:
                cursor.bind(driver, around).execute(call.query, call.params, **call.options)
            finally:
                driver._autocommit = True  # For a named cursor that shares the connection.
            lost_guard = around is not exchange.ALONE and not hasattr(cursor.real, "result_before")
            if lost_guard or (was_idle and member.pgconn.transaction_status != IDLE):
                return "transaction"  # That of a custom cursor. It is rolled back here.
            cursor.detach_rows()
            if is_proxied:
                return reader.judge_afterwards(call, member, cursor.real.result_before)
        call.visit.replica = state.run_id
        return None

    def _declare(self, cursor: LogicalServerCursor, member: Member, call: Call) -> None:
        # WITH HOLD needs no transaction, which a nested read's failure or a recovery conflict would end.
        asked_for, cursor.withhold = cursor.withhold, True
        try:
            cursor.bind(member.connection).execute(call.query, call.params, **call.options)
        except BaseException:
            cursor.withhold = asked_for
            cursor.forget()
            raise
        self.track_named(cursor, member)
