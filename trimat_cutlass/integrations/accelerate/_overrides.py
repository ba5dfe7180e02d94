"""Puts kernels of ours in front of PyTorch's, which they call for whatever they pass on."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch import compat
from ..._torch.bypass import BYPASS
from ..._torch.compat import has_tangents, is_built_in, is_pytorchs, key_bits, unrecorded
from . import _attention, _gradients, _lu, _products, _qr, _solves, _speed
from . import _report as why
from ._gate import Rule
from ._registry import Registration, remove_uncovered
from ._report import COUNTS, OVERRIDDEN, TAKEN, WATCHED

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
        "linalg_lu_factor_ex": _lu.linalg_lu_factor_ex,
        "linalg_lu_factor_ex.out": _lu.linalg_lu_factor_ex,
        "linalg_lu_solve": _lu.linalg_lu_solve,
        "linalg_lu_solve.out": _lu.linalg_lu_solve,
        "_linalg_solve_ex": _lu.linalg_solve_ex,
        "linalg_inv_ex": _lu.linalg_inv_ex,
        "linalg_inv_ex.inverse": _lu.linalg_inv_ex,
        "_linalg_slogdet": _lu.linalg_slogdet,
        "_linalg_det": _lu.linalg_det,
        **_qr.KERNELS,
    },
    "attention": {
        "_scaled_dot_product_efficient_attention": _attention.forward,
        "_scaled_dot_product_efficient_attention_backward": _attention.backward,
    },
    "uncovered": dict.fromkeys(why.UNCOVERED_NAMES, _solves.uncovered),
}
_SDPA = "scaled_dot_product_attention"
_REPORTED_AS = {
    **dict(zip(_KERNELS["attention"], (_SDPA, f"{_SDPA} gradient"), strict=True)),
    **why.UNCOVERED_NAMES,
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


def install(part: str, backend: str) -> Callable[[], None]:
    """Overrides the kernels of one part of the switch. It returns what undoes that."""
    remove_uncovered()
    registrations = list(_register(part, backend))

    def remove() -> None:
        for registration in registrations:
            registration.remove()

    return remove


def _register(part: str, backend: str) -> Iterator[Registration]:
    for name, attempt in _KERNELS[part].items():
        operation = name.partition(".")[0]
        if not hasattr(torch.ops.aten, operation):  # two are deprecated
            continue
        reported = _REPORTED_AS.get(name) or operation.strip("_")
        counts, rule = COUNTS[reported], functools.partial(_rule, part, operation, backend)
        if is_built_in(name, backend):
            own = Registration(name, backend)
            yield own.register(
                _kernel(own, backend, attempt, counts, own.previous), False, rule(own, reported)
            )
            if name in _GRADIENTS and is_built_in(name, f"Autograd{backend}"):
                recording = Registration(name, f"Autograd{backend}")
                yield recording.register(_recorder(recording, own, attempt), True, rule(recording))
        elif is_pytorchs(name, backend) and is_built_in(name, "BackendSelect"):
            # PyTorch may take its own override away at any time, so ours must not hold on to it.
            own = Registration(name, "BackendSelect")
            yield own.register(_kernel_above(own, backend, attempt, counts), True, rule(own, reported))
    if part == "attention":
        yield from _register_composite(backend)


def _register_composite(backend: str) -> Iterator[Registration]:
    """Grouped heads may never reach a fused kernel of PyTorch's. Only inference mode gets to BackendSelect.

    A kernel for the backend itself would take PyTorch's composite, and so its gradient, from Autograd.
    """
    keys = f"Autograd{backend}", "BackendSelect"
    if all(is_built_in(_SDPA, key) for key in (backend, *keys)):
        for key, make in zip(keys, (_composite_kernel, _kernel_above), strict=True):
            own = Registration(_SDPA, key)
            kernel = make(own, backend, _attention.grouped, COUNTS[_SDPA])
            yield own.register(kernel, True, _rule("attention", _SDPA, backend, own))


def _rule(part: str, operation: str, backend: str, own: Registration, reported: str = "") -> Rule:
    """What the gate may pass on. Without a name for the report, a later kernel counts the call."""
    if part == "matmul":
        first = int("add" in operation)
        sizes = first, first + 1, True, True, _speed.LEAST_PRODUCT
    elif operation in _qr.KERNELS:
        sizes = 0, 0, False, False, 1
    elif part == "solves":
        least = min(_speed.LEAST_SOLVED_ENTRIES, _speed.LEAST_GRADIENT_ENTRIES, _speed.LEAST_LU_ENTRIES)
        sizes = 0, ("solve" in operation) + ("lu_solve" in operation), False, False, least
    elif part == "attention":
        query = int(operation.endswith("backward"))
        sizes = query, query, False, True, _speed.LEAST_QUERY_ENTRIES
    else:
        sizes, reported = (0, 0, False, False, _speed.LEAST_HEAVY_ENTRIES), ""
    reasons = why.SMALL, why.DENSE if part == "matmul" else why.ATTENTION
    counters = (why.NATIVE_COUNTS[reported, reason if reported else why.UNCOUNTED] for reason in reasons)
    plain = compat.key_set(own.key, backend, *["BackendSelect"] * (operation == _SDPA))
    by_order = (_speed.LU_ORDERS, _speed.LEAST_LU_STEP[own.name]) if own.name in _speed.LEAST_LU_STEP else ()
    return Rule(*sizes, key_bits(plain), *map(ctypes.pointer, counters), *by_order)


def _unrecorded(original: Attempt, *args: Any, **kwargs: Any) -> Any:
    with unrecorded():
        return original(*args, **kwargs)


def _kernel(
    own: Registration, backend: str, attempt: Attempt, counts: dict[str, int], original: Attempt
) -> Attempt:
    """For a call that has only the backend's own kernel left, which `original` runs."""
    # That kernel reads no keys, and getting the real ones would cost each call.
    keys = compat.key_set(backend)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if own.is_on and not BYPASS.depth:
            outcome = attempt(*args, **kwargs)
            if type(outcome) is not str:
                counts[TAKEN] += 1
                return outcome
            counts[outcome] += 1
            own.note_passed_call()
        return original(keys, *args, **kwargs)

    return kernel


