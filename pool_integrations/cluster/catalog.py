"""What the server knows of the names in a statement: volatile functions, and views that call them."""

import json
import math
import time

import psycopg

from ..pool.member import IDLE, Member
from . import sources
from .statements import TRANSACTION_BUILTINS, WRITING_BUILTINS

MAX_NAMES = 20_000
REFRESH_AFTER = 60.0

_HARMLESS_BUILTINS = frozenset(
    """random random_normal gen_random_uuid gen_random_bytes gen_salt uuidv4 uuidv7 uuid_generate_v1 uuid_generate_v1mc
    uuid_generate_v4 array_shuffle array_sample clock_timestamp timeofday pg_sleep pg_sleep_for pg_sleep_until
    pg_is_in_recovery current_query system bernoulli pg_relation_size pg_table_size pg_indexes_size
    pg_total_relation_size pg_database_size""".split()  # noqa: SIM905
)


def _is_unsafe(allowed: frozenset[str]) -> str:
    """SQL, about `p` in pg_proc. A user's own function that borrows a built-in's name is not trusted."""
    return (
        f"(p.provolatile = 'v' AND NOT (p.proname = ANY ('{{{','.join(sorted(allowed))}}}') "
        f"AND (p.prolang IN (12, 13) OR p.pronamespace = 11)) OR {sources.SETS_STATE})"
    )


_NAMES = f"""
SELECT (SELECT bool_or((SELECT lanname NOT IN ('internal', 'sql', 'plpgsql') FROM pg_catalog.pg_language
                        WHERE oid = p.prolang))
        FROM pg_catalog.pg_proc p WHERE p.proname = asked.name::name
        AND {_is_unsafe(_HARMLESS_BUILTINS | WRITING_BUILTINS | TRANSACTION_BUILTINS)}),
       EXISTS (SELECT FROM pg_catalog.pg_proc p WHERE p.proname = asked.name::name AND p.provolatile = 'v'
               AND p.pronargs > 0 AND p.pronamespace <> 11
               AND (SELECT typtype FROM pg_catalog.pg_type WHERE oid = p.proargtypes[0]) IN ('c', 'p')),
       (SELECT bool_or((c.relhasrules OR c.relrowsecurity) AND c.relkind <> 'm' AND c.oid >= 16384)
        FROM pg_catalog.pg_class c WHERE c.relname = asked.name::name AND c.relkind IN ('r', 'p', 'v', 'm', 'f'))
FROM json_array_elements_text($1::json) WITH ORDINALITY asked(name, n) ORDER BY n
""".encode()

# Reads the stored query trees, since pg_depend omits built-ins and pg_get_viewdef takes locks.
_DEFINITIONS = rf"""
SELECT (SELECT count(*) FROM regexp_matches(tree, ':(?:op)?funcid (\d+)', 'g') found
        WHERE (SELECT {_is_unsafe(_HARMLESS_BUILTINS)} FROM pg_catalog.pg_proc p WHERE p.oid = found[1]::oid)) > 0,
       (SELECT json_agg(DISTINCT (SELECT relname FROM pg_catalog.pg_class WHERE oid = found[1]::oid
                                  AND (relhasrules OR relrowsecurity) AND oid >= 16384))
        FROM regexp_matches(tree, ':relid (\d+)', 'g') found)
FROM (SELECT string_agg(concat(
          (SELECT string_agg(ev_action::text, ' ') FROM pg_catalog.pg_rewrite WHERE ev_class = c.oid),
          (SELECT string_agg(concat(polqual, polwithcheck), ' ') FROM pg_catalog.pg_policy WHERE polrelid = c.oid)
      ), ' ') AS tree FROM pg_catalog.pg_class c WHERE c.relname = $1::name AND c.relkind <> 'm') trees
""".encode()


class Catalog:
    """One server's answers. Each name is asked about when first seen, and all again every minute."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # Replaced whole, never changed, so that threads need no lock.
        self.harmless: frozenset[str] = frozenset()
        self.unsafe: frozenset[str] = frozenset()
        self.relations: frozenset[str] = frozenset()
        self.opaque: frozenset[str] = frozenset()
        """Unsafe calls into other languages, such as dblink's, whose state no reset can reach."""
        self.expires_at = time.monotonic() + REFRESH_AFTER
        self._of_writes = (-math.inf, True)

    def writes_set_state(self, member: Member) -> bool:
        """Whether a trigger, a default or a constraint may leave session state. May ask on the member."""
        expires_at, answer = self._of_writes
        if (now := time.monotonic()) >= expires_at:
            if expires_at > -math.inf:  # Other threads go on with the last answer meanwhile.
                self._of_writes = (now + 1, answer)
            try:
                answer = sources.writes_set_state(member, now + member.pool.slots.limits.timeout)
            except psycopg.Error:
                if member.pgconn.transaction_status != IDLE:
                    raise
                return True
            self._of_writes = (now + REFRESH_AFTER, answer)
        return answer

    def is_harmless(self, names: frozenset[str], member: Member) -> bool:
        """Whether nothing behind these names can write or set state. May ask on the member."""
        if member.lent_at < self.expires_at or time.monotonic() < self.expires_at:
            if names <= self.harmless:
                return True
            if not names.isdisjoint(self.unsafe):
                return False
            asked = names - self.harmless
        else:
            self.expires_at = time.monotonic() + REFRESH_AFTER
            asked = names | self.harmless | self.unsafe
        if len(names) > MAX_NAMES:
            return False
        try:
            unsafe, relations, opaque = _ask(asked, member)
        except psycopg.Error:
            if member.pgconn.transaction_status != IDLE:
                raise
            return False
        if len(self.harmless) + len(self.unsafe) + len(asked - self.harmless) > MAX_NAMES:
            self.forget()
        self.relations |= relations
        self.opaque |= opaque
        self.unsafe = (self.unsafe - asked) | unsafe
        self.harmless = (self.harmless | asked) - unsafe
        return names.isdisjoint(unsafe)


def _ask(asked: frozenset[str], member: Member) -> tuple[set[str], set[str], set[str]]:
    deadline = time.monotonic() + member.pool.slots.limits.timeout
    names = sorted({name.removesuffix("(") for name in asked})
    unsafe, relations, opaque = set(), set(), set()
    rows = member.ask(_NAMES, deadline, [json.dumps(names).encode()])
    for name, (volatile_is_opaque, is_callable_as_column, has_definition) in zip(names, rows, strict=True):
        if has_definition:
            relations |= {name, f"{name}("}
        if is_callable_as_column == "t" or (has_definition == "t" and _hides_a_call(name, member, deadline)):
            unsafe |= {name, f"{name}("}
        elif volatile_is_opaque is not None:
            unsafe.add(f"{name}(")
        if volatile_is_opaque == "t":
            opaque.add(f"{name}(")
    return unsafe, relations, opaque


def _hides_a_call(relation: str, member: Member, deadline: float) -> bool:
    seen, pending = {relation}, [relation]
    while pending:
        [(calls, reached)] = member.ask(_DEFINITIONS, deadline, [pending.pop().encode(member.connection.info.encoding)])
        if calls == "t":
            return True
        pending += (new := set(filter(None, json.loads(reached or "[]"))) - seen)
        seen |= new
    return False
