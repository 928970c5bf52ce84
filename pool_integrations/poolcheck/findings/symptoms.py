"""Findings about what the running workers have been through."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ...config import DEFAULT, DatabaseOptions
from ...metrics.totals import PoolTotals
from . import Finding, counted, duration

_SLOW = 0.25
"""Seconds of a mean loan from which it, and not the pool's size, is the cause of waiting."""
_STUCK = 1.0
"""The same for a loan that is still out."""
_ENOUGH = 10
"""Fewest events that make a pattern."""
_NOTABLE = 0.05
"""The smallest share of loans, reads or time that is worth a warning."""

_HELD = {
    "transaction": "in transactions",
    "cursor": "by server-side cursors",
    "pin": "by pinned requests",
    "checkout": "by direct checkouts",
}
PIN_REMEDIES = {
    "set": "Use SET LOCAL in a transaction, or SESSION for a setting that every connection needs.",
    "function": "A function may leave session state, or reads currval(). Use transaction-local state, and RETURNING.",
    "trigger": "A trigger, default or constraint sets session state. Make that local to the transaction.",
    "statement": "Move DDL, temporary tables, COPY and LISTEN out of requests, or into use_pool().",
    "unknown": "The catalog could not be read. Let the app's role read pg_catalog; the server's log has the error.",
    "set_up": "A connect listener or login trigger makes state that no reset can restore. Use SESSION or plain SET.",
    "driver": "Use the framework's cursor in place of the driver's connection.",
    "connection_created": "Move the connection_created handler's settings to SESSION.",
}
_BY_DESIGN = {
    "method": "Only GET, HEAD and OPTIONS use the reader. Put other read-only views under use_reader().",
    "background": "Tasks and commands use the writer. Put those that can bear lag under use_reader().",
    "use_writer": "Narrow use_writer() to the reads that need it.",
    "writer_table": "These are reads of WRITER_TABLES, such as sessions and users. Cache them, or leave it.",
    "used_writer": "After the writer, a request stays there. Look for an early write or raw SQL in middleware.",
    "own_write": "Clients read just after they write. Shorter lag returns them to the reader sooner.",
    "raw_sql": "Raw SQL and .using() stay on the writer. Use the ORM's plain reads.",
    "server_cursor": "Behind a proxy or with no replica, server-side cursors use the writer. Use plain reads.",
}
READ_REMEDIES = _BY_DESIGN | {
    "transaction": "Reads in a transaction use the writer. Exempt read-only views from ATOMIC_REQUESTS.",
    "pinned": "Pinned requests stay on the writer. Remove what pins them.",
    "request_start": 'Set CACHE for clients that keep no cookies, and use CONSISTENCY "session".',
    "client_unknown": "CACHE is failing, or cookies are signed with another key. Check the cache and SECRET_KEY.",
    "other_replica": "Requests do not switch replicas. Raise MAX_OPEN, so that their own has a connection free.",
    "lag": "The replica is too far behind. Give it more capacity, or raise MAX_LAG.",
    "lag_unknown": "The lag cannot be measured. Allow the WAL functions; after a failover, GRANT pg_read_all_stats.",
    "reader_down": "The reader cannot be reached. Check READER and the replica.",
    "reader_full": "The reader's pool is full. Raise MAX_OPEN, or speed up the reads.",
    "reader_error": "The replica refuses or cancels the reads. Check its log and hot_standby_feedback.",
}


def symptoms(
    pools: Sequence[PoolTotals], settings: Mapping[str, DatabaseOptions], ceiling: int | None
) -> Iterator[Finding]:
    """`settings` are by alias, as far as they are known. `ceiling` is the largest MAX_OPEN that fits."""
    if not pools:
        yield Finding(
            "no_workers",
            "info",
            "No running worker of this app was found on this host, so there are no pool statistics.",
            "Run poolcheck where the workers run, as their user and with their TMPDIR, once they have served a query.",
        )
        return
    for pool in pools:
        options = settings.get(pool.database)
        # An outage is counted on one pool of a server, and holds up them all.
        siblings = (other for other in pools if (other.database, other.role) == (pool.database, pool.role))
        had_outage = any(other.recent.outages or other.recent.connect_failures for other in siblings)
        yield from _trouble(pool, options, ceiling, had_outage)
        yield from _habits(pool)
        if pool.role == "writer":
            yield from _idle_reader(pool, pools)
        elif pool.lag is not None and pool.lag > (max_lag := (options or DatabaseOptions).max_lag):
            yield Finding(
                "reader_lag",
                "warning",
                f"The reader of database {pool.database!r} is {duration(pool.lag)} behind, over MAX_LAG "
                f"({max_lag:g} s), so the writer serves its reads.",
                "Look for a bulk write on the writer, or a long query or too little capacity on the replica.",
            )
    if not any(_waits(pool) or pool.recent.timeouts or _cannot_connect(pool) for pool in pools):
        yield Finding(
            "not_the_pool",
            "info",
            "Callers have not been kept waiting for a connection in the last minute. If requests are slow, the "
            "pool is not the cause.",
            "Look at the queries, and at the server's and the workers' CPU.",
        )


