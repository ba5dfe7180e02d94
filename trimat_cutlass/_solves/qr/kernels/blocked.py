"""Blocked Householder QR: panels, whose reflectors the product kernels apply, and a tail in one launch."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...._plan.matrix import Matrix
from ...._plan.move import move
from ...kernels.pieces import Range, block, triangle_band
from ...kernels.recursive import Planner
from . import block_reflector, panel, tall
from .buffers import columns
from .panel import MOST_ROWS

# Columns. The thresholds were timed on an H200.
WIDEST = 512
_WIDEST_TALL = 256
_NARROWEST = 128
_LEADING = 8
_UNBLOCKED_ROWS = 256  # up to here, PyTorch has no block reflectors in a batch, and none of their errors
_SLACK = 1.25  # of a tail, so that no sliver is left
_SHORT_ROWS = 1024  # up to here, each warp of a job has a scheduler to itself
_FEW_BYTES = 2048  # of a row: up to here, a tall matrix gains by panels of half the narrowest width
# Bytes of registers on each SM. With more in its strips, FMAs bound a launch, not its critical path.
_PANEL_BYTES, _TAIL_BYTES = 2**17, 2**13
_WHOLE_BYTES = 2**15  # a factorization that needs no products at all may have more


@dataclass
class Blocking:
    """Of `count` reflectors of `like`, which has the most columns that they are applied to."""

    planner: Planner
    like: Matrix
    count: int
    widest: int
    aligns: bool = False
    factors: bool = True
    panels: list[Range] = field(init=False)
    tail: Range = field(init=False)  # may be empty
    triangles: dict[Range, Matrix] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.builder, self.batch = self.planner.builder, self.planner.batch
        self.panels, start = [], 0
        while start < self.count and not self._ends_from(start):
            self.panels.append(Range(start, min(self._width(self.like.rows - start), self.count - start)))
            start += self.panels[-1].size
        self.tail = Range(start, self.count - start)
        self._parts = [*self.panels, self.tail] if self.tail.size else self.panels
        first = self.panels[0].size if self.panels else 0
        self._leads = self.like.rows <= MOST_ROWS and _LEADING < first < self.like.cols

    def _load(self, rows: int, cols: int) -> float:
        entries = math.prod(self.batch) * max(rows, 128) * cols
        return entries * self.like.dtype.itemsize / self.builder.card.sm_count

    def _width(self, rows: int) -> int:
        is_tall, has_few = rows > MOST_ROWS, self.like.cols * self.like.dtype.itemsize <= _FEW_BYTES
        width = min(self.widest, _WIDEST_TALL if is_tall else WIDEST)
        narrowest = _NARROWEST // 2 if is_tall and has_few and self.factors else _NARROWEST
        while width > narrowest and self._load(rows, width) > _PANEL_BYTES:
            width //= 2
        return width

    def _ends_from(self, start: int) -> bool:
        rows, cols, count = self.like.rows - start, self.like.cols - start, self.count - start
        if rows > MOST_ROWS:
            width = max(self._width(rows), min(self.widest, _NARROWEST) if start == 0 else 0)
            return cols <= _SLACK * width
        if self.widest < WIDEST:
            return cols <= self.widest
        is_short = rows <= _SHORT_ROWS
        if count <= _NARROWEST // 4 or cols <= _SLACK * _NARROWEST * (1 + is_short):
            return True
        if self.like.rows <= min(_UNBLOCKED_ROWS, 16 * math.prod(self.batch)):
            return True
        is_whole = is_short and self.factors and not start
        return self._load(rows, cols) <= (_WHOLE_BYTES if is_whole else _TAIL_BYTES)

    @contextlib.contextmanager
    def aligned(self, result: Matrix) -> Iterator[Matrix]:
        """Room to work on it. One copy at the end is cheaper than those that each panel's products make."""
        if not self.aligns or len(self._parts) == 1 or result.transposed.vector_rows:
            yield result
            return
        own = columns(self.builder, result.dtype, self.batch, result.rows, result.cols)
        yield own
        move(self.builder, own, result, self.batch)

    def keep_triangles(self) -> None:
        """For `form_q` and `apply_q`, from `factor`."""
        for own in self.panels[self._leads :]:
            self.triangles[own] = columns(self.builder, self.like.dtype, self.batch, own.size, own.size)

    def factor(self, a: Matrix, x: Matrix, tau: Matrix, needs_reflectors: bool = True) -> None:
        """As geqrf. Without `needs_reflectors`, what lies below the diagonal is unspecified."""
        builder, batch = self.builder, self.batch
        panels = self.panels
        if self._leads:
            # These go through all columns one by one, in place of a copy. They take nearly all of a matrix of
            # like entries, at whose size a block reflector's errors would add up.
            with builder:
                panel.factor(builder, batch, a, x, _LEADING, tau=block(tau, Range(0, _LEADING)), packs=True)
            panels = [Range(_LEADING, panels[0].size - _LEADING), *panels[1:]]
        elif panels and a != x:
            later = Range(panels[0].size, a.cols - panels[0].size)
            move(builder, block(a, None, later), block(x, None, later), batch)
        for own in panels:
            source, packed = (_from(each, own.start, own.size) for each in (x if own.start else a, x))
            others = x.block(own.start, sum(own), packed.rows, x.cols - sum(own))
            with builder:
                needs_v = others.cols > 0 or own in self.triangles
                reflectors = tall.factor(builder, batch, source, packed, block(tau, own), needs_v)
                if needs_v:
                    reflectors = reflectors or block_reflector.unpack(builder, batch, packed, block(tau, own))
                    v = reflectors.matrix(batch)
                    t = self.triangles.get(own) or columns(builder, x.dtype, batch, own.size, own.size)
                    block_reflector.make_triangle(self.planner, v, block(tau, own), t)
                if others.cols:
                    block_reflector.apply(self.planner, v, t, others, transposed=True)
        if self.tail.size:
            source, rest = (_from(each, self.tail.start) for each in (x if self.panels else a, x))
            with builder:
                if needs_reflectors:
                    tall.factor(builder, batch, source, rest, block(tau, self.tail), keeps=False)
                else:
                    r = rest.block(0, 0, self.tail.size, rest.cols)
                    tall.triangulate(builder, batch, source, r, None, self.tail.size)

    def form_q(self, packed: Matrix, tau: Matrix, q: Matrix) -> None:
        """As orgqr, from the last panel to the first. `packed` may be `q`."""
        builder, batch, end = self.builder, self.batch, q.cols
        for own in reversed(self._parts):
            reflected, rest = _from(packed, own.start, own.size), _from(q, own.start)
            is_one_launch = own == self.tail and rest.rows <= MOST_ROWS
            identity = q.block(0, own.start, own.start if is_one_launch else q.rows, end - own.start)
            with builder:
                reflectors = block_reflector.unpack(
                    builder, batch, reflected, block(tau, own), identity, own.start
                )
                if is_one_launch:
                    panel.form(builder, batch, reflectors, None, rest)
                else:
                    v = reflectors.matrix(batch)
                    t = self._triangle(own, v, tau)
                    block_reflector.apply(
                        self.planner, v, t, rest, transposed=False, is_identity=end == q.cols
                    )
            end = own.start

    def apply_q(self, planner: Planner, packed: Matrix, tau: Matrix, c: Matrix, transposed: bool) -> None:
        """As ormqr, in place. `planner` has the batch of `c`, over which the reflectors may broadcast."""
        for own in self._parts[:: 1 if transposed else -1]:
            with self.builder:
                reflected = _from(packed, own.start, own.size)
                v = block_reflector.unpack(self.builder, self.batch, reflected, block(tau, own)).matrix(
                    self.batch
                )
                rest = block(c, Range(own.start, v.rows))
                block_reflector.apply(planner, v, self._triangle(own, v, tau), rest, transposed)

    def _triangle(self, own: Range, v: Matrix, tau: Matrix) -> Matrix:
        """The one that `factor` has left, or a new one."""
        if own in self.triangles:
            return self.triangles[own]
        t = columns(self.builder, v.dtype, self.batch, own.size, own.size)
        block_reflector.make_triangle(self.planner, v, block(tau, own), t)
        return t

    def qr(self, a: Matrix, r: Matrix, q: Matrix | None) -> None:
        """It factors within a result that is large enough."""
        builder, batch = self.builder, self.batch
        if not self.panels and (a.rows <= MOST_ROWS or r.rows == a.cols):
            return tall.triangulate(builder, batch, a, r, q, self.count)
        tau = columns(builder, a.dtype, batch, self.count, 1)
        if q:
            self.keep_triangles()
        with self.aligned(q) if q else contextlib.nullcontext() as own_q:
            if own_q and own_q.cols >= a.cols and (own_q is not q or r.rows < a.rows):
                x = own_q.block(0, 0, a.rows, a.cols)
            else:
                x = r if r.rows == a.rows else columns(builder, a.dtype, batch, a.rows, a.cols)
            self.factor(a, x, tau, needs_reflectors=bool(q))
            if x is not r:
                move(builder, x.block(0, 0, r.rows, r.cols), r, batch, triangle_band(r, upper=True))
            if own_q:
                self.form_q(x, tau, own_q)
        return move(builder, None, r, batch, (-r.rows, -1))


def _from(x: Matrix, start: int, cols: int | None = None) -> Matrix:
    """From this place on the diagonal to the last row, and to the last column unless `cols` are given."""
    return x.block(start, start, x.rows - start, x.cols - start if cols is None else cols)
