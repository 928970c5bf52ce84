"""The health URLs, for any framework. Without the token a reply holds one word and nothing else."""

import hmac
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..cluster.database import Database
from ..config import Options
from ..metrics import workers

logger = logging.getLogger("pool_integrations")

_METHODS = ("GET", "HEAD", "OPTIONS")  # HAProxy probes with OPTIONS.
_BEST_FIRST = ("ok", "degraded", "down")


def status(databases: Iterable[Database]) -> str:
    """One status for all of an app's databases."""
    return max((database.health() for database in databases), key=_BEST_FIRST.index, default="ok")


@dataclass(frozen=True)
class Reply:
    status: int
    headers: list[tuple[str, str]]
    body: bytes


class HealthUrls:
    def __init__(self, options: Options, databases: Callable[[], Sequence[Database]]) -> None:
        self._options = options
        self._databases = databases
        self.pages = {
            f"{options.health_path}{page}{slash}": page
            for page in ("", "/live", "/metrics")
            for slash in ("", "/")
            if options.health_path
        }

    def is_instant(self, path: str) -> bool:
        return self.pages.get(path) == "/live"

    def reply(self, method: str, path: str, authorization: str | None) -> Reply:
        page = self.pages[path]
        if method not in _METHODS:
            reply = _json(405, {"status": "method not allowed"}, ("Allow", ", ".join(_METHODS)))
        elif page == "/live":
            reply = _json(200, {"status": "ok"})
        else:
            try:
                reply = (self._metrics if page else self._health)(self._has_token(authorization))
            except Exception:
                # A framework's debug page would show the settings to anyone.
                logger.exception("%s failed", path)
                reply = _json(503, {"status": "down"})
        return replace(reply, body=b"") if method == "HEAD" else reply

    def _has_token(self, authorization: str | None) -> bool:
        scheme, _, given = (authorization or "").strip().partition(" ")
        token = self._options.health_token
        if not token or scheme.lower() != "bearer":
            return False
        # Servers hand headers over as Latin-1.
        return hmac.compare_digest(given.strip().encode("latin-1", "replace"), token.encode())

    def _health(self, has_token: bool) -> Reply:
        databases = self._databases()
        body: dict[str, Any] = {"status": status(databases)}
        if has_token:
            pools = workers.of_host(self._options.name, databases)
            body["pools"] = [pool.as_dict() for pool in pools]
        return _json(503 if body["status"] == "down" else 200, body)

    def _metrics(self, has_token: bool) -> Reply:
        if not has_token:
            return _json(401, {"status": "unauthorized"}, ("WWW-Authenticate", "Bearer"))
        try:
            from ..metrics import prometheus
        except ImportError:
            return _json(501, {"status": 'pip install "pool-integrations[prometheus]"'})
        pools = workers.of_host(self._options.name, self._databases(), ended=True)
        return _reply(200, prometheus.CONTENT_TYPE, prometheus.render(pools))


def _json(status: int, body: object, *headers: tuple[str, str]) -> Reply:
    return _reply(status, "application/json", json.dumps(body).encode(), *headers)


def _reply(status: int, content_type: str, body: bytes, *headers: tuple[str, str]) -> Reply:
    fixed = {"Content-Type": content_type, "Content-Length": str(len(body)), "Cache-Control": "no-store"}
    return Reply(status, [*fixed.items(), *headers], body)
