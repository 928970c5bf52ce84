"""Remembers that a client has written: in a signed cookie, and in CACHE.

A stamp holds only the time of the write and a random part. Where WAL positions exist, the clock is
not trusted: a process demands all that was committed before it first saw the stamp.
"""

import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from itsdangerous import BadData, Signer

from ..config import Options
from ..context.unit import ANY_AGE, FreshnessToken, UnitOfWork, untracked_writes
from ..errors import ConfigurationError
from ..pool import reaper

logger = logging.getLogger("pool_integrations")

COOKIE = "pool_wrote"
CLOCK_ALLOWANCE = 60.0
"""A stamp counts for MAX_LAG plus this, so hosts' clocks may differ by as much."""
CACHE_SECONDS = 86_400
MAX_STAMPS = 10_000
_ONE_PROCESS_CACHES = {"LocMemCache", "DummyCache", "SimpleCache", "NullCache", "Cache", "FakeRedis"}


WRITER_ONLY = FreshnessToken(math.inf, math.inf, "client_unknown")


def check_cache(cache: object) -> None:
    kinds = {kind.__name__ for kind in type(cache).__mro__} & _ONE_PROCESS_CACHES
    if kinds - {"Cache"} or ("Cache" in kinds and type(cache).__module__.startswith("cachetools")):
        problem = "is not shared between processes"
    elif type(cache).__name__ == "DatabaseCache":
        problem = "would send every request to the writer"
    elif not all(callable(getattr(cache, method, None)) for method in ("get", "set")):
        problem = "has no get(key) and set(key, value, seconds)"
    else:
        return
    raise ConfigurationError(f'DATABASE_POOL["CACHE"], a {type(cache).__name__}, {problem}: use Redis or Memcached')


class StickyStore:
    def __init__(self, options: Options, secret: Callable[[], str | bytes], cache: Callable[[], Any] | None) -> None:
        self._options, self._secret, self._cache = options, secret, cache
        lags = [own.get("max_lag", 5.0) for own in (options.shared, *options.databases.values()) if own is not None]
        self.max_lag: float = max(lags)
        self.lifetime = math.ceil(self.max_lag + CLOCK_ALLOWANCE)
        self._first_seen: dict[str, float] = {}
        self._unsaved: dict[str, float] = {}
        self._complained_at = -math.inf

    def signer(self) -> Signer:
        return Signer(self._secret(), salt=COOKIE, digest_method=hashlib.sha256)

    def new_stamp(self) -> str:
        return f"{int(time.time() * 1000) + 1}-{os.urandom(4).hex()}"

    def token_of(self, stamp: str) -> FreshnessToken:
        wrote_at = int(stamp.partition("-")[0]) / 1000
        if time.time() - wrote_at > self.lifetime:
            return ANY_AGE
        if len(self._first_seen) >= MAX_STAMPS:
            self._first_seen = {}
        return FreshnessToken(self._first_seen.setdefault(stamp, time.monotonic()), wrote_at)

    def cache_key(self, request: Any, authorization: str | None) -> str | None:
        if self._cache is None:
            return None
        name = self._options.client_key(request) if self._options.client_key else authorization
        if name is None or name == "":
            return None
        return f"pool-wrote:{hashlib.sha256(str(name).encode(errors='replace')).hexdigest()}"

    def recall(self, key: str) -> FreshnessToken:
        assert self._cache is not None
        if key in self._unsaved:
            return WRITER_ONLY
        if (stamp := self._cache().get(key)) is not None:
            return self.token_of(stamp.decode() if isinstance(stamp, bytes) else stamp)
        # A new credential was most likely made by a write. Its stamp is not noted as seen, since it may
        # overwrite that of a later write.
        self._save(key)
        return FreshnessToken(time.monotonic(), time.time())

    def _save(self, key: str) -> None:
        assert self._cache is not None
        if self._cache().set(key, self.new_stamp(), CACHE_SECONDS) is False:
            raise OSError("the cache did not take the value")

    def remember(self, key: str) -> None:
        """Store a stamp. If that fails, other processes must not go on trusting the old one."""
        assert self._cache is not None
        until = time.monotonic() + self.max_lag
        while time.monotonic() < until:
            try:
                return self._save(key)
            except Exception as error:
                self.complain("CACHE", error)
            try:
                self._cache().get(key)
            except Exception:
                # They cannot read it either, and so use the writer. Store it as soon as the cache is back.
                if len(self._unsaved) < MAX_STAMPS:
                    self._unsaved[key] = until
                    reaper.every_tick(self._save_late)
                return
            time.sleep(0.1)

    def _save_late(self) -> None:
        for key, until in list(self._unsaved.items()):
            try:
                if time.monotonic() < until:
                    self._save(key)
            except Exception:
                return
            del self._unsaved[key]

    def complain(self, setting: str, error: Exception) -> None:
        if time.monotonic() - self._complained_at > 60:
            self._complained_at = time.monotonic()
            logger.warning("%s raised %s, so reads stay on the writer", setting, type(error).__name__)


