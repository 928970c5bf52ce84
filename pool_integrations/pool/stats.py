"""What a pool reports about itself."""

import bisect
import enum
from dataclasses import dataclass, field

WAIT_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
"""Upper bounds in seconds. `wait_buckets` has one more entry, for longer waits."""

MAX_SITES = 50
"""Most call sites that one pool remembers for pins, and for leaks."""


class HoldReason(enum.StrEnum):
    """Why a connection is on loan."""

    STATEMENT = "statement"
    TRANSACTION = "transaction"
    CURSOR = "cursor"
    PIN = "pin"
    CHECKOUT = "checkout"


@dataclass(frozen=True)
class Holder:
    """A loan that is out now."""

    site: str
    seconds: float
    kind: str
    """A `HoldReason`: "statement", "transaction", "cursor", "pin" or "checkout"."""
    active: bool
    """Whether the server is working on a statement of it."""


@dataclass(kw_only=True)
class Counters:
    """Totals since the process began. Durations are seconds."""

    wait_count: int = 0
    wait_duration: float = 0.0
    wait_buckets: list[int] = field(default_factory=lambda: [0] * (len(WAIT_BUCKETS) + 1))
    """Finished waits by length, not cumulative."""
    timeouts: int = 0
    max_idle_closed: int = 0
    max_idle_time_closed: int = 0
    max_lifetime_closed: int = 0
    connects: int = 0
    connect_duration: float = 0.0
    connect_failures: int = 0
    loans: int = 0
    use_duration: float = 0.0
    held_loans: dict[str, int] = field(default_factory=dict)
    """The part of `loans` that outlasted one statement, by `Holder.kind`."""
    held_duration: dict[str, float] = field(default_factory=dict)
    """The same part of `use_duration`."""
    leaks: int = 0
    leak_sites: dict[str, int] = field(default_factory=dict)
    pins: dict[str, int] = field(default_factory=dict)
    """By reason."""
    pin_sites: dict[str, int] = field(default_factory=dict)
    """By "<reason> at <call site>"."""
    reads: int = 0
    """Plain reads that ran on this pool."""
    writer_reads: dict[str, int] = field(default_factory=dict)
    """On a writer pool that has a reader: the reads that stayed on the writer, by reason."""
    use_pool_ignored: dict[str, int] = field(default_factory=dict)
    """Statements that ran here though they asked for another pool, by what held their connection."""
    retries: int = 0
    outages: int = 0
    failovers: int = 0

    def count_wait(self, seconds: float) -> None:
        self.wait_duration += seconds
        self.wait_buckets[bisect.bisect_left(WAIT_BUCKETS, seconds)] += 1

    def count_loan(self, seconds: float, reason: HoldReason) -> None:
        self.loans += 1
        self.use_duration += seconds
        if reason is not HoldReason.STATEMENT:
            kind = str(reason)
            self.held_loans[kind] = self.held_loans.get(kind, 0) + 1
            self.held_duration[kind] = self.held_duration.get(kind, 0.0) + seconds

    def count_pin(self, reason: str, site: str) -> None:
        tally(self.pins, reason)
        _tally_site(self.pin_sites, f"{reason} at {site}")

    def count_leak(self, site: str) -> None:
        self.leaks += 1
        _tally_site(self.leak_sites, site)


@dataclass(kw_only=True)
class PoolStats(Counters):
    """A snapshot of one pool of this process."""

    database: str
    name: str
    role: str
    max_open: int
    max_idle: int
    open: int
    in_use: int
    idle: int
    waiting: int
    holders: tuple[Holder, ...] = ()
    """The five oldest loans."""
    lag: float | None = None
    """On a reader pool: the lag last measured, or None while it is unknown."""
    down_for: float | None = None
    """For how long new connections have been failing."""
    last_failure: str | None = None
    address: str = ""
    """user@host:port/dbname of the newest connection."""
    engines: int = 1
    """How many engines were built on this pool."""


@dataclass
class PoolLabels:
    """What a pool's users tell it about itself. It only reports these."""

    database: str
    name: str
    role: str
    address: str = ""
    engines: int = 0
    lag: float | None = None

    def __str__(self) -> str:
        return f"{self.role} pool {self.name!r} of database {self.database!r}"


def address_of(user: object, host: object, port: object, dbname: object) -> str:
    return f"{user or ''}@{host or ''}:{port or 5432}/{dbname or ''}"


def _tally_site(sites: dict[str, int], site: str) -> None:
    if site in sites or len(sites) < MAX_SITES:
        sites[site] = sites.get(site, 0) + 1


def tally(counts: dict[str, int], key: str) -> None:
    counts[key] = counts.get(key, 0) + 1
