"""Times pool-integrations and its peers side by side. docs/performance.md gives the method."""

import argparse
import json
import pstats
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from pool_integrations.testing import LocalCluster
from scripts.shops import ROOT
from tests.benchmarks import publish, tables
from tests.benchmarks.arena import Arena, create_tables
from tests.benchmarks.contenders import CONTENDERS
from tests.benchmarks.entrants import Failure
from tests.benchmarks.workloads import WORKLOADS

DBNAME = "postgres"
PROFILE_SECONDS = 1


def _listed(known):
    def parse(text):
        names = [name.strip() for name in text.split(",")]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"no {unknown[0]!r}; choose from {', '.join(known)}")
        return [each for name, each in known.items() if name in names]

    return parse


def parse_arguments(argv):
    epilog = f"Workloads: {', '.join(WORKLOADS)}. Contenders: {', '.join(CONTENDERS)}."
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("--only", type=_listed(WORKLOADS), metavar="NAME[,NAME]", help="run these workloads")
    add("--contenders", type=_listed(CONTENDERS), metavar="NAME[,NAME]", help="run these contenders")
    add("--delay", type=int, choices=(0, 1), help="run only at this delay, in milliseconds")
    add("--quick", action="store_true", help="one short round each: rough figures")
    add("--rounds", type=int, choices=range(1, 100), metavar="N", help="this many rounds each: steadier figures")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--load", type=Path, metavar="FILE", help="take the results from a saved run")
    add("--write", action="store_true", help="update docs/benchmark.svg and docs/performance.md")
    profiled = [name for name, workload in WORKLOADS.items() if not (workload.server or workload.is_cold)]
    add("--profile", choices=profiled, metavar="NAME", help="cProfile the first contender on this workload")
    arguments = parser.parse_args(argv)
    if arguments.write and (arguments.only or arguments.contenders or arguments.delay is not None):
        parser.error("--write needs every figure: drop --only, --contenders and --delay")
    return arguments


def measure(cluster, dbname, workloads, contenders, delays):
    results = {workload.name: {} for workload in workloads}
    for delay in delays:
        with closing(Arena(cluster, dbname, delay)) as arena:
            for workload in workloads:
                started = time.monotonic()
                if delay in workload.delays and (cells := arena.run(workload, contenders)):
                    results[workload.name][str(delay)] = cells
                    table = tables.detail(workload.name, str(delay), cells)
                    print(f"{table}\nTook {time.monotonic() - started:.1f} s.\n", flush=True)
    return results


def profile(cluster, workload, contenders, delay):
    contender = next((each for each in contenders if each.family in workload.families), None)
    if contender is None:
        sys.exit(f"None of these contenders runs {workload.name}. It is for: {', '.join(workload.families)}.")
    with closing(Arena(cluster, DBNAME, delay)) as arena, tempfile.NamedTemporaryFile() as output:
        worker = arena.lane(contender, workload).entrant
        try:
            worker.round(workload, 1)
            warm = worker.round(workload, 20 if workload.seconds else 1)
            result = worker.round(workload, int(warm["requests"] / warm["seconds"] * PROFILE_SECONDS), output.name)
        except Failure as failure:
            sys.exit(f"{contender.name} failed {workload.name}: {failure}")
        print(f"{contender.name} on {workload.name}: {result['requests']} requests; the first thread's profile")
        statistics = pstats.Stats(output.name)
        statistics.sort_stats("tottime").print_stats(30)
        statistics.sort_stats("cumulative").print_stats("pool_integrations", 40)


def main(argv=None):
    arguments, started = parse_arguments(argv), time.monotonic()
    if arguments.load:
        run = json.loads(arguments.load.read_text())
    else:
        contenders = arguments.contenders or CONTENDERS.values()
        if missing := [contender.name for contender in contenders if not contender.is_installed]:
            sys.exit(f"Not installed: {', '.join(missing)}. Use ./dev bench, or name others with --contenders.")
        workloads = [each.resized(arguments.quick, arguments.rounds) for each in arguments.only or WORKLOADS.values()]
        with LocalCluster({"max_connections": 200, "autovacuum": "off"}) as cluster:
            create_tables(cluster, DBNAME)
            if arguments.profile:
                return profile(cluster, WORKLOADS[arguments.profile], contenders, arguments.delay or 0)
            delays = (1, 0) if arguments.delay is None else (arguments.delay,)
            results = measure(cluster, DBNAME, workloads, contenders, delays)
            run = {"machine": publish.describe_machine(cluster), "quick": arguments.quick, "results": results}
    results = run["results"]
    summary = [tables.against_best(results), tables.targets(results), tables.failures(results), run["machine"]]
    print(*filter(None, summary), f"Took {time.monotonic() - started:.0f} s in all.", sep="\n\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(run, indent=1))
    cells = [item for by_delay in results.values() for cells in by_delay.values() for item in cells.items()]
    if any("error" in cell and CONTENDERS[name].is_ours for name, cell in cells):
        sys.exit("pool-integrations failed a workload.")
    if arguments.write:
        if any(str(delay) not in results.get(name, {}) for name, each in WORKLOADS.items() for delay in each.delays):
            sys.exit(f"--write needs every figure, and {arguments.load} is from part of a run.")
        publish.write_figures(run, ROOT / "docs/performance.md")
        publish.draw_chart(run, ROOT / "docs/benchmark.svg")


if __name__ == "__main__":
    main()
