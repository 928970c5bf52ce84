"""flask poolcheck"""

import sys
from typing import Protocol

import click
from flask import current_app
from flask.cli import with_appcontext

from ..cluster.database import Database
from ..config import Options


class _Extension(Protocol):
    options: Options
    databases: list[Database]
    unpooled: dict[str, str]


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@with_appcontext
def poolcheck(arguments: tuple[str, ...]) -> None:
    """Check that the fleet fits the database, and what its pools are doing."""
    from ..poolcheck import cli
    from ..poolcheck.check import App

    pool: _Extension = current_app.extensions["database_pool"]
    flags = vars(cli.parser("flask poolcheck").parse_args(arguments))
    sys.exit(cli.run(flags, lambda: App(pool.options, pool.databases, pool.unpooled)))
