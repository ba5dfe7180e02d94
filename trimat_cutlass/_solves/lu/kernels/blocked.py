"""Right-looking LU by panels. Each is factored beside the trailing update of the one before."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...._jit.spec import Pointer
from ...._plan.builder import Builder
from ...._plan.kernel import ceil_div
from ...._plan.matrix import Matrix
from ...._plan.move import move
from ...._plan.pack import pack
from ...._products.problem import Structure
from ...kernels.launches import zeros
from ...kernels.pieces import ALIGNMENT, Range, block
from ...kernels.recursive import Planner
from ...problem import Substitution
from ..problem import Elimination
from . import panel, swaps, tall

WHOLE = 1024
LOOKS_AHEAD = True
COLUMN_US = 0.8


def panel_width(rows: int) -> int:
    return 512 if rows > 8192 else 256


def jobs_beside(layout: panel.Layout) -> int:
    return max(48 // layout.chunks, 4)


class _Panel(NamedTuple):
    cols: Range
    layout: panel.Layout | None  # None if it is too tall for one

    @property
    def launches(self) -> int:
        return 1 if self.layout else ceil_div(self.cols.size, tall.WIDTH)


def factor(step: Elimination, planner: Planner, clusters: bool) -> None:
    panels, builder = list(_panels(step, planner.builder, clusters)), planner.builder
    first, matrices = panels[0], math.prod(step.batch)
    is_one_launch = first.layout and first.cols.size == step.lu.cols
    if first.layout and step.lu.cols <= first.layout.tile.cols:
        panel.factor(step, builder, first.layout, 0, None, 1)
        return
    size = 4 * (1 + matrices * max(x.layout.chunks if x.layout else 1 for x in panels))
    count = sum(x.launches for x in panels)
    words = zeros(builder, count * size)
    signals = (words._replace(offset=i * size, size=size) for i in range(count))
    if not is_one_launch and step.a != step.lu:
        move(builder, step.a, step.lu, step.batch)
    _Blocking(step if is_one_launch else step._replace(a=step.lu), planner, signals).run(panels)


def _panels(step: Elimination, builder: Builder, clusters: bool) -> Iterator[_Panel]:
    start, (rows, cols) = 0, (step.lu.rows, step.lu.cols)
    while start < min(rows, cols):
        height, remaining = rows - start, cols - start
        layout = panel.layout_for(step, height, builder.card, clusters)
        if layout and layout.chunks == 1 and max(height, remaining) <= WHOLE:
            width = remaining
        else:
            width = min(panel_width(height), height, remaining)
        yield _Panel(Range(start, width), layout)
        start += width


@dataclass
class _Blocking:
    step: Elimination
    planner: Planner
    signals: Iterator[Pointer]
    before: int = 0

    def run(self, panels: list[_Panel]) -> None:
        lu, builder = self.step.lu, self.planner.builder
        self._factor(panels[0])
        for done, following in zip(panels, [*panels[1:], None], strict=True):
            job_cols = done.layout.tile.cols if done.layout else done.cols.size
            swaps.apply(self.step, builder, self.before, done.cols, job_cols)
            end = sum(done.cols)
            if end == lu.cols:
                break
            right = Range(end, lu.cols - end)
            corner, u = block(lu, done.cols, done.cols), block(lu, done.cols, right)
            self.planner.substitute(Substitution(corner, u, u, self.step.batch, unit=True))
            if following:
                below = Range(end, lu.rows - end)
                with builder:
                    self._update(block(lu, below, done.cols), u, block(lu, below, right), following)

    def _update(self, multipliers: Matrix, u: Matrix, rest: Matrix, following: _Panel) -> None:
        """`rest -= multipliers @ u`, and the panel with which `rest` begins."""
        builder, width = self.planner.builder, following.cols.size

        def subtract(start: int, end: int) -> None:
            if start < end:
                cols = Range(start, end - start)
                part = block(rest, None, cols)
                self.planner.multiply(
                    Structure.DENSE, multipliers, block(u, None, cols), part, part, -1.0, 1.0
                )

        if not self._looks_ahead(following, rest):
            subtract(0, rest.cols)
            self._factor(following)
            return
        # A product that began with copies of its own would wait for the panel.
        multipliers, turned = pack(builder, (multipliers, u.transposed), self.step.batch)
        u = turned.transposed
        subtract(0, width)
        taken = self._factor(following)
        flops = (
            COLUMN_US * width * (builder.card.sm_count - taken) * (0.85e6 if u.dtype.itemsize == 4 else 0.4e6)
        )
        hidden = ALIGNMENT * ceil_div(
            int(flops), ALIGNMENT * 2 * rest.rows * u.rows * math.prod(self.step.batch)
        )
        end = width + hidden if width + 1.5 * hidden < rest.cols else rest.cols
        with builder.beside_last(taken):
            subtract(width, end)
        subtract(end, rest.cols)

    def _looks_ahead(self, following: _Panel, rest: Matrix) -> bool:
        card, layout = self.planner.builder.card, following.layout
        if not (LOOKS_AHEAD and layout and card.capability == 90) or self.planner.method.product_kernel:
            return False
        blocks = math.prod(self.step.batch) * jobs_beside(layout) * layout.chunks
        return rest.cols > following.cols.size and blocks <= card.sm_count // 2

    def _factor(self, part: _Panel) -> int:
        """Gives the SMs that it takes."""
        step, builder, (start, width) = self.step, self.planner.builder, part.cols
        rows = Range(start, step.lu.rows - start)
        a, lu = (block(x, rows, part.cols) for x in (step.a, step.lu))
        own = step._replace(a=a, lu=lu, pivots=step.pivots.block(0, start, 1, min(width, rows.size)))
        before = self.before + start
        if part.layout:
            is_last = start + width == step.lu.cols
            jobs = width if is_last else jobs_beside(part.layout)
            return panel.factor(own, builder, part.layout, before, next(self.signals), jobs)
        if width <= tall.WIDTH:
            tall.factor(own, builder, before, next(self.signals))
        else:
            starts = range(0, width, tall.WIDTH)
            narrow = [_Panel(Range(x, min(tall.WIDTH, width - x)), None) for x in starts]
            _Blocking(own, self.planner, self.signals, before).run(narrow)
        return builder.card.sm_count
