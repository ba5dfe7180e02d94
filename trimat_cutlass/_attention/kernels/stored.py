"""What the plans that store their scores share: blocks of queries, their buffers and their products."""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Value
from ..._plan.builder import Builder
from ..._plan.kernel import Strides, ceil_div
from ..._plan.matrix import Matrix
from ..._plan.structs import cuda_struct
from ..._products.dispatch import PRODUCTS
from ..._products.problem import Product, Structure
from ..problem import Attention

_BLOCK_BYTES = 2**28  # unless that leaves it fewer than _ROWS
_ROWS = 128
_ROWS_OF_A_WINDOW = 8 * _ROWS  # with fewer, launches would cost more than the hidden keys
_VECTOR = 8  # elements, so that buffers of all types have one pitch
_SHORT_ROW = 32
_WIDEST_DECOMPOSED_HEAD = 128  # up to here the fused kernels are more precise than TF32, and so is this
_FEWEST_THREADS, MOST_THREADS = 128, 512  # of a block of threads that weighs rows
_SHORT_RUN, _RUN = 2, 8
_LONG_ROW = 1024
_BUSY_THREADS = 1024  # of an SM
BlockArguments = cuda_struct("attention/stored_row.cuh", "StoredBlock")


class Block(NamedTuple):
    top: int
    rows: int
    first_key: int
    keys: int

    def of_queries(self, x: Matrix) -> Matrix:
        return x.block(self.top, 0, self.rows, x.cols)

    def of_keys(self, x: Matrix) -> Matrix:
        return x.block(self.first_key, 0, self.keys, x.cols)

    def diagonal(self, p: Attention) -> int:
        return min(self.top + p.diagonal - self.first_key, self.keys - 1)

    def arguments(self, scores: Matrix) -> ctypes.Structure:
        return BlockArguments(Strides.of(scores), self.top, self.rows, self.first_key)


def first_key(p: Attention, query: int) -> int:
    """Of its window."""
    return 0 if p.window is None else max(0, query * (not p.one_position) + p.diagonal + 1 - p.window)


def blocks(p: Attention, score_bytes: int) -> Iterator[Block]:
    """They cover the entries on or below the diagonal that lie in the window."""
    step = max(1, _BLOCK_BYTES // (_ROWS * p.batch_count * max(p.seen_keys, 1) * score_bytes)) * _ROWS
    if p.window is not None:
        step = min(step, max(p.window // _ROWS * _ROWS, _ROWS_OF_A_WINDOW))
    for top in range(max(0, -p.diagonal), p.queries, step):
        rows = min(step, p.queries - top)
        first = max(first_key(p, top) // _ROWS * _ROWS, first_key(p, 0))
        if first < (end := min(p.keys, top + rows + p.diagonal)):
            yield Block(top, rows, first, end - first)


class Grid(NamedTuple):
    """For attention/stored_row.cuh."""

    run: int  # elements of a row that a thread holds
    row_threads: int
    blocks: int
    threads: int  # of each


def grid(rows: int, longest: int, card: Card) -> Grid:
    load = rows * longest / (_BUSY_THREADS * card.sm_count)  # elements for each thread that the card holds
    # A call that cannot fill the card is over soonest with the shortest code.
    run = _SHORT_RUN if load <= _SHORT_RUN and longest <= _SHORT_RUN * MOST_THREADS else _RUN
    runs = ceil_div(longest, 2 * run if load >= 2 * run and longest > _LONG_ROW else run)
    row_threads = min(1 << (runs - 1).bit_length(), MOST_THREADS)
    threads = max(row_threads, _FEWEST_THREADS)
    return Grid(run, row_threads, ceil_div(rows * row_threads, threads), threads)


def pitch(cols: int) -> int:
    """Rows that are long enough for an engine are aligned for it. Shorter ones move fastest without gaps."""
    return ceil_div(cols, _VECTOR) * _VECTOR if cols > _SHORT_ROW else cols


def buffer(builder: Builder, dtype: torch.dtype, batch: tuple[int, ...], rows: int, cols: int) -> Matrix:
    # As a block, it has strides of 0 along sizes of 1.
    return builder.matrix("block", dtype, batch, rows, cols, pitch(cols)).block(0, 0, rows, cols)


def multiply(
    p: Attention,
    builder: Builder,
    structure: Structure,
    factors: tuple[Matrix, Matrix],
    d: Matrix,
    diagonal: int,
    alpha: Value = 1.0,
    per_key: bool = False,
    adds: bool = False,
) -> None:
    """`diagonal` is that of the scores. A result `per_key` takes them transposed, and sums its group."""
    a, b = factors
    keys = d.cols if structure is Structure.RESULT else a.cols
    sums = per_key and p.batch[-1] > 1
    # TF32 has the digits of float16, and the range of float32.
    stands_for_float16 = p.dtype == torch.float16 and a.dtype == torch.float32
    if diagonal >= keys - 1:
        structure, diagonal = Structure.DENSE, 0
    if per_key:
        a, diagonal = a.transposed, -diagonal
    product = Product(
        structure,
        a,
        b,
        d if adds else None,
        d,
        p.batch,
        upper=per_key and structure is Structure.OPERAND,
        diagonal=diagonal,
        tf32=stands_for_float16 or (p.tf32 and max(p.head_size, p.value_size) > _WIDEST_DECOMPOSED_HEAD),
        sums=sums,
        scalars=(alpha, 0.0, float(adds), 0.0, 0.0),
    )
    if d.cols:
        PRODUCTS.add(product.oriented, builder)
