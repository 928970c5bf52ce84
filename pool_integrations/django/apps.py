from typing import Any

from django.apps import AppConfig

from ..cluster.tasks import follow_celery
from . import wiring


class PoolIntegrationsConfig(AppConfig):
    name = "pool_integrations"
    verbose_name = "Database pool"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Here, not in ready(): defining the first model already builds the default connection.
        wiring.wire()

    def ready(self) -> None:
        from . import checks

        checks.register()
        wiring.check_settings()
        follow_celery()
