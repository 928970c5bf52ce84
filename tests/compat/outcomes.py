"""Compares a suite's outcomes on the pool with those on stock."""

import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree


def report(is_good, text):
    print(f"{'ok  ' if is_good else 'FAIL'} {text}", flush=True)
    return is_good


def compare(title, ours, stock, allowed, log):
    """Outcomes are "passed", "failed" or "skipped", by test. `allowed` gives reasons by pattern."""
    worse = {test: outcome for test, outcome in ours.items() if outcome != "passed" and stock.get(test) != outcome}
    worse |= {test: "not run" for test in stock if test not in ours}
    reasons = {test: next((why for like, why in allowed.items() if fnmatchcase(test, like)), None) for test in worse}
    counts = Counter("differ from stock" if test in worse else ours[test] for test in ours | worse)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    is_good = report(bool(ours) and all(reasons.values()), f"{title}: {summary.replace('failed', 'fail on stock too')}")
    for test, outcome in worse.items():
        print(f"       {test} {outcome}: {reasons[test] or f'NOT ALLOWED, see {log}'}", flush=True)
    return is_good


def run_pytest(environment, label, arguments, **settings):
    """Gives the outcomes and the log."""
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={results}"]
        code, log = environment.run(label, *pytest, *arguments, **settings)
        if code not in (0, 1) or not results.exists():
            raise RuntimeError(f"pytest did not finish: see {log}")
        cases = ElementTree.parse(results).iter("testcase")
    return {f"{case.get('classname')}.{case.get('name')}": _outcome(case) for case in cases}, log


def _outcome(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
