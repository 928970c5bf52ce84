"""Makes each request and app context a unit of work, and answers the health URLs ahead of the app."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any

import flask
from werkzeug.http import dump_cookie, parse_cookie

from .. import metrics
from ..cluster.clients import COOKIE, Client, Clients, same_site
from ..cluster.streams import Stream
from ..cluster.units import OVERLOAD_BODY, Request, Task, Unit, scope
from ..errors import PoolTimeout
from ..web.health import HealthUrls

_OWN_UNIT = "_pool_integrations_unit"
# Private names of Flask-SQLAlchemy and its Lite. Either may run twice.
_SESSION_TEARDOWNS = {
    ("flask_sqlalchemy.extension", "_teardown_session"),
    ("flask_sqlalchemy_lite._extension", "_close_sessions"),
}
_current_globals = flask.g._get_current_object


class FlaskRequest(Request):
    is_streamed = True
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
            self.view_returned()
            if self.client is not None and (value := self.client.note_write(self)):
                start = start[0], [*start[1], self.cookie_header(value)], *start[2:]
            self._server_write = write = self.start_response(*start)
            return write

    def _write(self, data: bytes) -> Any:
        self.start(self.deferred)
        return self._server_write(data)


class Wrapper:
    urls: HealthUrls | None = None
    clients: Clients | None = None

    def __init__(self, app: flask.Flask) -> None:
        self.app, self.inner = app, app.wsgi_app
        # Flask's own hooks would cost each request more, and are refused once the app has served one.
        hooks: Any = app
        hooks.wsgi_app = self.serve
        hooks.handle_user_exception = _answering_timeouts(app.handle_user_exception)
        hooks.process_response = _noting_streams(app.process_response)
        hooks.do_teardown_appcontext = _ending_context(app.do_teardown_appcontext)
        flask.appcontext_pushed.connect(_begin_context, app, weak=False)

    def remember_with(self, clients: Clients | None) -> None:
        self.clients = clients
        if clients is not None:
            flask.request_tearing_down.connect(_settle_client_key, self.app)

    def serve(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        method, path = environ["REQUEST_METHOD"], environ.get("PATH_INFO", "")
        if self.urls is not None and path in self.urls.pages:
            reply = self.urls.reply(method, path, environ.get("HTTP_AUTHORIZATION"))
            start_response(f"{reply.status} {HTTPStatus(reply.status).phrase}", list(reply.headers))
            return [reply.body]
        unit = FlaskRequest(method)
        unit.start_response = start_response
        if self.clients is not None:
            self._know_client(unit, self.clients, environ)
        outer = unit.enter()
        try:
            body = self.inner(environ, unit.start_later)
            if unit.timed_out and unit.deferred and unit.deferred[0].startswith("500"):  # An error handler hid it.
                getattr(body, "close", lambda: None)()
                unit.deferred = "503 SERVICE UNAVAILABLE", list(unit.overload_headers().items())
                body = [OVERLOAD_BODY.encode()]
            unit.start(unit.deferred)
            metrics.request_finished()
            if unit.is_streamed and not isinstance(body, list):
                return Stream(unit, body)
            unit.end()
            return body
        except BaseException:
            unit.end()
            raise
        finally:
            scope.set(outer)

    def _know_client(self, unit: FlaskRequest, clients: Clients, environ: dict[str, Any]) -> None:
        if self.app.testing:
            unit.may_use_reader = False
        unit.cache_key = key = _Key(clients, environ.get("HTTP_AUTHORIZATION"))
        unit.client = Client(clients, partial(parse_cookie, environ), key)
        unit.cookie_header = partial(self._cookie_header, clients, environ)

    def _cookie_header(self, clients: Clients, environ: dict[str, Any], value: str) -> tuple[str, str]:
        config = self.app.config
        return "Set-Cookie", dump_cookie(
            COOKIE,
            value,
            clients.mark_seconds,
            domain=config["SESSION_COOKIE_DOMAIN"] or None,
            secure=environ.get("wsgi.url_scheme") == "https" or config["SESSION_COOKIE_SECURE"],
            httponly=True,
            samesite=same_site(config["SESSION_COOKIE_SAMESITE"]),
            partitioned=config["SESSION_COOKIE_PARTITIONED"],
        )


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


def _noting_streams(stock: Callable[..., Any]) -> Callable[..., Any]:
    def process_response(*args: Any, **kwargs: Any) -> Any:
        response = stock(*args, **kwargs)
        if isinstance(unit := scope.get().unit, FlaskRequest):
            unit.is_streamed = response.is_streamed and not (
                response.direct_passthrough and response.content_length is not None
            )
        return response

    return process_response


def _settle_client_key(app: flask.Flask, **_: Any) -> None:
    unit = scope.get().unit
    if isinstance(unit, FlaskRequest) and unit.client is not None and (unit.visits or not unit.may_use_reader):
        with contextlib.suppress(Exception):  # Reported when a read needs it.
            unit.cache_key()


def _begin_context(app: flask.Flask, **_: Any) -> None:
    current = scope.get()
    is_inside_one = isinstance(current.unit, (Request, Task)) and not current.unit.ended
    if not is_inside_one and _OWN_UNIT not in flask.g:
        setattr(flask.g, _OWN_UNIT, (unit := Unit(), current.unit))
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
            if (own := _current_globals().pop(_OWN_UNIT, None)) is not None:
                scope.set(replace(scope.get(), unit=own[1]))
                own[0].end()

    return do_teardown_appcontext


def _close_sessions(error: BaseException) -> None:
    """Flask skips the teardown functions after one that raises, which would leave a transaction open for good."""
    for teardown in flask.current_app.teardown_appcontext_funcs:
        if (getattr(teardown, "__module__", None), getattr(teardown, "__name__", None)) in _SESSION_TEARDOWNS:
            teardown(error)
