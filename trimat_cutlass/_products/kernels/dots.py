"""`dots`: small results of longer sums on CUDA cores, by custom_kernels/products/dots.cu."""

import math
from typing import NamedTuple

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, MAX_BLOCKS, ceil_div
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import Product
from . import split_k
from .arguments import product_program, product_values
from .modeled import single_kernel
from .reading import SECTOR_BYTES, load_width, runs_along_k, sector_waste
from .split_k import SplitArguments
from .tiling import work_share
from .traits import COMPLEX_TYPES, DENSE_OPERANDS, REAL_TYPES
from .vector import upright

_THREADS = 128
_SIDE = 4  # of a patch
_MAX_WIDTH = 128
_LONGEST_RUN = 256  # terms that a thread adds up one after the other
_LONG_TURNS = 6  # which take longer than a second launch
_SPLITS_PER_TURN = 128  # that are added up in the time of one
_BUSY_THREADS = 768  # of an SM
_BYTES_IN_FLIGHT = 256  # of a thread
_FEW_LOADS = 1024  # of an SM
_LONG_ROW_LOADS = 768
_LEAST_STRETCH_BYTES = 64  # of a row, that its lanes read together; memory needs a whole cache line
_MAX_PARTIAL_SUMS = 2**26
_Arguments = cuda_struct("products/dots.cu", "DotsArguments", SplitArguments)


