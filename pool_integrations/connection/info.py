"""A logical connection's `info` and `pgconn`. What only a live session can tell pins one."""

from typing import Any

from psycopg import ConnectionInfo, pq

from .leases import LeaseSet


class LogicalInfo:
    def __init__(self, leases: LeaseSet) -> None:
        self._leases = leases

    def __getattr__(self, name: str) -> Any:
        leases, writer = self._leases, self._leases.database.writer
        if not hasattr(ConnectionInfo, name) and name != "pgconn":
            raise AttributeError(name)
        if (lease := leases.bound) is not None and name not in ("backend_pid", "pgconn"):
            with leases.lock:
                lease.connection.reset_now()  # Or it would tell the last user's time zone.
            return getattr(lease.connection.driver.info, name)
        if writer.latest is None:
            leases.database.ensure_connected()
        known = writer.defaults.info
        return getattr(known if hasattr(known, name) else leases.pin("driver").connection.driver.info, name)


class LogicalPgConn:
    _leases: LeaseSet

    def __init__(self, leases: LeaseSet) -> None:
        self.__dict__["_leases"] = leases

    @property
    def transaction_status(self) -> int:
        if self._leases.is_closed or self._leases.lost:
            return pq.TransactionStatus.UNKNOWN.value
        lease = self._leases.bound
        return pq.TransactionStatus.IDLE.value if lease is None else int(lease.connection.pgconn.transaction_status)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._leases.pin("driver").connection.pgconn, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._leases.pin("driver").connection.pgconn, name, value)
