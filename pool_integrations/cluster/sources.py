"""Reads functions' sources for signs of session state, where no statement shows that they are called."""

import json

from ..pool.member import Member

_GAP = r"(\s|--[^\n]*\n|/\*([^*]|\*+[^*/])*\*+/)*"
_STATEMENT_START = rf"(^|;|\m(begin|then|else|loop)\M|\mexecute{_GAP}(format\s*\(\s*)?(e?''|\$\w*\$)){_GAP}"
_SIGNS = (
    r"\mset_config\s*\((?!((?!set_config)[^;])*,\s*true\s*\))",
    r"\m(pg_(try_)?advisory_lock(_shared)?|setseed|dblink_connect\w*)\s*\(",
    r"\mcreate\s+((global|local|or\s+replace)\s+)?(temp|temporary|\w+\s+pg_temp)\M(?![^;]*\mon\s+commit\s+drop)",
    rf"{_STATEMENT_START}((set|reset)\s+(?!\s|(local|constraints|transaction)\M)|(listen|prepare)\s)",
)
_SOURCE = "coalesce(pg_catalog.pg_get_function_sqlbody(p.oid), p.prosrc)"
# 11 is pg_catalog; 12 and 13 are the languages internal and C, which have no source to read.
_HAS_SOURCE = "p.pronamespace <> 11 AND p.prolang NOT IN (12, 13)"

SETS_STATE = f"CASE WHEN {_HAS_SOURCE} THEN {_SOURCE} ~* E'{'|'.join(_SIGNS)}' ELSE false END".replace("\\", "\\\\")
"""About `p` in pg_proc."""

_FIRED_BY_WRITES = b"""
SELECT tgfoid FROM pg_catalog.pg_trigger WHERE NOT tgisinternal AND tgenabled <> 'D'
UNION
SELECT found[1]::oid FROM regexp_matches(concat((SELECT string_agg(adbin::text, ' ') FROM pg_catalog.pg_attrdef),
                                                (SELECT string_agg(conbin::text, ' ') FROM pg_catalog.pg_constraint),
                                                (SELECT string_agg(typdefaultbin::text, ' ') FROM pg_catalog.pg_type)),
                                         ':(?:op)?funcid ([0-9]+)', 'g') found
"""
# Not recursive, as the planner's guess for that would start the JIT compiler, which takes half a second.
_FUNCTIONS = f"""
SELECT bool_or(p.proname ~ '^(set_config|setseed|pg_(try_)?advisory_lock(_shared)?)$' OR {SETS_STATE} OR
               (SELECT lanname NOT IN ('internal', 'c', 'sql', 'plpgsql') FROM pg_catalog.pg_language
                WHERE oid = p.prolang)),
       string_agg(CASE WHEN {_HAS_SOURCE} THEN {_SOURCE} END, ' ')
FROM pg_catalog.pg_proc p WHERE p.oid = ANY (ARRAY(SELECT json_array_elements_text($1::json)::oid))
"""
_AND_THEIR_CALLEES = f"""
SELECT sets_state, (
    SELECT json_agg(oid::text) FROM pg_catalog.pg_proc WHERE pronamespace <> 11 AND proname = ANY (ARRAY(
        SELECT DISTINCT unnest(ARRAY[found[1], lower(found[1])])::name
        FROM regexp_matches(sources, '([[:alnum:]_$]+)"?[[:space:]]*[(]', 'g') found)))
FROM ({_FUNCTIONS}) functions(sets_state, sources)
""".encode()


def writes_set_state(member: Member, deadline: float) -> bool:
    """Asked of the whole database, as a write reaches other tables through cascades, partitions and triggers."""
    seen: set[str | None] = set()
    pending = {oid for (oid,) in member.ask(_FIRED_BY_WRITES, deadline)}
    while pending:
        seen |= pending
        [(sets_state, callees)] = member.ask(_AND_THEIR_CALLEES, deadline, [json.dumps(list(pending)).encode()])
        if sets_state == "t":
            return True
        pending = set(json.loads(callees or "[]")) - seen
    return False