def _title(pool: PoolTotals) -> str:
    name = "" if pool.name == DEFAULT else f" {pool.name!r}"
    return f"the {pool.role} pool{name}" + ("" if pool.database == DEFAULT else f" of database {pool.database!r}")


def _cannot_connect(pool: PoolTotals) -> bool:
    """A pool that nobody has used since an outage does not know that it is over."""
    return pool.down_for is not None and bool(pool.recent.connect_failures or pool.waiting)


def _waits(pool: PoolTotals) -> bool:
    return pool.waiting > 0 or pool.recent.wait_duration >= max(0.1, _NOTABLE * pool.recent.use_duration)


def _trouble(
    pool: PoolTotals, options: DatabaseOptions | None, ceiling: int | None, had_outage: bool
) -> Iterator[Finding]:
    recent, limits = pool.recent, options.pools.get(pool.name) if options else None
    leaks = _leaks(pool, limits.leak_after if limits else _STUCK)
    if _cannot_connect(pool):
        yield Finding(
            "connect_failing",
            "warning",
            f"Connecting has failed for {duration(pool.down_for or 0)} in {_title(pool)}: {pool.last_failure}",
            "Check the server, and the workers' network path and credentials.",
        )
    elif _waits(pool) and had_outage and not leaks:
        yield Finding(
            "waiting_outage",
            "warning",
            f"{_waiting(pool)} The cause is that the server was lost or refused connections, and is back."
            + (f" The last error was: {pool.last_failure}" if pool.last_failure else ""),
            "After a failover nothing needs changing. Otherwise, look in the server's log.",
        )
    elif _waits(pool):
        yield _why_waiting(pool, leaks, ceiling)
    if recent.timeouts:
        yield Finding(
            "timeouts",
            "warning",
            f"{counted(recent.timeouts, 'caller')} of {_title(pool)} gave up waiting in the last minute"
            + (f" (TIMEOUT is {limits.timeout:g} s)." if limits else "."),
            "Remove the cause of the waiting. A longer TIMEOUT only makes the queue longer.",
        )
    if sites := leaks or list(recent.leak_sites):
        yield Finding(
            "leak",
            "warning",
            f"Connections of {_title(pool)} were held longer than LEAK_AFTER, borrowed at {'; '.join(sites[:3])}. "
            f"That has happened {counted(pool.leaks, 'time')}.",
            "End the transaction, or close the connection or cursor, that is opened there.",
        )


def _leaks(pool: PoolTotals, leak_after: float) -> list[str]:
    """Where the loans began that the worker has reported as leaks and that are still out."""
    held = (held for held in pool.holders if held.site in pool.leak_sites and held.seconds >= leak_after)
    return list(dict.fromkeys(holder.site for holder in held if not holder.active))


def _waiting(pool: PoolTotals) -> str:
    return (
        f"Callers wait for {_title(pool)}: {pool.waiting:,} now, and {pool.recent.wait_count:,} in the last minute, "
        f"for {duration(pool.recent.wait_duration)} in all."
    )


