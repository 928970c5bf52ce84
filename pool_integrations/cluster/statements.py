r"""What a statement's text says about it. The catalog has the last word on the names in it.

The scan is one pass of one regular expression. Whatever it cannot read for certain, such as `\'`
in a string or a comment nested four deep, makes the statement pin.
"""

import re
import string
from dataclasses import dataclass, replace

CACHE_BYTES = 8_000_000
"""The cache is emptied when its texts and verdicts reach about this size."""
LONGEST_CACHED = 100_000

WRITING_BUILTINS = frozenset({"nextval", "setval", "pg_notify"})
TRANSACTION_BUILTINS = frozenset(
    {"txid_current", "pg_current_xact_id"}
    | {f"pg_{try_}advisory_xact_lock{shared}" for try_ in ("", "try_") for shared in ("", "_shared")}
)
_WRITING_CALLS = frozenset(f"{name}(" for name in WRITING_BUILTINS)
_TRANSACTION_CALLS = frozenset(f"{name}(" for name in TRANSACTION_BUILTINS)
_SEQUENCE_CALLS = frozenset({"currval(", "lastval("})

_QUERIES = frozenset({"select", "values", "table", "with", "insert", "update", "delete", "merge"})
_LOCAL = frozenset({"begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release", "lock", "show"})


def _ascii_but(characters: str) -> str:
    return re.escape("".join(each for each in map(chr, range(128)) if each not in characters))


# To PostgreSQL everything beyond ASCII is a letter. Negated classes say so, and compile quickly.
_LETTERS = string.ascii_letters + "_"
_LETTER = f"[^{_ascii_but(_LETTERS)}]"
_IN_TAG = f"[^{_ascii_but(_LETTERS + string.digits)}]"
_IN_WORD = f"[^{_ascii_but(_LETTERS + string.digits + '$')}]"
_MEANS_NOTHING = "[" + _ascii_but(_LETTERS + "'\"$%;/-") + "]"
_WORD = f"{_LETTER}{_IN_WORD}*+"
_QUOTED = r'"(?:[^"]++|"")*+"'
_COMMENT = r"/\*(?:[^*/]++|\*(?!/)|/(?!\*))*+\*/"
for _ in range(2):
    _COMMENT = rf"/\*(?:[^*/]++|\*(?!/)|/(?!\*)|{_COMMENT})*+\*/"
