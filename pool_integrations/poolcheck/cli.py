"""poolcheck's flags and exit codes, for manage.py, flask and the console script."""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TextIO, TypeVar

import psycopg

from .. import values
from ..config import DEFAULT, KEYS, DatabaseOptions, Options, Service
from ..errors import ConfigurationError
from .check import App, CannotCheck, Overrides, check
from .findings import printable
from .instances import instance
from .plan import ServerOverrides

T = TypeVar("T")

DESCRIPTION = "Check that the fleet fits the database, and what its pools are doing."
FITS, DOES_NOT_FIT, COULD_NOT_CHECK = 0, 1, 2
_WATCH_EVERY = 1.0
_CONNECT_TIMEOUT = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-open", metavar="N", help="try this MAX_OPEN")
    add("--max-connections", metavar="N", help="the server's limit, in place of asking it")
    add("--instance-class", metavar="CLASS", help="such as db.r6g.large, or serverless:2-16 (ACUs)")
    add("--reserved", metavar="N", help="all the slots to leave free, the server's own included")
    add("--service", action="append", metavar="NAME=TASKS[xPROCESSES[xTHREADS]]", help="at peak; repeats")
    add("--surge", metavar="FACTOR", help="how many times the tasks run during a deploy (default 2)")
    add("--offline", action="store_true", help="do not connect")
    add("--strict", action="store_true", help="exit 1 on warnings too")
    add("--json", action="store_true", help="print JSON")
    add("--watch", action="store_true", help="refresh every second, until Ctrl-C")
    parser.epilog = "Exit status: 0 fits, 1 does not, 2 could not check."
    parser.error = _refuse  # type: ignore[method-assign]


def parser(program: str) -> argparse.ArgumentParser:
    built = argparse.ArgumentParser(program, description=DESCRIPTION)
    add_arguments(built)
    return built


def _refuse(message: str) -> NoReturn:
    # A mistyped command line may hold a URL with its password.
    message = re.sub(r"\S+://\S*|password=\S*", "...", message)
    _complain(f"{message} (see --help)", sys.stderr)
    sys.exit(COULD_NOT_CHECK)


def _complain(problem: object, stream: TextIO) -> None:
    stream.write(f"poolcheck: {printable(str(problem))}\n")


def run(flags: Mapping[str, Any], app: Callable[[], App], out: TextIO | None = None, err: TextIO | None = None) -> int:
    out = out or sys.stdout
    try:
        overrides = _overrides(flags)
        checked = app()
        report = check(checked, overrides)
    except (CannotCheck, ConfigurationError) as problem:
        _complain(problem, err or sys.stderr)
        return COULD_NOT_CHECK
    from .render import Screen

    code = FITS if report.ok else DOES_NOT_FIT
    with Screen(out, as_json=flags["json"], watch=flags["watch"]) as screen:
        try:
            screen.show(report)
            while flags["watch"]:
                time.sleep(_WATCH_EVERY)
                try:
                    report = check(checked, overrides)
                    code = FITS if report.ok else DOES_NOT_FIT  # First, as Ctrl-C may come once it shows.
                    screen.show(report)
                except CannotCheck as problem:  # Watching a failover is what this is for.
                    code = COULD_NOT_CHECK
                    screen.show_problem(str(problem))
        except (KeyboardInterrupt, BrokenPipeError):
            pass
    return code


def _overrides(flags: Mapping[str, Any]) -> Overrides:
    def read(name: str, reader: Callable[[Any], T], value: object = None) -> T | None:
        value = flags[name] if value is None else value
        try:
            return None if value is None else reader(value)
        except ValueError as error:
            raise CannotCheck(f"--{name.replace('_', '-')} {value!r} cannot be used: {error}") from None

    services = (read("service", _service, text) for text in flags["service"] or ())
    return Overrides(
        ServerOverrides(
            read("max_connections", _size),
            read("instance_class", instance),
            read("reserved", values.count),
        ),
        max_open=read("max_open", _size),
        services=dict(filter(None, services)),
        surge=read("surge", lambda value: values.number(value, least=1)),
        offline=flags["offline"],
        strict=flags["strict"],
    )


def _size(value: object) -> int:
    if (size := values.positive_count(value)) > 262_143:
        raise ValueError("PostgreSQL allows 262143 connections at most")
    return size


def _service(text: str) -> tuple[str, Service]:
    name, _, sizes = text.partition("=")
    tasks, *rest = re.split(r"[xX×*]", sizes)
    try:
        if name.strip() and len(rest) <= 2:
            processes, threads = [*map(values.positive_count, rest), None, None][:2]
            return values.text(name), Service(values.count(tasks), processes, threads)
    except ValueError:
        pass
    raise ValueError("give NAME=TASKS[xPROCESSES[xTHREADS]], such as web=10x4x8")


@dataclass
class _Url:
    params: Mapping[str, Any]
    options: DatabaseOptions
    name: str = DEFAULT

    def connect_directly(self, role: str = "writer") -> psycopg.Connection[Any]:
        params: dict[str, Any] = {"connect_timeout": _CONNECT_TIMEOUT, **self.params}
        return psycopg.connect(**params, autocommit=True)


def _connection_params(url: str) -> Mapping[str, str]:
    with suppress(ValueError):
        if "://" in url and isinstance(params := KEYS["READER"](url), Mapping):  # It takes the same URLs.
            return params
    raise CannotCheck("give a URL like postgresql://user:password@host:5432/name, percent-encoded")


def _app_at(url: str | None) -> App:
    params = _connection_params(url.strip()) if url else {}
    options = Options(name="poolcheck")
    return App(options, [_Url(params, options.database(DEFAULT, host=params.get("host")))], has_settings=False)


def main() -> int:
    command = parser("poolcheck")
    command.add_argument("url", nargs="?", metavar="URL", help="postgresql://...; by default DATABASE_URL")
    flags = vars(command.parse_args())
    url = flags["url"] or os.environ.get("DATABASE_URL")
    if not url and not (flags["max_connections"] or flags["instance_class"]):
        _refuse("give a database URL, or --max-connections or --instance-class")
    return run(flags | {"offline": flags["offline"] or not url}, lambda: _app_at(url))
