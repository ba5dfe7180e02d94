"""Patches an executable for another length of an operand, such as a KV cache, without planning again.

It serves launches that promise to be linear in that length. The plans of two lengths then give the slope of
every number in them. A block of arguments is taken as one long integer, which is linear if its fields are.
"""

import math
from collections.abc import Iterator
from typing import Any

from .launch import BoundLaunch, Executable, locate
from .spec import Launch, Plan


def can_patch(first: Plan, second: Plan) -> bool:
    return (
        not first.repeats
        and [launch.program for launch in first.launches] == [launch.program for launch in second.launches]
        and all(launch.blocks_per_length is not None for launch in first.launches)
    )


def _numbers(plan: Plan, launch: Launch, bound: BoundLaunch) -> Iterator[tuple[Any, int, float]]:
    """Each number of a launch but its arguments, after the list and the index at which `bound` keeps it."""
    for index, value in enumerate(launch.values):
        yield bound.addends, index, locate(plan, value)[1]
    for spec, place in zip(launch.tensor_maps, bound.maps, strict=True):
        yield place, 2, locate(plan, spec.start)[1]
        yield from ((place[0].sizes, index, size) for index, size in enumerate(spec.sizes))
        yield from ((place[0].strides, index, stride) for index, stride in enumerate(spec.byte_strides))


class Patcher:
    """Changes an executable of `plan`, given the plan of an operand that is `distance` longer."""

    def __init__(self, executable: Executable, plan: Plan, longer: Plan, distance: int) -> None:
        def line(start: Any, end: Any) -> tuple[Any, Any]:
            slope, rest = divmod(end - start, distance)
            assert not rest, "a launch broke its promise to be linear"
            return start, slope

        self._executable, self._extra = executable, 0
        self._workspace = line(plan.workspace_bytes, longer.workspace_bytes)
        self._numbers, self._arguments, self._blocks, self._maps = [], [], [], []
        for bound, first, second in zip(executable.launches, plan.launches, longer.launches, strict=True):
            bound.addends = list(bound.addends)
            pairs = zip(_numbers(plan, first, bound), _numbers(longer, second, bound), strict=True)
            self._numbers += [(*x[:2], *line(x[2], y[2])) for x, y in pairs if x[2] != y[2]]
            start, end = (int.from_bytes(bytes(x.arguments), "little") for x in (first, second))
            self._arguments.append((memoryview(bound.arguments).cast("B"), *line(start, end)))
            if first.blocks_per_length:
                self._blocks.append((bound.config, first.blocks, first.blocks_per_length))
            maps = zip(bound.maps, first.tensor_maps, second.tensor_maps, strict=True)
            self._maps += [place[0] for place, x, y in maps if x != y]

    def patch(self, extra: int) -> None:
        """To an operand that is longer by `extra` than that of `plan`."""
        if extra == self._extra:
            return
        self._extra = extra
        self._executable.workspace_bytes = self._workspace[0] + extra * self._workspace[1]
        for place, index, start, slope in self._numbers:
            place[index] = start + extra * slope
        for memory, start, slope in self._arguments:
            memory[:] = (start + extra * slope).to_bytes(len(memory), "little")
        for config, blocks, blocks_per_length in self._blocks:
            config.blocks = blocks + math.ceil(extra * blocks_per_length)
        for encoded in self._maps:
            encoded.address = 0  # so that it is encoded again
