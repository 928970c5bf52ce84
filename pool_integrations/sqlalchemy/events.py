"""Fires an engine's pool events on the physical connection, for each loan."""

from typing import Any

import psycopg
from sqlalchemy import exc
from sqlalchemy.pool import Pool, PoolResetState

from ..pg.connection import IDLE
from ..pool.bounded import notes
from ..pool.slot import Slot
from ..upstream.sqlalchemy import CheckoutProxy

_RESET_STATE = PoolResetState(transaction_was_reset=True, terminate_only=False, asyncio_safe=True)
_AT_CONNECT = "pool_integrations.at_connect"


class PoolEvents:
    def __init__(self, stock_pool: Pool) -> None:
        self._dispatch = stock_pool.dispatch
        self.latest_info: dict[Any, Any] = {}
        """What the connect listeners left in the newest connection's `info`."""

    def connected(self, slot: Slot) -> None:
        if slot.record is not None:
            self.latest_info = dict(slot.record.info)
            notes(slot.record)[_AT_CONNECT] = self.latest_info, set(vars(slot.driver))

    def checkout(self, pool: Pool, slot: Slot, is_new_user: bool) -> bool:
        record, connection = slot.record, slot.connection
        assert record is not None and connection is not None
        if is_new_user:  # Listeners keep notes of session state, which the reset makes false.
            record.info.clear()
            record.info.update(notes(record)[_AT_CONNECT][0])
        if not self._dispatch.checkout:
            return True
        driver: Any = connection.driver
        for name in vars(driver).keys() - notes(record)[_AT_CONNECT][1] if is_new_user else ():
            delattr(driver, name)
        try:
            connection.reset_now()  # There is no telling how a listener will use the connection.
        except psycopg.OperationalError:
            return False
        connection.may_listen = True
        try:
            self._dispatch.checkout(driver, record, CheckoutProxy(driver, record))
        except exc.DisconnectionError as error:
            record.invalidate(error)
            if error.invalidate_pool:
                pool.dispose()
            return False
        return True

    def checkin(self, slot: Slot) -> None:
        if self._dispatch.reset and slot.connection is not None and slot.connection.status == IDLE:
            self._dispatch.reset(slot.driver, slot.record, _RESET_STATE)
        if self._dispatch.checkin:
            self._dispatch.checkin(slot.driver, slot.record)
