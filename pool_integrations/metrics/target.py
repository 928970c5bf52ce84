"""What reporting needs to know of a database."""

from collections.abc import Mapping
from typing import Any, Protocol

import psycopg

from ..config import DatabaseOptions


class Target(Protocol):
    """The part of a `Database` that a bare URL can stand in for."""

    name: str
    options: DatabaseOptions

    @property
    def params(self) -> Mapping[str, Any]: ...

    def connect_directly(self, role: str = "writer") -> psycopg.Connection[Any]: ...


def endpoints_of(database: Target) -> dict[str, Mapping[str, Any]]:
    """The libpq parameters of the writer, and of the reader if there is one."""
    reader = database.options.reader
    return {"writer": database.params} | ({} if reader is None else {"reader": {**database.params, **reader}})
