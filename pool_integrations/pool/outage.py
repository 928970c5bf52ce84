"""Whether a pool's server can be reached."""

import time

FORGET_AFTER = 65.0
"""Seconds without a failed connect. Longer than the usual gap between health checks."""


class OutageState:
    def __init__(self) -> None:
        self.failing_since: float | None = None
        """While set, only one caller at a time gets a slot to connect in."""
        self.failed_at = self.worked_at = self.connected_at = 0.0
        self.last_failure: str | None = None

    def failed(self, reason: str) -> None:
        now = time.monotonic()
        if self.failing_since is None or now - self.failed_at > FORGET_AFTER:
            self.failing_since = now
        self.last_failure, self.failed_at = reason, now

    def connected(self) -> None:
        self.worked_at = self.connected_at = time.monotonic()

    def recovered(self) -> None:
        self.failing_since = None

    def down_for(self) -> float | None:
        """The outage's age. A server that refuses new connections but serves the open ones is not out."""
        since, now = self.failing_since, time.monotonic()
        return None if since is None or now - self.failed_at > FORGET_AFTER else now - max(since, self.worked_at)
