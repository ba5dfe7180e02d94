"""Puts kernels of ours in front of PyTorch's, which they call for whatever they pass on."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch.bypass import BYPASS
from ..._torch.compat import close_library, never_traced
from . import _gradients, _products, _solves
from ._report import COUNTS, TAKEN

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
# With the position of the triangle. Unless that needs a gradient, PyTorch's formula is only a solve.
_GRADIENTS: dict[str, tuple[Attempt, int]] = {
    "linalg_cholesky_ex": (_gradients.linalg_cholesky_ex, 0),
    "linalg_solve_triangular": (_gradients.linalg_solve_triangular, 0),
    "cholesky_solve": (_gradients.cholesky_solve, 1),
    "cholesky_inverse": (_gradients.cholesky_inverse, 0),
    "cholesky": (_gradients.cholesky, 0),
}

# A thread may have entered a kernel, and be waiting for the GIL, while another removes it. PyTorch would
# free the kernel under it, so the latest ones are held here.
_RETIRED_KERNELS = 4096
_retired: list[Any] = []


def install(part: str, backend: str) -> Callable[[], None]:
    """Overrides the kernels of "matmul" or "solves". It returns what undoes that."""
    library = torch.library.Library("aten", "IMPL")
    installed = []

    def override(name: str, key: str, wrap: Callable[..., Any], with_keyset: bool) -> None:
        original = torch.library.get_kernel(f"aten::{name}", key).call_boxed
        library.impl(name, never_traced(wrap(original)), key, with_keyset=with_keyset, allow_override=True)
        installed.append(torch.library.get_kernel(f"aten::{name}", key))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, attempt in _KERNELS[part].items():
            operation = name.partition(".")[0]
            if hasattr(torch.ops.aten, operation):  # two are deprecated
                counts = COUNTS[operation.removesuffix("_")]
                override(name, backend, functools.partial(_kernel, attempt, counts, backend), False)
                if name in _GRADIENTS:
                    wrap = functools.partial(_recorder, *_GRADIENTS[name], COUNTS[f"{name} gradient"])
                    override(name, f"Autograd{backend}", wrap, True)

    def remove() -> None:
        _retired[:] = [*_retired, *installed][-_RETIRED_KERNELS:]
        close_library(library)

    return remove


def _kernel(attempt: Attempt, counts: dict[str, int], backend: str, original: Attempt) -> Attempt:
    # The last kernel of a call reads no keys, and getting the real ones would cost each call.
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, backend))  # type: ignore[attr-defined]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not BYPASS.depth:
            outcome = attempt(*args, **kwargs)
            if type(outcome) is not str:
                counts[TAKEN] += 1
                return outcome
            counts[outcome] += 1
        return original(keys, *args, **kwargs)

    return kernel


def _recorder(attempt: Attempt, triangle: int, counts: dict[str, int], original: Attempt) -> Attempt:
    def kernel(keys: Any, *args: Tensor, **kwargs: Any) -> Any:
        if args[triangle].requires_grad and torch.is_grad_enabled() and not BYPASS.depth:
            outcome = attempt(*args, **kwargs)
            if type(outcome) is not str:
                node, *arguments = outcome
                results = node.apply(lambda: original(keys, *args, **kwargs), *arguments)
                counts[TAKEN] += 1
                return results
            counts[outcome] += 1
        return original(keys, *args, **kwargs)

    return kernel
