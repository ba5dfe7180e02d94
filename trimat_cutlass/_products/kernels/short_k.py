"""`sm90_short_k`: large aligned results of the shortest sums, by custom_kernels/products/sm90_short_k.cu."""

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, LINE_BYTES, ceil_div, dtype_traits
from ..._plan.matrix import VECTOR_BYTES
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..._plan.tma import tensor_map
from ..cost_model import Features
from ..problem import Product, Structure, structure_traits
from . import sm90
from .arguments import EngineArguments, engine_arguments, product_values
from .engine import Operands, operand_maps, size_refusal
from .modeled import single_kernel
from .reading import Reading, copy_features, with_readable_operands
from .schedule import squares_in_order
from .scores import outgrows_cache
from .tiling import tile_count

_SIDE, _PANEL_ROWS = 128, 16
_STAGING_BYTES = 17 * _PANEL_ROWS * LINE_BYTES  # two panels for each consumer warp, and one of `fill`
_STAGE_HEAD_BYTES = 56  # a run and three barriers
_MOST_AHEAD = 8  # tiles; cut sectors that are fetched sooner have left L2 when they are written
_EARLY_TILES = 2  # whose operands are prefetched while the previous kernel ends
_Arguments = cuda_struct("products/sm90_short_k.cu", "sm90::ShortKArguments", EngineArguments)


def _blocks(p: Product) -> int:
    return ceil_div(p.k * p.dtype.itemsize, LINE_BYTES)


def _reading(p: Product) -> Reading:
    return Reading(k_major=(False, p.tf32), by_tma=True)


def _limit(p: Product, card: Card) -> str | None:
    if not p.d.vector_rows or p.n * p.d.dtype.itemsize % VECTOR_BYTES:
        return "TMA stores only rows of whole, aligned vectors"
    if _blocks(p) > (2 if p.precision == "float32" else 4):
        return f"all of k must fit in registers, and {p.k} does not"
    return sm90.limit(p, card) or size_refusal(p)


def _chunk_tiles(p: Product) -> int:
    """Longer runs load `a` less often, but spread the blocks over more matrices than L2 holds."""
    return 8 if p.n >= 2048 else 4


def _plan(p: Product, builder: Builder) -> None:
    card = builder.card
    p = with_readable_operands(p, builder, _reading(p))
    operands, schedule = Operands.of(p), squares_in_order(p, _SIDE)
    engine = engine_arguments(p, schedule)
    stage_bytes = _SIDE * LINE_BYTES * (1 + operands.is_3xtf32) + _STAGE_HEAD_BYTES
    stages = min((card.shared_bytes - _STAGING_BYTES) // stage_bytes, _MOST_AHEAD * _blocks(p))
    shared_bytes, threads = _STAGING_BYTES + stages * stage_bytes, 384 if operands.is_3xtf32 else 288
    unbiased = bool(operands.is_3xtf32 and engine.unbiased)
    compiled = program(
        "sm90_short_k",
        "products/sm90_short_k.cu",
        f"{operands.label(_SIDE, _SIDE)}, {_blocks(p)} blocks of k" + ", unbiased" * unbiased,
        _Arguments,
        **operands.config(),
        kSide=_SIDE,
        kBlocks=_blocks(p),
        kUnbiased=unbiased,
        kStages=stages,
        kThreads=threads,
        kSharedBytes=shared_bytes,
    )
    workers = max(min(schedule.jobs, card.sm_count), 1)
    engine.early_blocks = _EARLY_TILES
    launch = Launch(
        compiled,
        workers,
        threads,
        _Arguments(engine, ceil_div(schedule.jobs, workers), _chunk_tiles(p), outgrows_cache(p)),
        (None, *product_values(p)),
        shared_bytes,
        (*operand_maps(p, _SIDE, _SIDE), tensor_map(p.d, p.batch, _PANEL_ROWS)),
        dependent_launch=True,
    )
    builder.launch(launch)


def _tiles_of_sm(p: Product, card: Card) -> int:
    """Computed or filled."""
    all_tiles = p.batch_count * ceil_div(p.m, _SIDE) * ceil_div(p.n, _SIDE)
    return ceil_div(all_tiles if p.writes_all else tile_count(p, _SIDE, _SIDE), card.sm_count)


def _share_within_result(p: Product) -> float:
    return p.m * p.n / (ceil_div(p.m, _SIDE) * ceil_div(p.n, _SIDE) * _SIDE**2 or 1)


def has_many_whole_tiles(p: Product, card: Card) -> bool:
    return _share_within_result(p) >= 0.8 and _tiles_of_sm(p, card) >= 8


def _features(p: Product, card: Card) -> tuple[Features, ...]:
    rows, cols = ceil_div(p.m, _SIDE), ceil_div(p.n, _SIDE)
    computed = tile_count(p, _SIDE, _SIDE)
    blocks, run = _blocks(p), min(_chunk_tiles(p), max(computed / (p.batch_count * rows), 1))
    main = Features(
        "sm90_short_k",
        p.traffic,
        serial_steps=blocks,
        jobs=_tiles_of_sm(p, card),
        steps=ceil_div(computed, card.sm_count) * blocks,
        scattered_a=1 / run,
        scattered_b=not p.b.transposed.vector_rows,
        results=_share_within_result(p),
        masked=0 if p.writes_all else 2 / (cols + 1),
        loaded=computed * (1 + 1 / run) * _SIDE * p.k * p.dtype.itemsize / 1e6,
    )
    return main, *copy_features(p, card, _reading(p))


_TRAITS = dtype_traits(*HALF_TYPES, torch.float32) | structure_traits(Structure.DENSE, Structure.RESULT)
KERNELS = (single_kernel("sm90_short_k", _TRAITS, _plan, _limit, _features),)
