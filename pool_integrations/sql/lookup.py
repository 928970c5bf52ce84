"""The catalog queries. Each describes some objects: their own effect, and the objects that using them may reach.

They read stored expression trees, since pg_depend omits built-in functions and the pg_get_* functions take locks.
They go by index from the objects asked about, so the rest of the database costs them nothing.
"""

import re
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from ..pg.connection import PgConnection
from ..pg.server_info import Row
from .effects import BUILTINS, Effect, read_source
from .tokens import Name


class CatalogObject(NamedTuple):
    kind: Literal["function", "relation", "written relation", "type", "operators", "login triggers"]
    oid: int = 0


class Operator(NamedTuple):
    """An operator or a cast of the user's. No name in a statement shows it, only this text."""

    text: str
    function: CatalogObject


Node = Name | CatalogObject | Operator


class Description(NamedTuple):
    effect: Effect = Effect.NONE
    reaches: Collection[Node] = ()
    source: str = ""
    is_relation: bool = False


OPERATORS = CatalogObject("operators")
LOGIN_TRIGGERS = CatalogObject("login triggers")

NAMESAKES = 4
"""How many objects of a name are looked at outside the search path, in case a transaction has changed that."""
_MOST_ROWS = 500
_FIRST_USER_OID = 16384
_REFERENCE = re.compile(r":(\w*funcid|aggfnoid|winfnoid|relid|written|resulttype) (\d+)")

_LIMITS = b"SET LOCAL statement_timeout = 500; SET LOCAL lock_timeout = 20; SET LOCAL jit = off"

# 11 is pg_catalog; 12 and 13 are the languages internal and C, which have no source to read.
_MAY_MATTER = f"""(p.provolatile = 'v' OR p.oid >= {_FIRST_USER_OID}
    AND (p.prolang NOT IN (12, 13) OR p.prokind = 'a' OR p.proargdefaults IS NOT NULL))"""


def _named(columns: str, table: str, name: str, schema: str, index_order: str) -> str:
    select = f"SELECT {columns} FROM pg_catalog.{table} WHERE {name} = asked.name"
    namesakes = f"{select} AND asked.schema = '' ORDER BY {index_order} LIMIT {NAMESAKES}"
    on_path = f"SELECT each.* FROM unnest(schemas) space, LATERAL ({select} AND {schema} = space OFFSET 0) each"
    return f"(({on_path}) UNION ALL ({namesakes}))"


_NAMED_RELATIONS = _named("oid, relhasrules, relrowsecurity, relkind", "pg_class", "relname", *["relnamespace"] * 2)
_NAMED_TYPES = _named("oid, typtype", "pg_type", "typname", *["typnamespace"] * 2)
_NAMED_FUNCTIONS = _named(
    "oid, provolatile, prolang, prokind, proargdefaults, proargtypes",
    "pg_proc",
    "proname",
    "pronamespace",
    "proargtypes",
)
_NAMES = f"""SELECT DISTINCT n, found.* FROM unnest(%s::name[], %s::name[]) WITH ORDINALITY asked(schema, name, n),
LATERAL (SELECT ARRAY(SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = ANY (
    CASE asked.schema WHEN '' THEN %s::name[] ELSE ARRAY[asked.schema] END)) OFFSET 0) path(schemas),
LATERAL (
    SELECT 'relation', oid, relhasrules OR relrowsecurity, relkind <> 'm'
    FROM {_NAMED_RELATIONS} c
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
  UNION ALL
    SELECT 'type', oid, true, true FROM {_NAMED_TYPES} t
    WHERE typtype = 'd'
  UNION ALL
    SELECT 'function', oid, prolang NOT IN (12, 13) AND oid >= {_FIRST_USER_OID},
        oid >= {_FIRST_USER_OID} AND (SELECT typtype IN ('c', 'p') FROM pg_catalog.pg_type WHERE oid = proargtypes[0])
    FROM {_NAMED_FUNCTIONS} p
    WHERE {_MAY_MATTER}
) found""".encode()

_FUNCTIONS = f"""SELECT p.oid, proname, provolatile = 'v', prorettype = 'pg_catalog.trigger'::regtype,
    CASE WHEN p.oid < {_FIRST_USER_OID} THEN 'internal'
        ELSE (SELECT lanname FROM pg_catalog.pg_language WHERE oid = prolang) END,
    prosrc, concat(prosqlbody, proargdefaults, (
        SELECT concat(':funcid ', aggtransfn::oid, ':funcid ', aggfinalfn::oid, ':funcid ', aggmtransfn::oid)
        FROM pg_catalog.pg_aggregate WHERE aggfnoid = p.oid))
FROM pg_catalog.pg_proc p WHERE p.oid = ANY (%s::oid[]) AND {_MAY_MATTER}""".encode()

