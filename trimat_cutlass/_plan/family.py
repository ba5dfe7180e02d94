"""The kernels of one kind of problem, and the choice among them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from .._jit.source import full_source
from .._jit.spec import Card, Plan
from .builder import Builder
from .kernel import Candidate, Kernel, P, TorchKernel
from .select import select

OLDEST_CAPABILITY = 80


class Choice(NamedTuple):
    kernel: str
    reason: str
    plan: Plan
    in_torch: TorchKernel[Any] | None = None  # which runs instead of the plan

    @property
    def source(self) -> str:
        """The CUDA text of the main launch: helpers that pack or add up are not the plan."""
        return "" if self.in_torch else full_source(self.plan.main.program)


@dataclass(frozen=True)
class Family(Generic[P]):
    kernels: Mapping[str, Kernel[P]]
    # The names of the kernels that may be the default, each with its reason. See `select`.
    heuristic: Callable[[P, Card], Iterable[tuple[str, str]]]
    # Each names kernels that must not be the default, though they could serve.
    filters: Sequence[Callable[[P, Card], Iterable[str]]] = ()
    # Smaller problems that do the same in turn, or none. They are for a step that needs too much workspace.
    split: Callable[[P], Sequence[P]] = lambda problem: ()

    def check_name(self, name: str) -> None:
        if name not in self.kernels:
            raise ValueError(
                f"kernel={name!r} does not exist here; expected one of {[*self.kernels, 'torch']}"
            )

    def candidates(self, problem: P, card: Card) -> tuple[str, ...]:
        return tuple(name for name, kernel in self.kernels.items() if kernel.refusal(problem, card) is None)

    def filtered(self, problem: P, card: Card) -> set[str]:
        return {name for names in self.filters for name in names(problem, card)}

    def choose(
        self, problem: P, card: Card, forced: str | None = None, step_bytes: float = math.inf
    ) -> Choice:
        """Plans a whole call. A step that needs more than `step_bytes` of workspace goes by pieces."""
        if card.capability < OLDEST_CAPABILITY:
            raise RuntimeError(
                f"trimat_cutlass needs an Ampere or newer GPU (sm_{OLDEST_CAPABILITY} or later), but this "
                f'one is sm_{card.capability}. Use a newer card, or pass kernel="torch" for plain PyTorch.'
            )
        builder = Builder(card, problem.POINTERS, problem.SCALARS, problem.repeats, step_bytes)
        name, reason = self.add(problem, builder, forced)
        kernel = self.kernels[name]
        return Choice(name, reason, builder.finish(), kernel if isinstance(kernel, TorchKernel) else None)

    def add(self, problem: P, builder: Builder, forced: str | None = None) -> tuple[str, str]:
        """Plans one step of a call, by the kernel `forced` or else the default. Says which, and why."""
        candidate, reason = self.pick(problem, builder.card, forced)
        mark = builder.mark()
        with builder:
            candidate.plan(problem, builder)
        is_too_large = not forced and builder.bytes_since(mark) > builder.step_bytes
        if is_too_large and (pieces := self.split(problem)):
            builder.undo_since(mark)
            choices = [self.add(piece, builder) for piece in pieces]
            return choices[0]
        return candidate.name, reason

    def pick(self, problem: P, card: Card, forced: str | None = None) -> tuple[Candidate, str]:
        if forced is None:
            filtered, listed = self.filtered(problem, card), self.heuristic(problem, card)
            return select(((self.kernels[x], why) for x, why in listed if x not in filtered), problem, card)
        self.check_name(forced)
        if refusal := self.kernels[forced].refusal(problem, card):
            raise ValueError(f"kernel={forced!r} cannot serve this call: {refusal}")
        return Candidate(forced, self.kernels[forced].plan), f"forced by kernel={forced!r}"
