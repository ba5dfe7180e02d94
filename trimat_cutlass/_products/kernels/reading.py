"""How an engine gets at the operands: where they lie, with their roles exchanged, or from a copy."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..._jit.spec import Card
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.pack import block_count, is_readable, pack, packs_by_columns
from ..cost_model import Features
from ..problem import Product, Structure, Traffic

SECTOR_BYTES = 32  # the least that a read fetches
# Of a hot operand: the rows of the other that meet each of its matrices, and the megabytes of the call.
_HOT_ROWS, _HOT_RATIO, _HOT_MEGABYTES = 8192, 32, 24
_HOT_LINES = 8


class Reading(NamedTuple):
    """The default is that of an engine which reads aligned lines in either direction."""

    turned: bool = False  # whether it computes d.mT = b.mT @ a.mT
    k_major: tuple[bool, bool] = (False, False)  # whether the lines of a and of b must run along k
    by_words: bool = False  # whether lines that are aligned to 4 bytes will do
    by_tma: bool = False  # which a hot operand slows


def tf32_reading(p: Product) -> Reading:
    """TF32 wgmma needs a K-major b. It takes `a` in any layout, through registers."""
    a, b = p.a, p.b.transposed
    can_turn = p.structure is Structure.DENSE or (
        p.structure is Structure.OPERAND and not (p.triangular_b or p.sums)
    )
    copies_less = a.vector_rows or not a.has_vector_lines or p.stored_bytes(a) < p.stored_bytes(b)
    if can_turn and copies_less and b.has_vector_lines and not b.vector_rows:
        return Reading(turned=True, k_major=(True, False), by_tma=True)
    return Reading(k_major=(p.structure is Structure.SYMMETRIC or not a.has_vector_lines, True), by_tma=True)


def copy_features(p: Product, card: Card, reading: Reading) -> tuple[Features, ...]:
    """Of the launch that copies the operands, if there is one."""
    if not (sources := _copied(p, reading).values()):
        return ()
    size = sum(p.stored_bytes(x) for x, _ in sources)
    copied = [x.transposed if packs_by_columns(x, k_major) else x for x, k_major in sources]
    blocks = sum(block_count(x, p.count(x)) for x in copied) / card.sm_count
    turns = any(reading.k_major) and not all(x.row_major for x in copied)
    row = "pack rows" if all(x.col_stride == 1 for x in copied) else "pack"
    return (Features(row, Traffic.of(size, size)._replace(transposed=turns), 0, blocks, 0),)


def with_readable_operands(p: Product, builder: Builder, reading: Reading) -> Product:
    """Not yet turned."""
    if not (copied := _copied(p, reading)):
        return p
    operands, bands = _operands(p), (p.band if p.structure is Structure.OPERAND else None, p.b_band)
    sources, k_major = zip(*copied.values(), strict=True)
    spread = [reading.by_tma and _is_hot(p, x) for x in sources]
    copies = pack(
        builder, sources, p.batch, row_major=k_major, bands=[bands[i] for i in copied], spread=spread
    )
    for index, copy in zip(copied, copies, strict=True):
        operands[index] = copy
    return replace(p, a=operands[0], b=operands[-1].transposed)


def _copied(p: Product, reading: Reading) -> dict[int, tuple[Matrix, bool]]:
    """The operands that need a copy, by their place, and whether its lines must run along k."""
    return {
        index: (x, k_major)
        for index, (x, k_major) in enumerate(zip(_operands(p), reading.k_major, strict=False))
        if not (is_readable(x, k_major) or (reading.by_words and word_bytes(x) + word_bytes(x.transposed)))
        or (reading.by_tma and _is_hot(p, x))
    }


def _is_hot(p: Product, operand: Matrix) -> bool:
    """Whether it is small, all SMs read it again and again, and its lines are crowded or cut sectors.

    TMA asks L2 for each line of a box, and the requests for one cache line wait for each other. That can take
    longer than all of the large operand, unless the call is short or 3xTF32 bounds it.
    """
    others, pitch = p.m + p.n - operand.rows, _pitch_bytes(operand)
    if others < _HOT_RATIO * operand.rows or not p.spare_bytes or p.triangular_result or p.sums:
        return False
    is_crowded = pitch % SECTOR_BYTES > 0 or (pitch < LINE_BYTES and p.dtype.itemsize == 2)
    is_shared = (
        others * p.batch_count >= _HOT_ROWS * p.count(operand)
        and min(operand.rows, operand.cols) >= _HOT_LINES
    )
    is_long = p.traffic.read + p.traffic.written >= _HOT_MEGABYTES
    return is_crowded and is_shared and is_long and p.precision != "float32"


def _pitch_bytes(operand: Matrix) -> int:
    return max(operand.row_stride, operand.col_stride) * operand.dtype.itemsize


def word_bytes(x: Matrix) -> int:
    """The widest copies that its rows allow: of 16, 8 or 4 bytes, or else 0."""
    size = x.dtype.itemsize
    width = math.gcd(VECTOR_BYTES if x.aligned else size, size * math.gcd(x.row_stride, *x.batch_strides))
    return width if x.row_major and width >= 4 else 0


def _operands(p: Product) -> list[Matrix]:
    return [p.a] if p.structure is Structure.SYMMETRIC else [p.a, p.b.transposed]


def load_width(p: Product) -> int:
    """The elements of the widest load along k that both operands allow, with no rest."""
    size = p.dtype.itemsize
    return math.gcd(max(min(word_bytes(p.a), word_bytes(p.b.transposed)) // size, 1), p.k)


def runs_along_k(operand: Matrix) -> bool:
    """For `a`, or `b` transposed."""
    return operand.rows == 1 or operand.col_stride <= operand.row_stride


def straddling(p: Product, by_tma: bool = False) -> tuple[float, float]:
    """The share of a step's lines that lie in two cache lines, in a and in b. A packed copy has none."""

    def share(operand: Matrix) -> float:
        pitch = _pitch_bytes(operand)
        is_whole = pitch <= 2 * LINE_BYTES or pitch % LINE_BYTES == 0 or not operand.has_vector_lines
        is_spread = by_tma and _is_hot(p, operand)
        return 0 if is_whole or is_spread else 1 - math.gcd(pitch, LINE_BYTES) / LINE_BYTES

    return share(p.a), share(p.b.transposed)


def scattering(p: Product) -> tuple[float, float]:
    """For kernels that load single elements: how scattered their loads of a and of b are."""

    def of(operand: Matrix) -> float:
        if not operand.has_contiguous_lines:
            return 16  # each element comes with a sector of its own
        return runs_along_k(operand)

    return of(p.a), of(p.b.transposed)


def sector_waste(p: Product) -> float:
    """The bytes that loads fetch for each that they use. Between gaps, an element comes with a sector."""
    return 1 if p.a.has_contiguous_lines and p.b.has_contiguous_lines else SECTOR_BYTES / p.dtype.itemsize
