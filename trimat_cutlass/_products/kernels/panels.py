"""`panels`: a few panels of rows, each multiplied by PyTorch only as far as the triangle reaches.

It is for cards whose fastest tensor-core instructions PyTorch's libraries have, and our kernels do not.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._jit.spec import Card, Launch, Plan
from ..._plan.builder import Builder
from ..._plan.kernel import LONGEST_RUN, MAX_BLOCKS, TorchKernel, ceil_div
from ..._plan.matrix import Matrix
from ..._torch import call_cache
from ..problem import TRIANGULAR_B, Product, Structure, structure_traits
from .arguments import ProductArguments, product_program, product_values
from .traits import REAL_TYPES

_MOST_PANELS = 8
_PANEL_MULTIPLICATIONS = 2**35  # about 50 µs on a B200, in which the host can launch the next panel
_ALIGNMENT = 128  # of a panel's edges, since cuBLAS is slow on rows that start or end oddly
_MEND_THREADS, _SLAB = 128, (16, 128)  # as in products/mend_panels.cu


def _limit(p: Product, card: Card) -> str | None:
    if p.raw is None:
        return "it serves whole calls, not the steps of another operation"
    return "it takes batches that merge into three dimensions" if p.repeats else None


def _view(tensors: Mapping[str, Tensor], matrix: Matrix, batch: Sequence[int]) -> Tensor:
    strides = (*matrix.batch_strides, matrix.row_stride, matrix.col_stride)
    return tensors[matrix.slot].as_strided((*batch, matrix.rows, matrix.cols), strides)


def _reached(p: Product, rows: slice, size: int) -> slice:
    """The columns of the triangle, of `size` in all, that these rows touch."""
    low, high = p.band
    begin = min(max(rows.start + low, 0) // _ALIGNMENT * _ALIGNMENT, size)
    return slice(begin, max(min(ceil_div(rows.stop + high, _ALIGNMENT) * _ALIGNMENT, size), begin))


def _masked(x: Tensor, upper: bool, diagonal: int) -> Tensor:
    if x.stride(-2) == 1 < x.stride(-1):  # the copy keeps its orientation
        return _masked(x.mT, not upper, -diagonal).mT
    return x.triu(diagonal) if upper else x.tril(diagonal)


def _sums(a: Tensor, b: Tensor, by_columns: bool = False) -> Tensor:
    """a @ b in at least float32. With a 16-bit result, PyTorch lets cuBLAS round partial sums to 16 bits."""
    if by_columns:
        return _sums(b.mT, a.mT).mT
    shape, dtype = (*a.shape[:-1], b.shape[-1]), torch.promote_types(a.dtype, torch.float32)
    if 0 in (*shape, a.shape[-1]):
        return a.new_zeros(shape, dtype=dtype)
    a, b = a.flatten(0, -3), b.flatten(0, -3)
    if dtype == a.dtype:
        return torch.bmm(a, b).view(shape)
    runs = zip(a.split(LONGEST_RUN, 2), b.split(LONGEST_RUN, 1), strict=True)
    return functools.reduce(Tensor.add_, (torch.bmm(*run, out_dtype=dtype) for run in runs)).view(shape)


def _finish(sums: Tensor, c: Tensor | None, d: Tensor, alpha: float, beta: float) -> Tensor:
    if c is None:
        return torch.mul(sums, alpha, out=d)
    return torch.add(sums if alpha == 1 else sums.mul_(alpha), c, alpha=beta, out=d)


def _operand_panel(p: Product, rows: slice, a: Tensor, b: Tensor, d: Tensor, alpha: float) -> None:
    terms = _reached(p, rows, p.k)
    shift = rows.start - terms.start
    panel = _masked(a[..., rows, terms], p.upper, p.diagonal + shift)
    if p.unit:
        panel.diagonal(shift, -2, -1).fill_(1)
    cols = slice(terms.start if p.b_upper else 0, terms.stop if p.b_upper is False else p.n)
    _finish(_sums(panel, b[..., terms, cols], not p.d.row_major), None, d[..., rows, cols], alpha, 0)
    d[..., rows, : cols.start].zero_()
    d[..., rows, cols.stop :].zero_()


def _result_panel(
    p: Product, rows: slice, a: Tensor, b: Tensor, c: Tensor | None, d: Tensor, *scalars: float
) -> None:
    alpha, beta, fill = scalars
    cols = _reached(p, rows, p.n)
    sums = _sums(a[..., rows, :], b[..., cols])

    def finish(part: slice, out: Tensor) -> Tensor:
        own = sums[..., part.start - cols.start : part.stop - cols.start]
        return _finish(own, c if c is None else c[..., rows, part], out, alpha, beta)

    # Only the columns that the diagonal crosses need a mask.
    border = min(max((rows.stop if p.upper else rows.start) + p.diagonal, cols.start), cols.stop)
    before, after = slice(cols.start, border), slice(border, cols.stop)
    inner, crossed = (after, before) if p.upper else (before, after)
    finish(inner, d[..., rows, inner])
    rest = target = d[..., rows, crossed]
    value = finish(crossed, torch.empty_like(target))
    if p.mirrors:
        rest = value.mT
        d[..., inner, rows].copy_(d[..., rows, inner].mT)
    elif p.fills:
        rest = d.new_full((), fill, dtype=torch.float64).to(d.dtype)  # fill_ would refuse to overflow
        d[..., rows, slice(0, cols.start) if p.upper else slice(cols.stop, p.n)].copy_(rest)
    everywhere = d.new_ones(target.shape[-2:], dtype=torch.bool)
    inside = _masked(everywhere, p.upper, p.diagonal + rows.start - crossed.start)
    target.copy_(torch.where(inside, value, rest))


def _mend(p: Product, builder: Builder) -> None:
    """A panel's masked zeros spread NaN and Inf to elements that do not see them."""
    if p.structure is not Structure.OPERAND:
        return
    config = {"kTriangularB": p.triangular_b, "kThreads": _MEND_THREADS}
    slabs = p.batch_count * ceil_div(p.m, _SLAB[0]) * ceil_div(p.n, _SLAB[1])
    blocks = min(ceil_div(slabs, _MEND_THREADS // 32), MAX_BLOCKS)
    program = product_program("mend_panels", p, ProductArguments, "", config)
    builder.launch(Launch(program, blocks, _MEND_THREADS, ProductArguments.of(p), product_values(p)))


@functools.lru_cache(maxsize=1024)
def _executable(load: Callable[[Plan], Any], p: Product, card: Card, whole: bool) -> Any:
    """The launches that follow the panels, or those that take their place."""
    from ..dispatch import PRODUCTS

    card = card._replace(rates=card.rates._replace(slow_mma_sync=False))
    return load(PRODUCTS.choose(p, card, None if whole else "panels").plan)


def _compute(p: Product, tensors: Mapping[str, Tensor], scalars: Sequence[float]) -> None:
    # PyTorch then refuses to sum in float32. The flag is global, so it cannot be cleared for one call.
    whole = p.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if not whole:
        _multiply(p, tensors, scalars)
    if whole or p.structure is Structure.OPERAND:
        device = tensors["d"].device
        execute = _executable(call_cache.loader(device), p, call_cache.card_of(device), whole)
        execute(*(0 if (x := tensors.get(slot)) is None else x.data_ptr() for slot in p.POINTERS), *scalars)


def _multiply(p: Product, tensors: Mapping[str, Tensor], scalars: Sequence[float]) -> None:
    alpha, _, beta, _, fill = scalars
    a, b, d = (_view(tensors, matrix, p.batch) for matrix in (p.a, p.b, p.d))
    c = None if p.c is None else _view(tensors, p.c, p.batch)
    if p.b_upper is not None:
        b = _masked(b, p.b_upper, 0)
    panels = min(max(p.batch_count * p.m * p.n * p.k // _PANEL_MULTIPLICATIONS, 1), _MOST_PANELS)
    height = ceil_div(p.m, panels * _ALIGNMENT) * _ALIGNMENT
    for top in range(0, p.m, height):
        rows = slice(top, min(top + height, p.m))
        if p.structure is Structure.OPERAND:
            _operand_panel(p, rows, a, b, d, alpha)
        elif p.triangular_result:
            _result_panel(p, rows, a, b, c, d, alpha, beta, fill)
        else:
            _finish(
                _sums(a[..., rows, :], b), c if c is None else c[..., rows, :], d[..., rows, :], alpha, beta
            )


_TRAITS = (
    REAL_TYPES
    | structure_traits(
        Structure.DENSE, Structure.RESULT, Structure.SYMMETRIC, Structure.MIRRORED, with_c=True
    )
    | structure_traits(Structure.OPERAND)
    | {TRIANGULAR_B}
)
KERNELS = (TorchKernel[Product]("panels", _TRAITS, _mend, _limit, compute=_compute),)
