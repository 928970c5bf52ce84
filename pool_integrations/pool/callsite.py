"""Finds the application's line behind a database call."""

import functools
from types import FrameType

_LIBRARIES = frozenset(
    "asgiref concurrent contextlib django flask flask_sqlalchemy flask_sqlalchemy_lite functools gevent "  # noqa: SIM905
    "jinja2 opentelemetry pool_integrations psycopg sentry_sdk sqlalchemy threading werkzeug".split()
)


@functools.lru_cache(maxsize=4096)
def _is_library(module: str | None) -> bool:
    return module is None or module.partition(".")[0] in _LIBRARIES


def call_site(frame: FrameType | None) -> str:
    while frame is not None:
        if not _is_library(module := frame.f_globals.get("__name__")):
            return f"{module.replace('.', '/')}.py:{frame.f_lineno} in {frame.f_code.co_name}"  # type: ignore[union-attr]
        frame = frame.f_back
    return "framework code"
