"""Real apps and neighbouring packages. Each guest runs on stock and on the pool, and must note the same things."""

import json
import tempfile
from pathlib import Path

from .environments import GUESTS, Environment
from .outcomes import report

BOTH = ["django>=5.2,<7", "django-health-check", "flask", "flask-sqlalchemy", "httpx"]
WORKS, PINS, LEFT_ALONE = "works", "pins", "is left alone with a warning"

# A guest and its arguments: the packages it needs, and what must come of it.
APPS = {
    "admin": (["django"], WORKS),
    "wagtail": (["wagtail"], WORKS),
    "rest_framework": (["djangorestframework"], WORKS),
    "flask_login": (["flask-login", "flask-migrate"], WORKS),
}
OPENTELEMETRY = ["opentelemetry-sdk", "opentelemetry-instrumentation-psycopg"]
NEIGHBOURS = {
    "postgis": (["django"], WORKS),
    "hstore django": (["django"], WORKS),
    "hstore flask": (["sqlalchemy"], WORKS),
    "pgvector django": (["pgvector"], WORKS),
    "pgvector flask": (["pgvector"], WORKS),
    "prometheus": (["django-prometheus"], WORKS),
    "tenants own": (["django-tenants"], LEFT_ALONE),
    "tenants over": (["django-tenants"], PINS),
    "tenants over limit-set-calls": (["django-tenants"], PINS),
    "pglock": (["django-pglock"], PINS),
    "pghistory": (["django-pghistory", "django-pgtrigger"], WORKS),
    "debug_toolbar": (["django-debug-toolbar"], WORKS),
    "sentry django": (["sentry-sdk"], WORKS),
    "sentry flask": (["sentry-sdk"], WORKS),
    "opentelemetry django": (OPENTELEMETRY, WORKS),
    "opentelemetry flask": (OPENTELEMETRY, WORKS),
    "flask_lite": (["flask-sqlalchemy-lite"], WORKS),
}


def apps(options):
    return _run("apps", APPS, options.only)


def neighbours(options):
    return _run("neighbours", NEIGHBOURS, options.only)


def _run(name, scenarios, only):
    environment = Environment(name, *BOTH, *{package for packages, _ in scenarios.values() for package in packages})
    print(environment.describe("python", "django", "flask", "sqlalchemy", "psycopg"), flush=True)
    for scenario, (packages, expected) in scenarios.items():
        if not only or scenario.split()[0] in only:
            yield from _check(environment, scenario, f"{scenario} ({environment.describe(*packages)})", expected)


def _check(environment, scenario, title, expected):
    stock, log = _record(environment, scenario, "stock")
    if stock and "lacks" in stock:
        print(f"skip {title}: this PostgreSQL lacks {stock['lacks']}", flush=True)
        return
    ours, log = _record(environment, scenario, "pool") if stock else (None, log)
    if not ours:
        yield report(False, f"{title}: see {log}")
    elif ours["notes"] != stock["notes"]:
        pairs = {key: (ours["notes"].get(key), value) for key, value in stock["notes"].items()}
        yield report(
            False, f"{title}: (ours, stock) { ({key: two for key, two in pairs.items() if two[0] != two[1]}) }"
        )
    else:
        found = _verdict(ours)
        counts = f"{len(ours['notes'])} notes as on stock, {ours['reader_reads']} reads on the reader"
        yield report(found == expected, f"{title} {found}: {counts}, pins {ours['pins'] or 'none'}")


def _verdict(record):
    if not record["loans"]:
        return LEFT_ALONE if record["warnings"] else "is silently not pooled"
    return PINS if record["pins"] else WORKS if record["reader_reads"] else "never uses the reader"


def _record(environment, scenario, mode):
    guest, *arguments = scenario.split()
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.json")
        label = "-".join([guest, *arguments, mode])
        program = GUESTS / f"with_{guest}.py"
        code, log = environment.run(label, program, *arguments, cwd=scratch, MODE=mode, RESULTS=results)
        return None if code else json.loads(results.read_text()), log
