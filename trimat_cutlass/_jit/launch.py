"""Loads programs and launches them, with as little work per call as possible."""

import contextlib
import ctypes
import functools
import itertools
import operator
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from . import cache
from .spec import Card, Launch, Program, Repeat, TensorMap, Work

_WORKSPACE_ALIGNMENT = 256
_TENSOR_MAP_BYTES = 128


def _checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0]:
        raise RuntimeError(f"trimat_cutlass could not {action}: {result[0].name}")
    return result[-1]


@functools.cache
def _primary_context(device: int) -> int:
    torch.cuda.init()
    handle = _checked(driver.cuDeviceGet(device), "find the GPU")
    return int(_checked(driver.cuDevicePrimaryCtxRetain(handle), "open the GPU"))


@contextlib.contextmanager
def _on_device(device: int) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(_primary_context(device)), "select the GPU")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


# Bounded because the list of programs is: sizes and strides are never compiled in.
@functools.cache
def _function(program: Program, device: int) -> Any:
    """Loads the program, and lets it use all of the card's shared memory."""
    card, entry = Card.of_device(device), program.entry
    code = cache.cubin(program, card.arch)
    attribute = driver.CUfunction_attribute
    with _on_device(device):
        module = _checked(driver.cuModuleLoadData(code), f"load {entry}")
        function = _checked(driver.cuModuleGetFunction(module, entry.encode()), f"find {entry}")
        static = driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        dynamic = card.shared_bytes - _checked(static, f"inspect {entry}")
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, dynamic), f"give {entry} shared memory")
    return function


class _BoundMap:
    """A tensor map that follows its tensor's address."""

    __slots__ = ("address", "handle", "index", "memory", "spec", "storage")

    def __init__(self, spec: TensorMap, index: int) -> None:
        self.spec, self.index, self.address = spec, index, 0
        self.storage = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        self.memory = ctypes.addressof(self.storage) + -ctypes.addressof(self.storage) % _TENSOR_MAP_BYTES
        self.handle = driver.CUtensorMap(_ptr=self.memory)

    def point_at(self, address: int) -> None:
        if self.address:
            _checked(driver.cuTensorMapReplaceAddress(self.handle, address), "move a tensor map")
        else:
            self._encode(address)
        self.address = address

    def _encode(self, address: int) -> None:
        spec = self.spec
        result = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{spec.element}"),
            len(spec.sizes),
            address,
            [driver.cuuint64_t(size) for size in spec.sizes],
            [driver.cuuint64_t(stride) for stride in spec.byte_strides],
            [driver.cuuint32_t(size) for size in spec.box],
            [driver.cuuint32_t(1)] * len(spec.sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        encoded = _checked(result, f"encode {spec}")
        ctypes.memmove(self.memory, encoded.getPtr(), _TENSOR_MAP_BYTES)


def _attributes(launch: Launch) -> Iterator[Any]:
    if launch.overlaps_previous:
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        yield overlap
    if launch.cluster_blocks > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = cluster.value.clusterDim
        shape.x, shape.y, shape.z = launch.cluster_blocks, 1, 1
        yield cluster


class _BoundLaunch:
    """A launch with its arguments packed, all but those that change from call to call."""

    def __init__(self, launch: Launch, function: Any, slots: Sequence[str], scalars: Sequence[str]) -> None:
        self.entry, self.function = launch.program.entry, function
        self.arguments = type(launch.arguments).from_buffer_copy(launch.arguments)
        self.pack = struct.Struct("".join("d" if slot in scalars else "Q" for slot in launch.slots)).pack_into
        indices = [slots.index(slot) for slot in launch.slots]
        self.select = operator.itemgetter(*indices) if indices[1:] else lambda values: (values[indices[0]],)
        self.maps = [_BoundMap(spec, slots.index(spec.slot)) for spec in launch.tensor_maps]
        addresses = [ctypes.addressof(self.arguments), *(bound.memory for bound in self.maps)]
        self.parameters = (ctypes.c_void_p * len(addresses))(*addresses)
        self.parameters_address = ctypes.addressof(self.parameters)

        self.stream = 0
        self.config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        if attributes := list(_attributes(launch)):
            config.attrs, config.numAttrs = attributes, len(attributes)

    def run(self, values: tuple[Any, ...], stream: int) -> None:
        self.pack(self.arguments, 0, *self.select(values))
        for bound in self.maps:
            if values[bound.index] != bound.address:
                bound.point_at(values[bound.index])
        if stream != self.stream:
            self.config.hStream = self.stream = stream
        result = driver.cuLaunchKernelEx(self.config, self.function, self.parameters_address, 0)
        if result[0]:
            _checked(result, f"launch {self.entry}")


class Executable:
    """Work made ready for one device. Call it with the addresses of `pointers`, then the `scalars`.

    It runs on the device's current stream, from any thread.
    """

    def __init__(
        self,
        work: Work,
        pointers: Sequence[str],
        scalars: Sequence[str],
        device: int,
        repeats: Sequence[Repeat] = (),
    ) -> None:
        self._device, self._torch_device = device, torch.device("cuda", device)
        self._context = _primary_context(device)
        self._current_stream = torch._C._cuda_getCurrentRawStream
        self._slots = (*pointers, *scalars, "null", *work.workspace)
        self._repeats = tuple(repeats)
        sizes = (size + -size % _WORKSPACE_ALIGNMENT for size in work.workspace.values())
        *self._workspace_offsets, self._workspace_bytes = itertools.accumulate(sizes, initial=0)
        self._launches = [
            _BoundLaunch(launch, _function(launch.program, device), self._slots, scalars)
            for launch in work.launches
        ]
        # The packed arguments are shared, and the driver reads them with the GIL released.
        self._lock = threading.Lock()

    def __call__(self, *given: float) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != self._context:
            with _on_device(self._device):
                return self(*given)
        values = (*given, 0)
        if self._workspace_offsets:
            # PyTorch's allocator keeps freed memory for this stream, so it outlives the kernels.
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._torch_device)
            base = workspace.data_ptr()
            values += tuple([base + offset for offset in self._workspace_offsets])
        stream = self._current_stream(self._device)
        with self._lock:
            for current in self._repeated(values) if self._repeats else (values,):
                for launch in self._launches:
                    launch.run(current, stream)
        return None

    def _repeated(self, values: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        for position in itertools.product(*(range(repeat.times) for repeat in self._repeats)):
            moved = dict(zip(self._slots, values, strict=True))
            for index, repeat in zip(position, self._repeats, strict=True):
                for slot, step in repeat.byte_steps:
                    moved[slot] += index * step
            yield tuple(moved.values())
