"""The application_name by which poolcheck finds the fleet's connections in pg_stat_activity."""

import hashlib
import os
import re
import socket
from typing import NamedTuple

_LONGEST = 15
_LABEL = re.compile(r"pool:([\w.~-]+):([\w.~-]+):([\w.~-]+):([wr]):([0-9a-f]*)")


class Label(NamedTuple):
    service: str
    database: str
    pool: str
    role: str
    worker: str


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length]


def shorten(text: str) -> str:
    """Fit a name into its share of PostgreSQL's 63 ASCII bytes, keeping different names apart."""
    plain = re.sub(r"[^A-Za-z0-9_.~-]", "_", text)
    return text if plain == text and 0 < len(text) <= _LONGEST else f"{plain[: _LONGEST - 5]}~{_digest(text, 4)}"


def label(service: str, database: str, pool: str, role: str, *, proxy: bool) -> str:
    # A proxy shares server connections only between clients of the same name.
    worker = "" if proxy else _digest(f"{socket.gethostname()} {os.getpid()} {_nonce}", 8)
    return f"pool:{shorten(service)}:{shorten(database)}:{shorten(pool)}:{role[0]}:{worker}"


def parse(application_name: str | None) -> Label | None:
    if (match := _LABEL.fullmatch(application_name or "")) is None:
        return None
    return Label(match[1], match[2], match[3], "writer" if match[4] == "w" else "reader", match[5])


# Containers may share both host name and pid.
_nonce = os.urandom(8).hex()
