"""Converts, mirrors and clears matrices, by custom_kernels/tile/move.cu."""

import enum
import math

from .builder import Builder
from .kernel import Strides, ceil_div, dtype_name
from .matrix import Matrix
from .program import program
from .structs import cuda_struct

_THREADS = 256
_RUN = 8
_SQUARE = 32
_Arguments = cuda_struct("tile/move.cu", "Move")


class Change(enum.IntEnum):
    """What happens to the entries on their way. The values are those of move.cu."""

    NONE = 0
    FINITE = 1  # NaN and Inf become 0
    PLUS_TRANSPOSE = 2  # of the source, which must not be the target. A complex one adds its adjoint.


def move(
    builder: Builder,
    source: Matrix | None,
    target: Matrix,
    batch: tuple[int, ...],
    band: tuple[int, int] | None = None,
    change: Change = Change.NONE,
    gate: Matrix | None = None,
) -> None:
    """Copies the entries with `band[0] <= column - row <= band[1]`, or all. Without a source they are 0.

    So are the entries whose `gate` is 0.
    """
    if not (target.rows and target.cols):
        return
    low, high = band or (-target.rows, target.cols)
    if is_column_major(target):
        source, target, gate = source and source.transposed, target.transposed, gate and gate.transposed
        low, high = -high, -low
    dtype = (source or target).dtype
    gate_bytes = gate.dtype.itemsize if gate else 0
    turns = bool(source and not gate and change is not Change.PLUS_TRANSPOSE and _is_worth_turning(source))
    config = {"kRun": _RUN, "kChange": int(change), "kGateBytes": gate_bytes, "kTurns": turns}
    config["kConjugates"] = bool(source and source.conj != target.conj)
    label = f"{dtype_name(dtype)} to {dtype_name(target.dtype)}"
    label += f", {change.name.lower().replace('_', ' ')}" * bool(change)
    label += ", conjugated" * config["kConjugates"]
    label += f", {gate_bytes}-byte gate" * bool(gate) + ", turned" * turns
    code = program("move", "tile/move.cu", label, _Arguments, In=dtype, Out=target.dtype, **config)
    if turns:
        threads = _SQUARE**2 // _RUN
        blocks = math.prod(batch) * ceil_div(target.rows, _SQUARE) * ceil_div(target.cols, _SQUARE)
    else:
        threads = _THREADS
        blocks = ceil_div(math.prod(batch) * ceil_div(target.rows, _RUN) * target.cols, threads)
    strides = map(Strides.of, (source, target, gate))
    arguments = _Arguments(None, None, None, *strides, batch, target.rows, target.cols, low, high)
    values = (
        source and source.pointer(batch),
        target.pointer(batch, writes=True),
        gate and gate.pointer(batch),
    )
    builder.launch_helper(code, blocks, threads, arguments, values)


def _is_worth_turning(source: Matrix) -> bool:
    return is_column_major(source) and min(source.rows, source.cols) > _SQUARE // 2


def is_column_major(x: Matrix) -> bool:
    """Whether neighbours in a column lie closer than neighbours in a row."""
    return x.rows > 1 and (x.cols == 1 or x.row_stride < x.col_stride)