def _kernel_above(own: Registration, backend: str, attempt: Attempt, counts: dict[str, int]) -> Attempt:
    """For the last key before the backends, which sees the calls of them all."""
    redispatch, select_backend = compat.redispatcher(own.name), compat.backend_selector(backend)
    at_backend = _kernel(own, backend, attempt, counts, redispatch)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys, is_selected = select_backend(keys)
        if is_selected and is_pytorchs(own.name, backend):
            return at_backend(*args, **kwargs)
        return redispatch(keys, *args, **kwargs)

    return kernel


def _composite_kernel(own: Registration, backend: str, attempt: Attempt, counts: dict[str, int]) -> Attempt:
    """For the Autograd key of an operation that PyTorch makes of others. `attempt` records the gradient."""
    plain = key_bits(compat.key_set(own.key, "BackendSelect", backend))
    # The backend's kernel is the composite too, unless another library has brought its own.
    redispatch, backend_key = compat.redispatcher(own.name), compat.key_set(backend)
    at_backend = _kernel(own, backend, attempt, counts, redispatch)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if key_bits(keys) != plain:
            return own.previous(keys, *args, **kwargs)
        if has_tangents() or not is_pytorchs(own.name, backend):
            return redispatch(backend_key, *args, **kwargs)
        return at_backend(*args, **kwargs)

    return kernel


def _recorder(own: Registration, forward: Registration, attempt: Attempt) -> Attempt:
    """The Autograd kernel above `forward`. Coming back through the dispatcher would double what a small call
    pays, so it does that one's work too, unless another library has taken its place.
    """
    recording, triangle, other = _GRADIENTS[own.name]
    counts, forward_counts = COUNTS[f"{own.name} gradient"], COUNTS[own.name]
    below = _kernel(
        forward, forward.key, attempt, forward_counts, functools.partial(_unrecorded, forward.previous)
    )
    # Those of a call that no mode or transform has a part in.
    plain = key_bits(compat.key_set(own.key, forward.key))

    def kernel(keys: Any, *args: Tensor, **kwargs: Any) -> Any:
        is_plain = key_bits(keys) == plain and not has_tangents()
        if not (torch.is_grad_enabled() and (args[triangle].requires_grad or args[other].requires_grad)):
            if is_plain and not forward.is_covered():
                return below(*args, **kwargs)
        elif args[triangle].requires_grad and own.is_on and not BYPASS.depth:
            record: Any = recording(*args, **kwargs) if is_plain else WATCHED
            if type(record) is str:
                outcome = record
            else:
                outcome = OVERRIDDEN if forward.is_covered() else attempt(*args, **kwargs)
            if type(outcome) is not str:
                counts[TAKEN] += 1
                forward_counts[TAKEN] += 1
                return record(outcome)
            counts[outcome] += 1
        return own.previous(keys, *args, **kwargs)

    return kernel
