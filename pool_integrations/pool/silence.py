"""Tells a slow statement from a server that has gone silent, without opening a session.

Keepalives find a dead host. They miss a frozen server, and a relay that still acknowledges packets.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..pg.network import LATE_AFTER, Address, tcp_probe
from .slot import Slot

FIRST_PROBE_AFTER = 0.5
LONGEST_PAUSE = 5.0


@dataclass
class _Statement:
    slot: Slot
    lent_at: float
    seen_at: float
    probe_at: float


class SilenceWatch:
    def __init__(self) -> None:
        self._running: dict[Slot, _Statement] = {}

    def watch(self, slots: list[Slot], clock: Callable[[], float]) -> None:
        """Probe where a statement has been out for a while, less and less often."""
        now, running = time.monotonic(), {}
        by_address: dict[Address, list[_Statement]] = {}
        for slot in slots:
            if slot.is_active:
                statement = self._running.get(slot)
                if statement is None or statement.lent_at != slot.lent_at:
                    statement = _Statement(slot, slot.lent_at, now, now + FIRST_PROBE_AFTER)
                elif address := slot.address:
                    by_address.setdefault(address, []).append(statement)
                running[slot] = statement
        self._running = running
        for address, statements in by_address.items():
            if any(statement.probe_at <= now for statement in statements):
                for statement in statements:
                    statement.probe_at = now + min(2 * (now - statement.seen_at), LONGEST_PAUSE)
                arguments = address, statements, slots, clock()
                threading.Thread(target=self._probe, args=arguments, name="pool-probe", daemon=True).start()

    def _probe(self, address: Address, statements: list[_Statement], slots: list[Slot], began: float) -> None:
        first = statements[0].slot
        source, connection = first.source, first.connection
        name = (connection and connection.host) or address[0]

        def has_name_moved_on() -> bool:
            """Three later probes in a row that are all answered first are no accident of scheduling."""
            return all(tcp_probe(name, address[1], LATE_AFTER / 2) for _ in range(3))

        # A server that is too busy to accept a connection still answers on those that it has.
        is_answering = tcp_probe(*address, source.silence_limit, has_name_moved_on) or any(
            other.idle_since > began and other.generation == first.generation and other.address == address
            for other in slots
        )
        for statement in statements:
            slot, is_overdue = statement.slot, time.monotonic() - statement.seen_at > source.silence_limit
            is_lost = not is_answering or (is_overdue and source.is_replaced(slot))
            if (
                is_lost
                and self._running.get(slot) is statement
                and slot.lent_at == statement.lent_at
                and slot.is_active
            ):
                slot.abort()