_ARGUMENT = r"""(?:'[^'\\]*+'|[^'"(),$/-]|\((?:'[^'\\]*+'|[^'"()$/-])*+\))*+"""
_TOKEN = re.compile(
    rf"""
    (?: {_MEANS_NOTHING}++
      | %(?:\(\w++\))?[sbt](?!{_IN_WORD}|\s*+[(/-])         # a placeholder
      | '(?:[^'\\]++|\\(?!'))*+'
      | [eE]'(?:[^'\\]++|\\.|'')*+'
      | [aA][sS]\s++(?:{_WORD}|{_QUOTED})(?!\s*+[(/'-])          # an alias
      | (?i:escape)\s++'\\'(?!')
      | \$\d++ | % | --[^\n\r]*+ | -(?!-) | {_COMMENT} | /(?!\*)
    )*+
    (?: (\$(?:{_LETTER}{_IN_TAG}*+)?\$).*?(?:\1|\Z)
      | ( (?i:set_config)\s*+\((?={_ARGUMENT},{_ARGUMENT},\s*+(?i:true)\s*+\))
        | (?![uU]&"|[eE]\d++(?i:into)){_WORD} | {_QUOTED} | ; | \Z
        ) (?=\s*+(\(|\.|--|/\*)|)
      | (.).*+
    )
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_FOLD = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)

_Token = tuple[str, str, str, str]
"""A dollar quote's tag; or a token and what follows it; or the start of text that cannot be read."""


@dataclass(frozen=True, slots=True)
class Statement:
    names: frozenset[str] = frozenset()
    """Each name that may be a relation, and as `name(` each that may be called."""
    is_single: bool = False
    """One SELECT, INSERT, UPDATE, DELETE or MERGE."""
    is_read: bool = False
    """A single SELECT that takes no lock and shows no write."""
    writes: bool = False
    pin: str | None = None
    """Why it leaves state in the session."""
    outlives_reset: bool = False
    reads_sequence: bool = False


UNKNOWN = Statement(writes=True, pin="statement")


class _Cache:
    """By text, and by tokens for texts that differ only in their literals and aliases."""

    def __init__(self) -> None:
        self.statements: dict[str | tuple[_Token, ...], Statement] = {}
        self.size = 0

    def add(self, sql: str) -> Statement:
        tokens = tuple(_TOKEN.findall(sql))
        if len(sql) > LONGEST_CACHED:
            return _judge_all(tokens)
        if self.size > CACHE_BYTES:
            self.statements, self.size = {}, 0
        if (statement := self.statements.get(tokens)) is None:
            statement = self.statements[tokens] = _judge_all(tokens)
            self.size += 2 * sql.__sizeof__() + 300 * len(tokens)
        if "transaction_read_only" in sql:  # It would see the guard that reads may run under.
            statement = replace(statement, is_read=False)
        self.statements[sql] = statement
        self.size += sql.__sizeof__() + 100
        return statement


cache = _Cache()


def verdict(sql: str) -> Statement:
    return cache.statements.get(sql) or cache.add(sql)


def _judge_all(tokens: tuple[_Token, ...]) -> Statement:
    parts: list[list[_Token]] = [[]]
    for token in tokens:
        if token[3]:
            return UNKNOWN
        if token[1] == ";":
            parts.append([])
        elif token[1]:
            parts[-1].append(token)
    statements = [_judge(part) for part in parts if part]
    if len(statements) == 1:
        return statements[0]
    return Statement(
        names=frozenset().union(*(each.names for each in statements)),
        writes=any(each.writes for each in statements),
        pin=next((each.pin for each in statements if each.pin), None),
        outlives_reset=any(each.outlives_reset for each in statements),
        reads_sequence=any(each.reads_sequence for each in statements),
    )


def _judge(tokens: list[_Token]) -> Statement:
    words, names = set(), set()
    sets_locally = False
    for _, token, after, _ in set(tokens):
        if token[0] == '"':
            name = token[1:-1].replace('""', '"')
        elif token[-1] == "(":
            sets_locally = True
            continue
        else:
            words.add(name := token.lower() if token.isascii() else token.translate(_FOLD))
        names.add(f"{name}(" if after and after != "." else name)
        if after in ("--", "/*"):
            names.add(name)
    head = tokens[0][1].lower()
    if head not in _QUERIES and (head != "explain" or words & {"create", "execute", "declare", "refresh"}):
        return _judge_command(head, tokens)
    if "into" in words and _selects_into(head, [token[1].lower() for token in tokens]):
        return UNKNOWN

    reads_sequence = not names.isdisjoint(_SEQUENCE_CALLS)
    changes_rows = not words.isdisjoint(("insert", "delete", "merge")) or words >= {"update", "set"}
    writes = changes_rows or not names.isdisjoint(_WRITING_CALLS)
    locks = "update" in words or words >= {"for", "share"} or not names.isdisjoint(_TRANSACTION_CALLS)
    pin = "set" if "set_config(" in names or (changes_rows and "pg_settings" in names) else None
    pin = pin or ("function" if reads_sequence else None)
    is_single = head != "explain"
    is_read = is_single and not (writes or locks or sets_locally or pin)
    return Statement(frozenset(names - {"set_config("}), is_single, is_read, writes, pin, False, reads_sequence)


def _selects_into(head: str, words: list[str]) -> bool:
    return head in ("select", "values", "table") or any(
        before not in ("insert", "merge") or after in ("temp", "temporary", "local", "global", "pg_temp")
        for before, word, after in zip(words, words[1:], [*words[2:], ""], strict=False)
        if word == "into"
    )


def _judge_command(head: str, tokens: list[_Token]) -> Statement:
    second, after_second = (tokens[1][1].lower(), tokens[1][2]) if len(tokens) > 1 else ("", "")
    if head in _LOCAL and second != "prepared":
        return Statement()
    if head == "set" and second in ("local", "transaction", "constraints") and not after_second:
        return Statement()
    if head in ("set", "reset", "discard"):
        return Statement(pin="set")
    if head == "notify":
        return Statement(writes=True)
    if head in ("listen", "load"):
        return Statement(pin="statement", outlives_reset=True)
    return UNKNOWN