class Layout(NamedTuple):
    rows: int  # of a patch
    cols: int
    width: int  # elements of one load
    peels: bool  # see dots.cu
    in_flight: int  # loads from each row and column
    patches: int
    lanes: int  # of a patch
    splits: int

    @property
    def turn(self) -> int:
        """The terms that a patch takes at once."""
        return self.lanes * self.width * self.in_flight


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _in_flight(lines: int, load_bytes: int) -> int:
    return min(8, max(_BYTES_IN_FLIGHT // (lines * max(load_bytes, 4)), 1))


def _splits(p: Product, shape: Layout, busy: int) -> int:
    """As keep a thread's sum short, or make up to `busy` threads of a long one."""
    turns, least = ceil_div(p.k, shape.turn), max(ceil_div(p.k, shape.lanes * _LONGEST_RUN), 1)
    most = min(busy // (shape.patches * shape.lanes), turns, math.isqrt(turns * _SPLITS_PER_TURN))
    return max(least, most) if turns >= _LONG_TURNS else least


def _is_matrix_vector(p: Product) -> bool:
    return p.n == 1 < p.m and p.a.col_stride == 1


def _matrix_vector_layout(p: Product, card: Card) -> Layout:
    """Timed on an H200."""
    size, all_rows, busy = p.dtype.itemsize, p.batch_count * p.m, _BUSY_THREADS * card.sm_count
    vector, width = VECTOR_BYTES // size, load_width(p)
    peels = width * size <= 4 and p.k >= 8 * vector and p.m >= 3 * vector
    width, step = (vector, vector) if peels else (width, 1)
    loads = ceil_div(p.k, width)
    # A call that cannot fill the card is over soonest with one load for each lane.
    lanes = ceil_div(loads, 1 if all_rows * loads < _FEW_LOADS * card.sm_count else 6)
    stretch = LINE_BYTES if width == vector and p.traffic.uncached > 0.5 else _LEAST_STRETCH_BYTES
    lanes = min(_power_of_two(max(lanes, step, min(stretch // (width * size), loads))), 32)
    needs_splits = loads > _LONG_ROW_LOADS and all_rows * lanes < 3 * busy

    # More rows share the loads of b, which cost most where they are of single 16-bit elements.
    rows, always_pays = 1, needs_splits or step == 8
    while rows < (8 if size == 2 else _SIDE) and (always_pays or 2 * all_rows * lanes >= busy * rows):
        if p.m + -p.m % (2 * rows * step) > p.m * (2 if peels else 4 / 3):
            break
        rows *= 2
    most = _in_flight(rows + 1 + peels, width * size)
    in_flight = min(1 << most.bit_length() - 1, _power_of_two(ceil_div(loads, lanes)))
    patches = p.batch_count * ceil_div(p.m, rows * step) * step
    shape = Layout(rows, 1, width, peels, in_flight, patches, lanes, 1)
    return shape._replace(splits=_splits(p, shape, busy * needs_splits))


def layout(p: Product, card: Card) -> Layout:
    if _is_matrix_vector(p):
        return _matrix_vector_layout(p, card)
    rows, cols = (_SIDE if size > 1 else 1 for size in (p.m, p.n))
    width, busy = load_width(p), _BUSY_THREADS * card.sm_count
    in_flight = _in_flight(rows + cols, width * p.dtype.itemsize)
    patches = p.batch_count * ceil_div(p.m, rows) * ceil_div(p.n, cols)
    # More lanes read longer runs, but adding up their sums takes as long as a turn.
    least_terms = width if 2 * patches < busy // 32 else in_flight * width * (1 if patches < busy else 2)
    lanes = min(1 << (max(p.k // least_terms, 1).bit_length() - 1), 32)
    shape = Layout(rows, cols, width, False, in_flight, patches, lanes, 1)
    return shape._replace(splits=_splits(p, shape, busy))


def _limit(p: Product, card: Card) -> str | None:
    if min(p.m, p.n) > _MAX_WIDTH:
        return f"it is for results of at most {_MAX_WIDTH} rows or columns"
    shape = layout(upright(p), card)
    if p.m + p.n + p.k > MAX_BLOCKS - 2**20 or shape.patches * shape.splits > MAX_BLOCKS - 2**20:
        return "it counts patches in 32 bits"
    if shape.splits > 1 and shape.splits * p.batch_count * p.m * p.n > _MAX_PARTIAL_SUMS:
        return "its partial sums would take too much memory"
    return None


def _plan(p: Product, builder: Builder) -> None:
    # Neighbouring patches share their rows, so the larger operand is read from memory only once.
    p = upright(p)
    rows, cols, width, peels, in_flight, patches, lanes, splits = shape = layout(p, builder.card)

    def launch_of(p: Product, split: SplitArguments) -> Launch:
        config = {
            "kThreads": _THREADS,
            "kRows": rows,
            "kCols": cols,
            "kWidth": width,
            "kInFlight": in_flight,
            "kPeels": peels,
        }
        return Launch(
            product_program("dots", p, _Arguments, f" by {rows}x{cols}x{width}" + ", peeled" * peels, config),
            ceil_div(patches * lanes, _THREADS),
            _THREADS,
            _Arguments(split, lanes.bit_length() - 1),
            product_values(p),
            dependent_launch=True,
        )

    split_k.launch(p, builder, *split_k.cut(p, splits, shape.turn), launch_of)


def _features(p: Product, card: Card) -> tuple[Features, ...]:
    traffic, p = p.traffic, upright(p)
    rows, cols, width, peels, in_flight, patches, lanes, splits = shape = layout(p, card)
    splits, length = split_k.cut(p, splits, shape.turn)
    blocks, turns = ceil_div(patches * lanes * splits, _THREADS * card.sm_count), ceil_div(length, shape.turn)
    terms, across, of_a_warp = width * (rows + 1) * (cols + 1), ceil_div(p.n, cols), 32 / lanes

    def cache_lines(operand: Matrix) -> float:
        run = lanes * width * max(operand.col_stride, 1) * p.dtype.itemsize
        return min(max(run / LINE_BYTES, 1), lanes) / terms

    of_a = rows * max(of_a_warp / across, 1) * cache_lines(p.a)
    of_b = cols * max(min(of_a_warp, across), of_a_warp / ceil_div(p.m, rows)) * cache_lines(p.b.transposed)
    of_b *= width if peels else 1
    jobs = blocks * (rows * cols + 8 + 4 * ceil_div(rows * cols, lanes) + lanes.bit_length())
    steps = blocks * turns * in_flight * terms * work_share(p, _SIDE)
    # Where a patch's lanes take little of a cache line, L1 may lose it before they come for the rest.
    reread = (
        traffic.read
        * traffic.uncached
        * max(LINE_BYTES / (lanes * width * p.dtype.itemsize) - 1, 0)
        * (width > 1)
    )
    # A patch uses only a part of the sectors that run across k.
    crosswise = SECTOR_BYTES / (rows * p.dtype.itemsize) if not runs_along_k(p.a) else 1
    waste = max(sector_waste(p), crosswise)
    loaded = patches * (rows + cols) * p.k * p.dtype.itemsize * waste / 1e6
    results = ceil_div(rows * cols, lanes) * min(p.m / rows, 1) * min(p.n / cols, 1) / 4  # of a lane
    # The terms of a turn lengthen it, as a neighbour on the SM would.
    length_of_turn = in_flight * terms * (1 + of_a + of_b) / 32
    row, masked = ("dots, matrix-vector", peels) if _is_matrix_vector(p) else ("dots", p.triangular_result)
    main = Features(
        row, traffic, turns, jobs, steps, of_a, of_b, results, masked, length_of_turn, loaded, reread
    )
    return main, *split_k.features(p, card, splits)


KERNELS = (single_kernel("dots", REAL_TYPES | COMPLEX_TYPES | DENSE_OPERANDS, _plan, _limit, _features),)
