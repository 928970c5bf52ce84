"""What running something may do to a session, and what a function's source shows of that."""

import enum
import re

from . import tokens
from .classify import TRANSACTION_BUILTINS, WRITING_BUILTINS, is_local_set
from .tokens import Name, Token


class Effect(enum.IntEnum):
    """Each takes in those before it."""

    NONE = enum.auto()
    TRANSACTION = enum.auto()
    """Something that ends with the transaction: a cursor or a local setting."""
    LOCK = enum.auto()
    """The same, but it means something only on the writer."""
    WRITE = enum.auto()
    NAMED_STATE = enum.auto()
    """Session state that the server can list, or a setting whose name stands in the source."""
    ANY_STATE = enum.auto()
    UNKNOWN = enum.auto()
    """The catalog could not be read."""
    BEYOND_RESET = enum.auto()
    """State inside another language or an extension, such as dblink's connections."""


_HARMLESS_BUILTINS = frozenset(
    """random random_normal gen_random_uuid gen_random_bytes gen_salt uuidv4 uuidv7 uuid_generate_v1 uuid_generate_v1mc
    uuid_generate_v4 array_shuffle array_sample clock_timestamp timeofday pg_sleep pg_sleep_for pg_sleep_until
    pg_is_in_recovery current_query system bernoulli pg_relation_size pg_table_size pg_indexes_size
    pg_total_relation_size pg_database_size tsvector_update_trigger tsvector_update_trigger_column
    suppress_redundant_updates_trigger moddatetime pgp_sym_encrypt pgp_sym_encrypt_bytea pgp_pub_encrypt
    pgp_pub_encrypt_bytea""".split()  # noqa: SIM905
)
BUILTINS = (
    dict.fromkeys(_HARMLESS_BUILTINS, Effect.NONE)
    | dict.fromkeys(TRANSACTION_BUILTINS, Effect.LOCK)
    | dict.fromkeys(WRITING_BUILTINS | {"currval", "lastval"}, Effect.WRITE)
)
"""The volatile functions of PostgreSQL and of common extensions that are known to leave no state."""

_BEFORE_A_COMMAND = frozenset({"", "begin", "then", "else", "loop"})
_STATE_COMMANDS = frozenset({"set", "reset", "discard", "listen", "unlisten", "prepare", "deallocate", "load"})
_COMPUTED_SETTING = re.compile(r"""set_config"?\s*+(?!\(\s*+'[\w.$]*'(\s*::\s*\w+)?\s*,)""", re.IGNORECASE)


def read_source(source: str) -> tuple[Effect, set[Name]]:
    """Of SQL or PL/pgSQL: its own effect, and the names through which it may have more."""
    statements = tokens.split(tokens.scan(source)) if len(source) <= tokens.LONGEST_SCANNED else None
    if statements is None:
        return Effect.ANY_STATE, set()
    effect, names = Effect.NONE, set[Name]()
    for statement in statements:
        keywords = tokens.keywords(statement)
        is_write = not {"insert", "update", "delete", "merge", "truncate", "copy"}.isdisjoint(keywords)
        names.update(tokens.names(statement, is_written=is_write))
        effect = max(effect, _effect_of(statement, keywords))
    if setters := {name for name in names if name.name in ("set_config", "pg_settings")}:
        is_named = all(name.is_called for name in setters) and not _COMPUTED_SETTING.search(source)
        if any(name.is_called or name.is_written for name in setters):
            effect = max(effect, Effect.NAMED_STATE if is_named else Effect.ANY_STATE)
    return effect, names - setters


def _effect_of(statement: list[Token], keywords: list[str]) -> Effect:
    found, effect = set(keywords), Effect.NONE
    if tokens.sets_locally(found) or not found.isdisjoint(("open", "cursor", "lock", "set", "create")):
        effect = Effect.TRANSACTION
    if ("create" in found and keywords[-3:] != ["on", "commit", "drop"]) or found >= {"with", "hold"}:
        effect = Effect.NAMED_STATE
    for at, (before, word, after) in enumerate(zip(["", *keywords], keywords, [*keywords[1:], ""], strict=False)):
        is_command = before in _BEFORE_A_COMMAND
        if word == "execute" or (is_command and word == "do" and after != "nothing"):
            return Effect.ANY_STATE
        sets_state = is_command and word in _STATE_COMMANDS and not is_local_set(statement[at : at + 2])
        if sets_state or (word == "into" and after in ("temp", "temporary", "local", "global", "pg_temp")):
            effect = Effect.NAMED_STATE
    return effect
