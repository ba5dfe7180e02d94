"""The four float32 steps of causal trimat, from `tri_naive` to `tri_shared`."""

import functools
from dataclasses import replace

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, Kernel, ceil_div, dtype_traits
from ..._plan.program import program
from ..problem import Product, Structure, structure_traits
from .arguments import ProductArguments, product_values

_THREADS = 256
_BLOCK = 128
_LOADS_VECTORS = {"tri_naive": False, "tri_registers": False, "tri_vectorized": True, "tri_shared": True}


def _blocks(p: Product) -> int:
    return p.batch_count * ceil_div(p.m, _BLOCK) * ceil_div(p.n, _BLOCK)


def _limit(p: Product, card: Card) -> str | None:
    if not (p.a.row_major and p.b.transposed.row_major):
        return "the rows of q and k must be contiguous along the head"
    if _blocks(p) > MAX_BLOCKS:
        return f"it takes up to {MAX_BLOCKS} blocks of {_BLOCK}x{_BLOCK} scores"
    return None


def _plan(name: str, p: Product, builder: Builder) -> None:
    if p.structure is Structure.DENSE:
        p = replace(p, structure=Structure.RESULT, diagonal=p.n)
    aligned = _LOADS_VECTORS[name] and p.a.vector_rows and p.b.transposed.vector_rows and p.k % 4 == 0
    label = f"float32, {16 if aligned else 4}-byte loads"
    compiled = program(name, f"products/steps/{name}.cu", label, ProductArguments, kAligned=aligned)
    builder.launch(Launch(compiled, _blocks(p), _THREADS, ProductArguments.of(p), product_values(p)))


# Scores of which none is hidden, as for a single query, arrive as a dense product.
_TRAITS = dtype_traits(torch.float32) | structure_traits(Structure.RESULT, Structure.DENSE)
KERNELS = tuple(
    Kernel[Product](name, _TRAITS, functools.partial(_plan, name), _limit) for name in _LOADS_VECTORS
)
