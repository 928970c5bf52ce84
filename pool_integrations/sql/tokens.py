r"""Splits SQL into statements and words, in one pass of one regular expression.

It gives up on whatever it cannot read for certain, such as `\'` in a string or a comment nested four deep.
"""

import re
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

LONGEST_SCANNED = 1_500_000
"""In characters. The tokens of a text can take twenty times its size."""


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
      | [aA][sS]\s++(?:{_WORD}|{_QUOTED})(?!\s*+[(/'.)\[-])      # an alias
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

Token = tuple[str, str, str, str]
"""A dollar quote's tag; or a word and what follows it; or the start of text that cannot be read."""


class Name(NamedTuple):
    """A word that may stand for a relation, a type or a function."""

    schema: str
    name: str
    is_called: bool = False
    is_written: bool = False


def scan(sql: str) -> tuple[Token, ...]:
    return tuple(_TOKEN.findall(sql))


def split(tokens: Sequence[Token]) -> list[list[Token]] | None:
    """The words of each statement, or None if the text cannot be read."""
    statements: list[list[Token]] = [[]]
    for token in tokens:
        if token[3]:
            return None
        if token[1] == ";":
            statements.append([])
        elif token[1]:
            statements[-1].append(token)
    return [statement for statement in statements if statement]


def keywords(tokens: Sequence[Token]) -> list[str]:
    """In lower case. A quoted word keeps its quotes, so it is never taken for a keyword."""
    return [token[1].lower() for token in tokens]


def sets_locally(keywords: Iterable[str]) -> bool:
    """A call of set_config whose last argument is plainly true is one word, with its parenthesis."""
    return any(word[-1] == "(" for word in keywords)


def names(tokens: Sequence[Token], *, is_written: bool) -> Iterator[Name]:
    """Each word on its own, and with the word before its dot."""
    for before, (_, word, after, _) in set(zip((("", "", "", ""), *tokens), tokens, strict=False)):
        if word[-1] != "(":
            name, is_called = _identifier(word), after not in ("", ".")  # A comment may hide a parenthesis.
            yield Name("", name, is_called, is_written)
            if before[2] not in ("", "("):
                yield Name(_identifier(before[1]), name, is_called, is_written)


def _identifier(word: str) -> str:
    if word[0] == '"':
        return word[1:-1].replace('""', '"')
    return word.lower() if word.isascii() else word.translate(_FOLD)
