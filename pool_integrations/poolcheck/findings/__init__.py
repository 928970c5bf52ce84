"""What poolcheck has to say."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "warning", "info"]
WORST_FIRST: tuple[Level, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    id: str
    """Stable: pipelines and SILENCED_SYSTEM_CHECKS match on it."""
    level: Level
    message: str
    remedy: str


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def printable(text: str) -> str:
    """Without the control characters by which a name could take over a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
