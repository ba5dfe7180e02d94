"""Plans the passes of custom_kernels/optim/: into a stack, and from there into parameters."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._jit.spec import Card, Launch, Plan, Pointer, Value
from .._plan.builder import Builder
from .._plan.kernel import ceil_div, dtype_name
from .._plan.program import program
from .._plan.structs import cuda_struct
from .._torch import call_cache
from ._polynomials import STACK_SCALE

# As in stack.cuh.
_MOST_TENSORS, _THREADS, _CHUNK = 32, 256, 4096
_WIDE_RUN = 4

_Steps, _Shape = (cuda_struct("optim/stack.cuh", f"optim::{name}") for name in ("Steps", "StackShape"))
Momentum, OneTensor, Norm, Update = (
    cuda_struct("optim/passes.cuh", f"optim::{name}", _Steps, _Shape, kMostTensors=_MOST_TENSORS)
    for name in ("Momentum", "OneTensor", "Norm", "Update")
)


class Matrices(NamedTuple):
    """A tensor as the kernels see it."""

    dtype: torch.dtype
    sizes: tuple[int, ...]  # matrices, rows and columns
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: torch.Tensor) -> "Matrices":
        return cls(x.dtype, tuple(x.shape), x.stride())

    @property
    def has_wide_runs(self) -> bool:
        """Provided that the tensor starts on a 16-byte boundary."""
        return self.strides[2] == 1 and not any(x % _WIDE_RUN for x in (*self.strides[:2], self.sizes[2]))

    def pointers(self, slots: Sequence[str], writes: bool) -> list[Value]:
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        used = [Pointer(slot, 0, (last + 1) * self.dtype.itemsize, writes) for slot in slots]
        return [*used, *[None] * (_MOST_TENSORS - len(used))]


def padded(size: int) -> int:
    """A side of a matrix in a stack. The zeros stay zeros, and spare each product an aligned copy."""
    return size + -size % (64 if size > 512 else 8)


def gather(card: Card, count: int, grad: Matrices, average: Matrices, aligned: bool) -> Plan:
    """Advances the momentum of `count` tensors, and fills the stack and its gains with their directions."""
    grads, averages = _slots("grad", count), _slots("average", count)
    scalars = "grad_weight", "average_weight", "eps", "linear_norm"
    builder = Builder(card, ("stack", "gains", *grads, *averages), scalars)
    shape = _shape_of(grad)
    blocks_each = shape.matrices * shape.chunks
    squares = builder.buffer("squares", 8 * count * blocks_each)
    config = _config(grad.dtype, aligned and grad.has_wide_runs and average.has_wide_runs)
    for part in _parts(count):
        blocks = (part.stop - part.start) * blocks_each
        values = (
            _stack(shape, part, writes=True),
            Pointer(squares.slot, 8 * part.start * blocks_each, 8 * blocks, writes=True),
            *grad.pointers(grads[part], writes=False),
            *average.pointers(averages[part], writes=True),
            *scalars[:2],
        )
        arguments = Momentum(grad_steps=grad.strides, average_steps=average.strides, shape=shape)
        _launch(builder, "momentum", config, blocks, arguments, *values)
    _scale(builder, torch.bfloat16, shape, count, _factors(builder, shape, count, squares))
    return builder.finish()


def normalize(card: Card, source: Matrices, aligned: bool) -> Plan:
    """Fills the stack and its gains from one tensor, with one rounding."""
    builder = Builder(card, ("stack", "gains", "source"), ("eps", "linear_norm"))
    shape, config = _shape_of(source), _config(source.dtype, aligned and source.has_wide_runs)
    blocks, read = shape.matrices * shape.chunks, source.pointers(["source"], writes=False)[0]
    squares, arguments = builder.buffer("squares", 8 * blocks), OneTensor(steps=source.strides, shape=shape)
    _launch(builder, "squares", config, blocks, arguments, None, read, squares._replace(writes=True), None)
    stack, factors = _stack(shape, slice(0, 1), writes=True), _factors(builder, shape, 1, squares)
    _launch(builder, "normalize", config, blocks, arguments, stack, read, None, factors)
    return builder.finish()


def rescale(card: Card, stack: Matrices) -> Plan:
    """Multiplies each matrix by its factor. One of 1 costs no pass over it."""
    builder, shape = Builder(card, ("stack", "factors"), ()), _shape_of(stack)
    _scale(builder, torch.float16, shape, 1, Pointer("factors", 0, 4 * shape.matrices))
    return builder.finish()


def update(card: Card, count: int, param: Matrices, aligned: bool) -> Plan:
    """Decays `count` parameters, and moves them against the stack. The address of `lr_on_card` may be 0."""
    params, scalars = _slots("param", count), ("lr", "decay", "lr_factor")
    builder = Builder(card, ("stack", "gains", "lr_on_card", *params), scalars)
    shape, config = _shape_of(param), _config(param.dtype, aligned and param.has_wide_runs)
    for part in _parts(count):
        blocks = (part.stop - part.start) * shape.matrices * shape.chunks
        sources = _stack(shape, part, writes=False), _gains(shape, part, writes=False)
        values = (*sources, Pointer("lr_on_card", 0, 8), *param.pointers(params[part], writes=True), *scalars)
        _launch(builder, "update", config, blocks, Update(steps=param.strides, shape=shape), *values)
    return builder.finish()


def loaded(device: torch.device, plan: Callable[..., Plan], *layout: Any) -> Callable[..., None]:
    """One of the plans above for this device's card. It takes addresses, and then scalars."""
    return _loaded(call_cache.loader(device), plan, call_cache.card_of(device), *layout)


