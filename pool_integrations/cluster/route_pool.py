"""A BoundedPool that lends to logical connections: it dials its route's host, and cleans up after loans."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import psycopg
from sqlalchemy import exc
from sqlalchemy.pool import PoolResetState
from sqlalchemy.pool.base import _AdhocProxiedConnection

from ..pool import BoundedPool
from ..pool.bounded import member_of, record_is_sound
from ..pool.member import FAILED_TRANSACTION, IDLE, IN_TRANSACTION, Member
from ..pool.slots import Slots
from . import labels, session

if TYPE_CHECKING:
    from .route import Route

READER_SILENCE = 1.0
FIRST_CONNECT_TIMEOUT = 30
"""For a server that answers a knock but has never let us in: a slow link, or a paused Aurora waking up."""
_RESET_STATE = PoolResetState(transaction_was_reset=True, terminate_only=False, asyncio_safe=True)


class _Announced(_AdhocProxiedConnection):
    """For checkout listeners, which may keep a weak reference to it."""


class RoutePool(BoundedPool):
    def __init__(self, route: "Route", slots: Slots) -> None:
        self.route = route
        self.origin = origin = route.database.origin
        super().__init__(origin.creator or self._connect, slots=slots, dialect=origin.dialect)
        if origin.dispatch is not None:
            # Shared, not copied, so that listeners added to the engine later apply here too.
            self.dispatch = origin.dispatch
        if origin.creator is not None and route.database.options.session:
            self._invoke_creator = self._with_session(self._invoke_creator)
        self._handed_down: dict[Member, psycopg.Connection[Any]] = {}

    def _with_session(self, creator: Any) -> Any:
        """SESSION ahead of the listeners too, so that the dialect finds the right default schema."""

        def create(rec: Any) -> Any:
            connection = creator(rec)
            session.apply(self.route.database.options.session, connection)
            return connection

        return create

    def _connect(self, connection_record: Any) -> Any:
        params = dict(self.route.database.params)
        # psycopg.connect is looked up on each call, as instrumentation replaces it.
        return self.adjust(member_of(connection_record), params) or psycopg.connect(**params)

    @property
    def silence_limit(self) -> float:
        return READER_SILENCE if self.route.role == "reader" else super().silence_limit

    @property
    def dial_patience(self) -> float:
        return max(0.5, 4 * self.dial_time) if self.dial_time else math.inf

    def adjust(self, member: Member, params: dict[str, Any]) -> Any:
        asked_for = {key: value for key, value in params.items() if key != "context"}
        if (adopted := self._handed_down.pop(member, None)) is not None:
            if asked_for == member.asked_for:
                adopted._adapters = psycopg.adapt.AdaptersMap(params.get("context"))
                adopted._notice_handlers.clear()
                return adopted
            adopted.close()
        member.asked_for = asked_for
        options, slots = self.route.database.options, self.slots
        name = labels.label(options.service, slots.database, slots.name, slots.role, proxy=options.proxy)
        params.setdefault("fallback_application_name", name if member in slots.members else "poolcheck")
        if member.is_probe and self.route.latest is None:
            params.setdefault("connect_timeout", FIRST_CONNECT_TIMEOUT)
        super().adjust(member, params)
        self.route.address(member, params, self)
        return None

    def may_adopt(self, member: Member) -> bool:
        other = member.pool
        if not isinstance(other, RoutePool) or member.session.reset is None:
            return False
        mine = self.origin.setup_key()
        return mine is not None and mine == other.origin.setup_key() and self.route.is_like(other.route)

    def open(self, member: Member) -> None:
        if member.connected and self.may_adopt(member):
            # An app that is built again, as on Lambda, takes over the last build's connection.
            member.connection.autocommit = False
            member.connection.isolation_level = member.connection.read_only = member.connection.deferrable = None
            self._handed_down[member], member.record = member.connection, None
        else:
            member.expires_at = math.inf
        super().open(member)
        self.route.admit(member, time.monotonic() + max(self.slots.limits.timeout, 5.0))

    def dial_failed(self, error: BaseException) -> None:
        self.route.dial_failed(self, error)

    def has_replaced(self, member: Member) -> bool:
        return self.route.has_replaced(member)

    def server_lost(self, member: Member, error: BaseException) -> None:
        self.route.lost(member, error)

    def starving(self) -> None:
        for member in list(self.slots.members) if self.origin.dispatch is not None else ():
            visit = member.session and member.session.yields_from
            if visit and visit.unpark(member):
                member.session.yields_from = None
                return pool_of(member).take_back(member)

    def announce(self, member: Member) -> bool:
        """Fire the checkout listeners. False if one refused the connection, which is then gone."""
        member.session.is_checked_out = True
        if not self.dispatch.checkout:
            return True
        member.may_listen = True
        connection: Any = member.connection
        record = member.record
        try:
            self.dispatch.checkout(connection, record, _Announced(connection, record))
        except exc.DisconnectionError as error:
            record.invalidate(error)
            self.slots.discard(member)
            if error.invalidate_pool:
                self.slots.retire()
            return False
        except BaseException:
            self.slots.discard(member)
            raise
        return True

    def check_in(self, member: Member) -> bool:
        """End any transaction, and fire the reset and checkin listeners. False if the connection is then gone."""
        return self._or_discard(self._check_in, member)

    def take_back(self, member: Member, *, last_choice: bool = False) -> None:
        """End a loan, whatever state the connection is in."""
        state: session.Session = member.session
        if state.is_checked_out and not (self.dispatch.reset or self.dispatch.checkin) and record_is_sound(member):
            state.is_checked_out = False
        is_clean = member.pgconn.transaction_status == IDLE and not (
            state.pinned or state.open_cursors or state.role_in_doubt or state.is_checked_out
        )
        if is_clean or self._or_discard(self._clean, member):
            self.slots.release(member, last_choice=last_choice)

    def _or_discard(self, step: Callable[[Member], bool], member: Member) -> bool:
        is_fit = False
        try:
            is_fit = step(member)
        except psycopg.Error:
            pass
        finally:
            if not is_fit:
                self.slots.discard(member)
        return is_fit

    def _check_in(self, member: Member) -> bool:
        self._roll_back(member)
        if member.session.is_checked_out:
            member.session.is_checked_out = False
            if self.dispatch.reset and member.pgconn.transaction_status == IDLE:
                self.dispatch.reset(member.connection, member.record, _RESET_STATE)
            if self.dispatch.checkin:
                self.dispatch.checkin(member.driver, member.record)
            self._roll_back(member)
        return member.pgconn.transaction_status == IDLE and record_is_sound(member)

    def _roll_back(self, member: Member) -> None:
        if member.pgconn.transaction_status in (IN_TRANSACTION, FAILED_TRANSACTION):
            member.ask(b"ROLLBACK", time.monotonic() + self.slots.limits.timeout)

    def _clean(self, member: Member) -> bool:
        state: session.Session = member.session
        if not self._check_in(member) or (state.role_in_doubt and self.route.is_demoted(member)):
            return False
        if state.pinned or state.open_cursors:
            if state.reset is None:
                return False
            session.start_reset(member)
        return True


def pool_of(member: Member) -> RoutePool:
    return member.pool  # type: ignore[return-value]
