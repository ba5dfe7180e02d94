"""`as_real`: a complex product as real products, by the 1m method of BLIS.

A row of complex numbers is a real row of twice the width. Each entry of b becomes a real 2 x 2 block.
docs/internals/products.md has the forms that triangles take.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._jit.spec import Card
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, Candidate, Kernel, Strides, ceil_div, dtype_name
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.move import move
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..pieces import accumulating, fitting
from ..problem import TRIANGULAR_B, Product, Structure
from .modeled import copy_microseconds, products
from .traits import COMPLEX_TYPES, GENERAL_EPILOGUE

NAME = "as_real"
_ROWS, _COLS, _THREADS = 32, 64, 256
_LARGEST = 2**29  # sizes are doubled, and padded
_WITH_FP16_PIECES = 2.6  # times the bytes of the copies
_LEAST_MICROSECONDS = 5  # of a copy and an engine's product

_Expansion = cuda_struct("products/as_real.cu", "Expansion")
_Arguments = cuda_struct("products/as_real.cu", "ExpandArguments", _Expansion)


def real_view(x: Matrix) -> Matrix:
    """The memory of a row-major complex matrix, as a real matrix of twice the width."""
    assert x.row_major
    return _real_parts(x)._replace(cols=2 * x.cols, col_stride=1)


def _real_parts(x: Matrix) -> Matrix:
    steps = tuple(2 * step for step in x.batch_strides)
    layout = x.rows, x.cols, 2 * x.row_stride, 2 * x.col_stride, steps
    return Matrix(x.slot, x.dtype.to_real(), *layout, x.aligned, x.offset)


def _with_parts(x: Matrix, step: int) -> Matrix:
    """With the real and the imaginary part of the result as the last dimension of the batch."""
    return x.with_batch_strides((*x.batch_strides[1:], step))


class _Copy(NamedTuple):
    """Of a or b.mT. See Expansion in as_real.cu."""

    source: Matrix
    band: tuple[int, int]
    copies: int
    negated: int = 0

    def tiles(self, batch: Sequence[int]) -> int:
        x = self.source
        return math.prod(x.own_sizes(batch)) * ceil_div(x.rows, _ROWS) * ceil_div(x.cols, _COLS)

    @property
    def half_pitch(self) -> int:
        cols, itemsize = self.source.cols, self.source.dtype.itemsize // 2
        multiple = (LINE_BYTES if cols * itemsize > LINE_BYTES else VECTOR_BYTES) // itemsize
        return ceil_div(cols, multiple) * multiple

    def size(self, batch: Sequence[int]) -> int:
        x = self.source
        return math.prod(x.own_sizes(batch)) * self.copies * x.rows * self.half_pitch * x.dtype.itemsize

    def buffer(self, builder: Builder, batch: Sequence[int]) -> Matrix:
        x, pitch = self.source, 2 * self.half_pitch
        rows, dtype = self.copies * x.rows, x.dtype.to_real()
        return builder.matrix("real form", dtype, x.own_sizes(batch), rows, pitch, pitch)


def _copy_of_b(b: Matrix, band: tuple[int, int], conj_a: bool = False, conj_d: bool = False) -> _Copy:
    """Its signs carry out every conjugation."""
    negated = False, conj_a == b.conj, conj_d != b.conj, conj_d != conj_a
    return _Copy(b.transposed, band, 2, sum(flag << bit for bit, flag in enumerate(negated)))


def _launch(
    builder: Builder, copies: Sequence[_Copy], buffers: Sequence[Matrix], batch: Sequence[int], planar: bool
) -> None:
    arguments = _Arguments(plane=copies[0].half_pitch * planar)
    for index, (copy, buffer) in enumerate(zip(copies, buffers, strict=True)):
        x = copy.source
        sizes = x.own_sizes(batch), copy.tiles(batch), x.rows, x.cols
        arguments.factors[index] = _Expansion(Strides.of(x), Strides.of(buffer), *sizes, *copy[1:])
    unused, dtype = [None] * (2 - len(copies)), copies[0].source.dtype
    values = (
        *(x.source.pointer(batch) for x in copies),
        *unused,
        *(x.pointer(batch, writes=True) for x in buffers),
        *unused,
    )
    label, config = dtype_name(dtype), {"kRows": _ROWS, "kCols": _COLS}
    code = program(NAME, "products/as_real.cu", label, _Arguments, In=dtype, **config)
    builder.launch_helper(code, sum(x.tiles(batch) for x in copies), _THREADS, arguments, values)


def expand(builder: Builder, b: Matrix, batch: Sequence[int]) -> Matrix:
    """A real copy of `b`, such that real_view(a) times it is real_view(a @ b)."""
    copy = _copy_of_b(b, (-b.cols, b.rows))
    buffer = copy.buffer(builder, batch)
    _launch(builder, [copy], [buffer], batch, planar=False)
    return buffer.block(0, 0, buffer.rows, 2 * b.rows).transposed


def _is_planar(p: Product) -> bool:
    """Interleaved parts would double the slope of a triangle's edge."""
    return p.structure is Structure.OPERAND


