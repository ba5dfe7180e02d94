"""Counts each rank's operations and bytes in a sharded Cholesky, and predicts its efficiency from them.

The real schedule runs on meta tensors, rank by rank, with steps and collectives that only keep a trace.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._distributed.formulas import FORMULAS
from .._distributed.layout import Triangle
from .._distributed.matrix import ROWS, Sharded
from .._distributed.ranks import Ranks, Wait
from .._distributed.steps import Steps
from .._torch.registration import OPERATIONS

LATENCY = 30e-6  # seconds of a collective, beside those of its bytes
COLUMN_SECONDS = 0.12e-6  # A diagonal block's factorization is bound by its critical path.


class Trace(Ranks, Steps):
    """One rank's stand-in for both."""

    def __init__(self, rank: int, size: int) -> None:
        Steps.__init__(self, solves=True)
        self.rank, self.size = rank, size
        self.operations = self.sent = self.received = self.columns = 0
        self.started = 0
        # The operations and factored columns so far, a collective's index, and its bytes, or None for a wait.
        self.events: list[tuple[int, int, int, int | None]] = []

    def _collective(self, sent: int, received: int) -> Wait:
        index, self.started = self.started, self.started + 1
        self.sent, self.received = self.sent + sent, self.received + received
        self.events.append((self.operations, self.columns, index, max(sent, received)))
        return lambda: self.events.append((self.operations, self.columns, index, None))

    def _ring(self, size: int) -> Wait:
        """Each rank passes on what it gets."""
        return self._collective(size * (self.size > 1), size * (self.size > 1))

    def broadcast(self, x: Tensor, owner: int) -> Wait:
        return self._ring(x.nbytes)

    def all_reduce(self, x: Tensor, how: str = "SUM") -> Wait:
        return self._ring(2 * x.nbytes)

    def all_gather(self, parts: Tensor) -> Wait:
        return self._ring(parts[1:].nbytes)

    def all_to_all(self, received: Tensor, sent: Tensor, taken: Sequence[int], given: Sequence[int]) -> Wait:
        return self._collective(sent.nbytes, received.nbytes)

    def factor(self, x: Tensor, info: Tensor) -> None:
        self.operations += len(x) ** 3 // 3
        self.columns += len(x)

    def solve(self, a: Tensor, x: Tensor, of_a: Triangle) -> None:
        self.operations += len(a) * x.numel()

    def add_product(
        self, a: Tensor, b: Tensor, c: Tensor, alpha: Any, of_c: Triangle | None = None, beta: float = 1.0
    ) -> None:
        assert of_c and not of_c.upper
        self.operations += 2 * len(b) * _lower_entries(len(c), c.shape[1], of_c.diagonal)

    def subtract_in_order(self, a: Tensor, b: Tensor, c: Tensor, of_c: Triangle) -> None:
        self.add_product(a, b, c, -1.0, of_c)


def _lower_entries(rows: int, cols: int, diagonal: int) -> int:
    """Of `tril(diagonal)`."""

    def up_to(width: int) -> int:
        return max(width, 0) * (width + 1) // 2

    return up_to(rows + diagonal) - up_to(diagonal) - up_to(rows + diagonal - cols) + up_to(diagonal - cols)


def trace(n: int, rank: int, size: int, dtype: torch.dtype) -> Trace:
    found = Trace(rank, size)
    a = Sharded.of(torch.empty(0, device="meta"), (n, n), ROWS, found).new((), (n, n), ROWS, dtype)
    call = OPERATIONS["cholesky_ex"].call((a,), (False,), ())
    FORMULAS["cholesky_ex"].forward(found, call, a.new((), (n, n), ROWS, dtype))
    return found


def predicted_seconds(traces: Sequence[Trace], rate: float, bandwidth: float, overlaps: bool = True) -> float:
    """A collective runs beside the work, once all ranks have started it and the one before has ended."""
    waited = [0.0] * len(traces)
    ends: list[float] = []
    for events in zip(*(x.events for x in traces), strict=True):  # All ranks have the same sequence.
        clocks = [x[0] / rate + x[1] * COLUMN_SECONDS + idle for x, idle in zip(events, waited, strict=True)]
        _, _, index, size = events[0]
        if size is not None:
            ends.append(max(*clocks, *ends[-1:], 0) + LATENCY + max(x[3] or 0 for x in events) / bandwidth)
        if size is None or not overlaps:
            waited = [idle + max(ends[index] - now, 0) for idle, now in zip(waited, clocks, strict=True)]
    totals = zip(traces, waited, strict=True)
    return max(x.operations / rate + x.columns * COLUMN_SECONDS + idle for x, idle in totals)
