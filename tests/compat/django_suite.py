"""Django's own test suite."""

import json
import tempfile
from pathlib import Path

from pool_integrations.testing import LocalCluster

from .environments import Environment, pythons
from .outcomes import compare

DATABASE_HEAVY = [
    "backends",
    "transactions",
    "transaction_hooks",
    "select_for_update",
    "queries",
    "get_or_create",
    "delete",
    "multiple_database",
    "postgres_tests",
    "async",
    "asgi",
    "handlers",
    "servers",
    "test_utils",
    "basic",
    "raw_query",
    "queryset_pickle",
    "db_utils",
    "bulk_create",
    "prefetch_related",
    "timezones",
    "schema",
    "migrations",
]
BY_ENGINE_NAME = ["backends", "transactions", "transaction_hooks", "db_utils"]
NOT_TESTS = ["import_error_package", "test_runner_apps"]
AT_ONCE = 40
_NATIVE = "backends.postgresql.tests.Tests."
ALLOWED = {
    f"{_NATIVE}test_connect_pool": "expects the native pool to run out, but an idle connection of ours holds nothing",
    f"{_NATIVE}test_pooling_health_checks": "reads a private attribute of the native pool",
    f"{_NATIVE}test_pool_check_can_be_overridden": "reads a private attribute of the native pool",
    f"{_NATIVE}test_pooling_not_support_persistent_connections": "expects the native pool to refuse CONN_MAX_AGE",
}


def django_5(options):
    return _run("django-5", "django>=5.2,<5.3", pythons()[0], options)


def django_6(options):
    return _run("django-6", "django>=6,<7", pythons()[-1], options)


def _run(name, requirement, python, options):
    extras = ["psycopg[pool]", "jinja2", "pillow", "pyyaml", "docutils", "tblib"]
    environment = Environment(name, requirement, "django-health-check", *extras, python=python)
    tests = environment.source("django") / "tests"
    print(environment.describe("python", "django", "psycopg", "sqlalchemy"), flush=True)
    with LocalCluster(standbys=0) as cluster:
        for title, mode, labels in _batches(tests, options):
            settings = {"PORT": cluster.primary.port, "GIS": "yes" if labels[0].startswith("gis_tests") else ""}
            ours, log = _outcomes(environment, tests, title, mode, labels, settings)
            # A pass needs no comparison, so stock runs only the other tests.
            doubted = {test: module for test, (module, outcome) in ours.items() if outcome != "passed"}
            modules = sorted(set(doubted.values()))
            stock = _outcomes(environment, tests, title, "stock", modules, settings, doubted)[0] if doubted else {}
            ours, stock = ({test: outcome for test, (_, outcome) in run.items()} for run in (ours, stock))
            yield compare(f"{name} {title}", ours, stock, ALLOWED, log)


def _batches(tests, options):
    if options.only:
        yield from _in_batches(options.only)
        return
    yield "heavy", "app", DATABASE_HEAVY
    yield "engine", "engine", BY_ENGINE_NAME
    if options.all:
        labels = {path.parent.name for path in tests.glob("*/__init__.py")}
        yield from _in_batches(sorted(labels - {*DATABASE_HEAVY, "gis_tests", *NOT_TESTS}))
        yield "gis", "app", ["gis_tests"]


def _in_batches(labels):
    return [(f"from-{labels[at]}", "app", labels[at : at + AT_ONCE]) for at in range(0, len(labels), AT_ONCE)]


def _outcomes(environment, tests, title, mode, labels, settings, only=()):
    with tempfile.TemporaryDirectory() as scratch:
        results, chosen = Path(scratch, "results.json"), Path(scratch, "only.json")
        chosen.write_text(json.dumps(list(only)))
        arguments = ["runtests.py", "--settings=django_suite_settings", "--noinput", "--parallel=1", *labels]
        variables = {"MODE": mode, "RESULTS": results, "ONLY": chosen, **settings}
        _, log = environment.run(f"{title}-{mode}", *arguments, cwd=tests, **variables)
        if not results.exists():
            raise RuntimeError(f"Django's suite did not finish: see {log}")
        return json.loads(results.read_text()), log
