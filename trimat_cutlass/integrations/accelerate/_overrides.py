"""Puts kernels of ours in front of PyTorch's, which they call for whatever they pass on."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor  # type: ignore[attr-defined]

from ..._torch.bypass import BYPASS
from ..._torch.compat import close_library, has_python_kernel, has_tangents, never_traced, unrecorded
from . import _gradients, _products, _solves
from ._report import COUNTS, TAKEN, WATCHED

Attempt = Callable[..., Any]

_KERNELS: dict[str, dict[str, Attempt]] = {
    "matmul": {
        "mm": _products.mm,
        "mm.out": _products.mm,
        "bmm": _products.bmm,
        "bmm.out": _products.bmm,
        "addmm": _products.addmm,
        "addmm.out": _products.addmm,
        "addmm_": _products.addmm_,
        "baddbmm": _products.baddbmm,
        "baddbmm.out": _products.baddbmm,
        "baddbmm_": _products.baddbmm_,
    },
    "solves": {
        "linalg_cholesky_ex": _solves.linalg_cholesky_ex,
        "linalg_cholesky_ex.L": _solves.linalg_cholesky_ex_out,
        "linalg_solve_triangular": _solves.linalg_solve_triangular,
        "linalg_solve_triangular.out": _solves.linalg_solve_triangular,
        "cholesky_solve": _solves.cholesky_solve,  # its out= form calls it
        "cholesky_inverse": _solves.cholesky_inverse,
        "cholesky_inverse.out": _solves.cholesky_inverse,
        "cholesky": _solves.cholesky,
        "triangular_solve": _solves.triangular_solve,
    },
}
# With the positions of the triangle, and of the other tensor if there is one. Unless the triangle needs a
# gradient, PyTorch's formula is only a solve.
_GRADIENTS: dict[str, tuple[Attempt, int, int]] = {
    "linalg_cholesky_ex": (_gradients.linalg_cholesky_ex, 0, 0),
    "linalg_solve_triangular": (_gradients.linalg_solve_triangular, 0, 1),
    "cholesky_solve": (_gradients.cholesky_solve, 1, 0),
    "cholesky_inverse": (_gradients.cholesky_inverse, 0, 0),
    "cholesky": (_gradients.cholesky, 0, 0),
}

# A thread may have entered a kernel, and be waiting for the GIL, while another removes it. PyTorch would
# free the kernel under it, so the latest ones are held here.
_RETIRED_KERNELS = 4096
_retired: list[Any] = []


def install(part: str, backend: str) -> Callable[[], None]:
    """Overrides the kernels of "matmul" or "solves". It returns what undoes that."""
    library, installed = torch.library.Library("aten", "IMPL"), []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, key, kernel in _kernels(part, backend):
            library.impl(name, never_traced(kernel), key, with_keyset=key != backend, allow_override=True)
            installed.append(torch.library.get_kernel(f"aten::{name}", key))

    def remove() -> None:
        _retired[:] = [*_retired, *installed][-_RETIRED_KERNELS:]
        close_library(library)

    return remove


def _kernels(part: str, backend: str) -> Iterator[tuple[str, str, Attempt]]:
    for name, attempt in _KERNELS[part].items():
        operation = name.partition(".")[0]
        if not hasattr(torch.ops.aten, operation):  # two are deprecated
            continue
        counts = COUNTS[operation.removesuffix("_")]
        # PyTorch finds a Python kernel by its name and key, so ours would get the other one's calls.
        if has_python_kernel(name, backend):
            yield name, "BackendSelect", _kernel_above(name, backend, attempt, counts)
            continue
        original = torch.library.get_kernel(f"aten::{name}", backend).call_boxed
        yield name, backend, _kernel(backend, attempt, counts, original)
        if name in _GRADIENTS and not has_python_kernel(name, f"Autograd{backend}"):
            below = _kernel(backend, attempt, counts, functools.partial(_unrecorded, original))
            yield name, f"Autograd{backend}", _recorder(name, backend, attempt, below)


def _unrecorded(original: Attempt, *args: Any, **kwargs: Any) -> Any:
    with unrecorded():
        return original(*args, **kwargs)


def _kernel(backend: str, attempt: Attempt, counts: dict[str, int], original: Attempt) -> Attempt:
    # The last kernel of a call reads no keys, and getting the real ones would cost each call.
    keys = DispatchKeySet(getattr(DispatchKey, backend))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not BYPASS.depth:
            outcome = attempt(*args, **kwargs)
            if type(outcome) is not str:
                counts[TAKEN] += 1
                return outcome
            counts[outcome] += 1
        return original(keys, *args, **kwargs)

    return kernel


def _kernel_above(name: str, backend: str, attempt: Attempt, counts: dict[str, int]) -> Attempt:
    """For the last key before the backends, which sees the calls of them all."""
    operation, _, overload = name.partition(".")
    redispatch = getattr(getattr(torch.ops.aten, operation), overload or "default").redispatch
    own = getattr(DispatchKey, backend)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(DispatchKey.BackendSelect)
        if keys.highestPriorityTypeId() == own and not BYPASS.depth:
            outcome = attempt(*args, **kwargs)
            if type(outcome) is not str:
                counts[TAKEN] += 1
                return outcome
            counts[outcome] += 1
        return redispatch(keys, *args, **kwargs)

    return kernel


def _recorder(name: str, backend: str, attempt: Attempt, below: Attempt) -> Attempt:
    node_for, triangle, other = _GRADIENTS[name]
    key = getattr(DispatchKey, f"Autograd{backend}")
    original = torch.library.get_kernel(f"aten::{name}", key).call_boxed
    counts, forward_counts = COUNTS[f"{name} gradient"], COUNTS[name]
    # Those of a call that no mode or transform has a part in.
    plain = DispatchKeySet(key).add(getattr(DispatchKey, backend)).raw_repr()

    def kernel(keys: Any, *args: Tensor, **kwargs: Any) -> Any:
        is_plain = keys.raw_repr() == plain and not has_tangents()
        if not (torch.is_grad_enabled() and (args[triangle].requires_grad or args[other].requires_grad)):
            if is_plain:  # Coming back through the dispatcher would double what a small call pays.
                return below(*args, **kwargs)
        elif args[triangle].requires_grad and not BYPASS.depth:
            node: Any = node_for(*args, **kwargs) if is_plain else WATCHED
            outcome = node if type(node) is str else attempt(*args, **kwargs)
            if type(outcome) is not str:
                counts[TAKEN] += 1
                forward_counts[TAKEN] += 1
                return node[0].apply(lambda: outcome, *node[1:])
            counts[outcome] += 1
        return original(keys, *args, **kwargs)

    return kernel
