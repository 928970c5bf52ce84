"""Points Django at its adapter."""

from .django.apps import PoolIntegrationsConfig

__all__ = ["PoolIntegrationsConfig"]
