"""The private directory in which this host's workers leave their statistics.

    <temporary directory>/pool-integrations-<uid>/<NAME>/<pid>-<random>.json

Each worker replaces its own file. The counters of workers that have ended are folded into one more file, so
that sums never drop and the directory does not grow. Readers take no lock.
"""

import fcntl
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from .totals import PoolTotals, summed

STALE_AFTER = 5.0
"""Seconds of silence after which a worker no longer counts as running."""
_ABANDONED_AFTER = 24 * 3600.0
_ENDED = "ended"
_MAX_ENDED_APPS = 50
_MAX_FOLDED_NAMES = 1000
# Another version of this package may have written the file.
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, AttributeError)


@dataclass(frozen=True)
class Worker:
    id: str
    running: bool
    pools: list[PoolTotals]


def root() -> Path:
    """Raises OSError if the directory cannot be made, or if anyone else could read or change it."""
    path = Path(tempfile.gettempdir(), f"pool-integrations-{os.geteuid()}")
    with suppress(FileExistsError):
        path.mkdir(mode=0o700)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"{path} is not a directory private to this user: remove it, or set TMPDIR")
    return path


def services() -> list[str]:
    return [unquote(path.name) for path in root().iterdir()]


def write(service: str, worker_id: str, pools: list[PoolTotals]) -> None:
    directory = _directory(service)
    directory.mkdir(mode=0o700, exist_ok=True)
    _replace(directory / f"{worker_id}.json", [pool.as_dict() for pool in pools])


def read(service: str) -> list[Worker]:
    directory = _directory(service)
    found = {worker.id: worker for path in directory.glob("*.json") for worker in _worker(path, service)}
    # In this order, a worker that is being folded just now counts exactly once.
    folded, ended = _ended(directory, service)
    for worker_id in folded:
        found.pop(worker_id, None)
    return [*found.values(), *(Worker(_ENDED, False, pools) for pools in ended)]


def tidy(service: str) -> None:
    """Fold the files of ended workers, and remove the directories of services that are long gone."""
    directory = _directory(service)
    with (directory / "lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return  # Another worker is at it.
        if gone := [path for path in directory.glob("[0-9]*") if _has_ended(path)]:
            _fold(directory, service, gone)
    for other in directory.parent.iterdir():
        if _age(other) > _ABANDONED_AFTER:
            shutil.rmtree(other, ignore_errors=True)


def _fold(directory: Path, service: str, gone: list[Path]) -> None:
    folded, ended = _ended(directory, service)
    fresh = [path for path in gone if path.suffix == ".json" and path.stem not in folded]
    # Apps that share a NAME are told apart by their addresses, so those are not summed together.
    apps: dict[frozenset[str], list[PoolTotals]] = {}
    for pools in ended + [worker.pools for path in fresh for worker in _worker(path, service)]:
        addresses = frozenset(pool.address for pool in pools)
        apps[addresses] = summed([*apps.pop(addresses, []), *(pool.ended() for pool in pools)])
    record = {
        "folded": (folded + [path.stem for path in fresh])[-_MAX_FOLDED_NAMES:],
        "apps": [[pool.as_dict() for pool in pools] for pools in apps.values()][-_MAX_ENDED_APPS:],
    }
    _replace(directory / _ENDED, record)
    for path in gone:
        path.unlink(missing_ok=True)


def _directory(service: str) -> Path:
    return root() / quote(service, safe="").replace(".", "%2E")[:200]


def _replace(path: Path, record: Any) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(record))
    draft.replace(path)


def _worker(path: Path, service: str) -> Iterator[Worker]:
    with suppress(*_UNREADABLE):
        pools = [PoolTotals.from_dict(pool, service) for pool in json.loads(path.read_bytes())]
        running = _age(path) < STALE_AFTER and _process_exists(path)
        yield Worker(path.stem, running, pools if running else [pool.ended() for pool in pools])


def _ended(directory: Path, service: str) -> tuple[list[str], list[list[PoolTotals]]]:
    try:
        record = json.loads((directory / _ENDED).read_bytes())
        apps = [[PoolTotals.from_dict(pool, service) for pool in pools] for pools in record["apps"]]
        return record["folded"], apps
    except _UNREADABLE:
        return [], []


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _has_ended(path: Path) -> bool:
    # A silent process may only be frozen. After a day, its pid has more likely been reused.
    age = _age(path)
    return age > _ABANDONED_AFTER or (age > STALE_AFTER and not _process_exists(path))


def _process_exists(path: Path) -> bool:
    try:
        os.kill(int(path.stem.partition("-")[0]), 0)
    except (OSError, ValueError, OverflowError):
        return False
    return True
