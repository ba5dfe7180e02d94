"""The roofline: the least time of a case, from its operations, its bytes and the card's measured rates."""

import torch

from .case import PRECISIONS, Case, matmul_precision
from .timing import WallTimer

_BUDGET_MS = 30
_SAME_RATE = {"float16": "bfloat16", "complex64": "float32", "complex128": "float64"}


def roofline_us(case: Case, rates: dict[str, float]) -> float:
    """`rates` has the TFLOP/s of dense products by precision, and TB/s under "memory"."""
    operations, traffic = case.sample().useful_work()
    precision = _SAME_RATE.get(case.precision, case.precision)
    rate = rates["tf32"] / 3 if precision == "float32" else rates[precision]  # three passes of TF32
    return max(operations / rate, traffic / rates["memory"]) / 1e6


def measure_rates(timer: WallTimer, size: int = 4096) -> dict[str, float]:
    rates = {name: _product_rate(timer, name, size) for name in ("float64", "tf32", "bfloat16")}
    source = torch.randn(16 * size * size, device=timer.device)
    target = source.clone()
    timings = timer.race(
        {"copy": lambda: target.copy_(source), "fill": lambda: target.fill_(1.5)}, _BUDGET_MS
    )
    per_pass = min(timings["copy"].microseconds / 2, timings["fill"].microseconds)
    return {**rates, "memory": source.nbytes / per_pass / 1e6}


def _product_rate(timer: WallTimer, precision: str, size: int) -> float:
    a, b = torch.randn(2, size, size, dtype=PRECISIONS[precision], device=timer.device)
    with matmul_precision(precision):
        out = a @ b
        timing = timer.race({precision: lambda: torch.mm(a, b, out=out)}, _BUDGET_MS)[precision]
    return 2 * size**3 / timing.microseconds / 1e6
