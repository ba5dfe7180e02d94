"""Plain descriptions of cards, programs and launches. Making one needs no GPU."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

# Shared memory that one block may ask for, in KiB. Cards not listed get the smallest.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 107: 227, 110: 227}
_FLAGSHIP_SM_COUNTS = {80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 120: 170}
_TYPICAL_NAMES = {86: "GeForce", 89: "GeForce", 90: "H100", 120: "GeForce"}


class Rates(NamedTuple):
    """What a card's published rates say. docs/cards.md has the ratios.

    Between `slow_tf32` and `fast_tf32` lie the cards on which 3xTF32 is neither known to lose nor to win.
    """

    slow_tf32: bool = False  # 3xTF32 loses to CUDA cores
    fast_tf32: bool = False  # 3xTF32, as our kernels issue it, is well ahead of CUDA cores
    slow_float64: bool = False  # a small fraction of float32, or not known to be more
    slow_mma_sync: bool = False  # the tensor cores' peak needs tcgen05
    known: bool = True  # if not, the others are only cautious guesses

    @classmethod
    def of(cls, capability: int, name: str) -> Rates:
        """`name` is the driver's, such as "NVIDIA H20-3e"."""
        words = set(re.findall(r"[A-Za-z0-9]+", name))
        if capability == 90:  # one architecture, sold with different units cut
            return next((_HOPPERS[word] for word in _HOPPERS if word in words), _UNKNOWN)
        rates = _ARCHITECTURES.get(capability, _UNKNOWN)
        return rates._replace(slow_tf32=True) if "GeForce" in words else rates


_UNKNOWN = Rates(slow_float64=True, known=False)
_HOPPERS = {
    **dict.fromkeys(("H100", "H200", "GH200"), Rates(fast_tf32=True)),
    "H800": Rates(fast_tf32=True, slow_float64=True),
    "H20": Rates(slow_tf32=True, slow_float64=True),
}
_ARCHITECTURES = {
    80: Rates(fast_tf32=True),
    **dict.fromkeys((86, 87, 89, 120, 121), Rates(slow_float64=True)),
    100: Rates(slow_mma_sync=True),
    # CUDA 12 calls sm_110 sm_101.
    **dict.fromkeys((101, 103, 107, 110), Rates(slow_float64=True, slow_mma_sync=True)),
}


class Card(NamedTuple):
    """What dispatch needs to know of a GPU."""

    capability: int  # 90 for sm_90
    sm_count: int
    shared_bytes: int
    rates: Rates = Rates()

    @classmethod
    def typical(cls, capability: int) -> Card:
        """A card of this architecture, for planning where there is no GPU."""
        sm_count = _FLAGSHIP_SM_COUNTS.get(capability, 128)
        rates = Rates.of(capability, _TYPICAL_NAMES.get(capability, ""))
        return cls(capability, sm_count, _SHARED_KIB.get(capability, 99) * 1024, rates)

    @classmethod
    def of_device(cls, index: int) -> Card:
        device = torch.cuda.get_device_properties(index)
        capability = device.major * 10 + device.minor
        shared_bytes = device.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
        rates = Rates.of(capability, device.name)
        return cls(capability, device.multi_processor_count, shared_bytes, rates)

    @property
    def arch(self) -> str:
        # wgmma exists only in the "a" target.
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"


class Program(NamedTuple):
    """One kernel to compile. `text` may include files of custom_kernels/ by their relative path."""

    entry: str  # its extern "C" name
    label: str  # what tells it from the other programs of its family, for people
    text: str
    needs_cutlass: bool = False


class Pointer(NamedTuple):
    """Memory that a launch uses: `size` bytes, from `offset` bytes into a call's tensor or a buffer."""

    slot: str
    offset: int
    size: int
    writes: bool = False


# An 8-byte argument: an address, the name of one of the call's scalars, a constant, or a null pointer.
Value = Pointer | str | float | None


class TensorMap(NamedTuple):
    """A TMA descriptor with the 128-byte swizzle. Dimensions run from the contiguous one outwards."""

    start: Pointer
    element: str  # the end of a CU_TENSOR_MAP_DATA_TYPE_ name
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of all dimensions but the first
    box: tuple[int, ...]


class Launch(NamedTuple):
    """One launch of `kernel(arguments, *tensor_maps)`. `values` fill the first fields of `arguments`."""

    program: Program
    blocks: int
    threads: int
    arguments: ctypes.Structure
    values: tuple[Value, ...]
    shared_bytes: int = 0
    tensor_maps: tuple[TensorMap, ...] = ()
    # Programmatic dependent launch: the kernel calls wait_for_previous_kernel() before it touches memory.
    dependent_launch: bool = False
    cluster_blocks: int = 1
    # A promise that every other number here is linear in the length of a growing operand: see patching.py.
    blocks_per_length: float | None = None
    beside_previous: bool = False  # whether it may run at the same time: see Builder.beside_last


class Buffer(NamedTuple):
    """Temporary memory, in bytes of the call's one allocation."""

    offset: int
    size: int


class Repeat(NamedTuple):
    """A loop on the host: the plan runs `times` times, and each pointer advances by its bytes."""

    times: int
    byte_steps: tuple[tuple[str, int], ...]


class Plan(NamedTuple):
    """All that one call launches. It is given the addresses of `pointers`, and then the `scalars`."""

    launches: tuple[Launch, ...]
    pointers: tuple[str, ...]
    scalars: tuple[str, ...]
    workspace: Mapping[str, Buffer]
    repeats: tuple[Repeat, ...] = ()
    main_index: int = 0

    @property
    def main(self) -> Launch:
        return self.launches[self.main_index]

    @property
    def workspace_bytes(self) -> int:
        return max([offset + size for offset, size in self.workspace.values()], default=0)
