"""What is timed, and the targets. Delays are milliseconds added to each round trip."""

from dataclasses import dataclass, replace

from tests.benchmarks.answers import BULK_ROWS


@dataclass(frozen=True)
class Target:
    family: str
    measure: str
    """For "speed", `bound` is a floor. For "time", "round_trips" and "spread", it is a ceiling."""
    bound: float
    peer: str | None = None
    goal: float | None = None
    delay: int = 1


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    view: str
    families: tuple[str, ...] = ("django", "flask")
    threads: int = 1
    delays: tuple[int, ...] = (1, 0)
    unchecked_at: tuple[int, ...] = (1, 0)
    """The delays at which peers also run with their check off."""
    rounds: int = 9
    seconds: float = 0.035
    """Of one round. With 0, a round is one request."""
    targets: tuple[Target, ...] = ()
    """With none, the target is to be at most 10% behind the best peer that has its check on."""
    writes: int = 0
    """Rows that each request must have committed."""
    consistency: str | None = None
    cookie: str = ""
    atomic_requests: bool = False
    server: str | None = None
    is_cold: bool = False

    def resized(self, quick, rounds):
        workload = replace(self, rounds=1, seconds=self.seconds / 2) if quick else self
        return replace(workload, rounds=rounds or workload.rounds)


def _routed(name, title, consistency, cookie="theme=dark"):
    more = {"consistency": consistency, "cookie": cookie, "unchecked_at": ()}
    return Workload(f"routed-{name}", f"Routed read, {title}", "routed", **more)


def _large(name, title, **more):
    return Workload(name, title, name, **{"rounds": 7, "seconds": 0, "unchecked_at": (), **more})


def _bare(threads):
    title = f"Bare pool, one read, {threads:,} thread{'s' * (threads > 1)}"
    return Workload(f"pool-{threads}", title, "one_read", ("pool",), threads, rounds=5, seconds=0.15)


def _shop(server, title, **more):
    more |= {"threads": 32, "delays": (1,), "unchecked_at": (), "rounds": 3, "seconds": 1, "server": server}
    return Workload(f"shop-{server}", f"Example shop under wrk, {title}", "products", **more)


_WAITING = {"rounds": 3, "seconds": 3, "unchecked_at": (1,)}
_TARGET_ROWS = (
    Workload(
        "read-wait-read",
        "64 threads: read, wait 50 ms, read",
        "read_wait_read",
        threads=64,
        targets=(
            Target("django", "speed", 10, "django-pool"),
            Target("django", "speed", 1.4, "real-pool", goal=2),
            Target("flask", "speed", 10, "flask-sqlalchemy"),
        ),
        **_WAITING,
    ),
    Workload(
        "reads-wait-read",
        "32 threads: 10 reads, wait 50 ms, read",
        "reads_wait_read",
        threads=32,
        targets=(Target("django", "speed", 3, "django-pool"), Target("django", "speed", 1.5, "real-pool")),
        **_WAITING,
    ),
    Workload(
        "one-read",
        "One read",
        "one_read",
        rounds=15,
        targets=(
            Target("django", "round_trips", 1),
            Target("flask", "round_trips", 1),
            Target("django", "speed", 1.5, "django-pool"),
            Target("flask", "speed", 2.5, "flask-sqlalchemy"),
        ),
    ),
    Workload(
        "one-write",
        "One-write transaction",
        "one_write",
        writes=1,
        targets=(Target("django", "round_trips", 3, goal=2), Target("flask", "round_trips", 3, goal=2)),
    ),
    Workload(
        "ten-reads",
        "Ten reads",
        "ten_reads",
        rounds=15,
        seconds=0.05,
        targets=(Target("django", "time", 1.15, "persistent", goal=1.05, delay=0),),
    ),
    Workload(
        "saturation",
        "Bare pool, saturated by 32 threads",
        "one_read",
        ("pool",),
        threads=32,
        rounds=3,
        seconds=0.4,
        targets=(Target("pool", "spread", 3),),
    ),
)
_WIDE = (
    _shop("threads", "gunicorn threads"),
    _shop("gevent", "gunicorn gevent"),
    _shop("uvicorn", "uvicorn", families=("django",)),
    _routed("session", "session, client with cookies", "session"),
    _routed("cookieless", "session, client without cookies", "session", cookie=""),
    _routed("strong", "strong", "strong"),
    _routed("eventual", "eventual", "eventual"),
    Workload("raw", "One read in raw SQL", "raw"),
    Workload("pinned", "Pinned request: SET, then a read", "pinned"),
    Workload("atomic-requests", "One read under ATOMIC_REQUESTS", "one_read", ("django",), atomic_requests=True),
    _large("fetch", "Fetch 100,000 rows"),
    _large("iterate", "Iterate over 100,000 rows"),
    _large("bulk", "Bulk insert of 50,000 rows", writes=BULK_ROWS, delays=(0,)),
    _large("megabyte", "A 1 MB statement"),
    _large("distinct", "10,000 distinct statements, 2,000 a request", rounds=5, delays=(0,)),
    Workload("pool-checkout", "Bare pool, borrow and give back", "no_database", ("pool",)),
    *map(_bare, (1, 10, 100, 1000)),
    Workload("no-database", "A request with no query", "no_database", delays=(0,)),
    Workload("health", "The health URL", "health/pool"),
    Workload(
        "cold-start", "Start, import and first read", "one_read", delays=(1,), unchecked_at=(), rounds=3, is_cold=True
    ),
)
WORKLOADS = {workload.name: workload for workload in (*_TARGET_ROWS, *_WIDE)}
