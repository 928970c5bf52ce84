"""Virtual environments and downloads, kept in a cache outside the repository."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUESTS = Path(__file__).with_name("guests")
"""Programs that run inside these environments."""
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pool-integrations-compat"


def output(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, argv))} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def uv(*arguments):
    return output(sys.executable, "-m", "uv", "--no-config", *arguments)


@functools.cache
def pythons():
    """The supported interpreters on PATH and in pyenv, oldest first."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = {}
    for directory in [Path(sys.executable).parent, *map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin")]:
        for program in directory.glob("python3.*"):
            minor = int(match[1]) if (match := re.fullmatch(r"python3\.(\d+)", program.name)) else 0
            # A pyenv shim fails unless its version is selected.
            if (
                minor >= 11
                and minor not in found
                and not subprocess.run([program, "-V"], capture_output=True).returncode
            ):
                found[minor] = program
    return [found[minor] for minor in sorted(found)]


class Environment:
    """Has the newest `requirements` that fit, and the checkout unless `project` is false."""

    def __init__(self, name, *requirements, python=None, project=True):
        self.name, self.directory = name, CACHE / "environments" / name
        self.python = self.directory / "bin/python"
        uv("venv", "--allow-existing" if project else "--clear", "--python", python or pythons()[-1], self.directory)
        checkout = ["--editable", f"{ROOT}[binary]"] if project else []
        uv("pip", "install", "--exact", "--upgrade", "--python", self.python, *checkout, *requirements)

    @functools.cached_property
    def versions(self):
        lines = uv("pip", "freeze", "--python", self.python).lower().splitlines()
        installed = dict(line.split("==") for line in lines if "==" in line)
        return {"python": output(self.python, "-V").split()[1], **installed}

    def describe(self, *names):
        return ", ".join(f"{name} {self.versions[name]}" for name in names)

    def source(self, name):
        """The unpacked source distribution of an installed package, which has its tests."""
        version = self.versions[name]
        unpacked = CACHE / "sources" / f"{name}-{version}"
        if not unpacked.exists():
            with tempfile.TemporaryDirectory() as scratch:
                download = ["-m", "pip", "download", "--no-deps", "--ignore-requires-python", "--no-binary"]
                output(sys.executable, *download, name, "--dest", scratch, f"{name}=={version}")
                with tarfile.open(*Path(scratch).iterdir()) as archive:
                    archive.extractall(Path(scratch, "unpacked"), filter="data")
                unpacked.parent.mkdir(exist_ok=True)
                shutil.move(*Path(scratch, "unpacked").iterdir(), unpacked)
        return unpacked

    def run(self, label, *arguments, cwd, **variables):
        """Run Python to its end. Gives its exit code and the file that has its output."""
        log = CACHE / "logs" / f"{self.name}-{label}.log"
        log.parent.mkdir(exist_ok=True)
        path = os.pathsep.join([str(self.python.parent), os.environ["PATH"]])
        variables = os.environ | {"PATH": path, "PYTHONPATH": GUESTS, "PYTHONUNBUFFERED": "1"} | variables
        with log.open("w") as file:
            done = subprocess.run(
                [self.python, *arguments],
                cwd=cwd,
                env={name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        return done.returncode, log
