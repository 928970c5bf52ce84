"""Makes each request a unit of work, and answers the health URLs ahead of everything else."""

import asyncio
from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.http import HttpRequest, HttpResponse

from ..context.unit import UnitOfWork, scope
from ..errors import PoolTimeout
from ..upstream import django as upstream
from ..web.health import HealthUrls, Reply
from ..web.request import Request, current_request
from ..web.sticky import COOKIE, StickyClient, StickyStore, same_site
from ..web.streaming import AsyncStream, Stream
from . import install
from .settings import options, shared_cache


class PoolMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self.is_async = iscoroutinefunction(get_response)
        if self.is_async:
            markcoroutinefunction(self)
        own = options()
        self.urls = HealthUrls(own, install.databases)
        cache = None if own.cache is None else shared_cache
        self.store = StickyStore(own, lambda: settings.SECRET_KEY, cache) if own.has_reader else None

    def __call__(self, request: HttpRequest) -> Any:
        if self.is_async:
            return self._call_async(request)
        if request.path_info in self.urls.pages:
            return self._health(request)
        return self._unit(request).serve(self._respond, request)

    async def _call_async(self, request: HttpRequest) -> Any:
        if request.path_info in self.urls.pages:
            is_instant = self.urls.is_instant(request.path_info)
            return self._health(request) if is_instant else await sync_to_async(self._health)(request)
        return await self._unit(request).serve_async(self._respond_async, _end_behind_the_view, request)

    def _unit(self, request: HttpRequest) -> Request:
        if (store := self.store) is None:
            return Request(request.method, None)
        authorization = request.META.get("HTTP_AUTHORIZATION")
        client = StickyClient(store, lambda: request.COOKIES, lambda: store.cache_key(request, authorization))
        return Request(request.method, client)

    def _respond(self, unit: Request, request: HttpRequest) -> Any:
        response = self.get_response(request)
        return self._finish(unit, request, response, unit.record_write())

    async def _respond_async(self, unit: Request, request: HttpRequest) -> Any:
        response = await self.get_response(request)
        cookie = await sync_to_async(unit.record_write)() if unit.has_unrecorded_write else None
        return self._finish(unit, request, response, cookie)

    def _finish(self, unit: Request, request: HttpRequest, response: Any, cookie: str | None) -> Any:
        if unit.hides_timeout(response.status_code):
            response = _response(unit.overload_reply())
        if cookie and self.store:
            response.set_cookie(
                COOKIE,
                cookie,
                self.store.lifetime,
                domain=settings.SESSION_COOKIE_DOMAIN,
                secure=request.is_secure() or settings.SESSION_COOKIE_SECURE,
                httponly=True,
                samesite=same_site(settings.SESSION_COOKIE_SAMESITE),
            )
        if not response.streaming:
            pass
        elif getattr(response, "file_to_stream", None) is not None:
            # Wrapping the content would cost the server its sendfile.
            upstream.on_close(response, unit.end)
            unit.is_streaming = True
        elif response.is_async:
            response.streaming_content = AsyncStream(unit, response.streaming_content, _end_behind_the_view)
        else:
            response.streaming_content = Stream(unit, response.streaming_content)
        return response

    def process_template_response(self, request: HttpRequest, response: Any) -> Any:
        if (unit := current_request()) is not None and unit.body_scope is not None:
            scope.set(unit.body_scope)
        return response

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        unit = current_request()
        return _response(unit.overload_reply()) if unit is not None and isinstance(exception, PoolTimeout) else None

    def _health(self, request: HttpRequest) -> HttpResponse:
        authorization = request.META.get("HTTP_AUTHORIZATION")
        return _response(self.urls.reply(request.method or "", request.path_info, authorization))


async def _end_behind_the_view(unit: UnitOfWork) -> None:
    """When a client hangs up, its task is cancelled, but sync code runs on in the request's thread."""
    await asyncio.shield(sync_to_async(unit.end)())


def _response(reply: Reply) -> HttpResponse:
    response = HttpResponse(reply.body, status=reply.status, headers=dict(reply.headers))
    upstream.skip_logging(response)  # Or Django would mail the admins once for each 503.
    return response
