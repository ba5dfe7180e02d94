"""How an engine gets at the operands: where they lie, with their roles exchanged, or from a copy."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.matrix import Matrix
from ..._plan.pack import TILE, is_readable, pack
from ..problem import Product, Structure


class Reading(NamedTuple):
    """The default is that of an engine which reads aligned lines in either direction."""

    turned: bool = False  # whether it computes d.mT = b.mT @ a.mT
    k_major: tuple[bool, bool] = (False, False)  # whether the lines of a and of b must run along k


class Copies(NamedTuple):
    size: int = 0  # in bytes
    tiles: int = 0


def tf32_reading(p: Product) -> Reading:
    """TF32 wgmma needs a K-major b. It takes `a` in any layout, through registers."""
    a, b = p.a, p.b.transposed
    can_turn = p.structure is Structure.DENSE or (
        p.structure is Structure.OPERAND and not (p.triangular_b or p.sums)
    )
    copies_less = a.vector_rows or not a.has_vector_lines or stored_bytes(p, a) < stored_bytes(p, b)
    if can_turn and copies_less and b.has_vector_lines and not b.vector_rows:
        return Reading(turned=True, k_major=(True, False))
    return Reading(k_major=(p.structure is Structure.SYMMETRIC or not a.has_vector_lines, True))


def stored_bytes(p: Product, operand: Matrix) -> int:
    is_triangle = p.structure is Structure.OPERAND if operand is p.a else p.triangular_b
    return _count(p, operand) * operand.rows * operand.cols * p.dtype.itemsize // (1 + is_triangle)


def copies(p: Product, reading: Reading) -> Copies:
    size = tiles = 0
    for x, k_major in zip(_operands(p), reading.k_major, strict=False):
        if not is_readable(x, k_major):
            size += stored_bytes(p, x)
            tiles += _count(p, x) * ceil_div(x.rows, TILE) * ceil_div(x.cols, TILE)
    return Copies(size, tiles)


def with_readable_operands(p: Product, builder: Builder, reading: Reading) -> Product:
    """Not yet turned."""
    operands = _operands(p)
    bands = (p.band if p.structure is Structure.OPERAND else None, p.b_band)
    readable = pack(builder, operands, p.batch, row_major=reading.k_major, bands=bands)
    return p if readable == operands else replace(p, a=readable[0], b=readable[-1].transposed)


def _operands(p: Product) -> list[Matrix]:
    return [p.a] if p.structure is Structure.SYMMETRIC else [p.a, p.b.transposed]


def _count(p: Product, operand: Matrix) -> int:
    if p.batch_count * p.summed == 1:
        return 1
    return math.prod(operand.own_sizes(p.batch))
