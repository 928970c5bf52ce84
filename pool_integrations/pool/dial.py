"""What every new connection is given, and the thread in which it is made."""

import contextvars
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

NETWORK_DEFAULTS: dict[str, Any] = {
    "keepalives": 1,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 20_000,
}


def in_thread(dial: Callable[[], None], outcome: "Future[None]") -> None:
    """Dial aside, as name look-up, login and listeners cannot all be given a deadline."""

    def run() -> None:
        try:
            dial()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    try:
        threading.Thread(target=contextvars.copy_context().run, args=(run,), name="pool-dial", daemon=True).start()
    except RuntimeError:  # Python starts no threads once it is shutting down.
        run()


def describe(error: BaseException) -> str:
    """One line for logs and statistics. Only the driver's messages are known to hold no secret."""
    if not type(error).__module__.startswith(("psycopg", "pool_integrations")):
        return type(error).__name__
    return re.sub(r"\s+", " ", str(error).partition("\n")[0]).strip()[:300]
