"""Tells a slow statement from a server that has gone silent, without opening a session.

Keepalives find a dead host. They miss a frozen server, and a relay that still acknowledges packets.
"""

import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from .member import Member
from .slots import Slots

# PostgreSQL and its proxies answer a request for GSS encryption with one byte, before any login.
_KNOCK = struct.pack("!ii", 8, 80877104)
FIRST_KNOCK_AFTER = 0.5
LONGEST_PAUSE = 5.0
LATE_AFTER = 0.2


def is_silent(host: str, port: int, patience: float, meanwhile: Callable[[], bool] | None = None) -> bool:
    """Whether nothing at all comes back in time. A refusal is an answer.

    `meanwhile` is asked again and again once the answer is late, and ends the wait by returning true.
    """
    deadline = time.monotonic() + patience
    try:
        with socket.create_connection((host, port), timeout=patience) as door:
            door.sendall(_KNOCK)
            answer = select.poll()
            answer.register(door, select.POLLIN)
            pause, is_last_look = LATE_AFTER if meanwhile else patience, False
            while not answer.poll(max(min(pause, deadline - time.monotonic()), 0) * 1000):
                if is_last_look or meanwhile is None or time.monotonic() >= deadline:
                    return True
                is_last_look = meanwhile()
                pause = LATE_AFTER / 2 if is_last_look else 0
            door.recv(1)
    except OSError as error:
        return isinstance(error, TimeoutError)
    return False


@dataclass
class _Watch:
    loan: float
    busy_since: float
    knock_at: float


_watches: weakref.WeakKeyDictionary[Member, _Watch] = weakref.WeakKeyDictionary()


def watch(slots: Slots) -> None:
    """Knock where a statement has been out for a while, less and less often."""
    now = time.monotonic()
    waiting: dict[tuple[str, int], list[tuple[Member, _Watch]]] = {}
    for member in list(slots.members):
        seen = _watches.get(member)
        if not member.busy or member.owes_reply:
            _watches.pop(member, None)
        elif seen is None or seen.loan != member.lent_at:
            _watches[member] = _Watch(member.lent_at, now, now + FIRST_KNOCK_AFTER)
        elif address := member.address:
            waiting.setdefault(address, []).append((member, seen))
    for address, watched in waiting.items():
        if any(seen.knock_at <= now for _, seen in watched):
            for _, seen in watched:
                seen.knock_at = now + min(2 * (now - seen.busy_since), LONGEST_PAUSE)
            threading.Thread(target=_knock, args=(address, watched), name="pool-knock", daemon=True).start()


def _knock(address: tuple[str, int], watched: list[tuple[Member, _Watch]]) -> None:
    pool, began = watched[0][0].pool, time.monotonic()
    name = watched[0][0].host_name or address[0]

    def has_name_moved_on() -> bool:
        """Three later knocks in a row that are all answered first are no accident of scheduling."""
        return not any(is_silent(name, address[1], LATE_AFTER / 2) for _ in range(3))

    unanswered = is_silent(*address, pool.silence_limit, has_name_moved_on)
    # A server that is too busy to accept a connection still answers on those that it has.
    for other in list(pool.slots.members):
        if other.idle_since > began and other.generation == watched[0][0].generation and other.address == address:
            unanswered = False
    for member, seen in watched:
        is_overdue = time.monotonic() - seen.busy_since > pool.silence_limit
        is_lost = unanswered or (is_overdue and pool.has_replaced(member))
        if is_lost and _watches.get(member) is seen and member.lent_at == seen.loan and member.busy:
            member.cut()
