"""`vector`: products with a few columns or rows, on ordinary cores."""

import ctypes

from ..._jit.spec import Card, Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, MAX_BLOCKS, Kernel, ceil_div, config_struct, dtype_name
from ..._plan.matrix import VECTOR_BYTES
from ..problem import Product, Structure
from .arguments import product_values
from .effort import Effort, runs_along_k, work_share
from .features import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES
from .parts import PARTED_CHECKS, PartedArguments, compensates, launch_in_parts, reach

_THREADS = 256
_COLUMNS = 4  # that one thread adds up
_MAX_WIDTH = 64
_SECTOR_BYTES = 32  # the least that a read fetches
_TURN = 8  # loads of a thread that are in flight at once
_LONG_TURNS = 8  # which take longer than a second launch


class _Arguments(ctypes.Structure):
    _fields_ = (("parted", PartedArguments), ("log_lanes", ctypes.c_int32), ("k_fastest", ctypes.c_int32))


_CHECKS = PARTED_CHECKS + layout_checks(_Arguments, "trimat::VectorArguments")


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


def _lanes(p: Product, card: Card, k_fastest: bool, load_width: int) -> int:
    """Threads for each row: as many as fill the card, within what keeps the reads whole."""
    loads, sector = p.k // load_width, _SECTOR_BYTES // (p.dtype.itemsize * load_width)
    fewest, most = (sector, _THREADS) if k_fastest else (1, _THREADS // min(sector, p.m))
    lanes = 1
    while 2 * lanes <= most and (
        2 * lanes * p.m <= _THREADS
        or lanes < fewest
        or (k_fastest and 16 * lanes < loads and lanes < 32)
        or (4 * lanes < loads and _blocks(p, lanes) < (3 if k_fastest else 16) * card.sm_count)
    ):
        lanes *= 2
    return lanes


def _layout(p: Product, card: Card) -> tuple[int, int, int, int]:
    """The elements of a load, the threads of a row, the terms that they take at once, and the parts of k."""
    load_width = _load_width(p)
    lanes = _lanes(p, card, runs_along_k(p.a), load_width)
    turn = lanes * load_width * _TURN
    is_long = reach(p) >= _LONG_TURNS * turn
    return load_width, lanes, turn, max(3 * card.sm_count // _blocks(p, lanes), 1) if is_long else 1


def _plan(p: Product, builder: Builder) -> None:
    p, card = upright(p), builder.card
    load_width, lanes, turn, parts = _layout(p, card)
    columns = 1 if p.n == 1 else _COLUMNS

    def launch_of(p: Product, parted: PartedArguments) -> Launch:
        config = config_struct(
            In=p.dtype,
            Out=p.d.dtype,
            kThreads=_THREADS,
            kColumns=columns,
            kWidth=load_width,
            kCompensated=compensates(card, p.dtype),
        )
        label = f"{dtype_name(p.dtype)} to {dtype_name(p.d.dtype)} by {columns}x{load_width}"
        return Launch(
            Program("trimat_vector", label, config + '#include "products/vector.cu"\n' + _CHECKS),
            _blocks(p, lanes),
            _THREADS,
            _Arguments(parted, lanes.bit_length() - 1, runs_along_k(p.a)),
            product_values(p),
            dependent_launch=True,
        )

    launch_in_parts(p, builder, parts, turn, launch_of)


KERNELS = (Kernel[Product]("vector", REAL_TYPES | COMPLEX_TYPES | GENERAL_EPILOGUE, _plan, _limit),)


def enter(p: Product, card: Card) -> tuple[Kernel[Product], Effort] | None:
    if width(p) > _MAX_WIDTH or KERNELS[0].refusal(p := upright(p), card):
        return None
    load_width, lanes, turn, parts = _layout(p, card)
    columns, parts = min(p.n, _COLUMNS), min(parts, max(ceil_div(p.k, turn), 1))
    blocks, turns = _blocks(p, lanes) * parts, ceil_div(p.k, turn * parts)
    steps = blocks * turns * (1 + columns) * (work_share(p, 1) if p.structure is Structure.OPERAND else 1)
    b_lines = (
        min(p.b.row_stride * p.dtype.itemsize * min(lanes, 32) / LINE_BYTES, 32) if runs_along_k(p.a) else 0
    )
    effort = Effort(
        turns * (1 + columns),
        blocks * (lanes.bit_length() + 2 * columns),
        steps * load_width**0.5,
        steps * b_lines,
        parts > 1,
    )
    return KERNELS[0], effort
