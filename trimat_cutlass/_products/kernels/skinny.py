"""`sm80_skinny`: a tall and skinny matrix times a small one, which stays in shared memory."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, RESERVED_SHARED_BYTES, Candidate, Kernel, ceil_div, dtype_traits
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import Product, Structure, structure_traits
from .arguments import ProductArguments, product_program, product_values
from .engine import size_refusal
from .modeled import scored
from .reading import SECTOR_BYTES, word_bytes

NAME = "sm80_skinny"
_SLAB, _STRIP, _MOST_STRIPS, _STEP_BYTES = 32, 16, 4, 32  # of a warp
_SHARING_BYTES = 99 * 1024  # with more, a block has its SM to itself, and nothing fills its waits
_PADDING = 1.875  # the most that a slab takes, over its elements
_LEAST_ROWS, _LEAST_IN_ALL = 128, 2048  # of each tall matrix, and of the batch
_LEAST_MICROSECONDS = 3
_STEPS_PER_WAIT = 8
_MOST_SLABS = 32
_WARPS_PER_SM = 16

_Staging = cuda_struct("products/sm80_skinny.cu", "sm80::Staging")
_Arguments = cuda_struct("products/sm80_skinny.cu", "sm80::SkinnyArguments", ProductArguments, _Staging)


def _is_turned(p: Product) -> bool:
    return p.structure is Structure.OPERAND or p.n > p.m


def _is_by_columns(x: Matrix) -> bool:
    return x.transposed.row_major and x.col_stride != 1


def _is_like_the_result(p: Product) -> bool:
    assert p.c
    return p.c.dtype == p.d.dtype and (p.c.transposed if _is_by_columns(p.d) else p.c).row_major


def _passes(n: int) -> tuple[int, int]:
    """Over a slab, and the strips of each."""
    passes = ceil_div(n, _STRIP * _MOST_STRIPS)
    return passes, ceil_div(n, _STRIP * passes)


def _padded_factor(k: int, n: int, dtype: torch.dtype) -> tuple[int, int]:
    return k + -k % (_STEP_BYTES // dtype.itemsize), math.prod(_passes(n)) * _STRIP


def _long_operand(p: Product) -> Matrix:
    return p.b if _is_turned(p) else p.a


def _least_bytes(p: Product) -> float:
    """Of shared memory: the factor and one slab."""
    k, n = _padded_factor(p.k, p.m if _is_turned(p) else p.n, p.dtype)
    row_bytes = k * p.dtype.itemsize + n * p.d.dtype.itemsize * (1 + bool(p.c))
    return k * n * p.dtype.itemsize + _PADDING * _SLAB * row_bytes + RESERVED_SHARED_BYTES


def _limit(p: Product, card: Card) -> str | None:
    if not p.k or _least_bytes(p) > card.shared_bytes:
        return (
            f"it is for a small factor, which fits in shared memory with {_SLAB} rows of the other matrices"
        )
    if not all(y.has_contiguous_lines for y in (_long_operand(p), p.d)):
        return "it needs contiguous rows or columns"
    if p.c and not _is_like_the_result(p.transposed if _is_turned(p) else p):
        return "c must have the dtype and the orientation of the result"
    return size_refusal(p)


class _Chunk(NamedTuple):
    """Some rows of `a` or of the result, in shared memory."""

    by_columns: bool
    joined: bool
    lines: int
    length: int  # in bytes, as are the next two
    pitch: int
    size: int

    @classmethod
    def of(cls, x: Matrix, rows: int, padded_cols: int, by_columns: bool) -> "_Chunk":
        itemsize = x.dtype.itemsize
        lines = x.transposed if by_columns else x
        length, pitch = (rows if by_columns else x.cols) * itemsize, lines.row_stride * itemsize
        # Lines that lie about an odd number of vectors apart have few bank conflicts.
        joined = not by_columns and pitch == length and pitch % (2 * VECTOR_BYTES) > 0
        if not joined:
            least = length + (0 if lines.vector_rows else 2 * VECTOR_BYTES)
            pitch = least + (pitch - least) % VECTOR_BYTES
            pitch += VECTOR_BYTES * ((pitch + VECTOR_BYTES // 2) // VECTOR_BYTES % 2 == 0)
        size = (padded_cols if by_columns else rows) * pitch + VECTOR_BYTES + _STEP_BYTES
        shape = (1, length * rows) if joined else (x.cols if by_columns else rows, length)
        return cls(by_columns, joined, *shape, pitch, size + -size % VECTOR_BYTES)

    def staging(self, offset: int, threads: int, aligned: bool) -> Any:
        most = threads >> (min(self.lines, 8) - 1).bit_length()
        lanes = min(ceil_div(self.length, VECTOR_BYTES), most)
        return _Staging(offset, self.pitch, self.joined, (lanes - 1).bit_length(), aligned)


class _Layout(NamedTuple):
    """Of a product whose `a` is the tall one."""

    warps: int
    blocks_per_sm: int
    slabs: int  # of a chunk
    steps: int
    passes: int  # over a slab, of `strips` each
    strips: int
    groups: int  # of matrices with the same b
    group_blocks: int
    group_chunks: int
    b_bytes: int
    a: _Chunk
    d: _Chunk
    c: _Chunk | None = None

    @classmethod
    def of(cls, p: Product, card: Card) -> "_Layout":
        (padded_k, padded_n), (passes, strips) = _padded_factor(p.k, p.n, p.dtype), _passes(p.n)
        steps, b_bytes = padded_k * p.dtype.itemsize // _STEP_BYTES, padded_k * padded_n * p.dtype.itemsize

        def chunks(slabs: int) -> list[_Chunk]:
            a = _Chunk.of(p.a, slabs * _SLAB, padded_k, _is_by_columns(p.a))
            return [a, *(_Chunk.of(x, slabs * _SLAB, padded_n, _is_by_columns(p.d)) for x in (p.d, p.c) if x)]

        one, two = (b_bytes + sum(x.size for x in chunks(slabs)) + RESERVED_SHARED_BYTES for slabs in (1, 2))

        def fitting(blocks: int) -> int:
            return min((card.shared_bytes // blocks - one) // (two - one) + 1, _MOST_SLABS)

        warps = 4 if fitting(_WARPS_PER_SM // 4) * passes >= 4 else 8
        blocks = _WARPS_PER_SM // warps
        while blocks > 1 and fitting(blocks) < 2:
            blocks -= 1
        most, even = max(fitting(blocks), 1), warps // math.gcd(warps, passes)
        most -= most % even * (most > even)  # so that no warp is left idle
        groups = 1 if p.count(p.b) == 1 else p.batch_count
        matrices, slots = p.batch_count // groups, max(blocks * card.sm_count // groups, 1)
        all_slabs = ceil_div(p.m, _SLAB)
        waves = ceil_div(matrices * ceil_div(all_slabs, most), slots)
        slabs = ceil_div(all_slabs, waves * slots // matrices)
        count = matrices * ceil_div(all_slabs, slabs)
        work = slabs, steps, passes, strips
        return cls(warps, blocks, *work, groups, min(slots, count), count, b_bytes, *chunks(slabs))


def _aligned(p: Product, x: _Layout) -> tuple[bool, bool]:
    """See Staging::aligned."""
    of_a = (p.a.transposed if x.a.by_columns else p.a).vector_rows
    return of_a, p.d.transposed.vector_rows if x.d.by_columns else word_bytes(p.d) > 0


def _plan(p: Product, builder: Builder) -> None:
    p = p.transposed if _is_turned(p) else p
    x = _Layout.of(p, builder.card)
    threads, rows, (of_a, of_d) = 32 * x.warps, x.slabs * _SLAB, _aligned(p, x)
    c_start = x.b_bytes + x.a.size + x.d.size
    arguments = _Arguments(
        ProductArguments.of(p),
        p.a.pointer(p.batch).size,
        p.c.pointer(p.batch).size if p.c else 0,
        x.a.staging(x.b_bytes, threads, of_a),
        x.c.staging(c_start, threads, False) if x.c else _Staging(),
        x.d.staging(x.b_bytes + x.a.size, threads, of_d),
        rows,
        ceil_div(p.m, rows),
        x.group_blocks,
        x.group_chunks,
    )
    config = {
        "kTriangularB": p.triangular_b,
        "k3xTF32": p.precision == "float32",
        "kHasC": bool(p.c),
        "kStrips": x.strips,
        "kAByColumns": x.a.by_columns,
        "kDByColumns": x.d.by_columns,
        "kHasMatrixStores": builder.card.capability >= 90,
    }
    details = (
        f", {x.strips * _STRIP} columns, {'rc'[x.a.by_columns]}{'rc'[x.d.by_columns]}"
        + ", with c" * bool(p.c)
    )
    code = product_program(NAME, p, _Arguments, details, config)
    blocks, shared_bytes = x.groups * x.group_blocks, c_start + (x.c.size if x.c else 0)
    builder.launch(
        Launch(code, blocks, threads, arguments, product_values(p), shared_bytes, dependent_launch=True)
    )


def _may_win(p: Product) -> bool:
    """A block alone on its SM gains reliably only on a triangle, where the engines meet unaligned lines."""
    if _least_bytes(p) <= _SHARING_BYTES:
        return True
    is_aligned = _long_operand(p).has_vector_lines and p.d.has_vector_lines
    return p.structure is Structure.OPERAND and p.precision != "float32" and not is_aligned


def _candidates(p: Product, card: Card, to_beat: Callable[[], float]) -> Iterator[Candidate]:
    length = p.n if _is_turned(p) else p.m
    is_long = length >= _LEAST_ROWS and p.batch_count * length >= _LEAST_IN_ALL
    if is_long and to_beat() > _LEAST_MICROSECONDS and _may_win(p):
        yield scored(NAME, _plan, p, card, _features(p.transposed if _is_turned(p) else p, card))


def _features(p: Product, card: Card) -> Features:
    """A job is a strip of a slab. The critical path counts waits for memory: for b, and for each chunk."""
    x = _Layout.of(p, card)
    blocks = ceil_div(x.groups * x.group_blocks, card.sm_count)
    chunks, tasks, of_b = ceil_div(x.group_chunks, x.group_blocks), x.passes * x.slabs, x.passes * x.steps
    steps = min(x.steps / 2 + 1, x.steps) if p.triangular_b and p.precision == "float32" else x.steps
    of_chunk = 1 + ceil_div(tasks, x.warps) * x.strips * steps / _STEPS_PER_WAIT
    jobs, (a_is_aligned, d_is_aligned) = blocks * chunks * tasks * x.strips, _aligned(p, x)
    is_ragged = not (x.d.joined or (p.d.transposed if x.d.by_columns else p.d).vector_rows)
    cut_sectors = is_ragged * 2 * SECTOR_BYTES / x.d.length
    return Features(
        NAME,
        p.traffic._replace(unaligned=is_ragged, straddling=cut_sectors, transposed=not d_is_aligned),
        ceil_div(blocks, x.blocks_per_sm) * (ceil_div(of_b, x.warps) / 2 + chunks * of_chunk),
        jobs,
        jobs * steps + 2 * blocks * of_b * x.strips,
        (not a_is_aligned) / x.strips,
        1 / x.strips,
        masked=p.triangular_b,
        neighbors=min(blocks, x.blocks_per_sm) * x.warps / _WARPS_PER_SM,
    )


_TRAITS = dtype_traits(*HALF_TYPES, torch.float32) | structure_traits(Structure.OPERAND)
_TRAITS |= structure_traits(Structure.DENSE, with_c=True)
KERNELS = (Kernel(NAME, _TRAITS, _plan, _limit, _candidates),)
