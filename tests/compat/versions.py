"""The core of our own suite, at the floors in pyproject.toml and on the newest of everything."""

import tomllib

from .environments import ROOT, Environment, pythons
from .outcomes import compare, run_pytest

CORE = [f"tests/{name}" for name in ("pool", "sql", "connection", "cluster", "web", "sqlalchemy", "django", "flask")]
CORE += ["tests/test_config.py", "tests/test_upstream.py", "tests/poolcheck/test_commands.py"]
NOT_FOR_THE_CORE = {"django-stubs", "ruff", "uv", "uwsgi"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def oldest(options):
    ranges = [*PROJECT["dependencies"], *EXTRAS["django"], *EXTRAS["flask"]]
    return _run("oldest", pythons()[0], [each.partition(",")[0].replace(">=", "==") for each in ranges], options)


def newest(options):
    return _run("newest", pythons()[-1], [], options)


def _run(name, python, pins, options):
    wanted = [each for each in EXTRAS["dev"] if each not in NOT_FOR_THE_CORE]
    environment = Environment(name, *pins, *wanted, python=python)
    title = environment.describe("python", "django", "flask", "sqlalchemy", "psycopg")
    outcomes, log = run_pytest(environment, "core", options.only or CORE, cwd=ROOT, PYTHONPATH="")
    skipped = {test: outcome for test, outcome in outcomes.items() if outcome == "skipped"}
    yield compare(title, outcomes, skipped, {}, log)
