"""Readers for setting values as people type them. Each raises ValueError saying what it wanted."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

LONGEST_WAIT = 2_000_000.0
"""About 23 days, which poll() can still express."""

_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def nearest(word: object, known: Iterable[str]) -> str:
    """A "did you mean" hint, or the whole list when nothing is close."""
    spelled = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), spelled, n=1)
    return f"did you mean {spelled[close[0]]!r}?" if close else f"use one of {', '.join(spelled.values())}"


def text(value: object) -> str:
    if isinstance(value, int | float):
        raise ValueError("give text, in quotes if it could be taken for a number")
    if not isinstance(value, str) or not value.strip().isprintable():
        raise ValueError("give one line of text")
    return value.strip()


def number(value: object, least: float = 0) -> float:
    try:
        result = float(str(value))
    except ValueError:
        result = math.nan
    if not math.isfinite(result) or result < least:
        raise ValueError(f"give a number, {least:g} or more")
    return result


def count(value: object, least: int = 0) -> int:
    if not re.fullmatch(r"\+?\d+(\.0*)?", str(value).strip()) or float(str(value)) < least:
        raise ValueError(f"give a whole number, {least} or more")
    return int(float(str(value)))


def positive_count(value: object) -> int:
    return count(value, least=1)


def seconds(value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    match = re.fullmatch(r"(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(ms|s|min|m|h|)", str(value).strip().lower())
    if match is None:
        raise ValueError('give seconds as a number, a timedelta, or text such as "30", "500ms" or "5min"')
    return float(match[1]) * _UNITS[match[2]]


def positive_seconds(value: object) -> float:
    if (result := seconds(value)) <= 0:
        raise ValueError("give a time above 0 seconds")
    return min(result, LONGEST_WAIT)


def seconds_or_off(value: object) -> float:
    """As in Go's database/sql, zero or less turns the limit off."""
    return max(seconds(value), 0.0)


def flag(value: object) -> bool:
    if (result := _FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError("give true or false")
    return result


def choice(*known: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if (word := str(value).strip().lower()) not in known:
            raise ValueError(nearest(value, known))
        return word

    return read


def items(value: object) -> list[Any]:
    if isinstance(value, str):
        # An environment variable may hold "a, b", "a b" or a list as JSON or Python would print it.
        return [part.strip("'\"") for part in re.findall(r'(?:"[^"]*"|[^\s,;\[\]()])+', value)]
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise ValueError("give a list, or text with commas")
    return list(value)


def mapping(value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("give a dict")
    return value


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
