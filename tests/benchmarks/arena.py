"""Runs the contenders' rounds in turn, and checks what they did in the database."""

from contextlib import ExitStack, closing
from statistics import median

from scripts.shops import Shop
from tests.benchmarks.answers import SCHEMA
from tests.benchmarks.contenders import CONNECTIONS
from tests.benchmarks.entrants import ColdStart, Failure, ShopServer, Worker
from tests.benchmarks.workloads import WORKLOADS

WARM_UP = 8


def create_tables(cluster, dbname):
    cluster.primary.execute(SCHEMA, dbname=dbname)
    cluster.primary.execute("VACUUM (FREEZE) item", dbname=dbname)
    cluster.wait_for_replay()


def takes_part(contender, workload, delay):
    return (
        contender.family in workload.families
        and (contender.checked or delay in workload.unchecked_at)
        and (contender.capped or not workload.server)
        and contender.only in (None, workload.name)
    )


class Lane:
    """A running contender and its way to the servers. With a delay, that is through relays of its own."""

    def __init__(self, arena, contender, workload):
        self.contender, self.stack, self.relays = contender, ExitStack(), []
        url, options = self._route(arena, arena.cluster.primary).url(arena.dbname), {}
        if contender.is_ours and workload.consistency:
            options = {"READER": self._route(arena, arena.cluster.standby).address, "CONSISTENCY": workload.consistency}
        if workload.server:
            entrant = ShopServer(contender, url, workload)
        else:
            entrant = (ColdStart if workload.is_cold else Worker)(contender, url, options)
        self.entrant = self.stack.enter_context(closing(entrant))

    def _route(self, arena, node):
        if not arena.delay:
            return node
        relay = self.stack.enter_context(closing(arena.cluster.endpoint(node)))
        relay.delay(arena.delay / 1000)
        self.relays.append(relay)
        return relay

    def round_trips(self):
        return sum(relay.round_trips for relay in self.relays)


class Arena:
    """The contenders at one delay. Their processes start on first use, and serve every workload that they can."""

    def __init__(self, cluster, dbname, delay):
        self.cluster, self.dbname, self.delay = cluster, dbname, delay
        self.lanes = {}
        self.connection = cluster.primary.connect(dbname)

    def close(self):
        for key in list(self.lanes):
            self._drop(key)
        self.connection.close()

    def run(self, workload, contenders):
        """For each contender's name: the medians of its rounds, or its `error`."""
        if workload.server:
            Shop("django", self.cluster, self.dbname).command("migrate")  # The Flask shop has the same tables.
        lanes = {each: self.lane(each, workload) for each in contenders if takes_part(each, workload, self.delay)}
        rounds, errors = {contender: [] for contender in lanes}, {}
        # The first pass warms up, and tells how many requests fill a round. A large request needs neither.
        warm_ups = 1 if workload.seconds and not workload.is_cold else 0
        for turn in range(warm_ups + workload.rounds):
            for contender in list(lanes)[:: -1 if turn % 2 else 1]:
                if contender not in errors:
                    try:
                        rounds[contender].append(self._round(lanes[contender], workload, rounds[contender]))
                    except Failure as failure:
                        errors[contender] = str(failure)
        for contender in lanes:
            if contender in errors or workload.server or workload.is_cold:
                self._drop(self._key(contender, workload))
        return {
            each.name: {"error": errors[each]} if each in errors else _medians(rounds[each][warm_ups:])
            for each in lanes
        }

    def lane(self, contender, workload):
        key = self._key(contender, workload)
        if key not in self.lanes:
            self.lanes[key] = Lane(self, contender, workload)
        return self.lanes[key]

    def _key(self, contender, workload):
        return contender, contender.is_ours and workload.consistency, workload.server, workload.is_cold

    def _drop(self, key):
        self.lanes.pop(key).stack.close()

    def _round(self, lane, workload, earlier):
        # Held to four threads, a contender has no queue to build up, so a shorter round does.
        seconds = workload.seconds / (4 if workload.threads > CONNECTIONS and not lane.contender.capped else 1)
        requests = round(earlier[-1]["rate"] * seconds) if earlier else WARM_UP if seconds else 1
        is_alone = workload.threads == 1 and not workload.is_cold
        if isinstance(lane.entrant, Worker):
            # The others' turns left it idle: a busy process has warm caches and recently used connections.
            lane.entrant.round(workload if is_alone and workload.seconds else WORKLOADS["one-read"], 1)
        if workload.writes:
            self.connection.execute("TRUNCATE note")
        before = lane.round_trips()
        result = lane.entrant.round(workload, requests)
        requests = result.pop("requests")
        result["rate"] = requests / result.pop("seconds")
        if is_alone and lane.relays:
            result["round_trips"] = (lane.round_trips() - before) / requests
        if (peak := max((relay.peak_connections for relay in lane.relays), default=0)) > CONNECTIONS:
            raise Failure(f"it opened {peak} connections")
        if workload.writes:
            [rows] = self.connection.execute("SELECT count(*) FROM note").fetchone()
            if rows != requests * workload.writes:
                raise Failure(f"it committed {rows} rows instead of {requests * workload.writes}")
            self.cluster.wait_for_replay()  # Or the standby would work in the next contender's time.
        return result


def _medians(rounds):
    return {key: median(each[key] for each in rounds) for key in rounds[0]} | {"rates": [r["rate"] for r in rounds]}
