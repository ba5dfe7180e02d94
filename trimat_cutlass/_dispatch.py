"""Picks the kernel for a product: a pure function of the problem and the card."""

from ._jit.spec import Card
from ._kernels import plain
from ._plan import Choice, choose, serving
from ._problem import Product

KERNELS = {kernel.name: kernel for kernel in (*plain.KERNELS,)}


def choose_product(problem: Product, card: Card, forced: str | None = None) -> Choice:
    return choose(KERNELS, _default, problem, card, forced)


def product_candidates(problem: Product, card: Card) -> tuple[str, ...]:
    return serving(KERNELS, problem, card)


def _default(p: Product, card: Card) -> tuple[str, str]:
    return "tiled", "it takes any shape and stride"