_RULES_AND_POLICIES = """
    (SELECT string_agg(concat(ev_qual, ev_action), ' ') FROM pg_catalog.pg_rewrite WHERE ev_class = asked),
    (SELECT string_agg(concat(polqual, polwithcheck), ' ') FROM pg_catalog.pg_policy WHERE polrelid = asked)"""
_RELATIONS = f"""SELECT asked, concat({_RULES_AND_POLICIES}) FROM unnest(%s::oid[]) asked
WHERE (SELECT relkind <> 'm' FROM pg_catalog.pg_class WHERE oid = asked)""".encode()

# An internal trigger matters only if it is a foreign key's action, which writes to the other table.
_WRITTEN_RELATIONS = f"""SELECT asked, concat({_RULES_AND_POLICIES},
    (SELECT string_agg(CASE WHEN NOT tgisinternal OR tgconstrrelid = 0 AND tgfoid >= {_FIRST_USER_OID}
                THEN concat(':funcid ', tgfoid, tgqual)
                WHEN tgfoid::regproc::text ~ 'RI_FKey_(cascade|set)' THEN concat(':written ', tgconstrrelid) END, ' ')
     FROM pg_catalog.pg_trigger WHERE tgrelid = asked AND tgenabled <> 'D'),
    (SELECT string_agg(adbin::text, ' ') FROM pg_catalog.pg_attrdef WHERE adrelid = asked),
    (SELECT string_agg(conbin::text, ' ') FROM pg_catalog.pg_constraint WHERE conrelid = asked),
    (SELECT string_agg(concat(indexprs, indpred), ' ') FROM pg_catalog.pg_index WHERE indrelid = asked),
    (SELECT partexprs FROM pg_catalog.pg_partitioned_table WHERE partrelid = asked),
    (SELECT string_agg(concat(':resulttype ', atttypid), ' ') FROM pg_catalog.pg_attribute
     WHERE attrelid = asked AND attnum > 0),
    (SELECT string_agg(concat(':written ', inhrelid), ' ') FROM pg_catalog.pg_inherits WHERE inhparent = asked
     AND coalesce(
        (SELECT true FROM pg_catalog.pg_inherits below WHERE below.inhparent = pg_inherits.inhrelid LIMIT 1),
        (SELECT true FROM pg_catalog.pg_trigger WHERE tgrelid = inhrelid AND tgparentid = 0 LIMIT 1),
        (SELECT true FROM pg_catalog.pg_constraint WHERE conrelid = inhrelid AND conislocal AND contype = 'c' LIMIT 1)
    )))
FROM unnest(%s::oid[]) asked""".encode()

_TYPES = b"""SELECT t.oid, concat(typdefaultbin, ':resulttype ', typbasetype, ':resulttype ', typelem,
    (SELECT string_agg(conbin::text, ' ') FROM pg_catalog.pg_constraint WHERE contypid = t.oid),
    (SELECT string_agg(concat(':resulttype ', atttypid), ' ') FROM pg_catalog.pg_attribute WHERE attrelid = typrelid))
FROM pg_catalog.pg_type t WHERE t.oid = ANY (%s::oid[])"""

# Schemas that are copies of each other have the same source. A cast that is not explicit can be anywhere.
_OPERATORS = f"""SELECT DISTINCT ON (symbol, source) symbol, function FROM (
    SELECT oprname::text, oprcode::oid FROM pg_catalog.pg_operator WHERE oid >= {_FIRST_USER_OID}
  UNION ALL
    SELECT unnest(CASE castcontext WHEN 'e' THEN '{{::,cast}}' ELSE ARRAY[''] END), castfunc
    FROM pg_catalog.pg_cast WHERE oid >= {_FIRST_USER_OID}
) used(symbol, function), LATERAL (
    SELECT concat(prosrc, prosqlbody) FROM pg_catalog.pg_proc p WHERE p.oid = function AND {_MAY_MATTER} OFFSET 0
) found(source) LIMIT {_MOST_ROWS}""".encode()

_LOGIN_TRIGGERS = b"""SELECT 0, string_agg(concat(':funcid ', evtfoid), ' ') FROM pg_catalog.pg_event_trigger
WHERE evtevent = 'login' AND evtenabled <> 'D'"""

_BY_OID = {"function": _FUNCTIONS, "relation": _RELATIONS, "written relation": _WRITTEN_RELATIONS, "type": _TYPES}


