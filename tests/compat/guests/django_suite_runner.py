"""Writes the module and outcome of each of Django's tests to the file RESULTS. The file ONLY may list some."""

import json
import os
from pathlib import Path

from django.db import connection
from django.test.runner import DiscoverRunner
from django.test.utils import iter_test_cases


class Runner(DiscoverRunner):
    def run_suite(self, suite, **options):
        assert getattr(connection, "is_pooled", False) == (os.environ["MODE"] != "stock")
        if only := os.environ.get("ONLY") and set(json.loads(Path(os.environ["ONLY"]).read_text())):
            suite = self.test_suite(test for test in iter_test_cases(suite) if test.id() in only)
        outcomes = {test.id(): [type(test).__module__, "passed"] for test in iter_test_cases(suite)}
        result = super().run_suite(suite, **options)
        failed = [test for test, _ in result.failures + result.errors] + result.unexpectedSuccesses
        for outcome, tests in (("skipped", [test for test, _ in result.skipped]), ("failed", failed)):
            for test in tests:
                name = getattr(test, "test_case", test).id()  # A subtest counts for its test.
                # "setUpClass (module.Class)" counts for each test of the class.
                owner = name.partition("(")[2].rstrip(")") + "."
                for each in [name] if name in outcomes else [each for each in outcomes if each.startswith(owner)]:
                    outcomes[each][1] = outcome
        Path(os.environ["RESULTS"]).write_text(json.dumps(outcomes))
        return result
