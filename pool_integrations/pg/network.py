"""A connection's socket, below the protocol: probing its server, aborting it, and closing it for certain."""

import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Callable

import psycopg
from psycopg import pq

from ..upstream.psycopg import Driver

Address = tuple[str, int]

DEFAULT_PARAMS = {
    "keepalives": 1,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 20_000,
}
LATE_AFTER = 0.2

# PostgreSQL and its proxies answer a request for GSS encryption with one byte, before any login.
_GSS_REQUEST = struct.pack("!ii", 8, 80877104)
_CANCEL_TIMEOUT = 1.0
_CANCEL_PAUSES = (0.02, 0.2)
"""A cancel that overtakes its statement is ignored, so it is sent again."""


def tcp_probe(host: str, port: int, timeout: float, meanwhile: Callable[[], bool] | None = None) -> bool:
    """Whether anything comes back in time, a refusal included. It needs no session.

    `meanwhile` is asked again and again once the answer is late, and ends the wait by returning true.
    """
    deadline = time.monotonic() + timeout
    try:
        with socket.create_connection((host, port), timeout=timeout) as probe:
            probe.sendall(_GSS_REQUEST)
            pause, is_last_look = LATE_AFTER if meanwhile else timeout, False
            while not is_readable(probe.fileno(), min(pause, deadline - time.monotonic())):
                if is_last_look or meanwhile is None or time.monotonic() >= deadline:
                    return False
                is_last_look = meanwhile()
                pause = LATE_AFTER / 2 if is_last_look else 0
            probe.recv(1)
    except OSError as error:
        return not isinstance(error, TimeoutError)
    return True


def is_readable(descriptor: int, timeout: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(max(timeout, 0) * 1000))


def is_active(driver: Driver) -> bool:
    return driver.pgconn.transaction_status == pq.TransactionStatus.ACTIVE


def address_of(driver: Driver) -> Address | None:
    with contextlib.suppress(psycopg.Error):  # It may be closing in another thread.
        pgconn = driver.pgconn
        return (pgconn.hostaddr.decode(), int(pgconn.port or 5432)) if pgconn.hostaddr else None
    return None


def abort(driver: Driver) -> None:
    """From another thread: make the statement in flight fail as on a lost connection."""
    with contextlib.suppress(OSError, psycopg.Error), _duplicate(driver) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


def disown(driver: Driver) -> None:
    """In a forked child: make the connection look closed, and leave its socket to the parent."""
    # libpq's object is dropped without a goodbye, as it checks the pid. The stand-in never connects.
    driver.pgconn = pq.PGconn.connect_start(b"inherited=")
    driver.pgconn.finish()


def end_session(
    driver: Driver, close: Callable[[], None], is_server_gone: Callable[[], bool], timeout: float, may_be_slow: bool
) -> None:
    """Cancel what runs, close, and wait for the hang-up by which the server shows that it no longer counts the session.

    That gets `timeout`; or, if a statement that `may_be_slow` cannot be cancelled, as long as the server answers.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(driver.close)
        if driver.closed or is_server_gone():
            return close()
        address, duplicate = address_of(driver), stack.enter_context(_duplicate(driver))
        is_running = is_active(driver) and not _cancel(driver, address) and may_be_slow
        close()
        deadline = time.monotonic() + timeout
        while not _hangs_up(duplicate, 0.1) and not is_server_gone():
            if time.monotonic() > deadline:
                if not is_running or (address and not tcp_probe(*address, timeout)):
                    return
                deadline = time.monotonic() + timeout


def _cancel(driver: Driver, address: Address | None) -> bool:
    """Whether the statement is known to have stopped."""
    pgconn = driver.pgconn
    with contextlib.suppress(psycopg.Error):
        for pause in _CANCEL_PAUSES:
            # Before libpq 17 a cancel ignores its timeout and can hold the GIL, so a silent server gets none.
            if address and not tcp_probe(*address, _CANCEL_TIMEOUT):
                return False
            driver.cancel_safe(timeout=_CANCEL_TIMEOUT)
            if is_readable(pgconn.socket, pause):
                pgconn.consume_input()
                while not pgconn.is_busy() and (result := pgconn.get_result()) is not None:
                    if result.status != pq.ExecStatus.TUPLES_OK and result.status != pq.ExecStatus.COMMAND_OK:
                        return result.status == pq.ExecStatus.FATAL_ERROR
                    if pgconn.pipeline_status:
                        pgconn.get_result()
                if not is_active(driver):
                    return True
    return False


def _hangs_up(connection: socket.socket, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    try:
        while time.monotonic() < deadline and is_readable(connection.fileno(), deadline - time.monotonic()):
            if not connection.recv(65536):
                return True
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return False


def _duplicate(driver: Driver) -> socket.socket:
    return socket.socket(fileno=os.dup(driver.fileno()))
