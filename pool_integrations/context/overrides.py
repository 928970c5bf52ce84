"""use_writer, use_reader and use_pool, and the means to carry a scope through a generator."""

import functools
import inspect
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar, cast, overload

from .unit import Scope, scope

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Kept in the context, not on the override, so that one override object can serve many tasks at once.
_outer_scopes: ContextVar[tuple[Scope, ...]] = ContextVar("pool_integrations.outer_scopes", default=())


class BoundContext:
    """A scope that is current only while a generator runs, with whatever overrides it has open."""

    def __init__(self, own: Scope) -> None:
        self._other: tuple[Scope, tuple[Scope, ...]] = own, ()

    def __enter__(self) -> None:
        current = scope.get(), _outer_scopes.get()
        scope.set(self._other[0])
        _outer_scopes.set(self._other[1])
        self._other = current

    def __exit__(self, *error: object) -> None:
        self.__enter__()

    def iterate(self, items: Iterable[T]) -> Generator[T, Any, Any]:
        with self:
            iterator: Any = iter(items)
        step, argument = None, None
        while True:
            try:
                with self:
                    item = next(iterator) if step is None else step(argument)
            except StopIteration as stop:
                return stop.value
            try:
                argument = yield item
                step = None if argument is None else iterator.send
            except BaseException as error:
                if not hasattr(iterator, "throw"):
                    raise
                step, argument = iterator.throw, error

    async def iterate_async(self, items: AsyncIterable[T]) -> AsyncGenerator[T, Any]:
        iterator: Any = aiter(items)
        step, argument = None, None
        while True:
            try:
                with self:
                    item = await (anext(iterator) if step is None else step(argument))
            except StopAsyncIteration:
                return
            try:
                argument = yield item
                step = None if argument is None else iterator.asend
            except BaseException as error:
                if not hasattr(iterator, "athrow"):
                    raise
                step, argument = iterator.athrow, error


class Override:
    """A context manager and a decorator, for plain and async code and for generators."""

    def __init__(self, *, role: str | None = None, pool: str | None = None) -> None:
        self._role, self._pool = role, pool

    def _applied(self) -> Scope:
        outer = scope.get()
        since = time.monotonic() if self._role == "reader" and outer.since < 0 else outer.since
        return Scope(outer.unit, self._role or outer.role, self._pool or outer.pool, since)

    def __enter__(self) -> None:
        _outer_scopes.set((*_outer_scopes.get(), scope.get()))
        scope.set(self._applied())

    def __exit__(self, *error: object) -> None:
        # Empty only when the collector closes an abandoned generator in some other context.
        if outer := _outer_scopes.get():
            scope.set(outer[-1])
            _outer_scopes.set(outer[:-1])

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    def __call__(self, function: F) -> F:
        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return _bind_result(await function(*args, **kwargs))

        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from BoundContext(self._applied()).iterate(function(*args, **kwargs)))

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = _bind_result(function(*args, **kwargs))
            # Django's async class-based views are plain functions that return a coroutine.
            return self(_wait_for)(result) if inspect.iscoroutine(result) else result

        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        return cast(F, functools.wraps(function)(wrapper))


def _bind_result(result: Any) -> Any:
    """Let the current overrides cover a result that runs its queries later: a generator, a stream or a template."""
    current = scope.get()
    if inspect.isgenerator(result):
        return BoundContext(current).iterate(result)
    if inspect.isasyncgen(result):
        return BoundContext(current).iterate_async(result)
    response = result[0] if type(result) is tuple and result else result
    is_response = inspect.isgenerator(response) or hasattr(type(response), "status_code")
    if is_response and current.unit is not None and current.unit.is_request:
        current.unit.body_scope = current.unit.body_scope or current
    return result


async def _wait_for(coroutine: Any) -> Any:
    return await coroutine


@overload
def use_writer() -> Override: ...
@overload
def use_writer(function: F, /) -> F: ...
def use_writer(function: F | None = None, /) -> Override | F:
    """Run every statement on the writer."""
    override = Override(role="writer")
    return override if function is None else override(function)


@overload
def use_reader() -> Override: ...
@overload
def use_reader(function: F, /) -> F: ...
def use_reader(function: F | None = None, /) -> Override | F:
    """Let reads use the reader in a POST, a task or a command. Every other routing rule still holds."""
    override = Override(role="reader")
    return override if function is None else override(function)


def use_pool(name: str) -> Override:
    """Borrow from one of POOLS, or from "default"."""
    if not isinstance(name, str) or not name.strip():
        raise TypeError('use_pool needs the name of one of POOLS, as in use_pool("reports")')
    return Override(pool=name.strip())
