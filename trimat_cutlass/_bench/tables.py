"""A report as text for the terminal, or as Markdown."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import replace

from . import cliffs
from .report import PASSED_ON, TAKEN_OVER, Report, Row

Cells = Sequence[str]
_NEAR_BEST = 0.1
_WORST_CLIFFS = 25


def table(header: Cells, lines: Sequence[Cells], markdown: bool = False) -> str:
    """Columns whose cells all begin with a digit are set flush right."""
    columns = list(zip(header, *lines, strict=True))
    numeric = [all(cell[0].isdigit() for cell in column[1:] if cell) for column in columns]
    if markdown:
        rule = ["---:" if right else "---" for right in numeric]
        return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))
    padded = [
        [(str.rjust if right else str.ljust)(cell, max(map(len, column))) for cell in column]
        for column, right in zip(columns, numeric, strict=True)
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def microseconds(value: float | None) -> str:
    return "" if value is None else f"{value:,.{1 if value < 100 else 0}f}"


def speed_up(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def render(report: Report, markdown: bool = False) -> str:
    commands = ", ".join(f"`{command}`" for command in report.commands)
    parts = [f"{report.card}; {report.versions}. Measured by {commands}."]
    if rates := report.rates:
        products = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items() if name != "memory")
        parts.append(f"Rooflines come from the measured TFLOP/s ({products}) and {rates['memory']:.2f} TB/s.")
    for title in dict.fromkeys(map(_title, report.rows)):
        rows = [row for row in report.rows if _title(row) == title]
        parts.append(f"### {title}" if markdown else f"[{title}]")
        parts += {"sweep": _sweep, **dict.fromkeys(cliffs.GROUPS, _cliffs)}.get(title, _races)(rows, markdown)
    if report.figures:
        lines = [(x.name, f"{x.value:,.2f} {x.unit}", x.detail) for x in report.figures]
        parts.append("### costs" if markdown else "[costs]")
        parts.append(table(("What", "Measured", "Detail"), lines, markdown))
    failures = itertools.chain(
        report.failures.items(),
        (
            (f"{row.name}, {name}", f"{why}; repeat it with `{row.command}`" if row.command else why)
            for row in report.rows
            for name, why in row.failures.items()
        ),
    )
    return "\n\n".join([*parts, *(f"FAILED {name}: {why}" for name, why in failures)])


def _title(row: Row) -> str:
    return "main rows" if len(row.group) == 1 else row.group


def _races(rows: Sequence[Row], markdown: bool) -> list[str]:
    """Where another peer beats plain PyTorch, both get a line."""
    header = ("Row", "Call", "Kernel", "µs", "Peer", "Peer µs", "Ratio", "Roofline µs", "Share")
    lines = [
        (
            row.name,
            row.call,
            row.kernel,
            microseconds(row.time_us),
            row.peer or "",
            microseconds(row.peers[row.peer] if row.peer else None),
            speed_up(row.ratio),
            microseconds(row.floor_us),
            f"{row.floor_us / row.time_us:.0%}" if row.floor_us and row.time_us else "",
        )
        for whole in rows
        for row in (whole, *_against_pytorch(whole))
    ]
    return [table(header, lines, markdown)]


def _against_pytorch(row: Row) -> list[Row]:
    is_beaten = "eager" in row.peers and row.peer != "eager"
    return [replace(row, peers={"eager": row.peers["eager"]})] if is_beaten else []


def _cliffs(rows: Sequence[Row], markdown: bool) -> list[str]:
    """Only the worst shapes are listed; the JSON has them all."""
    timed = sorted(((row.ratio, row) for row in rows if row.ratio), key=lambda pair: pair[0])
    summary = f"Of {len(rows)} random shapes, {sum(bool(row.failures) for row in rows)} failed"
    if not timed:
        return [f"{summary}, and none has a ratio."]
    ratios = [ratio for ratio, _ in timed]
    cliff = cliffs.SWITCH_CLIFF if timed[0][1].kernel in (TAKEN_OVER, PASSED_ON) else cliffs.CLIFF
    below = [sum(ratio < bar for ratio in ratios) for bar in (cliff, 1)]
    summary += f", {below[0]} are below {speed_up(cliff)} of PyTorch and {below[1]} below 1x."
    summary += f" The median is {speed_up(statistics.median(ratios))}."
    lines = [
        (
            speed_up(ratio),
            microseconds(row.time_us),
            microseconds(row.peers["eager"]),
            row.kernel,
            row.command,
        )
        for ratio, row in timed[:_WORST_CLIFFS]
    ]
    return [table(("Ratio", "µs", "PyTorch µs", "Kernel", "Command"), lines, markdown), summary]


def _sweep(rows: Sequence[Row], markdown: bool) -> list[str]:
    """Only the shapes where the default is not the best are listed; the JSON has them all."""
    gaps = [(row.behind_best, row) for row in rows if row.behind_best is not None]
    near = sum(gap <= _NEAR_BEST for gap, _ in gaps)
    summary = (
        f"The default is within {_NEAR_BEST:.0%} of the best kernel on {near} of {len(rows)} shapes "
        f"({near / len(rows):.1%})."
    )
    lines = [
        (
            row.call,
            row.kernel,
            microseconds(row.time_us),
            str(row.best_kernel),
            microseconds(row.kernels[str(row.best_kernel)]),
            f"{gap:.0%}",
        )
        for gap, row in sorted(gaps, key=lambda pair: -pair[0])
        if gap >= 0.03  # Less is noise.
    ]
    header = ("Call", "Default", "µs", "Best", "Best µs", "Behind")
    return [table(header, lines, markdown), summary] if lines else [summary]