def describe(
    nodes: Collection[Node], connection: PgConnection, deadline: float, *, may_set: bool
) -> dict[Node, Description]:
    """One round trip, in a transaction of its own. `may_set` is false where SET LOCAL would pin a proxy."""
    names = [node for node in nodes if isinstance(node, Name)]
    queries: dict[str, bytes] = {}
    if names:
        schemas, words = (text_array(connection, column) for column in list(zip(*names, strict=True))[:2])
        queries["names"] = _NAMES % (schemas, words, connection.literal(connection.info.schemas))
    for kind, query in _BY_OID.items():
        if oids := [str(node.oid) for node in nodes if isinstance(node, CatalogObject) and node.kind == kind]:
            queries[kind] = query % text_array(connection, oids)
    queries |= {
        node.kind: sql for node, sql in ((OPERATORS, _OPERATORS), (LOGIN_TRIGGERS, _LOGIN_TRIGGERS)) if node in nodes
    }
    results = connection.query_all(b"; ".join([_LIMITS] * may_set + list(queries.values())), deadline)

    found: dict[Node, Description] = dict.fromkeys(nodes, Description())
    for kind, rows in zip(queries, results[-len(queries) :], strict=True):
        if kind == "names":
            found.update(_describe_names(names, rows))
        elif kind == "operators":
            found.update(_describe_operators(rows))
        else:
            for oid, *row in rows:
                node = CatalogObject(kind, int(str(oid)))  # type: ignore[arg-type]
                tree = Description(reaches=set(_references(row[-1] or "", is_written=kind == "written relation")))
                found[node] = _describe_function(row, tree) if kind == "function" else tree
    return found


def text_array(connection: PgConnection, items: Collection[str]) -> bytes:
    escaped = (item.replace("\\", "\\\\").replace('"', '\\"') for item in items)
    return connection.literal("{" + ",".join(f'"{item}"' for item in escaped) + "}")


def _describe_names(names: list[Name], rows: list[Row]) -> dict[Node, Description]:
    found: dict[Node, Description] = {}
    for number, kind, text, *flags in rows:
        name, oid = names[int(str(number)) - 1], int(str(text))
        effect, reaches, _, is_relation = found.get(name, Description())
        reached = None
        if kind == "function":
            has_source, takes_a_row = (flag == "t" for flag in flags)
            if name.is_called or takes_a_row:  # `item.f` calls f(item).
                reached, effect = CatalogObject("function", oid), Effect.TRANSACTION if has_source else effect
        elif oid < _FIRST_USER_OID:
            pass
        elif kind == "type":
            reached = CatalogObject("type", oid)
        elif name.is_written or flags == ["t", "t"]:
            reached = CatalogObject("written relation" if name.is_written else "relation", oid)
        found[name] = Description(
            effect, (*reaches, reached) if reached else reaches, "", is_relation or kind == "relation"
        )
    return found


def _describe_operators(rows: list[Row]) -> dict[Node, Description]:
    operators = [Operator(str(text), CatalogObject("function", int(str(oid)))) for text, oid in rows]
    found: dict[Node, Description] = {each: Description(reaches=[each.function]) for each in operators}
    found[OPERATORS] = Description(Effect.ANY_STATE if len(rows) >= _MOST_ROWS else Effect.NONE, operators)
    return found


def _describe_function(row: list[str | None], tree: Description) -> Description:
    name, is_volatile, is_trigger, language, source = map(str, row[:5])
    if language in ("sql", "plpgsql"):
        effect, names = read_source(source)
        # A stored tree does not say which of its relations it writes to.
        reaches = _references(row[-1] or "", is_written=is_volatile == "t")
        return Description(max(effect, Effect.WRITE if is_volatile == "t" else Effect.NONE), {*names, *reaches}, source)
    if language in ("internal", "c") and (is_volatile != "t" or name in BUILTINS):
        return tree._replace(effect=BUILTINS.get(name, Effect.NONE))
    can_reset = language == "internal" or is_trigger == "t" or is_volatile != "t"
    return tree._replace(effect=Effect.ANY_STATE if can_reset else Effect.BEYOND_RESET)


def _references(tree: str, *, is_written: bool) -> Iterator[CatalogObject]:
    for field, text in set(_REFERENCE.findall(tree)):
        oid = int(text)
        if field.endswith(("funcid", "fnoid")):
            yield CatalogObject("function", oid)
        elif oid >= _FIRST_USER_OID:
            yield CatalogObject(
                "type" if field == "resulttype" else "written relation" if is_written else "relation", oid
            )
