"""manage.py poolcheck"""

import sys
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from ..poolcheck import cli
from ..poolcheck.check import App
from . import wiring


def app() -> App:
    return App(wiring.options(), wiring.databases(), wiring.unpooled())


class Command(BaseCommand):
    help = cli.DESCRIPTION
    requires_system_checks = []  # The findings include them.

    def add_arguments(self, parser: CommandParser) -> None:
        cli.add_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        if code := cli.run(options, app, options.get("stdout"), options.get("stderr")):
            sys.exit(code)
