"""Makes each request and app context a unit of work, and answers the health URLs ahead of the app."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any

import flask
from werkzeug.http import dump_cookie, parse_cookie

from ..context.unit import UnitOfWork, scope
from ..errors import PoolTimeout
from ..upstream import flask as upstream
from ..web.health import HealthUrls, Reply
from ..web.request import Request, current_request
from ..web.sticky import COOKIE, StickyClient, StickyStore, same_site
from ..web.streaming import Stream

_OWN_UNIT = "_pool_integrations_unit"


class FlaskRequest(Request):
    has_lazy_body = True
    """Until Flask says otherwise: a WSGI middleware may run the app as its own body is read."""
    cache_key: Callable[[], str | None]
    cookie_header: Callable[[str], tuple[str, str]]
    start_response: Any
    deferred: tuple[Any, ...] | None = ()
    """The arguments for `start_response`; None once it may be called. Teardown functions run later, and may commit."""
    _server_write: Callable[[bytes], Any]

    def start_later(self, *start: Any) -> Any:
        if self.deferred is None:
            return self.start(start)
        self.deferred = start
        return self._write

    def start(self, start: tuple[Any, ...] | None) -> Any:
        self.deferred = None
        if start:
            if value := self.record_write():
                start = start[0], [*start[1], self.cookie_header(value)], *start[2:]
            self._server_write = write = self.start_response(*start)
            return write

    def _write(self, data: bytes) -> Any:
        self.start(self.deferred)
        return self._server_write(data)


class Wrapper:
    urls: HealthUrls | None = None
    store: StickyStore | None = None

    def __init__(self, app: flask.Flask) -> None:
        self.app, self.inner = app, app.wsgi_app
        # Flask's own hooks would cost each request more, and are refused once the app has served one.
        hooks: Any = app
        hooks.wsgi_app = self.serve
        hooks.handle_user_exception = _answering_timeouts(app.handle_user_exception)
        hooks.process_response = _noting_streams(app.process_response)
        hooks.do_teardown_appcontext = _ending_context(app.do_teardown_appcontext)
        flask.appcontext_pushed.connect(_begin_context, app, weak=False)

    def remember_with(self, store: StickyStore | None) -> None:
        self.store = store
        if store is not None:
            flask.request_tearing_down.connect(_settle_client_key, self.app)

    def serve(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        method, path = environ["REQUEST_METHOD"], environ.get("PATH_INFO", "")
        if self.urls is not None and path in self.urls.pages:
            reply = self.urls.reply(method, path, environ.get("HTTP_AUTHORIZATION"))
            start_response(*_start_of(reply))
            return [reply.body]
        request = FlaskRequest(method, None) if self.store is None else self._with_client(self.store, method, environ)
        request.start_response = start_response
        return request.serve(self._respond, environ)

    def _respond(self, request: FlaskRequest, environ: dict[str, Any]) -> Iterable[bytes]:
        body = self.inner(environ, request.start_later)
        if request.timed_out and request.deferred and request.hides_timeout(int(request.deferred[0][:3])):
            getattr(body, "close", lambda: None)()
            reply = request.overload_reply()
            request.deferred, body = _start_of(reply), [reply.body]
        request.start(request.deferred)
        return Stream(request, body) if request.has_lazy_body and not isinstance(body, list) else body

    def _with_client(self, store: StickyStore, method: str, environ: dict[str, Any]) -> FlaskRequest:
        key = _Key(store, environ.get("HTTP_AUTHORIZATION"))
        request = FlaskRequest(method, StickyClient(store, partial(parse_cookie, environ), key))
        request.may_use_reader &= not self.app.testing
        request.cache_key, request.cookie_header = key, partial(self._cookie_header, store, environ)
        return request

    def _cookie_header(self, store: StickyStore, environ: dict[str, Any], value: str) -> tuple[str, str]:
        config = self.app.config
        return "Set-Cookie", dump_cookie(
            COOKIE,
            value,
            store.lifetime,
            domain=config["SESSION_COOKIE_DOMAIN"] or None,
            secure=environ.get("wsgi.url_scheme") == "https" or config["SESSION_COOKIE_SECURE"],
            httponly=True,
            samesite=same_site(config["SESSION_COOKIE_SAMESITE"]),
            partitioned=config["SESSION_COOKIE_PARTITIONED"],
        )


def _start_of(reply: Reply) -> tuple[str, list[tuple[str, str]]]:
    return f"{reply.status} {HTTPStatus(reply.status).phrase}", list(reply.headers)


class _Key:
    """The client's key in CACHE. CLIENT_KEY may need Flask's context, so its last answer outlives that."""

    def __init__(self, store: StickyStore, authorization: str | None) -> None:
        self.store, self.authorization = store, authorization
        self.last: str | None = None

    def __call__(self) -> str | None:
        if flask.has_request_context():
            self.last = self.store.cache_key(flask.request, self.authorization)
        return self.last


def _answering_timeouts(stock: Callable[[Exception], Any]) -> Callable[[Exception], Any]:
    def handle_user_exception(error: Exception) -> Any:
        try:
            return stock(error)
        except PoolTimeout:
            if (request := current_request()) is None:
                raise
            reply = request.overload_reply()
            return reply.body, reply.status, reply.headers

    return handle_user_exception


def _noting_streams(stock: Callable[..., Any]) -> Callable[..., Any]:
    def process_response(*args: Any, **kwargs: Any) -> Any:
        response = stock(*args, **kwargs)
        if isinstance(unit := scope.get().unit, FlaskRequest):
            unit.has_lazy_body = response.is_streamed and not (
                response.direct_passthrough and response.content_length is not None
            )
        return response

    return process_response


def _settle_client_key(app: flask.Flask, **_: Any) -> None:
    unit = scope.get().unit
    if isinstance(unit, FlaskRequest) and unit.client is not None and (unit.states or not unit.may_use_reader):
        with contextlib.suppress(Exception):  # Reported when a read needs it.
            unit.cache_key()


def _begin_context(app: flask.Flask, **_: Any) -> None:
    current = scope.get()
    is_inside_one = current.unit is not None and not (current.unit.is_background or current.unit.ended)
    if not is_inside_one and _OWN_UNIT not in flask.g:
        setattr(flask.g, _OWN_UNIT, (unit := UnitOfWork(), current.unit))
        scope.set(replace(current, unit=unit))


def _ending_context(stock: Callable[..., None]) -> Callable[..., None]:
    """After every teardown function, and so after the session is closed."""

    def do_teardown_appcontext(*args: Any, **kwargs: Any) -> None:
        try:
            stock(*args, **kwargs)
        except BaseException as error:
            _close_sessions(error)
            raise
        finally:
            if (own := upstream.current_globals().pop(_OWN_UNIT, None)) is not None:
                scope.set(replace(scope.get(), unit=own[1]))
                own[0].end()

    return do_teardown_appcontext


def _close_sessions(error: BaseException) -> None:
    """Flask skips the teardown functions after one that raises, which would leave a transaction open for good."""
    for teardown in flask.current_app.teardown_appcontext_funcs:
        if upstream.closes_sessions(teardown):
            teardown(error)
