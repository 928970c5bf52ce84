"""poolcheck's output. Names and call sites are other people's text, so nothing is read as markup."""

import json
from collections.abc import Iterator, Sequence
from typing import Self, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..config import DEFAULT
from ..metrics.totals import PoolTotals
from .budget import Budget, ServiceSpec
from .check import FleetPool, Report
from .findings import Finding, counted, duration, printable
from .plan import Server

_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}
_BAR_WIDTH = 40
_MAX_WIDTH = 100


class Screen:
    def __init__(self, out: TextIO, *, as_json: bool, watch: bool) -> None:
        self._out, self._as_json, self._watch = out, as_json, watch
        self._console = Console(file=out, markup=False, highlight=False, emoji=False)
        self._console.width = min(self._console.width, _MAX_WIDTH)
        is_live = watch and self._console.is_terminal and not as_json
        self._live = Live(console=self._console, screen=True, auto_refresh=False) if is_live else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, report: Report) -> None:
        if self._as_json:
            self._write(json.dumps(report.as_dict(), indent=None if self._watch else 2))
        else:
            self._draw(render(report, brief=self._live is not None))

    def show_problem(self, problem: str) -> None:
        if self._as_json:
            self._write(json.dumps({"ok": False, "error": problem}))
        else:
            self._draw(_text(f"poolcheck: {problem}", "red"))

    def _draw(self, picture: RenderableType) -> None:
        if self._live:
            self._live.update(picture, refresh=True)
        else:
            with self._console.capture() as capture:
                self._console.print(picture)
            self._write("\n".join(line.rstrip() for line in capture.get().splitlines()))

    def _write(self, text: str) -> None:
        encoding = self._console.encoding
        if not encoding.startswith("utf"):
            text = text.translate(str.maketrans("×–─█░", "x--#.")).encode(encoding, "replace").decode(encoding)
        self._out.write(f"{text}\n")
        self._out.flush()


def render(report: Report, *, brief: bool = False) -> RenderableType:
    """`brief` leaves out the sums, which do not change, so that a live view fits one screen."""
    sections: list[RenderableType] = [Group(*_server(server, brief)) for server in report.servers]
    if report.pools:
        sections.append(_pools(report.pools))
    if report.fleet:
        sections.append(_fleet(report.fleet))
    sections += map(_finding, report.findings)
    return Group(*(Padding(section, (0, 0, 1, 0), expand=False) for section in sections), _verdict(report))


def _text(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style, overflow="fold")


def _server(server: Server, brief: bool) -> Iterator[RenderableType]:
    budget = server.budget
    yield Text.assemble((server.role.title(), "bold"), " ", _text(server.address if server.endpoints[0].host else ""))
    if not server.is_proxied:
        yield _bar("at peak", budget.needed, budget.available, "red")
        yield _bar("in a deploy", budget.needed_during_deploy, budget.available, "yellow")
    if brief:
        return
    rows: list[tuple[str, str, str]] = []
    if not server.is_proxied:
        own_limit = budget is server.budgets[0]
        rows.append((f"{budget.limit:,}", budget.limited_by + (f", {server.source}" if own_limit else ""), ""))
        if budget.reserved:
            rows.append((f"- {budget.reserved:,}", "reserved for the server, migrations and people", ""))
        if budget.taken:
            rows.append((f"- {budget.taken:,}", "held by other applications, beyond that reserve", ""))
        rows.append((f"= {budget.available:,}", "available", "bold"))
    for index, service in enumerate(budget.fleet):
        need = service.tasks * service.processes * budget.per_process(service)
        rows.append((f"{'+ ' if index else ''}{need:,}", _product(budget, service), ""))
    advice = f"; MAX_OPEN can be {server.ceiling():,} at most, {server.suggested:,} suggested"
    rows.append(
        (f"= {budget.needed:,}", f"needed{'' if server.is_proxied or not server.ceiling() else advice}", "bold")
    )
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", min_width=11, no_wrap=True)
    for number, meaning, style in rows:
        table.add_row(_text(number), _text(meaning), style=style)
    yield Padding(table, (0, 0, 0, 2), expand=False)


def _product(budget: Budget, service: ServiceSpec) -> str:
    shares = [str(service.share(demand)) for demand in budget.demands]
    each = counted(budget.per_process(service), "connection")
    if len(shares) > 1:
        each = f"({' + '.join(shares)}) connections"
    return f"{service.name}: {counted(service.tasks, 'task')} × {counted(service.processes, 'process')} × {each}"


def _bar(label: str, needed: int, available: int, colour_if_over: str) -> Text:
    filled = min(max(round(_BAR_WIDTH * needed / (available or 0.5)), bool(needed)), _BAR_WIDTH)
    is_over = needed > available
    return Text.assemble(
        f"  {label:>11}  ",
        ("█" * filled, colour_if_over if is_over else "green"),
        ("░" * (_BAR_WIDTH - filled), "dim"),
        f"  {needed:,} of {available:,}",
        (", too many" if is_over else "", colour_if_over),
    )


def _table(title: str, *headings: str) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="dim")
    table.add_column(Text(title, "bold not dim"), min_width=18, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _title(pool: PoolTotals | FleetPool, every: Sequence[PoolTotals | FleetPool]) -> Text:
    service = pool.service if len({other.service for other in every}) > 1 else DEFAULT
    parts = [part for part in (service, pool.database, pool.name) if part != DEFAULT]
    return _text("  " + " ".join([*parts, pool.role]))


def _pools(pools: Sequence[PoolTotals]) -> Table:
    table = _table("On this host", "workers", "open", "in use", "waiting", "waits", "mean", "timeouts")
    for pool in pools:
        table.add_row(
            _title(pool, pools),
            _text(pool.workers),
            _text(f"{pool.open}/{pool.max_open}"),
            _text(pool.in_use),
            _text(pool.waiting, "yellow" if pool.waiting else ""),
            _text(f"{pool.wait_count:,}"),
            _text(duration(pool.wait_duration / pool.wait_count) if pool.wait_count else "-"),
            _text(f"{pool.timeouts:,}", "red" if pool.timeouts else ""),
        )
    return table


def _fleet(pools: Sequence[FleetPool]) -> Table:
    table = _table("On all hosts", "workers", "open", "active", "idle in transaction")
    for pool in pools:
        numbers = (pool.workers or "-", pool.open, pool.active, pool.idle_in_transaction)
        table.add_row(_title(pool, pools), *map(_text, numbers))
    return table


def _finding(finding: Finding) -> RenderableType:
    heading = Text.assemble((finding.level, f"bold {_COLOURS[finding.level]}"), " ", (finding.id, "bold"))
    body = Group(_text(finding.message), _text(finding.remedy, "green"))
    return Group(heading, Padding(body, (0, 0, 0, 2), expand=False))


def _verdict(report: Report) -> Text:
    errors, warnings = (sum(found.level == level for found in report.findings) for level in ("error", "warning"))
    counts = f"{counted(errors, 'error')}, {counted(warnings, 'warning')}"
    if not report.ok:
        return Text(f"Failed: {counts}.", "bold red")
    return Text(f"Fits, with {counted(warnings, 'warning')}." if warnings else "Fits.", "bold green")
