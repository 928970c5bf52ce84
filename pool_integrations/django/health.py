"""The pool's check for django-health-check's HealthCheckView."""

import dataclasses

from health_check.base import HealthCheck
from health_check.exceptions import ServiceUnavailable

from ..web import health
from . import install


@dataclasses.dataclass
class DatabasePool(HealthCheck):  # type: ignore[misc]
    """Fails only when a writer is down: the view answers 500 to a warning too, and a busy pool is no fault."""

    alias: str | None = None
    """One database to check, in place of all that are pooled."""

    def run(self) -> None:
        databases = [database for database in install.databases() if self.alias in (None, database.name)]
        if self.alias is not None and not databases:
            raise ServiceUnavailable("no pooled database has this alias")
        if health.status(databases) == "down":
            raise ServiceUnavailable("the database is down")
