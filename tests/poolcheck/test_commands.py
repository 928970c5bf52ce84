"""The three commands, the system checks and the output."""

import functools
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pool_integrations.metrics import store
from pool_integrations.poolcheck.check import App
from pool_integrations.poolcheck.findings.symptoms import PIN_REMEDIES, READ_REMEDIES
from tests.projects import found, run
from tests.projects.helpers import REFERENCE, app_with, pool, poolcheck
from tests.servers import free_port

ROOT = Path(__file__).parents[2]
SCRIPT = Path(sys.executable).with_name("poolcheck")


def assert_one_line(code, out, err, words):
    assert (code, out, err.count("\n")) == (2, "", 1), err
    assert words in err and "hunter2" not in err


@pytest.mark.parametrize("framework", ["django", "flask"])
def test_the_frameworks_commands_check_the_live_limit_against_services(project, framework):
    site = project(framework, SERVICES={"web": {"TASKS": 4, "PROCESSES": 2}})
    report = site.poolcheck()
    assert (report["ok"], report["servers"][0]["max_connections"], report["servers"][0]["needed"]) == (True, 200, 80)
    assert report["pools"] == [] and "no_workers" in found(report)
    done = site.command("poolcheck", "--max-open", "30")
    assert done.returncode == 1 and "over_limit" in done.stdout
    done = site.command("poolcheck", "--nonsense")
    assert_one_line(done.returncode, done.stdout, done.stderr, "--nonsense")
    site.env["DB_PORT"] = str(free_port())
    done = site.command("poolcheck")
    assert_one_line(done.returncode, done.stdout, done.stderr, "Connection refused")


@pytest.mark.parametrize("framework", ["django", "flask"])
@pytest.mark.parametrize(("name", "value"), [("statment_timeout", "5s"), ("lock_timeout", "5 sec"), ("port", "1")])
def test_a_session_setting_that_the_server_refuses_fails_the_check(project, framework, name, value):
    done = project(framework, SESSION={"work_mem": "8MB", name: value}).command("poolcheck")
    assert_one_line(done.returncode, done.stdout, done.stderr, f'DATABASE_POOL["SESSION"]["{name}"] is refused')


@pytest.mark.parametrize("framework", ["django", "flask"])
def test_a_role_in_session_does_not_hide_what_the_fleet_is_doing(project, cluster, dbname, framework):
    cluster.primary.execute(f"CREATE ROLE narrow_{dbname}")
    with cluster.primary.connect(dbname) as worker:
        worker.execute("SET application_name = 'pool:shop:default:default:w:00'; BEGIN")
        [seen] = project(framework, SESSION={"role": f"narrow_{dbname}"}).poolcheck()["fleet"]
    assert seen["idle_in_transaction"] == 1


def test_settings_inside_an_alias_stop_start_up(project):
    done = project("django", env={"ALIASES": json.dumps({"other": {"DATABASE_POOL": {}}})}).command("check")
    assert done.returncode == 1 and "not read inside DATABASES['other']" in done.stderr


def test_the_script_needs_no_framework(cluster):
    blocked = "import sys; sys.modules.update(django=None, flask=None, click=None)"
    program = f"{blocked}; from pool_integrations.poolcheck.cli import main; sys.exit(main())"
    url = cluster.writer.url().replace("postgresql:", "postgresql+psycopg:")
    done = run("-c", program, "--json", env={"DATABASE_URL": url})
    assert json.loads(done.stdout)["servers"][0]["max_connections"] == 200


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give a database URL"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/shop", "Connection refused"),
        ("postgresql://me:hunter2@x@127.0.0.1:{port}/shop", "percent-encoded"),
        ("one postgresql://me:hunter2@127.0.0.1:{port}/shop", "unrecognized"),
    ],
)
def test_the_script_fails_in_one_line_with_no_password(arguments, words):
    done = run(SCRIPT, *arguments.format(port=free_port()).split())
    assert_one_line(done.returncode, done.stdout, done.stderr, words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "--max-connections or --instance-class"),
        ("--max-open 0", "--max-open '0'"),
        ("--max-connections many", "whole number"),
        ("--max-connections 99999999999999999999", "at most"),
        ("--reserved -1", "--reserved"),
        ("--surge 0.5", "1 or more"),
        ("--service web", "web=10x4x8"),
        ("--service web=1x2x3x4", "web=10x4x8"),
        ("--service =3", "web=10x4x8"),
        ("--instance-class db.r6g.huge", "db.r6g.large"),
        ("--instance-class db.serverless", "serverless:2-16"),
    ],
)
def test_a_bad_flag_is_one_line(flags, words):
    result = poolcheck(f"--offline {flags}")
    assert_one_line(result.code, result.out, result.err, words)


