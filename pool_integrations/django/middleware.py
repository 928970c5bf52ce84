"""Makes each request a unit of work, and answers the health URLs ahead of everything else."""

import asyncio
from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.http import HttpRequest, HttpResponse

from .. import metrics
from ..cluster.clients import COOKIE, Client, Clients, has_news, same_site
from ..cluster.streams import AsyncStream, Stream
from ..cluster.units import OVERLOAD_BODY, Request, scope
from ..errors import PoolTimeout
from ..web.health import HealthUrls
from . import wiring


class PoolMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self.is_async = iscoroutinefunction(get_response)
        if self.is_async:
            markcoroutinefunction(self)
        options = wiring.options()
        self.urls = HealthUrls(options, wiring.databases)
        cache = None if options.cache is None else wiring.shared_cache
        self.clients = Clients(options, lambda: settings.SECRET_KEY, cache) if options.has_reader else None

    def __call__(self, request: HttpRequest) -> Any:
        if self.is_async:
            return self._call_async(request)
        if request.path_info in self.urls.pages:
            return self._health(request)
        unit = self._unit(request)
        outer = unit.enter()
        try:
            response = self.get_response(request)
            unit.view_returned()
            return self._finish(unit, request, response, unit.client.note_write(unit) if unit.client else None)
        except BaseException:
            unit.end()
            raise
        finally:
            scope.set(outer)

    async def _call_async(self, request: HttpRequest) -> Any:
        if request.path_info in self.urls.pages:
            is_instant = self.urls.is_instant(request.path_info)
            return self._health(request) if is_instant else await sync_to_async(self._health)(request)
        unit = self._unit(request)
        outer = unit.enter()
        try:
            response = await self.get_response(request)
            unit.view_returned()
            cookie = await sync_to_async(unit.client.note_write)(unit) if unit.client and has_news(unit) else None
            return self._finish(unit, request, response, cookie)
        except BaseException:
            await _end_behind_the_view(unit)
            raise
        finally:
            scope.set(outer)

    def _unit(self, request: HttpRequest) -> Request:
        unit = Request(request.method)
        if (clients := self.clients) is not None:
            authorization = request.META.get("HTTP_AUTHORIZATION")
            unit.client = Client(clients, lambda: request.COOKIES, lambda: clients.cache_key(request, authorization))
        return unit

    def _finish(self, unit: Request, request: HttpRequest, response: Any, cookie: str | None) -> Any:
        if unit.timed_out and response.status_code == 500:  # The timeout was in a middleware.
            response = _overloaded(unit)
        if cookie and self.clients:
            response.set_cookie(
                COOKIE,
                cookie,
                self.clients.mark_seconds,
                domain=settings.SESSION_COOKIE_DOMAIN,
                secure=request.is_secure() or settings.SESSION_COOKIE_SECURE,
                httponly=True,
                samesite=same_site(settings.SESSION_COOKIE_SAMESITE),
            )
        if not response.streaming:
            unit.end()
        elif getattr(response, "file_to_stream", None) is not None:
            # Wrapping the content would cost the server its sendfile. Django's private list is run on close.
            response._resource_closers.append(unit.end)
        elif response.is_async:
            response.streaming_content = AsyncStream(unit, response.streaming_content, _end_behind_the_view)
        else:
            response.streaming_content = Stream(unit, response.streaming_content)
        metrics.request_finished()
        return response

    def process_template_response(self, request: HttpRequest, response: Any) -> Any:
        if isinstance(unit := scope.get().unit, Request) and unit.body_scope is not None:
            scope.set(unit.body_scope)
        return response

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        unit = scope.get().unit
        if not isinstance(exception, PoolTimeout) or not isinstance(unit, Request):
            return None
        return _overloaded(unit)

    def _health(self, request: HttpRequest) -> HttpResponse:
        reply = self.urls.reply(request.method or "", request.path_info, request.META.get("HTTP_AUTHORIZATION"))
        return _unlogged(HttpResponse(reply.body, status=reply.status, headers=dict(reply.headers)))


async def _end_behind_the_view(unit: Request) -> None:
    """When a client hangs up, its task is cancelled, but sync code runs on in the request's thread."""
    await asyncio.shield(sync_to_async(unit.end)())


def _overloaded(unit: Request) -> HttpResponse:
    return _unlogged(HttpResponse(OVERLOAD_BODY, status=503, headers=unit.overload_headers()))


def _unlogged(response: HttpResponse) -> HttpResponse:
    # Django's private flag, without which it mails the admins once for each 503.
    response._has_been_logged = True  # type: ignore[attr-defined]
    return response
