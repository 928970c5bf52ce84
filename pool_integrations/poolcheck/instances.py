"""What an RDS instance class allows, estimated from its name."""

import math
import re
from dataclasses import dataclass

_BYTES_PER_CONNECTION = 9_531_392
_MOST = 5000
_BURSTABLE = {
    "micro": (1, 2),
    "small": (2, 2),
    "medium": (4, 2),
    "large": (8, 2),
    "xlarge": (16, 4),
    "2xlarge": (32, 8),
}
_GIB_PER_CORE = {"m": 4, "r4": 7.625, "r": 8, "z": 8, "x2ie": 32, "x": 16}


@dataclass(frozen=True)
class Instance:
    name: str
    max_connections: int
    cores: int

    @property
    def useful_concurrency(self) -> int:
        """The rule of thumb 2 × cores + disks, with network storage as one disk."""
        return 2 * self.cores + 1


def instance(name: str) -> Instance:
    """The estimate stays under the limits that AWS has published. Raises ValueError for an unknown class."""
    short = name.strip().lower().removeprefix("db.")
    if match := re.fullmatch(r"serverless(?:[- ]?v2)?[:= -]+(?:([\d.]+)-)?(\d+(?:\.\d+)?) ?(?:acus?)?", short):
        least, most = float(match[1] or 0), float(match[2])
        if 1 <= most <= 256 and least <= most:
            # AWS caps a cluster whose minimum is under 1 ACU, so that is assumed unless one is given.
            limit = min(math.floor(211.4 * most - 23), _MOST if least >= 1 else 2000)
            return Instance(f"db.{short}", limit, math.ceil(most / 4))
    elif size := _size(*short.partition(".")[::2]):
        gib, cores = size
        usable = (0.9 * gib * 1024 - 250) * 1024**2
        return Instance(f"db.{short}", min(math.floor(usable / _BYTES_PER_CONNECTION), _MOST), cores)
    raise ValueError("give a class such as db.r6g.large, or serverless:MIN-MAX in ACUs, such as serverless:2-16")


def _size(family: str, size: str) -> tuple[float, int] | None:
    if re.fullmatch(r"t\d[a-z]?", family):
        return _BURSTABLE.get(size)
    match = re.fullmatch(r"large|([1-9]\d*)?xlarge", size)
    ratio = next((gib for prefix, gib in _GIB_PER_CORE.items() if family.startswith(prefix)), None)
    if match is None or ratio is None or not re.fullmatch(r"[a-z]\d[a-z]*", family):
        return None
    cores = 2 if size == "large" else 4 * int(match[1] or 1)
    return cores * ratio, cores
