"""Answers one question: up to which moment does a replica hold all that was committed?

Moments are of this process's monotonic clock. On PostgreSQL the writer's WAL position is sampled,
and a replica is fresh as of the newest sample that it has replayed. Aurora only reports a lag.
"""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from ..pg.connection import PgConnection
from ..pg.server_info import START_TIME, Row

RECENT_SAMPLES = 16
OLDER_SAMPLES = 128
MAX_REPLICAS = 64
FLUSHED_WITHIN = 1.0
"""Seconds in which even an asynchronous commit is flushed. Only MAX_LAG relies on it, never a client's own write."""

NUDGE = b"SELECT pg_current_xact_id()"
"""An idle primary sends no WAL that commits nothing. This commits, and changes no data."""
_POSITION = f"""SELECT {START_TIME}, pg_current_wal_insert_lsn() - '0/0', pg_current_wal_flush_lsn() - '0/0',
    pg_current_snapshot()""".encode()
_WRITER_LINEAGE = b"""SELECT (pg_control_system()).system_identifier,
    ('x' || left(pg_walfile_name(pg_current_wal_flush_lsn()), 8))::bit(32)::int"""
_REPLAYED = f"SELECT {START_TIME}, pg_is_in_recovery(), pg_last_wal_replay_lsn() - '0/0'".encode()
_REPLAYED_AND_LINEAGE = (
    _REPLAYED
    + b""", (pg_control_system()).system_identifier,
    greatest((pg_control_checkpoint()).timeline_id, (pg_control_recovery()).min_recovery_end_timeline,
             (SELECT received_tli FROM pg_stat_wal_receiver))"""
)
_AURORA_LAG = f"""SELECT {START_TIME}, CASE WHEN NOT pg_is_in_recovery() THEN 0 ELSE
    (SELECT max(replica_lag_in_msec / 1000.0
                + coalesce(greatest(extract(epoch FROM now() - last_update_timestamp), 0), 0))
     FROM aurora_replica_status() WHERE server_id = aurora_db_instance_identifier()) END""".encode()

Lineage = tuple[str | None, ...]
"""System identifier and timeline. Positions compare only within one, so a promotion voids them."""


class Sample(NamedTuple):
    at: float
    position: int
    flushed: int
    start_time: str
    lineage: Lineage


@dataclass(slots=True)
class Replica:
    fresh_as_of: float = -math.inf
    flushed_as_of: float = -math.inf
    replayed: int = -1
    is_primary: bool = False
    lineage: Lineage = ()
    lag: float | None = None
    probed_at: float = -math.inf
    avoid_until: float = -math.inf
    last_choice_until: float = -math.inf

    def meets(self, since: float, lag_bound: float) -> bool:
        return self.fresh_as_of >= since and max(self.fresh_as_of, self.flushed_as_of - FLUSHED_WITHIN) >= lag_bound


class Freshness:
    def __init__(self, max_lag: float) -> None:
        self._spacing = max_lag / 50
        self.samples: tuple[Sample, ...] = ()
        """Newest first. Replaced whole, so that threads need no lock."""
        self.sampled_at = -math.inf
        self.replicas: dict[str, Replica] = {}
        self._quiet: tuple[object, int] = (None, 0)

    def replica(self, start_time: str) -> Replica:
        if (known := self.replicas.get(start_time)) is not None:
            return known
        if len(self.replicas) >= MAX_REPLICAS:
            self.replicas = {}
        return self.replicas.setdefault(start_time, Replica())

    def sample(self, writer: PgConnection, deadline: float) -> None:
        at = time.monotonic()
        [(start_time, inserted, flushed, snapshot)] = writer.query(_POSITION, deadline)
        if self.samples and self.samples[0].start_time == start_time:
            lineage = self.samples[0].lineage
        else:
            [lineage] = writer.query(_WRITER_LINEAGE, deadline)
        # The insert position is past every commit. While the snapshot stays the same, so is the earlier one.
        seen, position = self._quiet
        if seen != (start_time, snapshot):
            position = int(str(inserted))
            self._quiet = (start_time, snapshot), position
        samples = [Sample(at, position, int(str(flushed)), str(start_time), lineage), *self.samples]
        samples.sort(reverse=True)
        if (
            len(samples) > RECENT_SAMPLES + 1
            and samples[RECENT_SAMPLES].at - samples[RECENT_SAMPLES + 1].at < self._spacing
        ):
            del samples[RECENT_SAMPLES]
        self.samples = tuple(samples[: RECENT_SAMPLES + OLDER_SAMPLES])
        self.sampled_at = samples[0].at

    def question(self, aurora: bool, *, with_lineage: bool) -> bytes:
        return _AURORA_LAG if aurora else _REPLAYED_AND_LINEAGE if with_lineage else _REPLAYED

    def probe(self, reader: PgConnection, deadline: float) -> Replica:
        at, info = time.monotonic(), reader.info
        is_known = bool(self.samples) and self.replica(info.start_time).lineage == self.samples[0].lineage
        [row] = reader.query(self.question(info.is_aurora, with_lineage=not is_known), deadline)
        return self.digest(row, info.is_aurora, at)

    def digest(self, answer: Row, aurora: bool, at: float) -> Replica:
        replica = self.replica(start_time := str(answer[0]))
        replica.probed_at = at
        if aurora:
            replica.lag = None if answer[1] is None else float(answer[1])
            replica.fresh_as_of = -math.inf if replica.lag is None else at - replica.lag
        else:
            replica.is_primary, replica.lineage = answer[1] != "t", answer[3:] or replica.lineage
            replica.replayed = max(replica.replayed, int(answer[2] or -1))
            self.compare(replica, start_time)
        return replica

    def compare(self, replica: Replica, start_time: str) -> None:
        """Bring a replica's freshness up to date with the samples, at no round trip."""
        lag = None
        for sample in self.samples:
            # A primary is fresh only if it is the writer itself, not a replica that was promoted away.
            if sample.start_time != start_time and (replica.is_primary or sample.lineage != replica.lineage):
                break
            if sample.flushed <= replica.replayed:
                replica.flushed_as_of = max(replica.flushed_as_of, sample.at)
            if sample.start_time == start_time or sample.position <= replica.replayed:
                replica.fresh_as_of = max(replica.fresh_as_of, sample.at)
                lag = lag or 0.0
                break
            lag = time.monotonic() - sample.at if sample.flushed > replica.replayed else lag or 0.0
        replica.lag = lag
