"""Seeded random calls, to find where they fall behind what a user would write in PyTorch."""

import math
import random
from dataclasses import replace

from .._torch.sample import ROLES, Recipe, Variant
from .case import PRECISIONS, Case
from .families import CLIFF_RECIPES, FLAGS

GROUPS = tuple(CLIFF_RECIPES)
SEED, COUNT = 0, 500
CLIFF, SWITCH_CLIFF = 0.85, 0.95  # of PyTorch's speed, for a direct call and under `accelerate()`
# These bound the memory and the time of a shape. The second is what a triangle of order 4096 takes.
MOST_BYTES, MOST_OPERATIONS = 2**28, 2**36

_HEAD_OF_A_SCORE = 256
_ROUND_SIZE = 8  # Rows of such sizes are aligned in every dtype.


def cases(seed: int, count: int, group: str = "cliffs") -> list[Case]:
    """A case depends on the seed and its number alone, so a longer run begins with a shorter one."""
    return [_case(f"{group.removesuffix('s')}{seed}/{number}", group) for number in range(1, count + 1)]


def _case(name: str, group: str) -> Case:
    rng, solves = random.Random(name), group != "cliffs"
    recipe = rng.choice([x for x in CLIFF_RECIPES[group] if x.largest_sizes])
    precisions = [name for name, dtype in PRECISIONS.items() if dtype in recipe.dtypes]
    precision = rng.choice([name for name in precisions if not (solves and name == "tf32")])
    variant = Variant(
        flags=tuple(flag for flag in FLAGS if flag in recipe.flags and rng.random() < 1 / 4),
        column_major=tuple(role for role in ROLES if rng.random() < 1 / 4),
        unaligned=tuple(role for role in ROLES if rng.random() < 1 / 16),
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
