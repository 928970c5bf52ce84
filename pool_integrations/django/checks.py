"""poolcheck's findings about the settings, as system checks. They never connect."""

from typing import Any

from django.core import checks


def register() -> None:
    checks.register(check_settings, "database_pool")


def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    from ..poolcheck.check import settings_findings
    from .command import app

    # Never errors, which would stop `migrate` and `shell` just when someone needs them.
    return [
        checks.Warning(finding.message, hint=finding.remedy, id=f"pool_integrations.{finding.id}")
        for finding in settings_findings(app())
        if finding.level != "info"
    ]
