"""Speed-up against size, a panel for each operation and a line for each precision."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .report import Report, Row

# Okabe and Ito's colours, and a marker each, so that the lines differ without colour too.
_STYLES = {
    "bfloat16": ("#0072B2", "o"),
    "float16": ("#56B4E9", "v"),
    "tf32": ("#009E73", "s"),
    "float32": ("#D55E00", "D"),
    "float64": ("#CC79A7", "^"),
}
Panels = dict[str, Callable[[Row], bool]]
_PRODUCT_PANELS: Panels = {
    "trmm, n × n by n × n": lambda row: row.op == "trmm",
    "syrk, n × n": lambda row: row.op == "syrk",
    "causal scores, T = n, 8 heads of 64, fill=None": lambda row: row.op == "trimat_forward",
}
_SOLVE_PANELS: Panels = {
    "cholesky_ex": lambda row: row.op == "cholesky_ex",
    "cholesky_ex with backward": lambda row: row.op == "cholesky_backward",
    "cholesky_solve, 8 columns": lambda row: row.op == "cholesky_solve",
    "cholesky_inverse": lambda row: row.op == "cholesky_inverse",
    "trtri": lambda row: row.op == "trtri",
    "trsm, n columns": lambda row: row.op == "trsm" and row.shape[2] == row.shape[1],
    "trsm, 8 columns": lambda row: row.op == "trsm" and row.shape[2] == 8,
    "trsm, 1 column": lambda row: row.op == "trsm" and row.shape[2] == 1,
    "lu_factor_ex": lambda row: row.op == "lu_factor_ex",
    "lu_solve, 8 columns": lambda row: row.op == "lu_solve",
    "solve, 8 columns": lambda row: row.op == "solve",
    "inv": lambda row: row.op == "inv",
}
GROUPS = {"sizes": ("sizes",), "orders": ("orders", "lu_orders")}  # of the rows in each plot
# Its panels, how many rows of them, and its peer.
_PLOTS = {
    "sizes": (_PRODUCT_PANELS, 1, "the faster of torch.matmul and cuBLAS trmm or syrk"),
    "orders": (_SOLVE_PANELS, 3, "PyTorch's own function, host time included"),
}


def draw(report: Report, group: str, path: Path) -> None:
    """Both axes are logarithmic, so that a loss shows as clearly as a gain."""
    from matplotlib.figure import Figure

    rows = sorted((x for x in report.rows if x.group in GROUPS[group] and x.ratio), key=lambda x: x.shape[1])
    if not rows:
        raise ValueError(f"there is nothing to plot: the run has no rows of the group {group!r}")
    titles, height, peer = _PLOTS[group]
    figure, lines = Figure(figsize=(14, 1.4 + 2.8 * height), layout="constrained"), {}
    panels = figure.subplots(height, len(titles) // height, sharex=True, sharey=True, squeeze=False)
    for (title, belongs), panel in zip(titles.items(), panels.flat, strict=True):
        panel.axhline(1, color="black", linewidth=0.8)
        for (precision, (colour, marker)), batched in itertools.product(_STYLES.items(), (False, True)):
            own = [x for x in rows if belongs(x) and (x.precision, x.shape[0] > 1) == (precision, batched)]
            if own:
                style = {"linestyle": "--", "markerfacecolor": "white"} if batched else {}
                points = [row.shape[1] for row in own], [row.ratio for row in own]
                label = f"{precision}, a batch" if batched else precision
                (lines[label],) = panel.plot(*points, color=colour, marker=marker, markersize=4, **style)
        _decorate(panel, title)
    figure.suptitle(f"Speed-up over {peer}, {report.card}", fontsize=11)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(path, dpi=130)


def _decorate(panel: Any, title: str) -> None:
    from matplotlib.ticker import LogLocator

    panel.set(xscale="log", yscale="log", xlabel="n", ylabel="speed-up (above 1 is faster)")
    for axis, base in ((panel.xaxis, 4), (panel.yaxis, 2)):
        axis.set_major_locator(LogLocator(base, numticks=16))
        axis.set_major_formatter("{x:g}")
    panel.minorticks_off()
    panel.tick_params(labelsize=8)
    panel.set_title(title, fontsize=10)
    panel.label_outer()
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