def test_an_app_with_no_postgresql_passes():
    result = poolcheck("--strict", App(app_with().options, []))
    assert (result.code, list(result.findings)) == (0, ["nothing_pooled"])


def test_piped_output_is_plain_fits_80_columns_and_shows_the_sum():
    hostile = "[red]x\x1b]0;title\x07"
    store.write("shop", f"{os.getpid()}-1", [pool(name=hostile, pins={"set": 1}, pin_sites={hostile: 1})])
    out = poolcheck(f"--offline {REFERENCE} --max-open 20", as_json=False).out
    assert "\x1b" not in out and "[red]x" in out and max(map(len, out.splitlines())) <= 80
    assert "300 of 315" in out and "web: 10 tasks × 1 process × 20 connections" in out
    assert out.index("█") < out.index("On this host") < out.index("over_limit_during_deploy")


def test_an_ascii_terminal_gets_ascii():
    done = run(SCRIPT, *REFERENCE.split(), env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "10 tasks x 1 process" in done.stdout and "?" not in done.stdout


def test_watch_follows_the_server_through_an_outage(cluster):
    endpoint = cluster.endpoint(cluster.primary)
    terminal, child = pty.openpty()
    argv = [SCRIPT, endpoint.url(), "--watch"]
    # A suite that a shell started in the background ignores SIGINT, and its children would too.
    hear_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(argv, stdin=child, stdout=child, env=env, preexec_fn=hear_ctrl_c) as process:
        os.close(child)
        screen = b""
        try:
            while b"at peak" not in screen:
                screen += os.read(terminal, 65536)
            endpoint.close()
            while b"cannot reach" not in screen:
                screen += os.read(terminal, 65536)
        finally:
            process.send_signal(signal.SIGINT)
    os.close(terminal)
    assert process.returncode == 2


def test_system_checks_warn_without_connecting(project, cluster):
    endpoint = cluster.endpoint(cluster.primary)
    aliases = {"other": {"ENGINE": "own_backend"}, "meant": {}}
    site = project("django", at=endpoint, env={"ALIASES": json.dumps(aliases)}, MAX_IDLE=0, DATABASES={"meant": False})
    done = site.command("check")
    assert done.returncode == 0
    assert sorted(re.findall(r"\(pool_integrations\.(\w+)\)", done.stderr)) == ["idle_churn", "not_pooled"]
    assert "'other'" in done.stderr and endpoint.peak_connections == 0
    assert "no issues" in project("django", at=endpoint).command("check").stdout


def test_start_up_loads_nothing_that_only_reports_need(project):
    heavy = {"prometheus_client", *(f"pool_integrations.{name}" for name in ("report.render", "report.otel", "sizing"))}
    for framework in ("django", "flask"):
        program = f"import sys, threading, {framework}_app; print({heavy} & set(sys.modules), threading.active_count())"
        assert run("-c", program, env=project(framework, METRICS="prometheus").env).stdout == "set() 1\n"


def test_every_finding_is_tested_and_documented():
    source = "".join(path.read_text() for path in (ROOT / "pool_integrations").rglob("*.py"))
    ids = set(re.findall(r'\bFinding\(\s*"(\w+)"', source))
    manual = (ROOT / "docs/troubleshooting.md").read_text()
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert set(re.findall(r"^\| `(\w+)` \| (?:error|warning|info)", manual, re.MULTILINE)) == ids
    assert [name for name in ids if f'"{name}"' not in tests] == []
    assert [reason for reason in PIN_REMEDIES | READ_REMEDIES if f"| `{reason}` |" not in manual] == []
