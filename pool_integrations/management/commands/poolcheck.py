"""Django looks for commands here."""

from ...django.command import Command

__all__ = ["Command"]
