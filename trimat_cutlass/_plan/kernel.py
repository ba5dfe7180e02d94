"""What a kernel says about itself, and the small things that all kernels plan with."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch

from .._jit.spec import Card, Repeat
from .builder import Builder
from .matrix import BATCH_RANK, Matrix

MAX_BLOCKS = 2**31 - 1
LINE_BYTES = 128  # of a tile in shared memory, and of the cache
RESERVED_SHARED_BYTES = 1024  # that the driver adds to each block
LONGEST_RUN = 8192  # terms that tensor cores, which truncate, may add in a row, as in tile/carry.cuh
HALF_TYPES = (torch.float16, torch.bfloat16)
CUDA_TYPES = {
    torch.float16: "trimat::Half",
    torch.bfloat16: "trimat::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "trimat::Complex<float>",
    torch.complex128: "trimat::Complex<double>",
}


class Problem(Protocol):
    """A call as a family's kernels see it: all but its addresses and scalars, which these name."""

    POINTERS: ClassVar[tuple[str, ...]]
    SCALARS: ClassVar[tuple[str, ...]]

    @property
    def repeats(self) -> tuple[Repeat, ...]: ...

    @property
    def traits(self) -> frozenset[str]:
        """All that a kernel must have to serve it, each in words that can follow "it does not take"."""


P = TypeVar("P", bound=Problem)


class Candidate(NamedTuple):
    """A kernel with one configuration, for one problem."""

    name: str
    plan: Callable[[Any, Builder], None]
    score: float = 0  # the least wins
    features: tuple[Any, ...] = ()  # that a cost model scored


@dataclass
class Kernel(Generic[P]):
    """It serves only the traits that it lists, so a new one is refused until the kernel has it."""

    name: str
    traits: frozenset[str]
    plan: Callable[[P, Builder], None]
    # Why the sizes, the layouts or the card rule it out, or None.
    limit: Callable[[P, Card], str | None] = lambda problem, card: None
    # Its configurations, if a cost model scores them. It may skip those that cannot beat the given score.
    candidates: Callable[[P, Card, Callable[[], float]], Iterable[Candidate]] | None = None

    def refusal(self, problem: P, card: Card) -> str | None:
        if missing := problem.traits - self.traits:
            return f"it does not take {' or '.join(sorted(missing))}"
        return self.limit(problem, card)


@dataclass
class TorchKernel(Kernel[P]):
    """It calls PyTorch, and so serves only whole calls. `plan` lists what `compute` launches besides."""

    # Takes the call's tensors by slot, and the values of the problem's SCALARS.
    compute: Callable[[P, Mapping[str, torch.Tensor], Sequence[float]], None] = field(kw_only=True)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Strides(ctypes.Structure):
    _fields_ = (("row", ctypes.c_int64), ("col", ctypes.c_int64), ("batch", ctypes.c_int64 * BATCH_RANK))

    @classmethod
    def of(cls, matrix: Matrix | None) -> "Strides":
        return cls(matrix.row_stride, matrix.col_stride, matrix.batch_strides) if matrix else cls()


def dtype_traits(*dtypes: torch.dtype) -> frozenset[str]:
    return frozenset(map(dtype_name, dtypes))