def _why_waiting(pool: PoolTotals, leaks: list[str], ceiling: int | None) -> Finding:
    recent, waits = pool.recent, _waiting(pool)
    if leaks:
        return Finding(
            "waiting_leak",
            "warning",
            f"{waits} A connection borrowed at {leaks[0]} has not come back.",
            "Fix the leak. A larger MAX_OPEN would only fill up later.",
        )
    held_time, held_loans = sum(recent.held_duration.values()), sum(recent.held_loans.values())
    statement_time, statements = recent.use_duration - held_time, recent.loans - held_loans
    stuck = [held for held in pool.holders if held.seconds >= _STUCK]
    is_stuck = bool(pool.waiting and stuck and 2 * len(stuck) >= len(pool.holders))
    slow = long = None
    if is_stuck and (stuck[0].active or stuck[0].kind == "statement"):
        slow = f"The statement at {stuck[0].site} has had its connection for {duration(stuck[0].seconds)}."
    elif is_stuck:
        long = f"The one borrowed at {stuck[0].site} has been held for {duration(stuck[0].seconds)}, and is idle."
    elif held_time > statement_time and held_time >= _SLOW * held_loans > 0:
        [(kind, seconds)] = Counter(recent.held_duration).most_common(1)
        mean = seconds / (recent.held_loans.get(kind) or 1)
        long = f"Connections are held {_HELD.get(kind, kind)} for {duration(mean)} on average."
    elif statement_time >= _SLOW * statements > 0:
        slow = f"A statement takes {duration(statement_time / statements)} on average."
    if slow:
        return Finding(
            "waiting_slow_queries",
            "warning",
            f"{waits} The cause is slow queries. {slow}",
            "Speed up the query or end the lock that blocks it, or give it its own pool with POOLS and "
            "use_pool(). Raise MAX_OPEN only if the server has CPU to spare.",
        )
    if long:
        return Finding(
            "waiting_long_transactions",
            "warning",
            f"{waits} The cause is connections kept between statements. {long}",
            "Commit sooner, and move network calls and other slow work out of transactions.",
        )
    cap = pool.max_open // (pool.workers or 1)
    if ceiling is not None and ceiling <= cap:
        remedy = "The server has no room for a larger MAX_OPEN: add a READER, or use a larger instance."
    else:
        remedy = "Raise MAX_OPEN." if ceiling is None else f"Raise MAX_OPEN. Up to {ceiling:,} fits at peak."
    return Finding(
        "waiting_pool_small",
        "warning",
        f"{waits} Loans are short ({duration(recent.use_duration / (recent.loans or 1))}), so the cause is too "
        f"few connections: MAX_OPEN is {cap}.",
        remedy,
    )


def _habits(pool: PoolTotals) -> Iterator[Finding]:
    closed = pool.recent.max_idle_closed
    if closed >= max(_ENOUGH, _NOTABLE * pool.recent.loans):
        yield Finding(
            "idle_churn",
            "warning",
            f"MAX_IDLE closed {closed:,} connections of {_title(pool)} in the last minute, and opening new ones "
            f"took {duration(pool.recent.connect_duration)}.",
            "Remove MAX_IDLE. MAX_IDLE_TIME already closes what a burst leaves behind.",
        )
    pins = Counter({reason: count for reason, count in pool.pins.items() if reason != "lease"})
    if pins.total():
        sites = Counter({site: n for site, n in pool.pin_sites.items() if not site.startswith("lease ")})
        listed = "; ".join(f"{site} ({count:,})" for site, count in (sites or pins).most_common(3))
        yield Finding(
            "pinned",
            "warning" if pins.total() >= max(_ENOUGH, _NOTABLE * pool.loans) else "info",
            f"{pins.total():,} of {counted(pool.loans, 'loan')} of {_title(pool)} were kept to the end of their "
            f"request or task: {listed}.",
            " ".join(PIN_REMEDIES[reason] for reason, _ in pins.most_common(3) if reason in PIN_REMEDIES),
        )
    if ignored := Counter(pool.recent.use_pool_ignored):
        listed = ", ".join(f"{reason} ({count:,})" for reason, count in ignored.most_common())
        yield Finding(
            "use_pool_ignored",
            "warning",
            f"In the last minute, {counted(ignored.total(), 'statement')} under use_pool() ran in {_title(pool)}, "
            f"whose connection the request already held: {listed}.",
            "Enter use_pool() before the transaction, the checkout or the statement that pins.",
        )
    if pool.copies > 1:
        yield Finding(
            "duplicate_pools",
            "warning",
            f"One process has {pool.copies} separate pools for {pool.address}, each with its own cap. The budget "
            "counts one at most.",
            "Call create_engine() once, at import or under @per_process.",
        )
    elif pool.engines > 1 and pool.role == "writer":
        yield Finding(
            "duplicate_pools",
            "info",
            f"One process has built {_title(pool)} {pool.engines:,} times. The copies share one cap.",
            "Build the app once for each process, not for each task or request.",
        )


def _idle_reader(writer: PoolTotals, pools: Sequence[PoolTotals]) -> Iterator[Finding]:
    kept = Counter(writer.recent.writer_reads)
    served = sum(pool.recent.reads for pool in pools if pool.key == (*writer.key[:3], "reader"))
    if kept.total() >= _ENOUGH and served < _NOTABLE * kept.total():
        [(reason, _)] = kept.most_common(1)
        listed = ", ".join(f"{why} ({count:,})" for why, count in kept.most_common(3))
        yield Finding(
            "reader_idle",
            "info" if reason in _BY_DESIGN else "warning",
            f"The reader of database {writer.database!r} served {served:,} of {served + kept.total():,} reads in "
            f"the last minute. The rest stayed on the writer: {listed}.",
            READ_REMEDIES.get(reason, "See the routing rules in the manual."),
        )
