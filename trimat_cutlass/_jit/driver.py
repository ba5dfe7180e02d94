"""The CUDA driver's side of a launch: contexts, loaded kernels, launch attributes and tensor maps."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver

from .pool import POOL
from .spec import Card, Launch, Program, Rates, TensorMap

_TENSOR_MAP_BYTES = 128
_MAX_RANK = 5
_DRIVER_INTERFACE = 12000  # the release whose signatures are meant


def fail(status: int, action: str) -> None:
    raise RuntimeError(f"trimat_cutlass could not {action}: {driver.CUresult(status).name}")


def checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0]:
        fail(result[0], action)
    return result[-1]


@functools.cache
def driver_card(device: int) -> Card:
    """`Card.of_device` without PyTorch, whose build may lack CUDA where JAX owns the GPU."""
    checked(driver.cuInit(0), "start CUDA")

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(driver.cuDeviceGetAttribute(which, device), "inspect the GPU")

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    name = checked(driver.cuDeviceGetName(256, device), "inspect the GPU").partition(b"\0")[0].decode()
    sizes = attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    return Card(capability, *sizes, Rates.of(capability, name))


@functools.cache
def _primary_context(device: int) -> Any:
    checked(driver.cuInit(0), "start CUDA")
    return checked(driver.cuDevicePrimaryCtxRetain(device), "open the GPU")


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(_primary_context(device)), "select the GPU")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


# Bounded because the list of programs is: sizes and strides are never compiled in.
@functools.cache
def load_kernel(program: Program, device: int) -> Any:
    """A kernel that may use all of the card's shared memory.

    It belongs to a library, not a module, so it runs in whichever context the caller has made current.
    """
    card, entry = driver_card(device), program.entry
    code = POOL.cubin(program, card.arch)
    attribute = driver.CUfunction_attribute
    with on_device(device):
        library = checked(driver.cuLibraryLoadData(code, None, None, 0, None, None, 0), f"load {entry}")
        kernel = checked(driver.cuLibraryGetKernel(library, entry.encode()), f"find {entry}")
        static = driver.cuKernelGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, device)
        dynamic = card.shared_bytes - checked(static, f"inspect {entry}")
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuKernelSetAttribute(limit, dynamic, kernel, device), f"give {entry} shared memory")
    return ctypes.c_void_p(int(kernel))


class RawCalls(NamedTuple):
    """What runs in every call or plan. The bindings make an object of each number, which takes far longer."""

    get_device: Any
    encode: Any
    launch: Any


@functools.cache
def raw_calls() -> RawCalls:
    def find(name: str, prototype: Any) -> Any:
        status, address, _ = driver.cuGetProcAddress(name.encode(), _DRIVER_INTERFACE, 0)
        checked((status,), f"find {name}")
        return prototype(ctypes.c_int)(int(address))

    # Only a launch can block, so only that lets other threads run.
    quick = (find(name, ctypes.PYFUNCTYPE) for name in ("cuCtxGetDevice", "cuTensorMapEncodeTiled"))
    return RawCalls._make((*quick, find("cuLaunchKernelEx", ctypes.CFUNCTYPE)))


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint32 * 16))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        *(
            (name, ctypes.c_uint32)
            for name in ("blocks", "grid_y", "grid_z", "threads", "block_y", "block_z")
        ),
        ("shared_bytes", ctypes.c_uint32),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint32),
    )

    @classmethod
    def of(cls, launch: Launch) -> "LaunchConfig":
        attributes = _attributes(launch.dependent_launch, launch.cluster_blocks)
        sizes = launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
        return cls(*sizes, 0, ctypes.addressof(attributes), len(attributes))


@functools.cache
def _attributes(dependent_launch: bool, cluster_blocks: int) -> Any:
    names, found = driver.CUlaunchAttributeID, []
    if dependent_launch:
        found.append(
            LaunchAttribute(int(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION), 0, (1,))
        )
    if cluster_blocks > 1:
        found.append(
            LaunchAttribute(int(names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), 0, (cluster_blocks, 1, 1))
        )
    return (LaunchAttribute * len(found))(*found)


@functools.cache
def _element_type(name: str) -> int:
    return int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}"))


@functools.cache
def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_uint32 * len(values))(*values)


_Longs = ctypes.c_uint64 * _MAX_RANK
_Storage = ctypes.c_char * (2 * _TENSOR_MAP_BYTES)
_MAP_OPTIONS = (
    _words((1,) * _MAX_RANK),
    int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
    int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
    int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
    int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
)


class EncodedMap:
    """A tensor map at `memory`. It follows its tensor's address, and `sizes` and `strides` may change."""

    __slots__ = ("address", "arguments", "memory", "sizes", "spec", "start", "storage", "strides")

    def __init__(self, spec: TensorMap) -> None:
        self.spec, self.address, self.start = spec, 0, ctypes.c_void_p()
        self.sizes, self.strides, self.storage = _Longs(*spec.sizes), _Longs(*spec.byte_strides), _Storage()
        self.memory = ctypes.addressof(self.storage) + -ctypes.addressof(self.storage) % _TENSOR_MAP_BYTES
        head = ctypes.c_void_p(self.memory), _element_type(spec.element), len(spec.sizes), self.start
        self.arguments = (*head, self.sizes, self.strides, _words(spec.box), *_MAP_OPTIONS)

    def point_at(self, address: int) -> None:
        self.start.value, self.address = address, 0
        if status := raw_calls().encode(*self.arguments):
            fail(status, f"encode {self.spec}")
        self.address = address
