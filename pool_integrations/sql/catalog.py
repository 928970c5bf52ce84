"""What may lie behind the names in a statement: functions, views, triggers and all that they reach.

The answer decides only for how long a request keeps its connection. The reset protects the next one.
"""

import itertools
import math
import time
from collections.abc import Collection, Iterable

import psycopg

from ..pg.connection import IDLE, PgConnection
from . import lookup
from .effects import Effect
from .lookup import OPERATORS, Description, Node, Operator
from .tokens import Name

REFRESH_AFTER = 60.0
PAUSE_AFTER_FAILURE = 5.0
MAX_ENTRIES = 50_000
"""Objects and statements together. The cache is emptied when it has more."""
_MOST_STEPS = 16
_MOST_AT_ONCE = 2_000
_RENEWED_AT_ONCE = 100
_UNKNOWN = Description(Effect.UNKNOWN, is_relation=True)


class _Cache:
    """Replaced whole, so that a look-up which began before a schema change cannot add to what comes after it."""

    def __init__(self, last_names: Iterable[Name]) -> None:
        self.expires_at = time.monotonic() + REFRESH_AFTER
        self.objects: dict[Node, Description] = {}
        self.statements: dict[frozenset[Name], Effect] = {}
        self.operators: dict[str, Effect] = {}
        """Those that may have an effect, by the text that shows them."""
        self.to_renew = iter(list(last_names))
        """They ride along with other look-ups, so that a page does not need one for each of its statements."""

    def closure(self, roots: Iterable[Node]) -> set[Node]:
        reached = set(pending := list(roots))
        while pending:
            if (description := self.objects.get(pending.pop())) is not None and description.reaches:
                pending += (new := set(description.reaches) - reached)
                reached |= new
        return reached

    def effect_of(self, roots: Iterable[Node]) -> Effect:
        return max(self.objects.get(node, _UNKNOWN).effect for node in self.closure(roots))

    def with_operators(self, effect: Effect, query: object) -> Effect:
        text = query.lower() if isinstance(query, str) and self.operators else None
        return max((effect, *(own for sign, own in list(self.operators.items()) if text is None or sign in text)))


class Catalog:
    """One server's answers, kept for a minute."""

    def __init__(self, *, is_proxied: bool, timeout: float) -> None:
        self._is_proxied, self._timeout = is_proxied, timeout
        self._cache = _Cache(())
        self._paused_until = -math.inf

    def forget(self) -> None:
        self._cache = _Cache(node for node in list(self._cache.objects) if isinstance(node, Name))

    def forget_names(self, names: frozenset[Name]) -> None:
        cache = self._cache
        cache.statements = {}
        for name in names:
            cache.objects.pop(name, None)

    def known_effect(self, names: frozenset[Name], query: object, now: float) -> Effect | None:
        """None if it takes a look-up."""
        cache = self._cache
        if not names:
            return Effect.NONE
        if now >= cache.expires_at or (effect := cache.statements.get(names)) is None:
            return None
        return cache.with_operators(effect, query) if cache.operators else effect

    def look_up(self, names: frozenset[Name], query: object, connection: PgConnection) -> Effect:
        """The connection must be outside any transaction. This raises only if it is lost."""
        now = time.monotonic()
        if now >= self._cache.expires_at or len(self._cache.objects) + len(self._cache.statements) > MAX_ENTRIES:
            self.forget()
        cache = self._cache
        if names not in cache.statements:
            if (reached := self._walk(cache, [*names, OPERATORS], connection)) is not None:
                for node in reached:
                    if isinstance(node, Operator) and (own := cache.effect_of([node])) > Effect.NONE:
                        cache.operators[node.text] = max(own, cache.operators.get(node.text, own))
                cache.statements[names] = max(cache.effect_of(names), cache.objects[OPERATORS].effect)
            elif now >= self._paused_until:
                cache.statements[names] = Effect.UNKNOWN
        return cache.with_operators(cache.statements.get(names, Effect.UNKNOWN), query)

    def reachable(self, roots: Collection[Node], connection: PgConnection) -> list[Description] | None:
        """All that these may reach, or None if that is unknown."""
        cache = self._cache
        reached = self._walk(cache, roots, connection)
        return None if reached is None else [cache.objects.get(node, _UNKNOWN) for node in reached]

    def relations(self, names: frozenset[Name]) -> set[str]:
        """Those of the names that are relations, or are not known to be anything else."""
        objects = self._cache.objects
        return {name.name for name in names if objects.get(name, _UNKNOWN).is_relation}

    def _walk(self, cache: _Cache, roots: Collection[Node], connection: PgConnection) -> set[Node] | None:
        for _ in range(_MOST_STEPS):
            reached = cache.closure(roots)
            if not (missing := {node for node in reached if node not in cache.objects}):
                return reached
            if len(missing) > _MOST_AT_ONCE or time.monotonic() < self._paused_until:
                return None
            if any(isinstance(node, Name) for node in missing):
                missing.update(itertools.islice(cache.to_renew, _RENEWED_AT_ONCE))
            try:
                deadline = time.monotonic() + self._timeout
                cache.objects.update(lookup.describe(missing, connection, deadline, may_set=not self._is_proxied))
            except (psycopg.Error, UnicodeError) as error:
                if connection.status != IDLE:
                    raise
                if isinstance(error, psycopg.errors.QueryCanceled | psycopg.errors.LockNotAvailable):
                    self._paused_until = time.monotonic() + PAUSE_AFTER_FAILURE
                return None
        return None
