"""Whole steps of Muon on the weights of two transformers, against torch.optim.Muon."""

import functools
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..optim import Muon
from .report import Figure, Row
from .timing import WallTimer

# A target, and how many weights there are of each shape.
MODELS: dict[str, tuple[float, Mapping[tuple[int, int], int]]] = {
    "M1": (6.0, {(2304, 768): 12, (768, 768): 12, (3072, 768): 12, (768, 3072): 12}),
    "M2": (2.3, {(2048, 2048): 32, (512, 2048): 32, (8192, 2048): 32, (2048, 8192): 16}),
}
_BUDGET_MS = 1000
_MOST_WORKSPACE_MB = 2000


def measure(name: str, device: torch.device) -> tuple[Row, list[Figure]]:
    target, counts = MODELS[name]
    grads = [torch.randn(shape, device=device) for shape, count in counts.items() for _ in range(count)]
    call = f"Muon step float32, {len(grads)} weights of {sum(map(torch.numel, grads)):,} elements"
    result = Row(name, "M", call, "muon", "float32", (len(grads),), kernel="trimat", target=target)
    steps, errors = {}, {}
    for side, kind in (("trimat", Muon), ("torch.optim", torch.optim.Muon)):
        params = [torch.zeros_like(grad, requires_grad=True) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer = kind(params, lr=1)
        optimizer.step()
        errors[side] = torch.stack([_error(*pair) for pair in zip(params, grads, strict=True)]).max().item()
        steps[side] = functools.partial(_step, optimizer)
    timings = WallTimer(device).race(steps, _BUDGET_MS)
    result.kernels["trimat"], result.peers["torch.optim"] = (timings[side].microseconds for side in steps)
    ours, theirs = errors.values()
    if ours <= 1.5 * theirs:
        result.errors = errors
    else:
        result.failures["trimat"] = f"wrong result: error {ours:.2e}, over 1.5 times PyTorch's {theirs:.2e}"
    return result, [_workspace(name, steps["trimat"], device)] if device.type == "cuda" else []


def _workspace(name: str, step: Callable[[], object], device: torch.device) -> Figure:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    megabytes = (torch.cuda.max_memory_allocated(device) - before) / 1e6
    return Figure(f"workspace of {name}", megabytes, "MB", _MOST_WORKSPACE_MB)


def _step(optimizer: torch.optim.Optimizer) -> tuple[()]:
    optimizer.step()
    return ()  # nothing for the timer to poison


def _error(param: Tensor, grad: Tensor) -> Tensor:
    """Of a weight that was zero before one step, against the iteration in float64."""
    rows, cols = grad.shape
    moved, x = (t.mT if rows > cols else t for t in (param.detach(), grad.double()))
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return (moved / math.sqrt(max(1, rows / cols)) + x).norm() / x.norm()
