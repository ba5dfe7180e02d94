"""`outer`: large results of a few terms on CUDA cores, by custom_kernels/products/outer.cu."""

from typing import NamedTuple

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, ceil_div
from ..._plan.move import is_column_major
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import TRIANGULAR_B, Product, Structure
from .arguments import ProductArguments, product_program, product_values
from .direct import stored_whole
from .engine import size_refusal
from .modeled import single_kernel
from .reading import runs_along_k
from .tiling import work_share
from .traits import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES

_MAX_K = 32
_THREADS = 256
_WIDEST = 256  # columns of a block
_MOST_TURNS = 4  # runs of a thread
_BLOCKS_PER_SM = 4  # that a small call should have
_SHARED_BYTES = 40 << 10
_Arguments = cuda_struct("products/outer.cu", "OuterArguments", ProductArguments)


class Layout(NamedTuple):
    run: int  # rows that a thread takes of one column
    matrices: int  # of a block
    rows: int
    cols: int
    blocks: int
    shared_bytes: int


def _evenly(size: int, most: int, multiple: int = 1) -> int:
    """The length of the fewest equal parts."""
    return ceil_div(size, ceil_div(size, max(most, 1)) * multiple) * multiple


def _along_lines(p: Product) -> Product:
    """With a row-major result, which `Product.oriented` does not give a triangular operand."""
    can_turn = p.structure is Structure.OPERAND and not p.triangular_b
    return p.transposed if can_turn and is_column_major(p.d) else p


def _layout(p: Product, card: Card) -> Layout:
    size = max(p.dtype.itemsize, 4)
    run, lines = 4 if size == 16 else 8, _SHARED_BYTES // (max(p.k, 1) * size)
    runs = ceil_div(p.m, run)
    widest = min(_WIDEST, (lines - min(runs * run, lines // 2)) // 32 * 32)
    cols = p.n if p.n <= widest else _evenly(p.n, widest, 32)
    turns = ceil_div(p.batch_count * runs * p.n, _THREADS * _BLOCKS_PER_SM * card.sm_count)
    wanted = min(turns, _MOST_TURNS) * _THREADS // cols
    own_runs = _evenly(runs, min(wanted, (lines - cols) // run))
    rows = own_runs * run
    matrices = max(min(wanted // runs, lines // (rows + cols), p.batch_count), 1)
    blocks = ceil_div(p.batch_count, matrices) * ceil_div(p.m, rows) * ceil_div(p.n, cols)
    return Layout(run, matrices, rows, cols, blocks, matrices * (rows + cols) * p.k * size)


def _limit(p: Product, card: Card) -> str | None:
    return f"it is for sums of at most {_MAX_K} terms" if p.k > _MAX_K else size_refusal(p)


def _plan(p: Product, builder: Builder) -> None:
    p = _along_lines(p)
    run, *tile, blocks, shared_bytes = _layout(p, builder.card)
    triangular_a = p.structure is Structure.OPERAND
    config = {"kThreads": _THREADS, "kRun": run, "kTriangularA": triangular_a, "kTriangularB": p.triangular_b}
    code = product_program("outer", p, _Arguments, ", triangular a" * triangular_a, config)
    arguments = _Arguments(ProductArguments.of(p), *tile)
    builder.launch(
        Launch(code, blocks, _THREADS, arguments, product_values(p), shared_bytes, dependent_launch=True)
    )


def _features(p: Product, card: Card) -> tuple[Features, ...]:
    traffic, p = stored_whole(p), _along_lines(p)
    run, matrices, rows, cols, blocks, _ = _layout(p, card)
    turns, on_sm = ceil_div(matrices * rows // run * cols, _THREADS), ceil_div(blocks, card.sm_count)
    # Beside the terms, each line of an operand is a load.
    of_a, of_b = (
        matrices * count * (1 + runs_along_k(x)) / (turns * _THREADS)
        for x, count in ((p.a, rows), (p.b.transposed, cols))
    )
    loads = ceil_div(p.k, run) * (ceil_div(matrices * rows, _THREADS) + 1)
    terms = p.k * work_share(p, 2 * run) if p.structure is Structure.OPERAND else p.k
    masked = p.structure in (Structure.RESULT, Structure.OPERAND) or p.triangular_b
    # A warp stores to rows that lie a run apart, so short ones fill their sectors badly.
    traffic = traffic._replace(straddling=min(LINE_BYTES / (cols * p.d.dtype.itemsize), 8))
    jobs, serial = on_sm * turns, loads + turns * (1 + terms / 8) / 4
    return (Features("outer", traffic, serial, jobs, jobs * terms, of_a, of_b, 1, masked),)


_TRAITS = REAL_TYPES | COMPLEX_TYPES | GENERAL_EPILOGUE | {TRIANGULAR_B}
KERNELS = (single_kernel("outer", _TRAITS, _plan, _limit, _features),)
