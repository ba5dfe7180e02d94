"""Times planned work on the GPU, in about a millisecond for each timing."""

import functools
from collections.abc import Sequence

import torch

from .._bench.timing import GraphTimer
from .._jit.driver import load_kernel
from .._jit.launch import Device, Executable
from .._jit.spec import Plan, Program
from .shapes import DTYPES, MATRIX_BYTES, Shape

_GRAPH_MICROSECONDS = 250
_MOST_CALLS = 16  # enough that the shortest graph outlasts the host's time to launch the next
_SCALARS = (1.0, 0.0, 0.0, 0.0, 0.0)


class Stopwatch(GraphTimer):
    """All shapes lie in one pool of operands."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
        with self.active():
            self._pool = {slot: allocate(MATRIX_BYTES) for slot in "abcd"}
        stream = self._stream.cuda_stream
        self._owner = Device(self._pool["d"].get_device(), lambda _: stream, allocate)

    def load(self, program: Program) -> None:
        load_kernel(program, self._owner.number)

    def microseconds(self, shape: Shape, works: Sequence[Plan]) -> list[float]:
        with self.active():
            # Zeros would draw less power than real data, and run faster.
            for slot in "ab":
                self._pool[slot].view(DTYPES[shape.precision])[: shape.elements[slot]].normal_()
            a, b, c, d = (self._pool[slot].data_ptr() for slot in "abcd")
            values = (a, a if shape.structure == "SYMMETRIC" else b, c * shape.adds, d, *_SCALARS)
            calls = [functools.partial(Executable(work, self._owner), *values) for work in works]
            first = self._between_events([*calls])
            # A first call finds the host cold, and would make a short one look long.
            shortest = min(self._between_events([calls[first.index(min(first))]] * 3))
            count = max(1, min(_MOST_CALLS, round(_GRAPH_MICROSECONDS / shortest)))
            replays = [self._capture(call, count)[0].replay for call in calls]
            # The first replay uploads the graph. The last round runs backwards, to even out the heat.
            times = self._between_events([*replays, *replays, *reversed(replays)])
        forwards, backwards = times[len(works) : 2 * len(works)], reversed(times[2 * len(works) :])
        return [min(pair) / count for pair in zip(forwards, backwards, strict=True)]
