"""The life of a request, the same on both frameworks. An adapter only translates the response."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from .. import metrics
from ..context.unit import Scope, UnitOfWork, scope
from .health import Reply
from .sticky import StickyClient

T = TypeVar("T")

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class Request(UnitOfWork):
    is_request = True
    is_background = False
    is_streaming = False
    """Set by whatever will end it in `serve`'s place, once the body is sent."""

    def __init__(self, method: str | None, client: StickyClient | None) -> None:
        super().__init__()
        self.may_use_reader = method in SAFE_METHODS
        self.client = client
        if client is not None:
            self.client_token = client.token

    def serve(self, respond: Callable[..., T], *arguments: object) -> T:
        """Call `respond` as this request, which then ends, wherever an exception lands."""
        outer = scope.get()
        try:
            scope.set(Scope(self))
            response = respond(self, *arguments)
            self._responded()
            return response
        except BaseException:
            self.ended = True  # Even if the next line never runs, the pools can then reclaim what it holds.
            self.end()
            raise
        finally:
            scope.set(outer)

    async def serve_async(
        self, respond: Callable[..., Awaitable[T]], end: Callable[[UnitOfWork], Awaitable[None]], *arguments: object
    ) -> T:
        """`end` ends it after a failure, once its sync code has stopped."""
        outer = scope.get()
        try:
            scope.set(Scope(self))
            response = await respond(self, *arguments)
            self._responded()
            return response
        except BaseException:
            await end(self)
            raise
        finally:
            scope.set(outer)

    def _responded(self) -> None:
        if not self.is_streaming:
            self.end()
        metrics.request_finished()

    def hides_timeout(self, status: int) -> bool:
        """Whether a middleware or an error handler has turned a pool's timeout into this status."""
        return self.timed_out and status == 500

    def overload_reply(self) -> Reply:
        """A client may repeat only a request that wrote nothing."""
        headers = [("Content-Type", "text/plain; charset=utf-8"), ("Cache-Control", "no-store")]
        return Reply(
            503, headers + [("Retry-After", "1")] * (not self.wrote), b"The database is busy or unavailable.\n"
        )

    @property
    def has_unrecorded_write(self) -> bool:
        return self.client is not None and self.client.has_unrecorded_write(self)

    def record_write(self) -> str | None:
        """The cookie's value, if it has written since the last call. This may wait for CACHE."""
        return None if self.client is None else self.client.note_write(self)


def current_request() -> Request | None:
    return unit if isinstance(unit := scope.get().unit, Request) else None
