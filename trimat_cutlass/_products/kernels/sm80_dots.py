"""`sm80_dots`: small or thin results of long sums on tensor cores, by products/sm80_dots.cu."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, Candidate, ceil_div
from ..._plan.matrix import Matrix
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import Product, Structure
from . import split_k
from .arguments import product_program, product_values
from .engine import size_refusal
from .modeled import modeled_kernel, scored
from .reading import sector_waste, word_bytes
from .split_k import SplitArguments
from .tiling import work_share
from .traits import COMPLEX_TYPES, DENSE_OPERANDS, REAL_TYPES
from .vector import upright

_MAX_WIDTH, _MAX_AREA = 32, 512 * 512  # of a thin result, and of any other
_LONGEST_RUN = 256  # turns that a warp adds up one after the other
_LONG_TURNS = 3  # which take longer than a second launch
_SPLITS_PER_TURN = 128  # that are added up in the time of one
_MAX_PARTIAL_SUMS = 2**24
_Arguments = cuda_struct("products/sm80_dots.cu", "sm80::DotsArguments", SplitArguments)


class Tile(NamedTuple):
    """Of a warp."""

    rows: int
    cols: int
    warps: int  # of a block
    blocks_per_sm: int
    registers: int  # for the loads in flight


_REAL_TILES = Tile(16, 8, 8, 2, 56), Tile(16, 16, 8, 2, 64), Tile(32, 32, 4, 3, 48)
_COMPLEX_TILES = Tile(16, 8, 8, 2, 56), Tile(16, 16, 4, 3, 64), Tile(32, 16, 4, 3, 48)


class Loads(NamedTuple):
    along_k: tuple[bool, bool]  # whether the lines of a and of b are contiguous
    run: int  # neighbours along k that a lane takes
    terms: int  # of a lane, in each turn
    is_square: bool  # whether the one tile's b is its a


def _loads(p: Product, tile: Tile) -> Loads:
    size = p.dtype.itemsize
    along_k = p.a.col_stride == 1, p.b.row_stride == 1
    widths = [word_bytes(x) for x, flag in zip((p.a, p.b.transposed), along_k, strict=True) if flag]
    # The other operand's lanes would lie further apart with longer runs.
    run = math.gcd(max(min([*widths, (0, 8, 16)[len(widths)]]) // size, 1), p.k)
    is_square = p.structure is Structure.SYMMETRIC and p.m <= tile.cols <= 16
    lines = tile.rows // 8, 0 if is_square and not p.dtype.is_complex else tile.cols // 8
    # A 16-bit element that is loaded alone takes a whole register, and a strided one also its address.
    words = sum(
        count * (size / 4 if flag and run * size >= 4 else max(size / 4, 1) + (not flag) / 2)
        for count, flag in zip(lines, along_k, strict=True)
    )
    registers = tile.registers * (0.75 if p.dtype == torch.complex64 else 1)  # its TF32 pieces take the rest
    terms = max(1 << int(math.log2(registers / words)), run, 8 // p.dtype.to_real().itemsize)
    return Loads(along_k, run, min(terms, 32, 128 // size), is_square)


def _tiles(p: Product, tile: Tile) -> int:
    return p.batch_count * ceil_div(p.m, tile.rows) * ceil_div(p.n, tile.cols)


def _limit(p: Product, card: Card) -> str | None:
    if min(p.m, p.n) > _MAX_WIDTH and p.m * p.n > _MAX_AREA:
        return f"it is for results of at most {_MAX_WIDTH} rows or columns, or {_MAX_AREA} elements"
    if p.k // (_LONGEST_RUN * 16) * p.batch_count * p.m * p.n > _MAX_PARTIAL_SUMS:
        return "its partial sums would take too much memory"
    return size_refusal(p)


def _ways(p: Product, tile: Tile, turn: int, card: Card) -> Iterator[tuple[int, int, int]]:
    """The warps that share a tile, and the count and the length of the splits of k."""
    tiles, turns = _tiles(p, tile), max(ceil_div(p.k, turn), 1)
    resident = tile.warps * tile.blocks_per_sm * card.sm_count
    # Several waves even out the last, and each warp should have a few turns to repay its set-up.
    wanted = max(resident / tiles, min(4 * resident / tiles, turns / 4), turns / _LONGEST_RUN, 1)
    sharers = min(1 << math.ceil(math.log2(min(wanted, turns))), tile.warps)
    own = ceil_div(turns, sharers)
    least, most = ceil_div(own, _LONGEST_RUN), min(own, math.isqrt(own * _SPLITS_PER_TURN))
    counts = {least}
    if own >= _LONG_TURNS:
        counts |= {max(least, min(waves * resident // (tiles * sharers), most)) for waves in (1, 4)}
    for splits in sorted({split_k.cut(p, count, sharers * turn) for count in counts}):
        yield sharers, *splits


def _plan(tile: Tile, sharers: int, splits: int, length: int, p: Product, builder: Builder) -> None:
    p = upright(p)
    loads = _loads(p, tile)
    config = {
        "k3xTF32": p.dtype.to_real() == torch.float32 and not p.tf32,
        "kRows": tile.rows,
        "kCols": tile.cols,
        "kWarps": tile.warps,
        "kBlocksPerSM": tile.blocks_per_sm,
        "kAAlongK": loads.along_k[0],
        "kBAlongK": loads.along_k[1],
        "kRun": loads.run,
        "kTerms": loads.terms,
        "kIsSquare": loads.is_square,
    }
    layouts = "".join("mk"[flag] for flag in loads.along_k)
    details = f", {tile.rows}x{tile.cols} {layouts} by {loads.run}" + ", square" * loads.is_square

    def launch_of(p: Product, split: SplitArguments) -> Launch:
        return Launch(
            product_program("sm80_dots", p, _Arguments, details, config),
            ceil_div(_tiles(p, tile) * sharers, tile.warps),
            32 * tile.warps,
            _Arguments(split, sharers.bit_length() - 1),
            product_values(p),
            dependent_launch=True,
        )

    split_k.launch(p, builder, splits, length, launch_of)


def _cache_lines(operand: Matrix, height: int, along_k: bool, run: int) -> float:
    """Those that a warp touches for one term of each lane. `operand` is `a`, or `b` transposed."""
    size, rows = operand.dtype.itemsize, min(operand.rows, height)
    of_rows = max(rows * min(operand.row_stride * size / LINE_BYTES, 1), height / 8)
    if along_k:
        return of_rows / run
    return of_rows * min(max(4 * run * operand.col_stride * size / LINE_BYTES, 1), 4)


def _candidates(p: Product, card: Card, to_beat: Callable[[], float]) -> Iterator[Candidate]:
    whole, p, waste = p, upright(p), sector_waste(p)
    for tile in _COMPLEX_TILES if p.dtype.is_complex else _REAL_TILES:
        if tile.cols > 8 >= p.n or tile.rows > 16 >= p.m:
            return
        (a_along_k, b_along_k), run, terms, is_square = _loads(p, tile)
        tiles, share = _tiles(p, tile), work_share(p, tile.rows)
        lines = _cache_lines(p.a, tile.rows, a_along_k, run)
        instructions = tile.rows / 8 / (run if a_along_k else 0.5)
        if not is_square:
            lines += _cache_lines(p.b.transposed, tile.cols, b_along_k, run)
            instructions += tile.cols / 8 / (run if b_along_k else 0.5)
        height, width = min(p.m, tile.rows), min(p.n, tile.cols)
        loaded = tiles * share * (height + width * (not is_square)) * p.k * p.dtype.itemsize * waste / 1e6
        # A warp reads short stretches of a column-major operand, which memory serves slowly.
        is_choppy = not a_along_k and p.m > tile.rows
        for sharers, splits, length in _ways(p, tile, 4 * terms, card):
            blocks = ceil_div(tiles * sharers * splits, tile.warps * card.sm_count)
            turns = ceil_div(length, 4 * terms * sharers)
            main = Features(
                f"sm80_dots {tile.rows}x{tile.cols}",
                whole.traffic,
                turns,
                blocks,
                blocks * turns * terms * share,
                lines,
                instructions,
                height * width / (32 * sharers),
                neighbors=min(blocks, tile.blocks_per_sm) - 1,
                loaded=loaded,
                reread=whole.traffic.read * whole.traffic.uncached * is_choppy,
            )
            plan = functools.partial(_plan, tile, sharers, splits, length)
            yield scored("sm80_dots", plan, p, card, main, *split_k.features(p, card, splits))


KERNELS = (modeled_kernel("sm80_dots", REAL_TYPES | COMPLEX_TYPES | DENSE_OPERANDS, _candidates, _limit),)
