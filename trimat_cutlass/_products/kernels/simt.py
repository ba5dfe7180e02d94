"""`simt`: float32 products on CUDA cores. See products/simt.cu."""

import ctypes
import functools
from collections.abc import Callable, Iterator

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import Candidate, ceil_div, dtype_traits
from ..._plan.matrix import Matrix
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import TRIANGULAR_B, Product, Structure
from . import split_k
from .arguments import product_program, product_values
from .engine import size_refusal
from .modeled import modeled_kernel, scored
from .reading import scattering
from .split_k import SplitArguments
from .tiling import tile_count, work_share
from .traits import GENERAL_EPILOGUE

_BLOCKS_PER_SM = {128: 2, 64: 4}  # by the tile's side, as far as registers go
# A fourth stage would leave the two blocks of an H100 too little L1 cache for their copies.
_STAGES, _BLOCK_K = 3, 8
_SPLIT = 64  # a split is a multiple of it
_MOST_GROUP_ROWS = 8
_Operand = cuda_struct("products/simt.cu", "simt::Operand")
_Arguments = cuda_struct("products/simt.cu", "simt::Arguments", SplitArguments, _Operand)


def _operand(x: Matrix, band: tuple[int, int], unit: bool = False) -> ctypes.Structure:
    return _Operand(
        x.row_stride, x.col_stride, x.rows, band, unit, x.rows == 1 or x.col_stride < x.row_stride
    )


def _shared_bytes(side: int) -> int:
    return (2 * _STAGES * _BLOCK_K + side) * (side + 4) * 4


def _read_band(p: Product) -> tuple[int, int]:
    """The entries of `a` that are read."""
    if p.structure is not Structure.OPERAND:
        return -p.m, p.k
    low, high = p.band
    return (low + p.unit, high) if p.upper else (low, high - p.unit)


def _run_length(length: int) -> int:
    """Two levels err least with runs near the root of the length. Short runs cost time."""
    return max(32, 1 << (length.bit_length() + 1) // 2)


def _launch(side: int, p: Product, split: SplitArguments) -> Launch:
    config = {"kTile": side, "kSharedBytes": _shared_bytes(side), "kBlocksPerSM": _BLOCKS_PER_SM[side]}
    across = ceil_div(p.n, side)
    arguments = _Arguments(
        split,
        _operand(p.a, _read_band(p), p.unit),
        _operand(p.b.transposed, p.b_band),
        # Rows of a triangle differ in length, so a group is no taller than a wide b needs.
        group_rows=min(ceil_div(across, 32), _MOST_GROUP_ROWS),
        run_length=_run_length(split.split_length),
    )
    return Launch(
        product_program("simt", p, _Arguments, f", {side}x{side}", config),
        p.batch_count * ceil_div(p.m, side) * across,
        2 * side,
        arguments,
        product_values(p),
        _shared_bytes(side),
        dependent_launch=True,
    )


def _plan(side: int, splits: int, length: int, p: Product, builder: Builder) -> None:
    split_k.launch(p, builder, splits, length, functools.partial(_launch, side))


def _candidates(
    only: int | None, p: Product, card: Card, to_beat: Callable[[], float]
) -> Iterator[Candidate]:
    for side in [only] if only else _BLOCKS_PER_SM:
        name, tiles = f"simt_{side}x{side}", max(tile_count(p, side, side), 1)
        resident = min(card.shared_bytes // _shared_bytes(side), _BLOCKS_PER_SM[side])
        wanted = resident * card.sm_count // tiles if split_k.reach(p) >= 4 * _SPLIT else 1
        splits, length = split_k.cut(p, wanted, _SPLIT)
        jobs, steps = ceil_div(tiles * splits, card.sm_count), ceil_div(length, _BLOCK_K)
        share = 1 if p.triangular_result else work_share(p, side)
        main = Features(
            name,
            p.traffic,
            steps,
            jobs,
            jobs * steps * share,
            *scattering(p),
            neighbors=min(jobs, resident) - 1,
        )
        plan = functools.partial(_plan, side, splits, length)
        yield scored(name, plan, p, card, main, *split_k.features(p, card, splits))


KERNELS = tuple(
    modeled_kernel(
        f"simt_{side}x{side}" if side else "simt",
        dtype_traits(torch.float32) | GENERAL_EPILOGUE | {TRIANGULAR_B},
        functools.partial(_candidates, side),
        lambda p, card: size_refusal(p),
    )
    for side in (None, *_BLOCKS_PER_SM)
)