def _copies(p: Product) -> list[_Copy]:
    """That of b comes first."""
    copies = [_copy_of_b(p.b, p.b_band, p.a.conj, p.d.conj)]
    if _is_planar(p) or not p.a.row_major:
        copies.append(_Copy(p.a, p.band if _is_planar(p) else (-p.m, p.k), 1))
    return copies


def _copied_bytes(p: Product) -> int:
    return sum(x.size(p.batch) for x in _copies(p))


def _has_whole_rows(p: Product) -> bool:
    """Whether the result can be stored as one real matrix, and not part by part."""
    return not (p.triangular_result or p.triangular_b) and p.d.row_major and (not p.c or p.c.row_major)


def _real_products(p: Product, buffers: Sequence[Matrix]) -> list[Product]:
    a, b = buffers[1] if len(buffers) > 1 else real_view(p.a), buffers[0]
    results, batch = [x and _real_parts(x) for x in (p.c, p.d)], p.batch
    if _has_whole_rows(p):
        results = [x and real_view(x) for x in (p.c, p.d)]
    else:
        every_other = b._replace(rows=p.n, row_stride=2 * b.row_stride * (p.n > 1))
        a, b, batch = _with_parts(a, 0), _with_parts(every_other, b.row_stride), (*batch[1:], 2)
        results = [x and _with_parts(x, 1) for x in results]

    def product(first: int, k: int) -> Product:
        x, y = (factor.block(0, first, factor.rows, k) for factor in (a, b))
        spare_bytes = max(p.spare_bytes - _copied_bytes(p), 0)
        c, d = results
        assert d
        return replace(p, a=x, b=y.transposed, c=c, d=d, batch=batch, spare_bytes=spare_bytes)

    if not _is_planar(p):
        return [product(0, 2 * p.k).oriented]
    imaginary = accumulating(product(b.cols // 2, p.k))
    if p.unit:
        imaginary = replace(imaginary, unit=False, diagonal=1 if p.upper else -1)
    return [product(0, p.k), imaginary]


class _Steps(NamedTuple):
    """Real products know no complex scalar, and would fill both parts. Products of no terms see to those."""

    before: Product | None
    core: Product
    after: Product | None

    @classmethod
    def of(cls, p: Product) -> "_Steps":
        alpha, alpha_imag, beta, beta_imag, fill = p.scalars
        p = replace(p, raw=None)
        structure = min(p.structure, Structure.RESULT)
        core = replace(p, structure=structure, fills=False, hermitian=False)
        core = replace(core, scalars=(alpha, 0.0, beta, 0.0, 0.0))
        before = after = None
        if p.c and (beta_imag != 0 or p.c.conj != p.d.conj):
            before = _without_terms(replace(core, scalars=(0.0, 0.0, beta, beta_imag, 0.0)))
            before = replace(before, hermitian=p.hermitian)
            core = accumulating(core)
        if alpha_imag != 0:
            core = replace(core, scalars=(1.0, 0.0, 0.0, 0.0, 0.0))
        if alpha_imag != 0 or (p.fills and fill != 0):
            factor = (alpha, alpha_imag) if alpha_imag != 0 else (1.0, 0.0)
            after = _without_terms(replace(p, c=p.d, scalars=(0.0, 0.0, *factor, fill)))
        return cls(before, core, after)


def _without_terms(p: Product) -> Product:
    p = replace(p, a=p.a.block(0, 0, p.m, 0), b=p.b.block(0, 0, 0, p.n), unit=False, b_upper=None)
    if p.structure is Structure.OPERAND:
        p = replace(p, structure=Structure.DENSE, upper=False, diagonal=0)
    return p.oriented


def _complete(p: Product, builder: Builder) -> None:
    """What is left of a triangular result once its triangle is there."""
    d = p.d
    if p.hermitian and p.band[0] <= 0 <= p.band[1]:
        move(builder, None, d.imaginary_diagonal, p.batch)
    if p.mirrors:
        move(builder, d.adjoint if p.hermitian else d.transposed, d, p.batch, (1, p.n))
    if p.fills:
        move(builder, None, d, p.batch, (-p.m, p.diagonal - 1) if p.upper else (p.diagonal + 1, p.n))


def _after_copying(p: Product, builder: Builder) -> list[Product]:
    """Adds the launch that copies, and gives the products that are to follow."""
    if p.k == 0:  # a quarter of two triangles' product
        return [p]
    copies = _copies(p)
    buffers = [x.buffer(builder, p.batch) for x in copies]
    _launch(builder, copies, buffers, p.batch, _is_planar(p))
    return _real_products(p, buffers)


def _plan_pieces(pieces: Sequence[Product], p: Product, builder: Builder) -> None:
    before, _, after = _Steps.of(p)
    if before:
        products().add(before, builder)
    for piece in pieces:
        with builder:
            for product in _after_copying(piece, builder):
                products().add(product, builder)
    if after:
        products().add(after, builder)
    else:
        _complete(p, builder)


def _piece_microseconds(p: Product, card: Card) -> float:
    read = sum(map(p.stored_bytes, (p.b, p.a)[: len(_copies(p))]))
    parts = _after_copying(p, Builder(card, (), ()))
    times = (products().pick(x, card)[0].score or math.inf for x in parts)  # `tiled` has no score
    # The model does not know that the parts of a result each write half of every sector.
    apart = 0 if _has_whole_rows(p) else copy_microseconds(p, card, *[p.traffic.written * 1e6] * 2)
    return copy_microseconds(p, card, read, _copied_bytes(p)) + sum(times) + apart


def _candidates(p: Product, card: Card, to_beat: Callable[[], float]) -> Iterator[Candidate]:
    if not p.spare_bytes or to_beat() < _LEAST_MICROSECONDS:
        return
    before, core, after = _Steps.of(p)
    around = sum(products().pick(x, card)[0].score for x in (before, after) if x)
    if not after:
        half = p.batch_count * p.m * p.n * p.d.dtype.itemsize / 2
        passes = [(0, 0)] * p.hermitian + [(half, half)] * p.mirrors + [(0, half)] * p.fills
        around += sum(copy_microseconds(p, card, *x) for x in passes)
    tried: list[Product] = []
    for factor in (1, _WITH_FP16_PIECES)[: 1 + (p.dtype == torch.complex64 and not p.tf32)]:
        pieces = fitting(core, _copied_bytes, p.spare_bytes / factor)
        if pieces and len(pieces) != len(tried):
            kinds = [(x.structure, x.triangular_b, x.batch, x.m, x.n, x.k, x.c is None) for x in pieces]
            times = {
                kind: _piece_microseconds(x, card)
                for kind, x in dict(zip(kinds, pieces, strict=True)).items()
            }
            time = around + sum(map(times.__getitem__, kinds))
            yield Candidate(NAME, functools.partial(_plan_pieces, tried := pieces), time)


def _plan_whole(p: Product, builder: Builder) -> None:
    _plan_pieces([_Steps.of(p).core], p, builder)


def _limit(p: Product, card: Card) -> str | None:
    if p.k == 0:
        return "it needs a sum of at least one term"
    if p.c and p.scalars[1] != 0:
        return "with c, it needs a real alpha"
    if p.triangular_b and (p.unit or p.structure is not Structure.OPERAND):
        return "with a triangular b, it needs a triangular a without a unit diagonal"
    if p.batch[0] > 1 and not _has_whole_rows(p):
        return "it needs one of the batch's three dimensions for the parts of the result"
    if max(p.m, p.n, p.k, p.batch_count, *(x.tiles(p.batch) for x in _copies(p))) > _LARGEST:
        return f"it takes sizes up to {_LARGEST}"
    return None


KERNELS = (Kernel(NAME, COMPLEX_TYPES | GENERAL_EPILOGUE | {TRIANGULAR_B}, _plan_whole, _limit, _candidates),)
