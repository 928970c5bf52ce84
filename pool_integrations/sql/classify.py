"""What a statement's text says about it. The catalog has the last word on the names in it."""

from dataclasses import dataclass, replace

from ..pg.pipeline import Shape
from . import tokens
from .tokens import Name, Token

CACHE_BYTES = 8_000_000
"""The cache is emptied when its texts and results reach about this size."""
LONGEST_CACHED = 100_000

WRITING_BUILTINS = frozenset({"nextval", "setval", "pg_notify"})
TRANSACTION_BUILTINS = frozenset(
    {"txid_current", "pg_current_xact_id"}
    | {f"pg_{try_}advisory_xact_lock{shared}" for try_ in ("", "try_") for shared in ("", "_shared")}
)
_SEQUENCE_BUILTINS = frozenset({"currval", "lastval"})

_QUERIES = frozenset({"select", "values", "table", "with", "insert", "update", "delete", "merge"})
_LOCAL = frozenset({"begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release", "lock", "show"})
_KEEP_THE_SCHEMA = frozenset({"copy", "declare", "fetch", "move", "close", "prepare", "execute", "truncate", "refresh"})
_TEMPORARY = frozenset({"temp", "temporary", "local", "global", "pg_temp"})


@dataclass(frozen=True, slots=True)
class StatementInfo:
    names: frozenset[Name] = frozenset()
    words: frozenset[str] = frozenset()
    """The same names, without their schemas."""
    shape: Shape = Shape.ONE_COMMAND
    is_read: bool = False
    """One SELECT that takes no lock and shows no write."""
    writes: bool = False
    pin: str | None = None
    """Why it leaves state in the session."""
    outlives_reset: bool = False
    reads_sequence: bool = False
    changes_schema: bool = False


UNREADABLE = StatementInfo(shape=Shape.UNKNOWN, writes=True, pin="statement", outlives_reset=True, changes_schema=True)


class _Cache:
    """By text, and by tokens for texts that differ only in their literals and aliases."""

    def __init__(self) -> None:
        self.statements: dict[str | tuple[Token, ...], StatementInfo] = {}
        self.size = 0

    def add(self, sql: str) -> StatementInfo:
        scanned = tokens.scan(sql)
        if len(sql) > LONGEST_CACHED:
            return _classify_all(scanned)
        if self.size > CACHE_BYTES:
            self.statements, self.size = {}, 0
        if (statement := self.statements.get(scanned)) is None:
            statement = self.statements[scanned] = _classify_all(scanned)
            self.size += 2 * sql.__sizeof__() + 400 * len(scanned)
        if "transaction_read_only" in sql:  # It would see the guard that reads may run under.
            statement = replace(statement, is_read=False)
        self.statements[sql] = statement
        self.size += sql.__sizeof__() + 100
        return statement


cache = _Cache()


def classify(sql: str) -> StatementInfo:
    if len(sql) > tokens.LONGEST_SCANNED:
        return UNREADABLE
    return cache.statements.get(sql) or cache.add(sql)


def _classify_all(scanned: tuple[Token, ...]) -> StatementInfo:
    if (parts := tokens.split(scanned)) is None:
        return UNREADABLE
    statements = [_classify(part) for part in parts]
    if len(statements) == 1:
        return statements[0]
    is_plain = statements and all(each.shape is not Shape.UNKNOWN for each in statements)
    return StatementInfo(
        names=frozenset().union(*(each.names for each in statements)),
        shape=Shape.MANY_STATEMENTS if is_plain else Shape.UNKNOWN,
        writes=any(each.writes for each in statements),
        pin=max((each.pin for each in statements if each.pin), key=lambda pin: pin != "set", default=None),
        outlives_reset=any(each.outlives_reset for each in statements),
        reads_sequence=any(each.reads_sequence for each in statements),
        changes_schema=any(each.changes_schema for each in statements),
    )


def _classify(statement: list[Token]) -> StatementInfo:
    keywords = tokens.keywords(statement)
    head, found = keywords[0], set(keywords)
    if head not in _QUERIES and (head != "explain" or found & {"create", "execute", "declare", "refresh"}):
        return _classify_command(statement, keywords)
    if "into" in found and _selects_into(keywords):
        return StatementInfo(writes=True, pin="statement")

    changes_rows = not found.isdisjoint(("insert", "delete", "merge")) or found >= {"update", "set"}
    names = frozenset(tokens.names(statement, is_written=changes_rows))
    words = frozenset(name.name for name in names)
    calls = {name.name for name in names if name.is_called}
    reads_sequence = not calls.isdisjoint(_SEQUENCE_BUILTINS)
    writes = changes_rows or not calls.isdisjoint(WRITING_BUILTINS)
    locks = "update" in found or found >= {"for", "share"} or not calls.isdisjoint(TRANSACTION_BUILTINS)
    pin = "set" if "set_config" in calls or (changes_rows and "pg_settings" in words) else None
    pin = pin or ("function" if reads_sequence else None)
    is_query = head != "explain"
    return StatementInfo(
        names=frozenset(name for name in names if name.name != "set_config") if pin else names,
        words=words,
        shape=Shape.ONE_QUERY if is_query else Shape.ONE_COMMAND,
        is_read=is_query and not (writes or locks or pin or tokens.sets_locally(found)),
        writes=writes,
        pin=pin,
        reads_sequence=reads_sequence,
    )


def _selects_into(keywords: list[str]) -> bool:
    return keywords[0] in ("select", "values", "table") or any(
        before not in ("insert", "merge") or after in _TEMPORARY
        for before, word, after in zip(keywords, keywords[1:], [*keywords[2:], ""], strict=False)
        if word == "into"
    )


def _classify_command(statement: list[Token], keywords: list[str]) -> StatementInfo:
    head, second = [*keywords, ""][:2]
    if (head in _LOCAL and second != "prepared") or is_local_set(statement):
        return StatementInfo()
    if head in ("set", "reset", "discard"):
        return StatementInfo(pin="set")
    if head == "notify":
        return StatementInfo(writes=True)
    if head in ("listen", "load"):
        return StatementInfo(pin="statement", outlives_reset=True)
    return StatementInfo(
        names=frozenset(tokens.names(statement, is_written=False) if head == "call" else ()),
        outlives_reset=head == "do",  # Its body is not read.
        shape=Shape.UNKNOWN if "copy" in keywords else Shape.ONE_COMMAND,
        writes=True,
        pin="statement",
        changes_schema=head not in _KEEP_THE_SCHEMA and second not in _TEMPORARY,
    )


def is_local_set(statement: list[Token]) -> bool:
    """Not `SET local.tenant`."""
    head, second = [*tokens.keywords(statement[:2]), ""][:2]
    return head == "set" and second in ("local", "transaction", "constraints") and not statement[1][2]
