"""Remembers that a client has written: in a signed cookie, and in CACHE.

A mark holds only the time of the write and a random part. Where WAL positions exist, the clock is
not trusted: a process demands all that was committed before it first saw the mark.
"""

import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from itsdangerous import BadData, Signer

from ..config import Options
from ..errors import ConfigurationError
from ..pool import housekeeping
from .units import Request, strays

logger = logging.getLogger("pool_integrations")

COOKIE = "pool_wrote"
CLOCK_ALLOWANCE = 60.0
"""A mark counts for MAX_LAG plus this, so hosts' clocks may differ by as much."""
CACHE_SECONDS = 86_400
MAX_MARKS = 10_000
_ONE_PROCESS_CACHES = {"LocMemCache", "DummyCache", "SimpleCache", "NullCache", "Cache", "FakeRedis"}


class Demand(NamedTuple):
    since: float
    """The reader must hold all that was committed before this moment of the monotonic clock."""
    wrote_at: float
    """The same on the wall clock, for servers that have no positions."""
    reason: str = "own_write"


NO_DEMAND = Demand(-math.inf, -math.inf)
WRITER_ONLY = Demand(math.inf, math.inf, "client_unknown")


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


class Clients:
    def __init__(self, options: Options, secret: Callable[[], str | bytes], cache: Callable[[], Any] | None) -> None:
        self._options, self._secret, self._cache = options, secret, cache
        lags = [own.get("max_lag", 5.0) for own in (options.shared, *options.databases.values()) if own is not None]
        self.max_lag: float = max(lags)
        self.mark_seconds = math.ceil(self.max_lag + CLOCK_ALLOWANCE)
        self._first_seen: dict[str, float] = {}
        self._unsaved: dict[str, float] = {}
        self._complained_at = -math.inf

    def signer(self) -> Signer:
        return Signer(self._secret(), salt=COOKIE, digest_method=hashlib.sha256)

    def new_mark(self) -> str:
        return f"{int(time.time() * 1000) + 1}-{os.urandom(4).hex()}"

    def demand_of(self, mark: str) -> Demand:
        wrote_at = int(mark.partition("-")[0]) / 1000
        if time.time() - wrote_at > self.mark_seconds:
            return NO_DEMAND
        if len(self._first_seen) >= MAX_MARKS:
            self._first_seen = {}
        return Demand(self._first_seen.setdefault(mark, time.monotonic()), wrote_at)

    def cache_key(self, request: Any, authorization: str | None) -> str | None:
        if self._cache is None:
            return None
        name = self._options.client_key(request) if self._options.client_key else authorization
        if name is None or name == "":
            return None
        return f"pool-wrote:{hashlib.sha256(str(name).encode(errors='replace')).hexdigest()}"

    def recall(self, key: str) -> Demand:
        assert self._cache is not None
        if key in self._unsaved:
            return WRITER_ONLY
        if (mark := self._cache().get(key)) is not None:
            return self.demand_of(mark.decode() if isinstance(mark, bytes) else mark)
        # A new credential was most likely made by a write. Its mark is not noted as seen, since it may
        # overwrite that of a later write.
        self._store(key)
        return Demand(time.monotonic(), time.time())

    def _store(self, key: str) -> None:
        assert self._cache is not None
        if self._cache().set(key, self.new_mark(), CACHE_SECONDS) is False:
            raise OSError("the cache did not take the value")

    def remember(self, key: str) -> None:
        """Store a mark. If that fails, other processes must not go on trusting the old one."""
        assert self._cache is not None
        until = time.monotonic() + self.max_lag
        while time.monotonic() < until:
            try:
                return self._store(key)
            except Exception as error:
                self.complain("CACHE", error)
            try:
                self._cache().get(key)
            except Exception:
                # They cannot read it either, and so use the writer. Store it as soon as the cache is back.
                if len(self._unsaved) < MAX_MARKS:
                    self._unsaved[key] = until
                    housekeeping.every_tick(self._save_late)
                return
            time.sleep(0.1)

    def _save_late(self) -> None:
        for key, until in list(self._unsaved.items()):
            try:
                if time.monotonic() < until:
                    self._store(key)
            except Exception:
                return
            del self._unsaved[key]

    def complain(self, setting: str, error: Exception) -> None:
        if time.monotonic() - self._complained_at > 60:
            self._complained_at = time.monotonic()
            logger.warning("%s raised %s, so reads stay on the writer", setting, type(error).__name__)


class Client:
    """The sender of one request. Nothing is parsed or fetched until a read could use the reader."""

    def __init__(
        self, clients: Clients, cookies: Callable[[], Mapping[str, str]], key: Callable[[], str | None]
    ) -> None:
        self._clients, self._cookies, self._key = clients, cookies, key
        self._demand: Demand | None = None

    def demand(self, unit: Request) -> Demand:
        if self._demand is None:
            # First, since CLIENT_KEY may itself read from the database.
            self._demand = WRITER_ONLY
            try:
                self._demand = self._ask(unit)
            except BadData:
                pass
            except Exception as error:
                self._clients.complain("CACHE or CLIENT_KEY", error)
        return self._demand

    def _ask(self, unit: Request) -> Demand:
        clients, cookies = self._clients, self._cookies()
        demands = [NO_DEMAND] if cookies else []
        if (signed := cookies.get(COOKIE)) is not None:
            demands.append(clients.demand_of(clients.signer().unsign(signed).decode()))
        if key := self._key():
            demands.append(clients.recall(key))
        if not demands:
            return Demand(unit.started, math.inf, "request_start")
        return max(demands)._replace(wrote_at=max(each.wrote_at for each in demands))

    def note_write(self, unit: Request) -> str | None:
        """If the request wrote since the last call, tell CACHE, and give the cookie's value."""
        if not has_news(unit):
            return None
        unit.noted_at = time.monotonic()
        for visit in unit.visits.values():
            visit.needs_cookie = False
        clients = self._clients
        try:
            if key := self._key():
                clients.remember(key)
        except Exception as error:
            clients.complain("CLIENT_KEY", error)
        return clients.signer().sign(clients.new_mark()).decode()

    def outwait_late_write(self, unit: Request) -> None:
        """A write in a streamed body comes too late for the cookie, so the stream ends once no reader lacks it."""
        if any(visit.needs_cookie for visit in unit.visits.values()) and self.note_write(unit):
            wrote_at = max(visit.writer_at for visit in unit.visits.values())
            time.sleep(max(wrote_at + self._clients.max_lag - time.monotonic(), 0))


def has_news(unit: Request) -> bool:
    # A thread that the view started and waited for is not part of the request, but its writes are the client's.
    is_suspect = not unit.may_use_reader and strays.wrote_at > unit.noted_at
    return is_suspect or any(visit.needs_cookie for visit in unit.visits.values())


def same_site(of_session_cookie: object) -> str:
    """The mark must go wherever the session cookie goes, which is taken as a sign that it would."""
    return "None" if isinstance(of_session_cookie, str) and of_session_cookie.lower() == "none" else "Lax"
