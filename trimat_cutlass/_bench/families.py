"""The families, as the benchmark and the commands see them. A new family is added here."""

from .._attention import dispatch as attention_dispatch
from .._attention import samples as attention
from .._plan.kernel import TorchKernel
from .._products import dispatch as product_dispatch
from .._products import samples as products
from .._solves import dispatch as solve_dispatch
from .._solves import samples as solves

RECIPES = {recipe.name: recipe for family in (products, attention, solves) for recipe in family.RECIPES}
SOLVES = frozenset(recipe.name for recipe in solves.RECIPES)
FLAGS = {name: flag for recipe in RECIPES.values() for name, flag in recipe.flags.items()}
_KERNELS = {**product_dispatch.KERNELS, **attention_dispatch.KERNELS, **solve_dispatch.KERNELS}
# Of those that have programs to compile.
KERNEL_NAMES = tuple(name for name, kernel in _KERNELS.items() if not isinstance(kernel, TorchKernel))
