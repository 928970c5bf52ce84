"""One status for all of an app's databases."""

from collections.abc import Iterable

from ..cluster import Database

_BEST_FIRST = ("ok", "degraded", "down")


def status(databases: Iterable[Database]) -> str:
    return max((database.health() for database in databases), key=_BEST_FIRST.index, default="ok")
