import subprocess
import sys
from pathlib import Path


def test_a_few_seconds_of_the_soak_lose_and_double_nothing():
    command = [sys.executable, "-m", "tests.soak", "--seconds", "6", "--seed", "1"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "None lost, none doubled" in run.stdout
