"""Writes a run's figures into docs/performance.md, and draws docs/benchmark.svg."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from tests.benchmarks import tables
from tests.benchmarks.contenders import CONNECTIONS, CONTENDERS
from tests.benchmarks.workloads import WORKLOADS

PACKAGES = "Django Flask Flask-SQLAlchemy SQLAlchemy psycopg psycopg-pool django-db-connection-pool django-pg-real-pool"
CHARTED = ("read-wait-read", "reads-wait-read", "one-read")
FOOTNOTE = (
    "PostgreSQL is 1 ms away, and liveness checks are on. "
    f"Stock Django and persistent connections have no cap, so get at most {CONNECTIONS} threads."
)
OUR_COLOUR, PEER_COLOUR, INK = "#1f6feb", "#afb8c1", "#1f2328"


def describe_machine(cluster):
    processor = platform.machine()
    with suppress(FileNotFoundError):
        listing = subprocess.run(["lscpu"], capture_output=True, text=True).stdout
        processor = " ".join([*re.findall(r"Model name:\s*(.+)", listing)[:1], f"({processor})"])
    [(server,)] = cluster.primary.execute("SHOW server_version")
    software = [f"Python {platform.python_version()}", f"PostgreSQL {server.split()[0]}"]
    for package in PACKAGES.split():
        with suppress(PackageNotFoundError):
            software.append(f"{package} {version(package)}")
    return f"{os.cpu_count()} cores of {processor}, {platform.system()}; {', '.join(software)}."


def write_figures(run, page):
    """Replace what stands between each `<!-- NAME -->` and `<!-- /NAME -->`."""
    results, text = run["results"], page.read_text()

    def detail(name, delay):
        return tables.detail(name, delay, results[name][delay]).partition("\n")[2]

    sections = {
        "machine": run["machine"] + (" This was a `--quick` run, of one round each." if run["quick"] else ""),
        "targets": tables.targets(results),
        "peers": tables.every_peer(results),
        "saturation": detail("saturation", "1"),
        "pinned": detail("pinned", "0"),
        "wide": f"{tables.against_best(results)}\n\n{tables.failures(results)}".strip(),
    }
    for name, figures in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        if start not in text or end not in text:
            raise ValueError(f"{page} has lost {start} or {end}: put the pair back")
        text = f"{text.partition(start)[0]}{start}\n{figures}\n{end}{text.partition(end)[2]}"
    page.write_text(text)


def draw_chart(run, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.hashsalt": "benchmark", "font.size": 10, "text.color": INK}):
        figure = Figure(figsize=(10.5, 3.9), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(CHARTED), sharey=True), CHARTED, strict=True):
            _draw_panel(axes, WORKLOADS[name], run["results"][name]["1"])
        figure.suptitle(f"Requests a second on {CONNECTIONS} connections", weight="bold", size=13)
        figure.supxlabel(FOOTNOTE, size=9)
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes, workload, cells):
    shown = [CONTENDERS[name] for name in cells if CONTENDERS[name].checked]
    places = [place + 0.6 * (contender.family == "flask") for place, contender in enumerate(shown)]
    rates = [cells[contender.name].get("rate", 0) for contender in shown]
    bars = axes.barh(places, rates, 0.72, color=[OUR_COLOUR if each.is_ours else PEER_COLOUR for each in shown])
    axes.bar_label(bars, [f"{rate:,.0f}" if rate else "failed" for rate in rates], padding=3)
    axes.set_yticks(places, [contender.label for contender in shown])
    for label, contender in zip(axes.get_yticklabels(), shown, strict=False):  # Only the first panel has any.
        label.set(color=INK, weight="bold" if contender.is_ours else "normal")
    title = workload.title if workload.threads > 1 else f"1 thread: {workload.title.lower()}"
    axes.set_title(title.replace(": ", "\n"), loc="left", size=10)
    axes.set(xticks=[], xlim=(0, max(rates) * 1.2), ylim=(places[-1] + 0.6, -0.6))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
