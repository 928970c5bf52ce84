"""Keeps a request's unit of work alive, and current, while its body streams."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from ..context.overrides import BoundContext
from ..context.unit import Scope, UnitOfWork
from .request import Request


class _Body:
    def __init__(self, unit: Request, chunks: Any) -> None:
        self._unit, self._chunks, self._context = unit, chunks, BoundContext(unit.body_scope or Scope(unit))
        unit.is_streaming = True

    def close(self) -> None:
        try:
            if hasattr(self._chunks, "close"):
                with self._context:
                    self._chunks.close()
        finally:
            self._unit.end()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not self._unit.ended and not is_finalizing():
            self._unit.end()


class Stream(_Body):
    def __iter__(self) -> Iterator[bytes]:
        unit = self._unit
        try:
            yield from self._context.iterate(self._chunks)
        finally:
            unit.end()
        if unit.client is not None:
            unit.client.outwait_late_write(unit)


class AsyncStream(_Body):
    def __init__(self, unit: Request, chunks: Any, end: Callable[[UnitOfWork], Awaitable[None]]) -> None:
        super().__init__(unit, chunks)
        self._end = end

    async def __aiter__(self) -> AsyncIterator[bytes]:
        unit = self._unit
        try:
            async for chunk in self._context.iterate_async(self._chunks):
                yield chunk
        finally:
            await self._end(unit)
        if unit.client is not None and unit.has_unrecorded_write:
            await asyncio.to_thread(unit.client.outwait_late_write, unit)
