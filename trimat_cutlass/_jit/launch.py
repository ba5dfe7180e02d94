"""Launches a plan, with as little to do for each call as possible."""

import ctypes
import functools
import itertools
import operator
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .driver import EncodedMap, LaunchConfig, fail, load_kernel, on_device, raw_calls
from .spec import Launch, Plan, Pointer, Value

# A call's values are its pointers and scalars, and then these two.
_ZERO, _WORKSPACE = -2, -1
_Number = ctypes.c_int * 1
_Addresses = ctypes.c_void_p * 8  # of a kernel's parameters


def locate(plan: Plan, value: Value) -> tuple[int, float]:
    """Which of a call's values this one is made from, and what is added to that."""
    if isinstance(value, Pointer):
        if buffer := plan.workspace.get(value.slot):
            return _WORKSPACE, buffer.offset + value.offset
        return plan.pointers.index(value.slot), value.offset
    if isinstance(value, str):
        return len(plan.pointers) + plan.scalars.index(value), 0
    return _ZERO, value or 0


@functools.cache
def _packer(types: tuple[type, ...]) -> Callable[..., None]:
    return struct.Struct("".join("Q" if t in (Pointer, type(None)) else "d" for t in types)).pack_into


class BoundLaunch:
    """A launch with its arguments packed, all but those that change from call to call."""

    def __init__(self, plan: Plan, launch: Launch, device: int) -> None:
        self.entry, self.kernel = launch.program.entry, load_kernel(launch.program, device)
        self.arguments = type(launch.arguments).from_buffer_copy(launch.arguments)
        self.pack = _packer(tuple(map(type, launch.values)))
        indices, addends = zip(*[locate(plan, value) for value in launch.values], strict=True)
        self.select = operator.itemgetter(*indices) if indices[1:] else lambda values: (values[indices[0]],)
        self.addends: Sequence[float] = addends if any(addends) else ()
        self.maps: list[Any] = [[EncodedMap(x), *locate(plan, x.start)] for x in launch.tensor_maps]
        addresses = [ctypes.addressof(self.arguments), *[encoded.memory for encoded, _, _ in self.maps]]
        self.config, self.stream, self.launch = LaunchConfig.of(launch), 0, raw_calls().launch
        self.parameters = ctypes.byref(self.config), self.kernel, _Addresses(*addresses), None

    def run(self, values: tuple[Any, ...], stream: int) -> None:
        own = self.select(values)
        self.pack(self.arguments, 0, *(map(operator.add, own, self.addends) if self.addends else own))
        for encoded, index, offset in self.maps:
            if values[index] + offset != encoded.address:
                encoded.point_at(values[index] + offset)
        if stream != self.stream:
            self.config.stream = self.stream = stream
        if status := self.launch(*self.parameters):
            fail(status, f"launch {self.entry}")


class Device(NamedTuple):
    """A GPU as its owner hands it out."""

    number: int
    current_stream: Callable[[int], int]  # from the number
    # Memory that stays valid for the work on that stream, also once the object with its data_ptr() is gone.
    allocate: Callable[[int], Any]


class Executable:
    """A plan made ready for one device. Call it with the addresses of its pointers, then its scalars.

    It runs from any thread, on the device's current stream.
    """

    def __init__(self, plan: Plan, device: Device) -> None:
        self._device, self._current_stream, self._allocate = device
        self._pointers, self._repeats, self._get_device = plan.pointers, plan.repeats, raw_calls().get_device
        self.workspace_bytes = plan.workspace_bytes
        self.launches = [BoundLaunch(plan, launch, device.number) for launch in plan.launches]
        # The packed arguments are shared, and the driver reads them with the GIL released.
        self._lock = threading.Lock()

    def __call__(self, *given: float) -> None:
        # Any context of the device will do. Leaving a green one would lose the order of its stream.
        current = _Number()
        if self._get_device(current) or current[0] != self._device:
            with on_device(self._device):
                return self(*given)
        if self.workspace_bytes:
            workspace = self._allocate(self.workspace_bytes)
            values = (*given, 0, workspace.data_ptr())
        else:
            values = (*given, 0, 0)
        stream = self._current_stream(self._device)
        with self._lock:
            for moved in self._repeated(values) if self._repeats else (values,):
                for launch in self.launches:
                    launch.run(moved, stream)
        return None

    def _repeated(self, values: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        for position in itertools.product(*(range(repeat.times) for repeat in self._repeats)):
            moved = list(values)
            for index, repeat in zip(position, self._repeats, strict=True):
                for slot, step in repeat.byte_steps:
                    moved[self._pointers.index(slot)] += index * step
            yield tuple(moved)
