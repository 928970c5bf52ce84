"""An address that leads to a node, as a cluster's DNS name does, over a network that can misbehave."""

import ipaddress
from typing import Any

from pool_integrations.testing.node import Address, Node
from pool_integrations.testing.supervisor import Supervisor, free_port


class Endpoint(Address):
    """A TCP relay. While its node is down, it closes each new connection at once."""

    def __init__(self, supervisor: Supervisor, node: Node, host: str, port: int) -> None:
        if not ipaddress.IPv4Address(host).is_loopback:
            raise ValueError(f"An endpoint gives superuser access, so its host must be 127.x.x.x, not {host}.")
        super().__init__(host, port or free_port(host))
        self._supervisor = supervisor
        self._index = supervisor.call("listen", host, self.port, [(node.host, node.port)])

    def move(self, *nodes: Node) -> None:
        """Send new connections to these nodes in turn, even after `stall()`. Existing ones stay put."""
        if not nodes:
            raise ValueError("move() needs at least one node.")
        self._call("move", [(node.host, node.port) for node in nodes])

    def cut(self) -> None:
        """Close the existing connections."""
        self._call("cut")

    def delay(self, seconds: float) -> None:
        """Add this much to every round trip."""
        self._call("delay", float(seconds))

    def stall(self) -> None:
        """Make existing and new connections silent, with their sockets open."""
        self._call("stall")

    def resume(self) -> None:
        """End a stall, and deliver what it held back."""
        self._call("resume")

    def lose_reply(self, pattern: bytes | None) -> None:
        """Once, let the server finish the next message that contains `pattern`, then cut without replying.

        None calls it off. Nothing matches inside TLS.
        """
        self._call("lose_reply", None if pattern is None else pattern.hex())

    @property
    def round_trips(self) -> int:
        """How often a client has spoken after the server, or first."""
        return int(self._call("counters")["round_trips"])

    @property
    def peak_connections(self) -> int:
        """The most sessions that clients had open at once. A cancel request is none, unless it uses TLS."""
        return int(self._call("counters")["peak"])

    def reset_peak(self) -> None:
        """Start again from the number of sessions open now."""
        self._call("reset_peak")

    def close(self) -> None:
        """Close the existing connections and refuse new ones, for good."""
        self._call("close")

    def _call(self, command: str, *arguments: object) -> Any:
        return self._supervisor.call("relay", self._index, command, *arguments)
