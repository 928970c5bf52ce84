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
LABELS_AT_ONCE = 40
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
    batches = [("heavy", "app", DATABASE_HEAVY), ("engine", "engine", BY_ENGINE_NAME)]
    if options.all:
        labels = {path.parent.name for path in tests.glob("*/__init__.py")}
        rest = sorted(labels - {*DATABASE_HEAVY, "gis_tests", "import_error_package", "test_runner_apps"})
        batches += [
            (f"from-{rest[at]}", "app", rest[at : at + LABELS_AT_ONCE]) for at in range(0, len(rest), LABELS_AT_ONCE)
        ]
        batches.append(("gis", "app", ["gis_tests"]))
    if options.only:
        batches = [("only", "app", options.only)]
    with LocalCluster(standbys=0) as cluster:
        for title, mode, labels in batches:
            settings = {"PORT": cluster.primary.port, "GIS": "yes" if labels[0].startswith("gis_tests") else ""}
            ours, log = _outcomes(environment, tests, title, mode, labels, settings)
            # A pass needs no comparison, so stock runs only the modules in which something did not pass.
            doubted = sorted({module for module, outcome in ours.values() if outcome != "passed"})
            stock = _outcomes(environment, tests, title, "stock", doubted, settings)[0] if doubted else {}
            ours, stock = ({test: outcome for test, (_, outcome) in run.items()} for run in (ours, stock))
            yield compare(f"{name} {title}", ours, stock, ALLOWED, log)


def _outcomes(environment, tests, title, mode, labels, settings):
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.json")
        arguments = ["runtests.py", "--settings=django_suite_settings", "--noinput", "--parallel=1", *labels]
        _, log = environment.run(f"{title}-{mode}", *arguments, cwd=tests, MODE=mode, RESULTS=results, **settings)
        if not results.exists():
            raise RuntimeError(f"Django's suite did not finish: see {log}")
        return json.loads(results.read_text()), log
