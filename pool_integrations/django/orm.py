"""Tells the ORM's ordinary reads from those with `.using()` and those made for a write.

A router cannot: its answer lands in `instance._state.db`, which later writes fall back on. So
`QuerySet.db` is wrapped to return the same alias as a marked string, which reaches the compiler.
"""

import functools
from typing import Any, Protocol

from django.db.models import QuerySet

from ..upstream.django import is_directed


class Routable(str):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@functools.cache
def mark_querysets() -> None:
    stock = vars(QuerySet)["db"].fget

    def db(self: Any) -> Any:
        alias = stock(self)
        if is_directed(self, Routable):
            return str(alias) if type(alias) is Routable else alias
        return Routable(alias)

    QuerySet.db = property(db)  # type: ignore[assignment,method-assign]


class _Wrapper(Protocol):
    next_cursor_is_routable: bool


class _MarksItsCursor:
    """Only the first cursor after the outermost `as_sql` is the statement's own."""

    connection: _Wrapper
    using: str
    _is_executing = False

    def execute_sql(self, *args: Any, **kwargs: Any) -> Any:
        self._is_executing = type(self.using) is Routable
        try:
            return super().execute_sql(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._is_executing = self.connection.next_cursor_is_routable = False

    def as_sql(self, *args: Any, **kwargs: Any) -> Any:
        compiled = super().as_sql(*args, **kwargs)  # type: ignore[misc]
        self.connection.next_cursor_is_routable = self._is_executing
        return compiled


@functools.cache
def marking(compiler: type) -> type:
    return type(compiler.__name__, (_MarksItsCursor, compiler), {})
