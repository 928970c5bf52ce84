"""Makes each request and app context a unit of work, and answers the health URLs ahead of the app."""

import contextlib
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any

import flask
from werkzeug.http import dump_cookie, parse_cookie

from .. import report
from ..cluster.clients import COOKIE, Client, Clients, same_site
from ..cluster.streams import Stream
from ..cluster.units import OVERLOAD_BODY, Request, Task, Unit, scope
from ..errors import PoolTimeout
from ..report.urls import HealthUrls

_OWN_UNIT = "_pool_integrations_unit"


class FlaskRequest(Request):
    is_streamed = True
    """Until Flask says otherwise: a WSGI middleware may run the app as its own body is read."""
    cache_key: Callable[[], str | None]


class Wrapper:
    urls: HealthUrls | None = None
    clients: Clients | None = None

    def __init__(self, app: flask.Flask) -> None:
        self.app, self.inner = app, app.wsgi_app
        app.wsgi_app = self  # type: ignore[method-assign]
        app.handle_user_exception = _answering_timeouts(app.handle_user_exception)  # type: ignore[method-assign,assignment]
        # First in the list, so last to run. Not a decorator, which Flask refuses once it has served a request.
        app.after_request_funcs.setdefault(None, []).insert(0, _note_streaming)
        flask.appcontext_pushed.connect(_begin_context, app)
        # A signal, as it comes after every teardown function, and so after the session is closed.
        flask.appcontext_tearing_down.connect(_end_context, app)

    def remember_with(self, clients: Clients | None) -> None:
        self.clients = clients
        if clients is not None:
            flask.request_tearing_down.connect(_settle_client_key, self.app)

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        method, path = environ["REQUEST_METHOD"], environ.get("PATH_INFO", "")
        if self.urls is not None and self.urls.serves(path):
            reply = self.urls.reply(method, path, environ.get("HTTP_AUTHORIZATION"))
            start_response(f"{reply.status} {HTTPStatus(reply.status).phrase}", list(reply.headers))
            return [reply.body]
        unit = self._unit(method, environ)
        # Teardown functions may commit, and run after start_response. So its call waits for them.
        waiting: list[Any] | None = []

        def start_later(*start: Any) -> Any:
            if waiting is None:
                return self._start(unit, environ, start_response, *start)
            waiting[:] = start
            return write

        def write(data: bytes) -> Any:
            nonlocal waiting, write
            start, waiting = waiting, None
            write = start_later(*start) if start else write
            return write(data)

        outer = unit.enter()
        try:
            body = self.inner(environ, start_later)
            start, waiting = waiting, None
            if start and unit.timed_out and start[0].startswith("500"):  # An error handler hid the timeout.
                getattr(body, "close", lambda: None)()
                start, body = (
                    ["503 SERVICE UNAVAILABLE", list(unit.overload_headers().items())],
                    [OVERLOAD_BODY.encode()],
                )
            if start:
                start_later(*start)
            report.request_finished()
            if unit.is_streamed and not isinstance(body, list):
                return Stream(unit, body)
            unit.end()
            return body
        except BaseException:
            unit.end()
            raise
        finally:
            scope.set(outer)

    def _unit(self, method: str, environ: dict[str, Any]) -> FlaskRequest:
        unit = FlaskRequest(None if self.app.testing else method)
        if (clients := self.clients) is not None:
            unit.cache_key = key = _Key(clients, environ.get("HTTP_AUTHORIZATION"))
            unit.client = Client(clients, lambda: parse_cookie(environ), key)
        return unit

    def _start(
        self,
        unit: FlaskRequest,
        environ: dict[str, Any],
        start_response: Any,
        status: str,
        headers: Any,
        *rest: Any,
    ) -> Any:
        unit.view_returned()
        if unit.client is not None and self.clients is not None and (value := unit.client.note_write(unit)):
            config = self.app.config
            cookie = dump_cookie(
                COOKIE,
                value,
                self.clients.mark_seconds,
                domain=config["SESSION_COOKIE_DOMAIN"] or None,
                secure=environ.get("wsgi.url_scheme") == "https" or config["SESSION_COOKIE_SECURE"],
                httponly=True,
                samesite=same_site(config["SESSION_COOKIE_SAMESITE"]),
                partitioned=config["SESSION_COOKIE_PARTITIONED"],
            )
            headers = [*headers, ("Set-Cookie", cookie)]
        return start_response(status, headers, *rest)


class _Key:
    """The client's key in CACHE. CLIENT_KEY may need Flask's context, so its last answer outlives that."""

    def __init__(self, clients: Clients, authorization: str | None) -> None:
        self.clients, self.authorization = clients, authorization
        self.last: str | None = None

    def __call__(self) -> str | None:
        if flask.has_request_context():
            self.last = self.clients.cache_key(flask.request, self.authorization)
        return self.last


def _answering_timeouts(stock: Callable[[Exception], Any]) -> Callable[[Exception], Any]:
    def handle_user_exception(error: Exception) -> Any:
        try:
            return stock(error)
        except PoolTimeout:
            if not isinstance(unit := scope.get().unit, Request):
                raise
            return OVERLOAD_BODY, 503, unit.overload_headers()

    return handle_user_exception


def _note_streaming(response: Any) -> Any:
    if isinstance(unit := scope.get().unit, FlaskRequest):
        unit.is_streamed = response.is_streamed and not (
            response.direct_passthrough and response.content_length is not None
        )
    return response


def _settle_client_key(app: flask.Flask, **_: Any) -> None:
    unit = scope.get().unit
    if isinstance(unit, FlaskRequest) and unit.client is not None and (unit.visits or not unit.may_use_reader):
        with contextlib.suppress(Exception):  # Reported when a read needs it.
            unit.cache_key()


def _begin_context(app: flask.Flask, **_: Any) -> None:
    current = scope.get()
    is_inside_one = isinstance(current.unit, Request | Task) and not current.unit.ended
    if not is_inside_one and _OWN_UNIT not in flask.g:
        setattr(flask.g, _OWN_UNIT, (unit := Unit(), current.unit))
        scope.set(current._replace(unit=unit))


def _end_context(app: flask.Flask, **_: Any) -> None:
    if (own := flask.g.pop(_OWN_UNIT, None)) is not None:
        scope.set(scope.get()._replace(unit=own[1]))
        own[0].end()
