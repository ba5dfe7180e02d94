"""Kernels whose candidates the cost model scores."""

from collections.abc import Callable, Iterable, Sequence

from ..._jit.spec import Card
from ..._plan.builder import Builder
from ..._plan.family import Family
from ..._plan.kernel import Candidate, Kernel, dtype_name
from ..._plan.select import select
from ..cost_model import Features, microseconds
from ..problem import Product, Traffic
from ..profiles import profile_of

Planner = Callable[[Product, Builder], None]
Limit = Callable[[Product, Card], str | None]


def products() -> Family[Product]:
    """For a kernel that is made of other products."""
    from ..dispatch import PRODUCTS  # which lists that kernel

    return PRODUCTS


def scored(name: str, plan: Planner, p: Product, card: Card, *launches: Features) -> Candidate:
    rows = profile_of(card).tables[p.precision]
    return Candidate(name, plan, sum([microseconds(x, rows[x.row]) for x in launches]), launches)


def copy_microseconds(p: Product, card: Card, read: float, written: float) -> float:
    """Of a pass over so many bytes. The complex types have no coefficients for one."""
    precision = dtype_name(p.dtype.to_real()) if p.dtype.is_complex else p.precision
    row = profile_of(card).tables[precision]["pack"]
    return float(microseconds(Features("pack", Traffic.of(read, written), 0, 0, 0), row))


def single_kernel(
    name: str,
    traits: frozenset[str],
    plan: Planner,
    limit: Limit,
    features: Callable[[Product, Card], Sequence[Features]],
) -> Kernel[Product]:
    """One that has a single configuration for each problem."""
    return Kernel(
        name, traits, plan, limit, lambda p, card, _: [scored(name, plan, p, card, *features(p, card))]
    )


def modeled_kernel(
    name: str,
    traits: frozenset[str],
    candidates: Callable[[Product, Card, Callable[[], float]], Iterable[Candidate]],
    limit: Limit,
) -> Kernel[Product]:
    """One with several. Where it is forced, it runs the best of them."""

    def plan(p: Product, builder: Builder) -> None:
        select([(kernel, "")], p, builder.card)[0].plan(p, builder)

    kernel = Kernel(name, traits, plan, limit, candidates)
    return kernel
