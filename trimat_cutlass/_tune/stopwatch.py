"""Times plans on the GPU, in about a millisecond for each timing."""

import functools
from collections.abc import Sequence

import torch

from .._bench.timing import GraphTimer
from .._jit.launch import Device, Executable
from .._jit.spec import Plan
from .._products.problem import Product, Structure

_GRAPH_MICROSECONDS = 250
_MOST_CALLS = 16  # enough that the shortest graph outlasts the host's time to launch the next
_SCALARS = (1.0, 0.0, 1.0, 0.0, 0.0)


class Stopwatch(GraphTimer):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        stream, allocate = (
            self._stream.cuda_stream,
            functools.partial(torch.empty, dtype=torch.uint8, device=device),
        )
        self._owner = Device(allocate(0).get_device(), lambda _: stream, allocate)

    def microseconds(self, p: Product, plans: Sequence[Plan]) -> list[float]:
        with self.active():
            memory, addresses = {}, dict.fromkeys(p.POINTERS, 0)
            for x in filter(None, (p.a, p.b, p.c, p.d)):
                # Zeros would draw less power than real data, and run faster.
                count = x.pointer(p.batch).size // x.dtype.itemsize + 1
                memory[x.slot] = torch.randn(count, dtype=x.dtype, device=self.device)
                addresses[x.slot] = memory[x.slot][int(not x.aligned) :].data_ptr()
            if p.structure is Structure.SYMMETRIC:
                addresses[p.b.slot] = addresses[p.a.slot]
            calls = [
                functools.partial(Executable(plan, self._owner), *addresses.values(), *_SCALARS)
                for plan in plans
            ]
            for call in calls:  # loads its kernels
                call()
            first = self._between_events([*calls])
            # A first call finds the host cold, and would make a short one look long.
            shortest = min(self._between_events([calls[first.index(min(first))]] * 3))
            count = max(1, min(_MOST_CALLS, round(_GRAPH_MICROSECONDS / shortest)))
            replays = [self._capture(call, count)[0].replay for call in calls]
            # The first replay uploads the graph. The last round runs backwards, to even out the heat.
            times = self._between_events([*replays, *replays, *reversed(replays)])
        forwards, backwards = times[len(plans) : 2 * len(plans)], reversed(times[2 * len(plans) :])
        return [min(pair) / count for pair in zip(forwards, backwards, strict=True)]
