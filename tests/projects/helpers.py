"""poolcheck in this process, for a given DATABASE_POOL."""

import io
import json
from dataclasses import dataclass

import psycopg

from pool_integrations.config import DatabaseOptions, Options
from pool_integrations.metrics.target import endpoints_of
from pool_integrations.metrics.totals import PoolTotals
from pool_integrations.poolcheck import cli
from pool_integrations.poolcheck.check import App

REFERENCE = "--max-connections 340 --reserved 25 --service web=10 --service worker=4 --service cron=1"


@dataclass
class Alias:
    name: str
    options: DatabaseOptions
    params: dict

    def connect_directly(self, role="writer"):
        params = endpoints_of(self)[role]
        assert params["host"] == "127.0.0.1", "any other host is only a name, for --offline"
        return psycopg.connect(**params, autocommit=True)


def app_with(settings=None, **aliases):
    options = Options.read(settings, project="shop")
    aliases = aliases or {"default": {"host": "db.invalid"}}
    return App(options, [Alias(name, options.database(name, host=at["host"]), at) for name, at in aliases.items()])


def at(address, dbname, user="postgres", **more):
    return {"host": address.host, "port": address.port, "dbname": dbname, "user": user, **more}


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def server(self):
        return self.json["servers"][0]

    @property
    def findings(self):
        return {finding["id"]: finding for finding in self.json["findings"]}

    @property
    def problems(self):
        return {name: finding["level"] for name, finding in self.findings.items() if finding["level"] != "info"}


def poolcheck(flags="", app=None, *, as_json=True):
    out, err = io.StringIO(), io.StringIO()
    parsed = cli.parser("poolcheck").parse_args(flags.split() + ["--json"] * as_json)
    return Result(cli.run(vars(parsed), lambda: app or app_with(), out, err), out.getvalue(), err.getvalue())


def offline(flags="", settings=None, **aliases):
    limit = "" if "--max-connections" in flags or "--instance-class" in flags else "--max-connections 5000"
    return poolcheck(f"--offline {limit} {flags}", app_with(settings, **aliases))


def pool(**given):
    gauges = {"max_open": 4, "max_idle": 4, "open": 3, "in_use": 1, "idle": 2, "waiting": 0}
    return PoolTotals(**{"database": "default", "name": "default", "role": "writer"} | gauges | given)
