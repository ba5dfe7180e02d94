"""What would run for a call, found without running it."""

from dataclasses import dataclass, field

from .._jit.spec import Card, Plan
from .._plan.family import OLDEST_CAPABILITY, Choice
from . import call_cache
from .operation import Call, KernelOperation, Lowering
from .overlap import extent


@dataclass(frozen=True)
class Explanation:
    """From `explain`: the `kernel`, the `reason` for it, its `source`, and the `candidates` for `kernel=`.

    Example:
        >>> tc.explain(tc.syrk, torch.eye(2)).kernel  # for CPU tensors
        'torch'
    """

    kernel: str
    reason: str
    candidates: tuple[str, ...]
    _choice: Choice | None = field(default=None, repr=False, compare=False)

    @property
    def source(self) -> str:
        """The CUDA text of the kernel. It is empty for `torch` and `panels`."""
        return self._choice.source if self._choice else ""


def explain_call(op: KernelOperation, call: Call, card: Card | None = None) -> Explanation:
    shape = call_cache.check_fully(op, call)
    card = card or call_cache.card_of(call.tensors[0].device)
    reason = call_cache.reason_for_torch(call, shape, card)
    if card is None or 0 in shape or (reason and card.capability < OLDEST_CAPABILITY):
        assert reason
        return Explanation("torch", reason, ("torch",))
    results = call_cache.blank_results(op, call, shape)
    lowering = op.lower(
        call._replace(tensors=call_cache.resolved(call.tensors, op.reads_conjugates)), *results
    )
    candidates = (*op.family().candidates(lowering.problem, card), "torch")
    if reason:
        return Explanation("torch", reason, candidates)
    choice = op.family().choose(lowering.problem, card, call.kernel, op.step_bytes(call, results[0]))
    if not choice.in_torch:
        validate_for(choice.plan, card, call, lowering)
    return Explanation(choice.kernel, choice.reason, candidates, choice)


def validate_for(plan: Plan, card: Card, call: Call, lowering: Lowering) -> None:
    """Checks a plan against the call's real tensors."""
    from .._plan.validator import validate

    views = {slot: view for slot, view in zip(plan.pointers, lowering.views, strict=True) if view}
    results = [slot for slot, (source, x) in views.items() if source >= len(call.tensors) and x.numel()]
    validate(plan, card, {slot: extent(x) for slot, (_, x) in views.items()}, results)
