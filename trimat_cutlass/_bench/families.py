"""The families, as the benchmark and the commands see them. A new family is added here."""

from .._attention import dispatch as attention_dispatch
from .._attention import samples as attention
from .._plan.kernel import TorchKernel
from .._products import dispatch as product_dispatch
from .._products import samples as products
from .._solves import dispatch as solve_dispatch
from .._solves import samples as solves
from .._solves.lu import dispatch as lu_dispatch
from .._solves.lu import samples as lu
from .._solves.qr import dispatch as qr_dispatch
from .._solves.qr import samples as qr

# By their group of random shapes.
CLIFF_RECIPES = {
    "cliffs": (*products.RECIPES, *attention.RECIPES),
    "solve_cliffs": solves.RECIPES,
    "lu_cliffs": lu.RECIPES,
    "qr_cliffs": qr.RECIPES,
}
RECIPES = {recipe.name: recipe for recipes in CLIFF_RECIPES.values() for recipe in recipes}
SOLVES = frozenset(RECIPES) - {recipe.name for recipe in CLIFF_RECIPES["cliffs"]}  # and factorizations
FLAGS = {name: flag for recipe in RECIPES.values() for name, flag in recipe.flags.items()}
_DISPATCHES = (product_dispatch, attention_dispatch, solve_dispatch, lu_dispatch, qr_dispatch)
_KERNELS = {name: kernel for dispatch in _DISPATCHES for name, kernel in dispatch.KERNELS.items()}
# Of those that have programs to compile.
KERNEL_NAMES = tuple(name for name, kernel in _KERNELS.items() if not isinstance(kernel, TorchKernel))
