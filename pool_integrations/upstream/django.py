"""Django's private names, the underscored methods of a database wrapper included."""

from collections.abc import Callable
from typing import Any

from django.db.backends.signals import connection_created


class WrapperHooks:
    """A mixin that lets a pooled wrapper make its cursors and close in its own way."""

    is_pooled: bool

    def make_pooled_cursor(self, name: str | None) -> Any:
        raise NotImplementedError

    def close_pooled(self) -> None:
        raise NotImplementedError

    def _cursor(self, name: str | None = None) -> Any:
        if not self.is_pooled:
            return super()._cursor(name)  # type: ignore[misc]
        return self._prepare_cursor(self.make_pooled_cursor(name))  # type: ignore[attr-defined]

    def _close(self) -> Any:
        return self.close_pooled() if self.is_pooled else super()._close()  # type: ignore[misc]


def receivers_only_of(sender: type, actual_sender: type) -> list[Callable[..., object]]:
    """The handlers of connection_created that asked for one class, and so missed the other's signal."""
    signal: Any = connection_created
    if not any(key[1] == id(sender) for key, *_ in signal.receivers):
        return []
    served = signal._live_receivers(actual_sender)[0]
    return [receiver for receiver in signal._live_receivers(sender)[0] if receiver not in served]


def is_directed(queryset: Any, mark: type) -> bool:
    """Whether it has `.using()`, is made for a write, or follows from an instance whose alias lacks the mark."""
    instance = queryset._hints.get("instance")
    return bool(queryset._db or queryset._for_write or (instance is not None and type(instance._state.db) is not mark))


def on_close(response: Any, callback: Callable[[], None]) -> None:
    response._resource_closers.append(callback)


def skip_logging(response: Any) -> None:
    response._has_been_logged = True
