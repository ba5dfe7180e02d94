"""Whether strided views share memory."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

# The exact question is NP-hard. Views made by slicing need a few steps; past this many, assume the worst.
_MAX_WORK = 100_000


def extent(tensor: Tensor) -> int:
    """Bytes from the start of the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def same_layout(x: Tensor, y: Tensor) -> bool:
    """Whether the two would be the same elements in the same order, if they started at one address."""
    return x.dtype == y.dtype and x.numel() == y.numel() and _steps(x) == _steps(y)


def overlap(x: Tensor, y: Tensor) -> bool:
    return _intersect(*(_addresses(t.data_ptr(), t.shape, t.stride(), t.itemsize) for t in (x, y)))


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.numel() == 0:
        return False
    steps = sorted(_steps(tensor).values())
    reach = 0
    for axis, (stride, size) in enumerate(steps):
        # Two elements collide only if one lies in the first slice of some axis, and the other further on.
        if stride <= reach:
            strides, sizes = zip(*steps[: axis + 1], strict=True)
            first = _addresses(1, (*sizes[:-1], 1), strides, 1)
            if _intersect(first, _addresses(1 + stride, (*sizes[:-1], size - 1), strides, 1)):
                return True
        reach += stride * (size - 1)
    return False


def check_writable(name: str, tensor: Tensor) -> None:
    if overlaps_itself(tensor):
        raise ValueError(
            f"{name} overlaps itself (shape {tuple(tensor.shape)}, strides {tensor.stride()}); "
            "expected a place of its own for every element"
        )


def _steps(tensor: Tensor) -> dict[int, tuple[int, int]]:
    axes = range(-tensor.dim(), 0)
    return {axis: (tensor.stride(axis), tensor.size(axis)) for axis in axes if tensor.size(axis) != 1}


def _addresses(start: int, sizes: Sequence[int], strides: Sequence[int], itemsize: int) -> Any:
    """What NumPy takes for an array at these addresses. Nothing ever reads it."""
    layout = {"shape": tuple(sizes), "strides": tuple(stride * itemsize for stride in strides)}
    interface = {"version": 3, "data": (start, True), "typestr": f"|V{itemsize}", **layout}
    return SimpleNamespace(__array_interface__=interface)


def _intersect(x: Any, y: Any) -> bool:
    import numpy as np

    return np.may_share_memory(np.asarray(x), np.asarray(y), max_work=_MAX_WORK)  # type: ignore[arg-type]
