"""`outer`: large results of a few terms on CUDA cores, by custom_kernels/products/outer.cu."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, Candidate, ceil_div
from ..._plan.move import is_column_major
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import TRIANGULAR_B, Product, Structure, Traffic
from .arguments import ProductArguments, product_program, product_values
from .direct import stored_whole
from .engine import size_refusal
from .modeled import modeled_kernel, scored
from .reading import runs_along_k
from .tiling import work_share
from .traits import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES

_MAX_K, _MAX_K_BYTES = 64, 512  # it adds float32 up in one chain
_THREADS = 256
_WIDEST = 256  # columns of a block
_MOST_TURNS = 4  # runs of a thread
_SHARED_BYTES = 40 << 10  # for each column of a thread
_WIDE_FROM = 4  # terms
_Arguments = cuda_struct("products/outer.cu", "OuterArguments", ProductArguments)


class Form(NamedTuple):
    """Several columns for a thread save loads from shared memory, and take more registers."""

    row: str  # of its coefficients
    columns: int
    blocks_per_sm: int


class Layout(NamedTuple):
    run: int  # rows that a thread takes of each of its columns
    matrices: int  # of a block
    rows: int
    cols: int
    blocks: int
    shared_bytes: int


def _evenly(size: int, most: int, multiple: int = 1) -> int:
    """The length of the fewest equal parts."""
    return ceil_div(size, ceil_div(size, max(most, 1)) * multiple) * multiple


def _along_lines(p: Product) -> Product:
    """With a row-major result, which `Product.oriented` does not give a triangular operand."""
    can_turn = p.structure is Structure.OPERAND and not p.triangular_b
    return p.transposed if can_turn and is_column_major(p.d) else p


def _forms(p: Product) -> Iterator[Form]:
    yield Form("outer", 1, 4 - p.dtype.is_complex)
    if p.k >= _WIDE_FROM and p.n >= 16 and p.dtype == torch.complex64:  # it hardly gains in other types
        yield Form("outer, wide", 2, 2)


def _layout(p: Product, form: Form, card: Card) -> Layout:
    size, columns = max(p.dtype.itemsize, 4), form.columns
    run, lines = 4 if size == 16 else 8, _SHARED_BYTES * columns // (max(p.k, 1) * size)
    runs, whole = ceil_div(p.m, run), 32 * columns if lines >= 64 * columns else 32
    widest = min(_WIDEST, (lines - min(runs * run, lines // 2)) // whole * whole)
    cols = ceil_div(p.n, columns) * columns if p.n <= widest else _evenly(p.n, widest, whole)
    turns = ceil_div(p.batch_count * runs * p.n, columns * _THREADS * form.blocks_per_sm * card.sm_count)
    wanted = min(turns, _MOST_TURNS) * _THREADS * columns // cols
    own_runs = _evenly(runs, min(wanted, (lines - cols) // run))
    rows = own_runs * run
    matrices = max(min(wanted // runs, lines // (rows + cols), p.batch_count), 1)
    blocks = ceil_div(p.batch_count, matrices) * ceil_div(p.m, rows) * ceil_div(p.n, cols)
    return Layout(run, matrices, rows, cols, blocks, matrices * (rows + cols) * p.k * size)


def _limit(p: Product, card: Card) -> str | None:
    most = min(_MAX_K, _MAX_K_BYTES // p.dtype.itemsize)
    return f"it is for sums of at most {most} terms" if p.k > most else size_refusal(p)


def _plan(form: Form, p: Product, builder: Builder) -> None:
    p = _along_lines(p)
    run, *tile, blocks, shared_bytes = _layout(p, form, builder.card)
    triangular_a = p.structure is Structure.OPERAND
    config = {
        "kThreads": _THREADS,
        "kBlocksPerSM": form.blocks_per_sm,
        "kRun": run,
        "kColumns": form.columns,
        "kTriangularA": triangular_a,
        "kTriangularB": p.triangular_b,
    }
    details = f" by {run}x{form.columns}" + ", triangular a" * triangular_a
    code, arguments = (
        product_program("outer", p, _Arguments, details, config),
        _Arguments(ProductArguments.of(p), *tile),
    )
    builder.launch(
        Launch(code, blocks, _THREADS, arguments, product_values(p), shared_bytes, dependent_launch=True)
    )


def _features(p: Product, form: Form, traffic: Traffic, card: Card) -> Features:
    run, matrices, rows, cols, blocks, _ = _layout(p, form, card)
    items, on_sm = matrices * rows // run * cols // form.columns, ceil_div(blocks, card.sm_count)
    turns, jobs = ceil_div(items, _THREADS), on_sm * ceil_div(items, 128) * 128 / _THREADS
    # Beside the terms, each line of an operand is a load.
    of_a, of_b = (
        matrices * count * (1 + runs_along_k(x)) / items for x, count in ((p.a, rows), (p.b.transposed, cols))
    )
    loads = ceil_div(p.k, run) * (ceil_div(matrices * rows, _THREADS) + 1)
    is_operand = p.structure is Structure.OPERAND
    # Lanes that differ in their terms wait for each other.
    terms = p.k * (work_share(p, 2 * run) if is_operand and cols >= 32 * form.columns else 1 + is_operand / 2)
    terms *= 1 + p.triangular_b / 3
    masked = is_operand or p.structure is Structure.RESULT or p.triangular_b
    # A warp stores to rows that lie a run apart, so short ones fill their sectors badly.
    traffic = traffic._replace(straddling=min(LINE_BYTES * form.columns / (cols * p.d.dtype.itemsize), 8))
    traffic = traffic._replace(transposed=traffic.transposed or is_column_major(p.d))
    serial = loads + turns * (1 + terms / 8) / 4
    neighbors = min(on_sm, form.blocks_per_sm) - 1
    return Features(form.row, traffic, serial, jobs, jobs * terms, of_a, of_b, 1, masked, neighbors)


def _candidates(p: Product, card: Card, to_beat: Callable[[], float]) -> Iterator[Candidate]:
    traffic, lying = stored_whole(p), _along_lines(p)
    for form in _forms(lying):
        yield scored("outer", functools.partial(_plan, form), p, card, _features(lying, form, traffic, card))


_TRAITS = REAL_TYPES | COMPLEX_TYPES | GENERAL_EPILOGUE | {TRIANGULAR_B}
KERNELS = (modeled_kernel("outer", _TRAITS, _candidates, _limit),)
