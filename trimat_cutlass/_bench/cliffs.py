"""Seeded random calls, to find where they fall behind what a user would write in PyTorch."""

import math
import random
from dataclasses import replace

from .._torch.sample import ROLES, Recipe, Variant
from .case import OPERANDS, PRECISIONS, Case
from .families import CLIFF_RECIPES, FLAGS

_COMPLEX = "complex_"
GROUPS = (*CLIFF_RECIPES, *(_COMPLEX + name for name in ("cliffs", "solve_cliffs", "lu_cliffs")))
PRODUCT_GROUPS = ("cliffs", "complex_cliffs")
SEED, COUNT = 0, 500
CLIFF, SWITCH_CLIFF = 0.85, 0.95  # of PyTorch's speed, for a direct call and under `accelerate()`
# These bound the memory and the time of a shape. The second is what a triangle of order 4096 takes.
MOST_BYTES, MOST_OPERATIONS = 2**28, 2**36

_MIXED = ("trmm", "gemm")  # They have complex shapes in "cliffs" too.
_HEAD_OF_A_SCORE = 256
_ROUND_SIZE = 8  # Rows of such sizes are aligned in every dtype.


def cases(seed: int, count: int, group: str = "cliffs") -> list[Case]:
    """A case depends on the seed and its number alone, so a longer run begins with a shorter one."""
    return [_case(f"{group.removesuffix('s')}{seed}/{number}", group) for number in range(1, count + 1)]


def _precisions(recipe: Recipe, group: str) -> list[str]:
    is_mixed = group == "cliffs" and recipe.name in _MIXED
    return [
        name
        for name, dtype in PRECISIONS.items()
        if dtype in recipe.dtypes
        and (is_mixed or dtype.is_complex == group.startswith(_COMPLEX))
        and (name != "tf32" or group == "cliffs")
    ]


def _case(name: str, group: str) -> Case:
    rng, solves = random.Random(name), group not in PRODUCT_GROUPS
    recipes = CLIFF_RECIPES[group.removeprefix(_COMPLEX)]
    recipe = rng.choice([x for x in recipes if x.largest_sizes and _precisions(x, group)])
    precision = rng.choice(_precisions(recipe, group))
    variant = Variant(
        flags=tuple(flag for flag in FLAGS if flag in recipe.flags and rng.random() < 1 / 4),
        column_major=tuple(role for role in ROLES if rng.random() < 1 / 4),
        unaligned=tuple(role for role in ROLES if rng.random() < 1 / 16),
        conjugated=tuple(role for role in OPERANDS if group.startswith(_COMPLEX) and rng.random() < 1 / 4),
    )
    # Left to chance, few shapes would be aligned or have no batch, and PyTorch is at its best on those.
    batched, rounded = rng.random() < 1 / 2, rng.random() < 1 / 2
    while True:
        shape = _shape(rng, recipe, batched, rounded)
        case = Case(name, recipe.name, precision, shape, variant, group, peers=("eager",))
        # PyTorch solves with a copy of a shared triangle for each matrix, so it counts as often.
        unshared = Variant(tuple(flag for flag in variant.flags if flag != "shared"))
        operations, traffic = (replace(case, variant=unshared) if solves else case).sample().useful_work()
        if recipe.size_names.endswith(",D"):  # PyTorch and the check may store every score
            operations *= max(1, _HEAD_OF_A_SCORE // shape[-1])
        if operations <= MOST_OPERATIONS and traffic <= MOST_BYTES:
            return case


def _shape(rng: random.Random, recipe: Recipe, batched: bool, rounded: bool) -> tuple[int, ...]:
    batch, *sizes = (int(math.exp(rng.uniform(0, math.log(most)))) for most in recipe.largest_sizes)
    if rounded:
        sizes = [size - size % _ROUND_SIZE or size for size in sizes]
    return batch if batched else 1, *sizes
