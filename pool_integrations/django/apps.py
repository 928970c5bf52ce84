from typing import Any

from django.apps import AppConfig

from ..web.celery import follow_celery
from . import install


class PoolIntegrationsConfig(AppConfig):
    name = "pool_integrations"
    verbose_name = "Database pool"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Here, not in ready(): defining the first model already builds the default connection.
        install.install()

    def ready(self) -> None:
        from . import checks

        checks.register()
        install.check_settings()
        follow_celery()