class StickyClient:
    """The sender of one request. Nothing is parsed or fetched until a read could use the reader."""

    def __init__(
        self, store: StickyStore, cookies: Callable[[], Mapping[str, str]], key: Callable[[], str | None]
    ) -> None:
        self._store, self._cookies, self._key = store, cookies, key
        self._token: FreshnessToken | None = None
        self._noted_at = time.monotonic()

    def token(self, started_at: float) -> FreshnessToken:
        if self._token is None:
            # First, since CLIENT_KEY may itself read from the database.
            self._token = WRITER_ONLY
            try:
                self._token = self._ask(started_at)
            except BadData:
                pass
            except Exception as error:
                self._store.complain("CACHE or CLIENT_KEY", error)
        return self._token

    def _ask(self, started_at: float) -> FreshnessToken:
        store, cookies = self._store, self._cookies()
        tokens = [ANY_AGE] if cookies else []
        if (signed := cookies.get(COOKIE)) is not None:
            tokens.append(store.token_of(store.signer().unsign(signed).decode()))
        if key := self._key():
            tokens.append(store.recall(key))
        if not tokens:
            return FreshnessToken(started_at, math.inf, "request_start")
        return max(tokens)._replace(wrote_at=max(each.wrote_at for each in tokens))

    def note_write(self, unit: UnitOfWork) -> str | None:
        """If the request wrote since the last call, tell CACHE, and give the cookie's value."""
        if not self.has_unrecorded_write(unit):
            return None
        self._noted_at = time.monotonic()
        for state in unit.states.values():
            state.has_unrecorded_write = False
        store = self._store
        try:
            if key := self._key():
                store.remember(key)
        except Exception as error:
            store.complain("CLIENT_KEY", error)
        return store.signer().sign(store.new_stamp()).decode()

    def outwait_late_write(self, unit: UnitOfWork) -> None:
        """A write in a streamed body comes too late for the cookie, so the stream ends once no reader lacks it."""
        if any(state.has_unrecorded_write for state in unit.states.values()) and self.note_write(unit):
            wrote_at = max(state.writer_at for state in unit.states.values())
            time.sleep(max(wrote_at + self._store.max_lag - time.monotonic(), 0))

    def has_unrecorded_write(self, unit: UnitOfWork) -> bool:
        # A thread that the view started and waited for is not part of the request, but its writes are the client's.
        is_suspect = not unit.may_use_reader and untracked_writes.wrote_at > self._noted_at
        return is_suspect or any(state.has_unrecorded_write for state in unit.states.values())


def same_site(of_session_cookie: object) -> str:
    """The stamp must go wherever the session cookie goes, which is taken as a sign that it would."""
    return "None" if isinstance(of_session_cookie, str) and of_session_cookie.lower() == "none" else "Lax"
