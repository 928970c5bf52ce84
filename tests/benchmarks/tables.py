"""Judges results against the targets, and lays them out as Markdown. Results are `[workload][delay][contender]`."""

from tests.benchmarks.contenders import CONTENDERS, OURS
from tests.benchmarks.workloads import WORKLOADS

ALLOWED_TIME = 1.1
FAMILIES = {"django": "Django", "flask": "Flask", "pool": "Bare pool"}
DELAYS = {"1": "1 ms", "0": "none"}


def markdown(header, rows):
    rows = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def figure(workload, cell):
    if "error" in cell:
        return "failed"
    return f"{number(cell['rate'])}/s" if workload.threads > 1 else f"{number(1000 / cell['rate'])} ms"


def _speed(ours, peer):
    return ours["rate"] / peer["rate"] if "rate" in ours and "rate" in peer else None


def _times(ratio):
    return "" if ratio is None else f"{ratio:.2f}×"


def detail(name, delay, cells):
    """One workload at one delay, with every contender."""
    workload = WORKLOADS[name]
    extras = {
        "round_trips": ("Round trips", "{:.1f}".format),
        "on_standby": ("On the standby", "{:.0%}".format),
        "worst_wait": ("Worst wait", lambda seconds: f"{number(seconds * 1000)} ms"),
        "spread": ("Worst ÷ median wait", lambda ratio: f"{number(ratio)}×"),
        "error": ("Failure", str),
    }
    extras = {key: extra for key, extra in extras.items() if any(key in cell for cell in cells.values())}
    rows = []
    for contender, cell in cells.items():
        ours = cells.get(OURS[CONTENDERS[contender].family], {})
        scatter = f"±{(max(cell['rates']) - min(cell['rates'])) / cell['rate'] / 2:.0%}" if "rate" in cell else ""
        row = [contender, figure(workload, cell), scatter, "" if cell is ours else _times(_speed(ours, cell))]
        rows.append(row + [show(cell[key]) if key in cell else "" for key, (_, show) in extras.items()])
    header = ["Contender", "Median", "Rounds", "Our speed", *(title for title, _ in extras.values())]
    return f"{name}: {workload.title} (delay: {DELAYS[delay]})\n{markdown(header, rows)}"


def _judge(target, cells):
    """What is measured, its value and the verdict."""
    ours, peer = cells.get(OURS[target.family], {}), cells.get(target.peer, {})
    label = CONTENDERS[target.peer].label if target.peer else None
    speed = _speed(ours, peer)
    what, value = {
        "speed": (f"speed ÷ {label}", speed),
        "time": (f"time ÷ {label}", speed and 1 / speed),
        "round_trips": ("round trips", ours.get("round_trips")),
        "spread": ("worst ÷ median wait", ours.get("spread")),
    }[target.measure]
    if value is None:
        return what, "", "MISSED: failed" if "error" in ours else "not measured"
    value = round(value, 1 if target.measure == "round_trips" else 2)

    def reaches(bound):
        return value >= bound if target.measure == "speed" else value <= bound

    verdict = "met, goal too" if target.goal and reaches(target.goal) else "met" if reaches(target.bound) else "MISSED"
    return what, f"{value:g}", verdict


def targets(results):
    rows = []
    for name, by_delay in results.items():
        for target in WORKLOADS[name].targets:
            what, value, verdict = _judge(target, by_delay.get(str(target.delay), {}))
            bound = f"{'≥' if target.measure == 'speed' else '≤'} {target.bound:g}"
            bound += f", goal {target.goal:g}" if target.goal else ""
            work = [WORKLOADS[name].title, DELAYS[str(target.delay)], FAMILIES[target.family]]
            rows.append([*work, what, value, bound, verdict])
    return markdown(["Work", "Delay", "On", "Measure", "Result", "Target", "Verdict"], rows) if rows else ""


def _best_peer(cells, family, checked):
    def is_rival(contender):
        return contender.family == family and contender.checked == checked and not contender.is_ours

    rivals = [name for name, cell in cells.items() if "rate" in cell and is_rival(CONTENDERS[name])]
    return max(rivals, key=lambda name: cells[name]["rate"], default=None)


def against_best(results):
    """Every workload, against the fastest peer with its check on and the fastest with it off."""
    rows = []
    for name, by_delay in results.items():
        workload = WORKLOADS[name]
        for delay, cells in by_delay.items():
            for family in workload.families:
                ours, best = cells.get(OURS[family]), _best_peer(cells, family, checked=True)
                if ours and best:
                    speed = _speed(ours, cells[best])
                    unchecked = _speed(ours, cells.get(_best_peer(cells, family, checked=False), {}))
                    verdict = "met" if speed and 1 / speed <= ALLOWED_TIME else "MISSED"
                    figures = [figure(workload, ours), f"{figure(workload, cells[best])} {best}"]
                    row = [name, DELAYS[delay], FAMILIES[family], *figures]
                    rows.append([*row, _times(speed), verdict, _times(unchecked)])
    header = ["Workload", "Delay", "On", "Ours", "Best peer", "Our speed", "Within 10%", "Against check off"]
    return markdown(header, rows) if rows else ""


def every_peer(results):
    """The workloads that have targets of their own, one column each, at their targets' delay."""
    chosen = [WORKLOADS[name] for name in results if WORKLOADS[name].targets and "pool" not in WORKLOADS[name].families]
    columns = {workload: results[workload.name][str(workload.targets[0].delay)] for workload in chosen}

    def show(workload, cell):
        trips = f", {round(cell['round_trips'], 1):g} RT" if "round_trips" in cell else ""
        return figure(workload, cell) + trips

    rows = [
        [contender.title, *(show(workload, cells[name]) for workload, cells in columns.items())]
        for name, contender in CONTENDERS.items()
        if all(name in cells for cells in columns.values())
    ]
    return markdown(["Contender", *(f"{w.name} (delay: {DELAYS[str(w.targets[0].delay)]})" for w in columns)], rows)


def failures(results):
    return "\n".join(
        f"- {contender} failed {name} (delay: {DELAYS[delay]}): `{cell['error']}`"
        for name, by_delay in results.items()
        for delay, cells in by_delay.items()
        for contender, cell in cells.items()
        if "error" in cell
    )
