"""What an operation must say about itself. The rest of this package works from that alone."""

from __future__ import annotations

import abc
import ast
import collections
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .._plan.family import Family

Shape = tuple[int, ...]
Axes = tuple[str | None, ...]

RESULT_OPTIONS = "ScalarType? out_dtype, str? kernel"


class Call(NamedTuple):
    """The arguments of one call. `Operation.call` makes it, with named tuples of the flags and scalars."""

    tensors: tuple[Any, ...]  # None for an optional tensor that is absent
    flags: Any  # options that a plan depends on
    scalars: Any  # numbers that reach the kernel at launch
    out: Any = None
    out_dtype: torch.dtype | None = None
    kernel: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The first result's."""
        if self.out_dtype is not None:
            return self.out_dtype
        return self.tensors[0].dtype if self.out is None else self.out.dtype


class Output(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    column_major: bool = False  # each matrix, as the results of `torch.linalg` are

    @property
    def strides(self) -> Shape:
        axes = list(range(len(self.shape)))
        if self.column_major:
            axes[-2:] = axes[-1], axes[-2]
        strides, step = [1] * len(axes), 1
        for axis in reversed(axes):
            strides[axis], step = step, step * torch.sym_max(self.shape[axis], 1)
        return tuple(strides)


class Lowering(NamedTuple):
    """A call as the kernels see it."""

    problem: Any
    # For each of the problem's POINTERS, None or: an index into the call's tensors followed by its
    # results, and a view of that tensor.
    views: Sequence[tuple[int, Tensor] | None]
    scalars: Callable[..., tuple[float, ...]]  # from the scalars of any call with this plan to SCALARS


class Expectation(NamedTuple):
    """A claim that `verify` checks: each element of what is observed lies within `bound` of `exact`."""

    exact: Tensor
    bound: Tensor
    # From the results. A solve would observe its residual, which stays small where its error does not.
    observe: Callable[..., Tensor] = lambda result, *others: result


class Operation(abc.ABC):
    name: str
    # The arguments of its PyTorch op: tensors, flags (bool, SymInt), scalars (Scalar), and RESULT_OPTIONS if
    # it has them. "?" allows None. A released schema grows only at its end, by arguments with defaults.
    schema: str
    results = 1  # with more than one, the op returns a tuple, and `out` goes through several.py
    # The results that have no gradient, such as those that are only kept for `gradients`.
    constant_results: tuple[int, ...] = ()
    constant_if_real: tuple[int, ...] = ()  # such as a sign, which moves only if it is complex
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    operands = 2  # this many leading tensors share one dtype
    # The trailing dimensions that are not batch, of each tensor and then of each result.
    core_ranks: tuple[int, ...]
    in_place: int | None = None  # the tensor that kernels can overwrite as they read it
    saves_result = False  # whether `gradients` reads the results
    reads_layouts = True  # whether it looks at the sizes, strides or dtype of a tensor that it does not save
    # Whether callers may still change the first result in place. `gradients` then gets None for it.
    spares_result = False
    autocasts = True
    reads_conjugates = False  # whether its kernels read a lazily conjugated input in place
    stay_wide: tuple[str, ...] = ()  # the tensors that autocast turns to float32 rather than narrowing them
    sums_broadcasts = False  # whether its results are summed over the batch to the shapes of its tensors

    # Set by `register`.
    functional: Any
    mutating: Any
    record: Callable[..., Any]
    # Set by _distributed/. From the operation and a call on DTensors: its results, if it has a matrix that
    # is sharded by rows or columns, and else None. It takes the placement of `out`, but does not fill it.
    across_ranks: Callable[..., tuple[Any, ...] | None] | None = None

    def __init__(self) -> None:
        parameters = [text.replace("=", " ").split() for text in self.schema.split(",")]
        kinds = {name: kind for kind, name, *_ in parameters}
        self._names = tuple(kinds)
        self._defaults = {name: ast.literal_eval(default[0]) for _, name, *default in parameters if default}
        own = [item for item in kinds.items() if item[0] not in ("out_dtype", "kernel")]
        self.tensors = tuple(p for p in own if p[1].startswith("Tensor"))
        self.scalars = tuple(p for p in own if p[1].startswith("Scalar"))
        self.flags = tuple(p for p in own if p not in self.tensors + self.scalars)
        self._flags_type: Any = collections.namedtuple("Flags", dict(self.flags))  # type: ignore[misc]
        self._scalars_type: Any = collections.namedtuple("Scalars", dict(self.scalars))  # type: ignore[misc]
        in_call = [name for name, _ in self.tensors + self.flags + self.scalars] + ["out_dtype", "kernel"]
        self._order = tuple(map(in_call.index, self._names))

    def call(
        self,
        tensors: Sequence[Any],
        flags: Sequence[Any],
        scalars: Sequence[Any],
        out: Any = None,
        out_dtype: torch.dtype | None = None,
        kernel: str | None = None,
    ) -> Call:
        return Call(
            tuple(tensors), self._flags_type(*flags), self._scalars_type(*scalars), out, out_dtype, kernel
        )

    def named_call(self, arguments: dict[str, Any], out: Any = None) -> Call:
        tensors, flags, scalars = (
            [arguments[name] for name, _ in group] for group in (self.tensors, self.flags, self.scalars)
        )
        return self.call(tensors, flags, scalars, out, arguments.get("out_dtype"), arguments.get("kernel"))

    def unpack(self, arguments: Sequence[Any], out: Any = None) -> Call:
        """The call that the dispatcher's arguments stand for. It leaves out trailing defaults."""
        return self.named_call(self._defaults | dict(zip(self._names, arguments, strict=False)), out)

    def flatten(self, call: Call) -> list[Any]:
        """The arguments of the schema."""
        values = (*call.tensors, *call.flags, *call.scalars, call.out_dtype, call.kernel)
        return [values[index] for index in self._order]

    @abc.abstractmethod
    def shape(self, call: Call) -> Shape:
        """The first result's shape. It makes the checks that are this operation's own."""

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        return [Output(shape, call.dtype)]

    @abc.abstractmethod
    def compute(self, call: Call, *results: Any) -> None:
        """The `torch` kernel. A result may alias an input, and may be wider than any public call allows."""

    @abc.abstractmethod
    def gradients(
        self, call: Call, result: Any, grad: Any, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """One for each tensor. With several results, `result` and `grad` are tuples. A grad may be None.

        Autograd adds up a gradient that is broadcast, and then rounds it to its tensor's dtype.
        """

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Any:
        raise NotImplementedError(f"trimat_cutlass.{self.name} has no forward-mode derivative")

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        """The tensors whose values `gradients` reads. It gets meta tensors or None for the others."""
        return [True] * len(needed)

    def axes(self, call: Call) -> Sequence[Axes]:
        """Names for the core dimensions of each tensor and then of each result, for sharding.

        Dimensions of one name are split together, and None is never split. A name that the result lacks
        is summed over.
        """
        return [(None,) * rank for rank in self.core_ranks]

    def later_part(self, call: Call) -> Call:
        """The call for all shards of a sum but the first, without what must be added only once."""
        return call

    def finish_sum(self, total: Tensor) -> Tensor:
        """Restores what adding up the shards may have broken."""
        return total

    def overwritten(self, call: Call) -> int | None:
        """`in_place`, for an operation where that depends on the call."""
        return self.in_place

    def takes_out(self, call: Call) -> bool:
        """Whether kernels can write the layout of `call.out`. If not, the result is copied there."""
        return True

    def step_bytes(self, call: Call, result: Tensor) -> int:
        """The workspace beyond which a step of its plan goes by pieces, which are slower."""
        return 320 * 2**20

    def as_matrices(self, call: Call) -> Call:
        """The same call with views that mean the same when leading dimensions are added."""
        return call

    def kept(self, call: Call) -> Tensor:
        """For a call with `fill=None`, a mask of the entries of `out` that stay as they were."""
        raise NotImplementedError

    def variant(self, scalars: tuple[Any, ...]) -> object:
        """All that a plan depends on in the scalars, besides their types."""
        return None

    def growth(self, tensors: Sequence[Any], flags: Sequence[Any]) -> tuple[int, Hashable] | None:
        """For a call on a KV cache that grows: its length, and all else in its sizes, strides and flags.

        Calls that differ only in that length share a plan. The call has not been checked.
        """
        return None


class KernelOperation(Operation):
    """An operation with CUDA kernels of its own. Any other is made of such operations, in `compute`."""

    def bind(self, arguments: dict[str, Any]) -> tuple[KernelOperation, Call]:
        """The operation and the call that the arguments of its public function stand for."""
        return self, self.named_call(arguments, arguments.get("out"))

    @abc.abstractmethod
    def family(self) -> Family[Any]:
        """Import it in here, so that the package's import stays short."""

    @abc.abstractmethod
    def lower(self, call: Call, *results: Any) -> Lowering:
        """Describes a call whose first result is not empty. It may only take views, and must accept meta."""

    @abc.abstractmethod
    def expected(self, call: Call, reference: Callable[[Call], Any]) -> Sequence[Expectation]:
        """`reference` runs a call with float64 results."""


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def keeps_part_of_out(call: Call) -> bool:
    return getattr(call.scalars, "fill", 0) is None
