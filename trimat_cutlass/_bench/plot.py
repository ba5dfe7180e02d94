"""Speed-up against size, a panel for each operation and a line for each precision."""

import itertools
from collections.abc import Callable
from pathlib import Path

from .report import Report, Row

_TITLES = {
    "trmm": "trmm, n × n by n × n",
    "syrk": "syrk, n × n",
    "trimat_forward": "causal scores, T = n, 8 heads of 64, fill=None",
}
# Okabe and Ito's colours, and a marker each, so that the lines differ without colour too.
_STYLES = {
    "bfloat16": ("#0072B2", "o"),
    "float16": ("#56B4E9", "v"),
    "tf32": ("#009E73", "s"),
    "float32": ("#D55E00", "D"),
    "float64": ("#CC79A7", "^"),
}
_SOLVE_PANELS: dict[str, Callable[[Row], bool]] = {
    "cholesky_ex": lambda row: row.op == "cholesky_ex",
    "cholesky_ex with backward": lambda row: row.op == "cholesky_backward",
    "cholesky_solve, 8 columns": lambda row: row.op == "cholesky_solve",
    "cholesky_inverse": lambda row: row.op == "cholesky_inverse",
    "trtri": lambda row: row.op == "trtri",
    "trsm, n columns": lambda row: row.op == "trsm" and row.shape[2] == row.shape[1],
    "trsm, 8 columns": lambda row: row.op == "trsm" and row.shape[2] == 8,
    "trsm, 1 column": lambda row: row.op == "trsm" and row.shape[2] == 1,
}


def _points(report: Report, group: str) -> list[tuple[Row, float]]:
    points = [(row, row.ratio) for row in report.rows if row.group == group and row.ratio]
    if not points:
        raise ValueError(f"there is nothing to plot: the run has no rows of the group {group!r}")
    return points


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    points = _points(report, "sizes")
    ops = list(dict.fromkeys(row.op for row, _ in points))
    figure = Figure(figsize=(max(4.2 * len(ops), 8), 4.2), layout="constrained")
    panels = figure.subplots(1, len(ops), sharey=True, squeeze=False)[0]
    sizes = sorted({row.shape[1] for row, _ in points})
    lines = {}
    for op, panel in zip(ops, panels, strict=True):
        panel.axhline(1, color="black", linewidth=0.8, linestyle="--")
        for precision, (colour, marker) in _STYLES.items():
            line = [
                (row.shape[1], ratio) for row, ratio in points if (row.op, row.precision) == (op, precision)
            ]
            if line:
                lines[precision] = panel.plot(*zip(*sorted(line), strict=True), color=colour, marker=marker)[
                    0
                ]
        panel.set_xscale("log", base=2)
        panel.set_xticks(sizes, [str(size) for size in sizes])
        panel.set_xlabel("n")
        panel.set_title(_TITLES[op], fontsize=10)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("speed-up (above 1 is faster)")
    figure.suptitle(
        f"Speed-up over the faster of torch.matmul and cuBLAS trmm or syrk, {report.card}", fontsize=11
    )
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(path, dpi=130)


def draw_solves(report: Report, path: Path) -> None:
    """Both axes are logarithmic, so that a loss shows as clearly as a gain."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    points = sorted(_points(report, "orders"), key=lambda point: point[0].shape[1])
    figure = Figure(figsize=(14, 7), layout="constrained")
    panels = figure.subplots(2, 4, sharex=True, sharey=True)
    lines = {}
    for (title, belongs), panel in zip(_SOLVE_PANELS.items(), panels.flat, strict=True):
        panel.axhline(1, color="black", linewidth=0.8)
        for (precision, (colour, marker)), batched in itertools.product(_STYLES.items(), (False, True)):
            line = [
                (row.shape[1], ratio)
                for row, ratio in points
                if belongs(row) and (row.precision, row.shape[0] > 1) == (precision, batched)
            ]
            if line:
                style = {"linestyle": "--", "markerfacecolor": "white"} if batched else {}
                label = f"{precision}, {'a batch' if batched else 'one matrix'}"
                (lines[label],) = panel.plot(
                    *zip(*line, strict=True), color=colour, marker=marker, markersize=4, **style
                )
        panel.set_xscale("log", base=4)
        panel.set_yscale("log", base=2)
        for axis, base in ((panel.xaxis, 4), (panel.yaxis, 2)):
            axis.set_major_locator(LogLocator(base, numticks=16))
            axis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.tick_params(labelsize=8)
        panel.set_title(title, fontsize=10)
        panel.set(xlabel="order n", ylabel="speed-up (above 1 is faster)")
        panel.label_outer()
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Speed-up over PyTorch's own function, host time included, {report.card}", fontsize=11)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(path, dpi=130)
