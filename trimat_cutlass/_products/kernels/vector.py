"""`vector`: products with a few columns or rows, on CUDA cores."""

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, MAX_BLOCKS, ceil_div
from ..._plan.matrix import VECTOR_BYTES
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import Product, Structure
from . import split_k
from .arguments import product_program, product_values
from .modeled import single_kernel
from .reading import SECTOR_BYTES, runs_along_k
from .split_k import SplitArguments
from .tiling import work_share
from .traits import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES

_THREADS = 256
_COLUMNS = 4  # that one thread adds up
_MAX_WIDTH = 64
_LARGE_BYTES = 16 << 20
_TURN = 8  # loads of a thread that are in flight at once
_LONG_TURNS = 8  # which take longer than a second launch
_Arguments = cuda_struct("products/vector.cu", "VectorArguments", SplitArguments)


def width(p: Product) -> int:
    """The columns that the kernel would see."""
    return p.m if _is_turned(p) else p.n


def _is_turned(p: Product) -> bool:
    return p.m < p.n and p.structure in (Structure.DENSE, Structure.RESULT)


def upright(p: Product) -> Product:
    return p.transposed if _is_turned(p) else p


def _limit(p: Product, card: Card) -> str | None:
    if width(p) > _MAX_WIDTH:
        return f"it is for results of at most {_MAX_WIDTH} columns"
    if p.m + p.n + p.k > MAX_BLOCKS - 2**20 or _blocks(upright(p), _THREADS) > MAX_BLOCKS:
        return "it counts rows and blocks in 32 bits"
    return None


def _blocks(p: Product, lanes: int) -> int:
    return p.batch_count * ceil_div(p.m, _THREADS // lanes) * ceil_div(p.n, _COLUMNS)


def _load_width(p: Product) -> int:
    """Elements of one load."""
    per_vector = VECTOR_BYTES // p.dtype.itemsize
    whole_vectors = p.a.vector_rows and p.b.transposed.vector_rows and p.k % per_vector == 0
    return per_vector if whole_vectors and p.n == 1 else 1


def _blocks_per_sm(p: Product) -> int:
    """As far as registers go."""
    return 3 - p.dtype.is_complex + (p.n == 1 and _load_width(p) == 1)


def _lanes(p: Product, card: Card, k_fastest: bool, load_width: int) -> int:
    """Threads for each row: as many as fill the card, within what keeps the reads whole."""
    size, loads = p.dtype.itemsize, p.k // load_width
    if k_fastest:
        fewest, most, filling = SECTOR_BYTES // (size * load_width), _THREADS, 6 * card.sm_count
    else:  # One wave is fastest. Memory needs longer stretches of a column than L2 does.
        stretch = (
            2 * LINE_BYTES if p.stored_bytes(p.a) > _LARGE_BYTES else LINE_BYTES if size > 2 else SECTOR_BYTES
        )
        fewest, most, filling = 1, _THREADS // min(stretch // size, p.m), _blocks_per_sm(p) * card.sm_count
    lanes, is_triangle = 1, p.structure is Structure.OPERAND and not k_fastest  # whose rows are uneven
    while 2 * lanes <= most and (
        2 * lanes * p.m <= _THREADS
        or lanes < fewest
        or (k_fastest and 16 * lanes < loads and lanes < 32)
        or (4 * lanes < loads and 2 * _blocks(p, lanes) <= filling)
        or (is_triangle and 16 * lanes < loads and _blocks(p, lanes) < 2 * filling)
    ):
        lanes *= 2
    return lanes


def _layout(p: Product, card: Card) -> tuple[int, int, int, int]:
    """The elements of a load, the threads of a row, the terms that they take at once, and the splits of k."""
    load_width = _load_width(p)
    lanes = _lanes(p, card, runs_along_k(p.a), load_width)
    turn = lanes * load_width * _TURN
    fitting = _blocks_per_sm(p) * card.sm_count // _blocks(p, lanes)
    return load_width, lanes, turn, max(fitting, 1) if split_k.reach(p) >= _LONG_TURNS * turn else 1


def _plan(p: Product, builder: Builder) -> None:
    p, card = upright(p), builder.card
    load_width, lanes, turn, splits = _layout(p, card)
    columns, compensated = 1 if p.n == 1 else _COLUMNS, split_k.compensates(card, p.dtype)

    def launch_of(p: Product, split: SplitArguments) -> Launch:
        config = {
            "kThreads": _THREADS,
            "kBlocksPerSM": _blocks_per_sm(p),
            "kColumns": columns,
            "kWidth": load_width,
            "kCompensated": compensated,
        }
        return Launch(
            product_program("vector", p, _Arguments, f" by {columns}x{load_width}", config),
            _blocks(p, lanes),
            _THREADS,
            _Arguments(split, lanes.bit_length() - 1, runs_along_k(p.a)),
            product_values(p),
            dependent_launch=True,
        )

    split_k.launch(p, builder, *split_k.cut(p, splits, turn), launch_of)


def _features(p: Product, card: Card) -> tuple[Features, ...]:
    traffic, p = p.traffic, upright(p)
    load_width, lanes, turn, splits = _layout(p, card)
    (splits, length), columns = split_k.cut(p, splits, turn), min(p.n, _COLUMNS)
    blocks, turns = (
        ceil_div(_blocks(p, lanes) * splits, card.sm_count),
        ceil_div(length, turn) * (1 + columns),
    )
    steps = blocks * turns * load_width**0.5 * (work_share(p, 1) if p.structure is Structure.OPERAND else 1)
    b_lines = min(p.b.row_stride * p.dtype.itemsize * min(lanes, 32) / LINE_BYTES, 32) * runs_along_k(p.a)
    jobs = blocks * (lanes.bit_length() + 2 * columns)
    main = Features(
        "vector",
        traffic,
        turns,
        jobs,
        steps,
        runs_along_k(p.a),
        b_lines / load_width**0.5,
        masked=p.structure is not Structure.DENSE,
        results=columns,
        neighbors=min(blocks, _blocks_per_sm(p)) - 1,
        loaded=traffic.read * ceil_div(p.n, _COLUMNS),
        reread=traffic.read * (not runs_along_k(p.a)),
    )
    return main, *split_k.features(p, card, splits)


KERNELS = (single_kernel("vector", REAL_TYPES | COMPLEX_TYPES | GENERAL_EPILOGUE, _plan, _limit, _features),)
