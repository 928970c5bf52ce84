"""The TCP relay behind every endpoint. It runs in the supervisor, on the standard library alone.

Benchmarks run through it, so an undisturbed message costs one recv and one send, with no event-loop library.
"""

import select
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

CHUNK = 65536
MAX_QUEUED = 1 << 20  # Bytes held for one socket. Beyond this its peer is not read.
STARTUP = b"\x00\x03"  # The protocol's major version. SSL, GSS and cancel requests carry 1234 here.
TLS_HANDSHAKE = 0x16
READY_FOR_QUERY = b"Z\x00\x00\x00\x05"


class Loop:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.delayed: set[Side] = set()

    def watch(self, sock: socket.socket, on_readable: Callable[[], None]) -> None:
        self.selector.register(sock, selectors.EVENT_READ, (on_readable, None))

    def run_once(self, timeout: float) -> None:
        if self.delayed:
            # epoll rounds its timeout up to a millisecond. select does not.
            wait = min(side.queue[0][0] for side in self.delayed) - time.monotonic()
            select.select([self.selector], [], [], min(max(wait, 0), timeout))
            for side in list(self.delayed):
                side.flush()
            timeout = 0
        for key, events in self.selector.select(timeout):
            if events & selectors.EVENT_WRITE:
                key.data[1]()
            if events & selectors.EVENT_READ:
                key.data[0]()


class Side:
    """One socket of a relayed connection, with what waits to be sent to it. Empty bytes stand for EOF."""

    peer: "Side"

    def __init__(self, link: "Link", sock: socket.socket, on_data: Callable[[bytes], None]) -> None:
        self.link, self.sock, self.on_data = link, sock, on_data
        self.loop = link.listener.loop
        self.queue: deque[tuple[float, bytes]] = deque()
        self.queued = self.events = 0
        self.readable = self.blocked = False
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def open(self) -> None:
        self.sock.setblocking(False)
        self.readable = True
        self.update_events()

    def update_events(self) -> None:
        reading = self.readable and self.peer.queued < MAX_QUEUED
        events = selectors.EVENT_READ * reading | selectors.EVENT_WRITE * self.blocked
        if events != self.events:
            if self.events:
                self.loop.selector.unregister(self.sock)
            if events:
                self.loop.selector.register(self.sock, events, (self.read, self.flush))
            self.events = events

    def read(self) -> None:
        if not self.readable:
            return
        try:
            data = self.sock.recv(CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.readable = False
            self.update_events()
        self.on_data(data)

    def write(self, data: bytes) -> int:
        try:
            return self.sock.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # The read side reports the loss, after any last words from this socket.

    def send(self, data: bytes, delay: float = 0) -> None:
        if data and not (delay or self.queue or self.link.stalled):
            data = data[self.write(data) :]
            if not data:
                return
        self.queue.append((time.monotonic() + delay, data))
        self.queued += len(data)
        self.flush()

    def flush(self) -> None:
        self.blocked = False
        self.loop.delayed.discard(self)
        while self.queue and not (self.link.stalled or self.blocked):
            due, data = self.queue[0]
            if due > time.monotonic():
                self.loop.delayed.add(self)
                break
            if not data:
                self.link.close()
                return
            sent = self.write(data)
            self.queued -= sent
            self.queue.popleft()
            if sent < len(data):
                self.queue.appendleft((due, data[sent:]))
                self.blocked = True
        self.update_events()
        self.peer.update_events()

    def close(self) -> None:
        self.readable = self.blocked = False
        self.queue.clear()
        self.loop.delayed.discard(self)
        self.update_events()
        self.sock.close()


class Link:
    """A client's connection, and the one made to a node on its behalf."""

    def __init__(self, listener: "Listener", sock: socket.socket, target: tuple[str, int]) -> None:
        self.listener = listener
        self.unreached: tuple[str, int] | None = target
        self.stalled = listener.stalled
        self.started = False
        self.answered = True
        self.dropped_tail: bytes | None = None  # The end of the reply that is being lost, if one is.
        self.client = Side(self, sock, self.from_client)
        self.server = Side(self, socket.socket(), self.from_server)
        self.client.peer, self.server.peer = self.server, self.client
        listener.links.add(self)
        self.client.open()
        if not self.stalled:
            self.flow()

    def flow(self) -> None:
        self.stalled = False
        if self.unreached:
            self.server.sock.settimeout(1)
            if self.server.sock.connect_ex(self.unreached):
                self.close()
                return
            self.unreached = None
            self.server.open()
        self.server.flush()
        self.client.flush()

    def from_client(self, data: bytes) -> None:
        listener = self.listener
        if not data:
            listener.sessions.discard(self)
        else:
            if self.answered:
                self.answered = False
                listener.round_trips += 1
            if not self.started and (data[4:6] == STARTUP or data[0] == TLS_HANDSHAKE):
                self.started = True
                listener.count_session(self)
            if listener.doomed is not None and listener.doomed in data:
                listener.doomed, self.dropped_tail = None, b""
        # The whole round trip's delay is spent on the way in: one timer is more exact than two.
        self.server.send(data, listener.latency)

    def from_server(self, data: bytes) -> None:
        self.answered = True
        if self.dropped_tail is not None:
            self.dropped_tail = (self.dropped_tail + data)[-6:]
            if data and not self.dropped_tail.startswith(READY_FOR_QUERY):
                return
            data = b""
        self.client.send(data)

    def close(self) -> None:
        self.listener.links.discard(self)
        self.listener.sessions.discard(self)
        self.client.close()
        self.server.close()


class Listener:
    """The relay's side of an `Endpoint`, which documents the commands."""

    def __init__(self, loop: Loop, host: str, port: int) -> None:
        self.loop = loop
        self.targets: deque[tuple[str, int]] = deque()
        self.links: set[Link] = set()
        self.sessions: set[Link] = set()
        self.stalled = False
        self.latency = 0.0
        self.doomed: bytes | None = None
        self.round_trips = self.peak = 0
        self.sock = socket.create_server((host, port), backlog=1024)
        self.sock.setblocking(False)
        loop.watch(self.sock, self.accept)

    def accept(self) -> None:
        with suppress(OSError):  # The client has left already, or this listener has just closed.
            Link(self, self.sock.accept()[0], self.targets[0])
            self.targets.rotate(-1)

    def count_session(self, link: Link) -> None:
        if len(self.sessions) >= self.peak:
            # A client that closed one connection and then opened this one never had both.
            for other in list(self.sessions):
                other.client.read()  # Its goodbye,
                other.client.read()  # and the EOF.
        self.sessions.add(link)
        self.peak = max(self.peak, len(self.sessions))

    def move(self, targets: list[tuple[str, int]]) -> None:
        self.targets = deque((host, port) for host, port in targets)
        self.stalled = False

    def cut(self) -> None:
        for link in list(self.links):
            link.close()

    def delay(self, seconds: float) -> None:
        self.latency = seconds

    def stall(self) -> None:
        self.stalled = True
        for link in self.links:
            link.stalled = True

    def resume(self) -> None:
        self.stalled = False
        for link in list(self.links):
            link.flow()

    def lose_reply(self, pattern: str | None) -> None:
        self.doomed = None if pattern is None else bytes.fromhex(pattern)

    def counters(self) -> dict[str, int]:
        return {"round_trips": self.round_trips, "peak": self.peak}

    def reset_peak(self) -> None:
        self.peak = len(self.sessions)

    def close(self) -> None:
        self.cut()
        self.loop.selector.unregister(self.sock)
        self.sock.close()
