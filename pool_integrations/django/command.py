"""manage.py poolcheck"""

import sys
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from ..poolcheck import cli
from ..poolcheck.check import App
from . import install
from .settings import options


def app() -> App:
    return App(options(), install.databases(), install.unpooled())


class Command(BaseCommand):
    help = cli.DESCRIPTION
    requires_system_checks = []  # The findings include them.

    def add_arguments(self, parser: CommandParser) -> None:
        cli.add_arguments(parser)

    def handle(self, *args: Any, **flags: Any) -> None:
        if code := cli.run(flags, app, flags.get("stdout"), flags.get("stderr")):
            sys.exit(code)
