"""Joins launches into the plan of one call, and lays out their temporary memory."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._jit.spec import Buffer, Card, Launch, Plan, Pointer, Repeat
from .matrix import Matrix

BUFFER_ALIGNMENT = 128


class Builder:
    """Launches run in the order in which they are added.

    `with builder:` opens a scope. The buffers that are made within it end with it, and later ones reuse
    their memory.
    """

    def __init__(
        self,
        card: Card,
        pointers: tuple[str, ...],
        scalars: tuple[str, ...],
        repeats: tuple[Repeat, ...] = (),
        step_bytes: float = math.inf,
    ) -> None:
        self.card, self.repeats, self.step_bytes = card, repeats, step_bytes
        self._pointers, self._scalars = pointers, scalars
        self._launches: list[Launch] = []
        self._main_index: int | None = None
        self._beside_index: int | None = None
        self._workspace: dict[str, Buffer] = {}
        self._tops = [0]  # the end of the memory in use, for each open scope

    def __enter__(self) -> None:
        self._tops.append(self._tops[-1])

    def __exit__(self, *error: object) -> None:
        self._tops.pop()

    def buffer(self, name: str, size: int) -> Pointer:
        """Uninitialised bytes."""
        slot = f"{name} {len(self._workspace)}"
        self._workspace[slot] = Buffer(self._tops[-1], size)
        self._tops[-1] += size + -size % BUFFER_ALIGNMENT
        return Pointer(slot, 0, size)

    def matrix(
        self, name: str, dtype: torch.dtype, batch: Sequence[int], rows: int, cols: int, row_stride: int
    ) -> Matrix:
        """Uninitialised row-major matrices. They broadcast along the sizes of `batch` that are 1."""
        area = rows * row_stride
        steps = tuple(area * math.prod(batch[axis + 1 :]) * (size > 1) for axis, size in enumerate(batch))
        slot = self.buffer(name, area * math.prod(batch) * dtype.itemsize).slot
        return Matrix(slot, dtype, rows, cols, row_stride, 1, steps, aligned=True)

    def launch(self, launch: Launch, main: bool = True) -> None:
        """The first main launch is the one that `explain` shows. Those that copy or add up are not main."""
        if main and self._main_index is None:
            self._main_index = len(self._launches)
        if self.card.capability < 90:  # before Hopper, a kernel always waits for the one before it
            launch = launch._replace(dependent_launch=False)
        self._launches.append(launch._replace(beside_previous=True) if self.next_runs_beside else launch)

    @contextlib.contextmanager
    def beside_last(self, taken_sms: int) -> Iterator[None]:
        """Look-ahead in one stream: a product that is added within runs beside the last launch, on Hopper.

        Neither may use what the other writes. That launch, whose buffers must still be in scope, keeps
        `taken_sms` busy, and calls let_next_kernel_start() only after wait_for_previous_kernel(). A product
        that first copies an operand, or is not for the `sm90` engine, waits as usual.
        """
        card, self._beside_index = self.card, len(self._launches)
        self.card = card._replace(sm_count=card.sm_count - taken_sms)
        yield
        self.card, self._beside_index = card, None

    @property
    def next_runs_beside(self) -> bool:
        return self._beside_index == len(self._launches)

    def launch_helper(self, *launch: Any, **options: Any) -> None:
        """From the fields of a `Launch` that is not main, and whose kernel allows a dependent launch."""
        self.launch(Launch(*launch, **options)._replace(dependent_launch=True), main=False)

    def mark(self) -> tuple[int, int, int | None]:
        return len(self._launches), len(self._workspace), self._main_index

    def bytes_since(self, mark: tuple[int, int, int | None]) -> int:
        """The most workspace that the steps since then have added to that of the open scopes."""
        buffers = itertools.islice(self._workspace.values(), mark[1], None)
        return max(map(sum, buffers), default=0) - self._tops[-1]

    def undo_since(self, mark: tuple[int, int, int | None]) -> None:
        launches, buffers, self._main_index = mark
        del self._launches[launches:]
        while len(self._workspace) > buffers:
            self._workspace.popitem()

    def finish(self) -> Plan:
        launches, main_index = tuple(self._launches), self._main_index or 0
        return Plan(launches, self._pointers, self._scalars, self._workspace, self.repeats, main_index)
