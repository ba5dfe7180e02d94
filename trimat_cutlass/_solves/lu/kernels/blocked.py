"""Right-looking LU by panels. Each is factored beside the trailing update of one before it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...._jit.spec import Card, Pointer
from ...._plan.kernel import ceil_div
from ...._plan.matrix import Matrix
from ...._plan.move import move
from ...._plan.pack import pack
from ...._products.kernels.as_real import expand, real_view
from ...._products.problem import Structure
from ...kernels.launches import zeros
from ...kernels.pieces import ALIGNMENT, Range, block
from ...kernels.recursive import Planner
from ...problem import Substitution
from ..problem import Elimination
from . import panel, swaps, tall

_WIDTH = 256
# The order that one launch finishes, for up to so many matrices. More are better served by tensor cores.
_MOST_WHOLE = {
    torch.float32: {8: swaps.MOST_STEPS, 64: 512, math.inf: 256},
    torch.float64: {8: swaps.MOST_STEPS, 64: 512, math.inf: 256},
    torch.complex64: {2: swaps.MOST_STEPS, 16: 512, 64: 256, math.inf: 192},
    torch.complex128: {8: 512, 64: 256, math.inf: 128},
}
# Interchanges cost up to a pass over the matrix. From this height on, they wait for several panels.
_LEAST_GROUPED, _GROUP_WIDTH = 4097, swaps.MOST_STEPS
_SHARE = 0.5  # of the call's time, the most that updates take outside the panels' shadow
_PANEL_SMS = 48  # while a product runs beside it
_LEAST_JOBS = 6  # of each matrix on those, or they fall behind with the columns before their own
# The real multiply-adds of an SM while a panel eliminates one column.
_HIDDEN_WORK = {
    torch.float32: 450_000,
    torch.float64: 280_000,
    torch.complex64: 560_000,
    torch.complex128: 360_000,
}


class _Panel(NamedTuple):
    """One launch, or else the panels within it."""

    cols: Range
    layout: panel.Layout | None = None  # None if it is too tall for one
    parts: Sequence["_Panel"] = ()

    def launched(self) -> list["_Panel"]:
        return [x for part in self.parts for x in part.launched()] or [self]


def factor(step: Elimination, planner: Planner, clusters: bool) -> None:
    builder, matrices = planner.builder, math.prod(step.batch)
    panels = list(_panels(step, step.lu.rows, step.lu.cols, builder.card, clusters))
    launched = [x for each in panels for x in each.launched()]
    layout = launched[0].layout
    if layout and step.lu.cols <= layout.tile.cols:
        panel.factor(step, builder, layout)
        return
    size = 4 * (1 + matrices)
    handoff_bytes = matrices * max((x.layout.handoff_bytes for x in launched if x.layout), default=0)
    words = zeros(builder, handoff_bytes + len(launched) * size)
    signals = (words._replace(offset=handoff_bytes + i * size, size=size) for i in range(len(launched)))
    is_one_launch = layout and launched[0].cols.size == step.lu.cols
    if not is_one_launch and step.a != step.lu:
        move(builder, step.a, step.lu, step.batch)
        step = step._replace(a=step.lu)
    _Schedule(planner, signals, words._replace(size=handoff_bytes)).run(step, 0, panels)


def _panels(
    step: Elimination, rows: int, cols: int, card: Card, clusters: bool, is_group: bool = False
) -> Iterator[_Panel]:
    orders = _MOST_WHOLE[step.lu.dtype]
    most_whole = next(order for most, order in orders.items() if math.prod(step.batch) <= most)
    start = 0
    while start < min(rows, cols):
        height, remaining = rows - start, cols - start
        width = min(_WIDTH if height > 2 * _WIDTH else _WIDTH // 2, height, remaining)
        parts, is_whole = [], max(height, remaining) <= most_whole and not is_group
        if layout := panel.layout_for(step, height, remaining, card, clusters=False) if is_whole else None:
            width = remaining
        elif height >= _LEAST_GROUPED and remaining > _GROUP_WIDTH and not is_group:
            width = min(_GROUP_WIDTH, height)
            parts = list(_panels(step, height, width, card, clusters, is_group=True))
        elif not (layout := panel.layout_for(step, height, width, card, clusters)) and width > tall.WIDTH:
            parts = [_Panel(Range(x, min(tall.WIDTH, width - x))) for x in range(0, width, tall.WIDTH)]
        yield _Panel(Range(start, width), layout, parts)
        start += width


@dataclass
class _Update:
    """`rest -= multipliers @ u`, a run of columns at a time."""

    planner: Planner
    multipliers: Matrix
    u: Matrix
    rest: Matrix
    done: int = 0

    @property
    def remaining(self) -> int:
        return self.rest.cols - self.done

    def copy_operands(self) -> None:
        """So that no run needs copies of its own. A complex product becomes a real one."""
        builder, batch = self.planner.builder, self.planner.batch
        if self.rest.dtype.is_complex:
            self.multipliers = expand(builder, self.multipliers.transposed, batch).transposed
            self.u, self.rest = (real_view(x.transposed).transposed for x in (self.u, self.rest))
        operands = pack(builder, (self.multipliers, self.u.transposed), batch)
        self.multipliers, self.u = operands[0], operands[1].transposed

    @property
    def copied_bytes(self) -> int:
        rest, is_packed = self.rest, not self.rest.has_vector_lines
        lines = rest.rows * (2 if rest.dtype.is_complex else is_packed) + rest.cols * is_packed
        return math.prod(self.planner.batch) * lines * self.u.rows * rest.dtype.itemsize

    def advance(self, count: int) -> None:
        if count:
            cols, self.done = Range(self.done, count), self.done + count
            u, part = block(self.u, None, cols), block(self.rest, None, cols)
            self.planner.multiply(Structure.DENSE, self.multipliers, u, part, part, -1.0, 1.0, share=_SHARE)

    def advance_beside(self, factored: Matrix, taken_sms: int) -> None:
        """For about as long as that panel takes."""
        builder = self.planner.builder
        work = _HIDDEN_WORK[factored.dtype] * factored.cols * (builder.card.sm_count - taken_sms)
        for_each_column = math.prod(self.planner.batch) * self.rest.rows * self.u.rows
        count = ALIGNMENT * ceil_div(work, ALIGNMENT * for_each_column)
        with builder.beside_last(taken_sms):
            self.advance(count if 1.25 * count < self.remaining else self.remaining)


@dataclass
class _Schedule:
    planner: Planner
    signals: Iterator[Pointer]
    handoff: Pointer
    waiting: _Update | None = None  # what the next panels do not depend on

    def run(self, step: Elimination, before: int, panels: Sequence[_Panel]) -> None:
        lu, builder = step.lu, self.planner.builder
        self._factor(step, before, panels[0])
        for done, following in zip(panels, [*panels[1:], None], strict=True):
            swaps.apply(
                step, builder, before, done.cols, done.layout.tile.cols if done.layout else done.cols.size
            )
            end = sum(done.cols)
            if end == lu.cols:
                break
            right, below = Range(end, lu.cols - end), Range(end, lu.rows - end)
            corner, u = block(lu, done.cols, done.cols), block(lu, done.cols, right)
            self.planner.substitute(Substitution(corner, u, u, step.batch, unit=True))
            if following:
                update = _Update(self.planner, block(lu, below, done.cols), u, block(lu, below, right))
                with builder:
                    self._update_and_factor(step, before, update, following)

    def _update_and_factor(self, step: Elimination, before: int, update: _Update, following: _Panel) -> None:
        if not self._looks_ahead(update, following):
            update.advance(update.remaining)
            return self._factor(step, before, following)
        builder, copied_bytes = self.planner.builder, update.copied_bytes
        update.copy_operands()  # a product that began with copies would wait for the panel
        builder.step_bytes -= copied_bytes
        update.advance(following.cols.size)
        self.waiting = update
        self._factor(step, before, following)
        update.advance(update.remaining)
        builder.step_bytes += copied_bytes
        return None

    def _looks_ahead(self, update: _Update, following: _Panel) -> bool:
        builder, layout = self.planner.builder, following.launched()[-1].layout
        if not layout or self._has_waiting or self.planner.method.product_kernel:
            return False
        matrices = math.prod(self.planner.batch)
        has_room = (
            matrices * layout.chunks * _LEAST_JOBS <= _PANEL_SMS and builder.card.sm_count >= 2 * _PANEL_SMS
        )
        return builder.card.capability == 90 and has_room and update.copied_bytes <= builder.step_bytes

    @property
    def _has_waiting(self) -> bool:
        return bool(self.waiting and self.waiting.remaining)

    def _factor(self, step: Elimination, before: int, part: _Panel) -> None:
        builder, (start, width) = self.planner.builder, part.cols
        rows = Range(start, step.lu.rows - start)
        a, lu = (block(x, rows, part.cols) for x in (step.a, step.lu))
        own = step._replace(a=a, lu=lu, pivots=step.pivots.block(0, start, 1, min(width, rows.size)))
        if part.parts:
            self.run(own, before + start, part.parts)
        elif not part.layout:
            tall.factor(own, builder, before + start, next(self.signals))
        else:
            most = _PANEL_SMS if self._has_waiting else math.inf
            taken = panel.factor(
                own, builder, part.layout, before + start, next(self.signals), self.handoff, most
            )
            if self.waiting and self.waiting.remaining:
                self.waiting.advance_beside(lu, taken)
