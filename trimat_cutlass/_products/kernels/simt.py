"""`simt`: float32 products on ordinary cores. See products/simt.cu."""

import ctypes
import functools

import torch

from ..._jit.spec import Card, Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import Kernel, ceil_div, config_struct, dtype_features
from ..._plan.matrix import Matrix
from ..problem import TRIANGULAR_B, Product, Structure
from .arguments import product_values
from .engine import size_refusal
from .features import GENERAL_EPILOGUE
from .parts import PARTED_CHECKS, PartedArguments, launch_in_parts, reach
from .tiling import tile_count

_LARGE, _SMALL = 128, 64
_BLOCKS_PER_SM = {_LARGE: 2, _SMALL: 4}  # as far as registers go
# A fourth stage would leave the two blocks of an H100 too little L1 cache for their copies.
_STAGES, _BLOCK_K = 3, 8
_PART = 64  # of k
_MOST_GROUP_ROWS = 8


class _Operand(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("row_stride", "k_stride")),
        ("rows", ctypes.c_int32),
        ("band", ctypes.c_int32 * 2),
        *((name, ctypes.c_int32) for name in ("unit", "k_fastest")),
    )

    @classmethod
    def of(cls, x: Matrix, band: tuple[int, int], unit: bool = False) -> "_Operand":
        k_fastest = x.rows == 1 or x.col_stride < x.row_stride
        return cls(x.row_stride, x.col_stride, x.rows, band, unit, k_fastest)


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("parted", PartedArguments),
        *((name, _Operand) for name in "ab"),
        *((name, ctypes.c_int32) for name in ("group_rows", "run_length")),
    )


_CHECKS = (
    PARTED_CHECKS
    + layout_checks(_Operand, "trimat::simt::Operand")
    + layout_checks(_Arguments, "trimat::simt::Arguments")
)


def _shared_bytes(side: int) -> int:
    return (2 * _STAGES * _BLOCK_K + side) * (side + 4) * 4


def _workers(side: int, card: Card) -> int:
    fitting = card.shared_bytes // _shared_bytes(side)
    return card.sm_count * min(fitting, _BLOCKS_PER_SM[side])


def _best_side(p: Product, card: Card) -> int:
    """Large tiles pay once they fill the card twice, and waste little along the diagonal and the edges."""
    large, small = (tile_count(p, side, side) for side in (_LARGE, _SMALL))
    wastes = 4 * large > 1.2 * small or (p.structure is Structure.OPERAND and p.k < 4 * _LARGE)
    return _SMALL if wastes or large < 2 * _workers(_LARGE, card) else _LARGE


def _read_band(p: Product) -> tuple[int, int]:
    """The entries of `a` that are read."""
    if p.structure is not Structure.OPERAND:
        return -p.m, p.k
    low, high = p.band
    return (low + p.unit, high) if p.upper else (low, high - p.unit)


def _run_length(length: int) -> int:
    """Two levels err least with runs near the root of the length. Short runs cost time."""
    return max(32, 1 << (length.bit_length() + 1) // 2)


def _launch(side: int, card: Card, p: Product, parted: PartedArguments) -> Launch:
    config = config_struct(
        In=p.dtype,
        Out=p.d.dtype,
        kTile=side,
        kSharedBytes=_shared_bytes(side),
        kBlocksPerSM=_BLOCKS_PER_SM[side],
    )
    across = ceil_div(p.n, side)
    arguments = _Arguments(
        parted,
        _Operand.of(p.a, _read_band(p), p.unit),
        _Operand.of(p.b.transposed, p.b_band),
        # Rows of a triangle differ in length, so a group is no taller than a wide b needs.
        group_rows=min(ceil_div(across, 32), _MOST_GROUP_ROWS),
        run_length=_run_length(parted.part_length),
    )
    return Launch(
        Program("trimat_simt", f"{side}x{side} float32", config + '#include "products/simt.cu"\n' + _CHECKS),
        p.batch_count * ceil_div(p.m, side) * across,
        2 * side,
        arguments,
        product_values(p),
        _shared_bytes(side),
        dependent_launch=True,
    )


def _plan(side: int | None, p: Product, builder: Builder) -> None:
    card = builder.card
    side = side or _best_side(p, card)
    parts = _workers(side, card) // max(tile_count(p, side, side), 1) if reach(p) >= 4 * _PART else 1
    launch_in_parts(p, builder, parts, _PART, functools.partial(_launch, side, card))


KERNELS = tuple(
    Kernel[Product](
        f"simt_{side}x{side}" if side else "simt",
        dtype_features(torch.float32) | GENERAL_EPILOGUE | {TRIANGULAR_B},
        functools.partial(_plan, side),
        lambda p, card: size_refusal(p),
    )
    for side in (None, _LARGE, _SMALL)
)