@functools.lru_cache(maxsize=2048)
def _loaded(load: Callable[[Plan], Any], plan: Callable[..., Plan], *arguments: Any) -> Any:
    return load(plan(*arguments))


def _factors(builder: Builder, shape: Any, count: int, squares: Pointer) -> Pointer:
    """Adds the launch that finds them, and the gains."""
    factors = builder.buffer("factors", 4 * count * shape.matrices)
    written = factors._replace(writes=True), _gains(shape, slice(0, count), writes=True)
    values = (squares, *written, STACK_SCALE, "eps", "linear_norm")
    _launch(builder, "norm", {}, count * shape.matrices, Norm(chunks=shape.chunks), *values)
    return factors


def _scale(builder: Builder, dtype: torch.dtype, shape: Any, count: int, factors: Pointer) -> None:
    stack, blocks = _stack(shape, slice(0, count), writes=True), count * shape.matrices * shape.chunks
    _launch(builder, "scale", _config(dtype), blocks, OneTensor(shape=shape), stack, None, None, factors)


def _slots(name: str, count: int) -> list[str]:
    return [f"{name} {index}" for index in range(count)]


def _parts(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _MOST_TENSORS, count)) for start in range(0, count, _MOST_TENSORS))


def _shape_of(tensor: Matrices) -> Any:
    rows, cols = map(padded, tensor.sizes[1:])
    return _Shape(*tensor.sizes, rows, cols, ceil_div(rows * cols, _CHUNK))


def _stack(shape: Any, tensors: slice, writes: bool) -> Pointer:
    bytes_each = 2 * shape.matrices * shape.padded_rows * shape.padded_cols
    return Pointer("stack", tensors.start * bytes_each, (tensors.stop - tensors.start) * bytes_each, writes)


def _gains(shape: Any, tensors: slice, writes: bool) -> Pointer:
    bytes_each = 4 * shape.matrices
    return Pointer("gains", tensors.start * bytes_each, (tensors.stop - tensors.start) * bytes_each, writes)


def _config(dtype: torch.dtype, wide: bool = False) -> dict[str, Any]:
    return {"Element": dtype, "kWidth": _WIDE_RUN if wide else 1}


def _launch(
    builder: Builder, name: str, config: dict[str, Any], blocks: int, arguments: Any, *values: Value
) -> None:
    label = dtype_name(config["Element"]) + ", in vectors" * (config["kWidth"] > 1) if config else "any"
    code = program(f"muon_{name}", f"optim/{name}.cu", label, type(arguments), **config)
    code = code._replace(text=f"{code.text}static_assert(kThreads == {_THREADS} && kChunk == {_CHUNK});\n")
    builder.launch(Launch(code, blocks, _THREADS, arguments, values, dependent_launch=True))
