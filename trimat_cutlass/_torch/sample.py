"""What the commands, the benchmark and the tests know of an operation. A family's samples.py fills it in."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._jit.spec import Card, Launch
from .entry import bind
from .explanation import Explanation, explain_call

Sizes = tuple[int, ...]
# Rows of a result, their values in float64, and the spread of each: the root sum of squares of its terms.
Slices = Iterator[tuple[slice, Tensor, Tensor]]

ROLES = ("a", "b", "out")  # the first operand, the other operands, and the result with its addend
REAL_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMPLEX_TYPES = (torch.complex64, torch.complex128)
META = torch.device("meta")


class Flag(NamedTuple):
    label: str  # in the benchmark's tables
    meaning: str  # in --help


class Variant(NamedTuple):
    flags: tuple[str, ...] = ()
    column_major: tuple[str, ...] = ()  # roles
    unaligned: tuple[str, ...] = ()  # roles whose tensors are slices that start one element in
    conjugated: tuple[str, ...] = ()  # roles whose tensors are lazily conjugated, if they are complex


class Reference(NamedTuple):
    """The exact result. It is made a few rows at a time, since all of it may not fit in memory."""

    shape: Sizes
    slices: Callable[[], Slices]
    untouched: bool = False  # whether NaN stands for elements that the call must leave alone


class Contender(NamedTuple):
    call: Callable[[], Any]  # returns a tensor, or a tuple with one for each reference
    references: tuple[Reference, ...]
    # From the results to what the references stand for, where rounding may change the results themselves.
    observe: Callable[..., tuple[Tensor, ...]] = lambda *results: results


Peers = dict[str, Contender]


class Maker:
    """Makes the tensors of one sample: seeded normal numbers, laid out as the variant says."""

    def __init__(
        self, variant: Variant, dtype: torch.dtype, out_dtype: torch.dtype, device: torch.device
    ) -> None:
        self.variant, self.dtype, self.out_dtype, self._device = variant, dtype, out_dtype, device
        self._generator = None if device == META else torch.Generator(device).manual_seed(0)

    def has(self, flag: str) -> bool:
        return flag in self.variant.flags

    def __call__(self, role: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        by_columns, padding = role in self.variant.column_major, int(role in self.variant.unaligned)
        lines, length = (shape[-1], shape[-2]) if by_columns else shape[-2:]
        dtype = dtype or (self.out_dtype if role == "out" else self.dtype)
        stored = torch.empty(*shape[:-2], lines, length + padding, dtype=dtype, device=self._device)
        if self._generator is not None:
            stored.normal_(generator=self._generator)
        stored = stored[..., 1:] if padding else stored
        stored = stored.conj() if role in self.variant.conjugated else stored
        return stored.mT if by_columns else stored


@dataclass
class Sample:
    """One call of an operation. Making one does nothing slow to meta tensors."""

    make: Maker
    function: Callable[..., Any]
    args: tuple[Tensor, ...]
    keywords: dict[str, Any]
    references: tuple[Reference, ...]  # of the result, and then of any gradients
    counts: tuple[int, int]  # the useful multiply-adds, and the fewest elements read and written
    eager: Contender  # what a user would write in PyTorch
    peers: Mapping[str, Callable[[], Peers]] = field(default_factory=dict)  # other ways, by family
    gradient: Tensor | None = None  # of the result, where the backward pass is part of the call
    gradient_calls: Sequence[functools.partial[Tensor]] = ()  # to compile ahead

    def options(self, kernel: str | None) -> dict[str, Any]:
        make, options = self.make, {**self.keywords, "kernel": kernel}
        laid_out = "out" in make.variant.column_major + make.variant.unaligned
        needs_out = laid_out or make.out_dtype != make.dtype or options.get("fill", 0) is None
        if needs_out and self.gradient is None:
            options["out"] = make("out", *self.references[0].shape)
        return options

    def forward(self, kernel: str | None) -> Callable[..., Tensor]:
        return functools.partial(self.function, **self.options(kernel))

    def contender(self, kernel: str | None) -> Contender:
        forward = self.forward(kernel)
        if self.gradient is None:
            return Contender(functools.partial(forward, *self.args), self.references)
        return Contender(functools.partial(with_backward, forward, self.args, self.gradient), self.references)

    def explain(self, card: Card | None, kernel: str | None) -> list[Explanation]:
        """Of the call, and then of its gradients. Without a card they are for the tensors' device."""
        calls = [functools.partial(self.function, *self.args, **self.options(kernel)), *self.gradient_calls]
        return [explain_call(*bind(call.func, call.args, call.keywords), card) for call in calls]

    def useful_work(self) -> tuple[int, int]:
        """Real floating-point operations, and bytes."""
        (terms, elements), dtype = self.counts, self.make.dtype
        return (8 if dtype.is_complex else 2) * terms, elements * dtype.itemsize


class Recipe(NamedTuple):
    """How to make an operation's samples."""

    name: str
    build: Callable[..., Sample]  # from a Maker and the sizes
    size_names: str
    typical_sizes: Sizes
    flags: Mapping[str, Flag]
    strongest_peers: tuple[str, ...]  # families
    largest_sizes: Sizes = ()  # of the random shapes of `trimat bench cliffs`, if it takes part
    # Calls that between them need every program that users commonly do.
    spread: Callable[[], Iterable[tuple[Sizes, Variant]]] = tuple
    dtypes: tuple[torch.dtype, ...] = REAL_TYPES
    in_graphs: bool = True  # whether a CUDA graph can hold its peers; otherwise eager calls are timed

    def sample(
        self,
        sizes: Sizes,
        dtype: torch.dtype,
        variant: Variant,
        device: torch.device = META,
        out_dtype: torch.dtype | None = None,
    ) -> Sample:
        if len(sizes) != len(self.typical_sizes):
            raise ValueError(f"--shape has {len(sizes)} sizes, but {self.name} takes {self.size_names}")
        for flag in variant.flags:
            if flag not in self.flags:
                raise ValueError(f"{self.name} has no option {option_name(flag)}")
        return self.build(Maker(variant, dtype, out_dtype or dtype, device), *sizes)


def with_backward(
    forward: Callable[..., Tensor], args: Sequence[Tensor], gradient: Tensor
) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in args]
    result = forward(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, gradient)


def option_name(flag: str) -> str:
    return f"--{flag.replace('_', '-')}"


def launches(explained: Explanation) -> Sequence[Launch]:
    return explained._choice.plan.launches if explained._choice else ()
