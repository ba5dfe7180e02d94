"""The seeded products that are timed."""

import itertools
import math
import random
from collections.abc import Iterator

import torch

from .._products.problem import Product, Structure, describe_product, scalars_like

DTYPES = {
    "16-bit": torch.bfloat16,
    "tf32": torch.float32,
    "float32": torch.float32,
    "float64": torch.float64,
    "complex64": torch.complex64,
    "complex128": torch.complex128,
}
MATRIX_BYTES = 256 << 20  # at most, for each matrix

# The ranges of batch, m, n and k, for aligned matrices in the layouts that users mostly have.
_KINDS = {
    "small": ((1, 1), (64, 1024), (64, 1024), (32, 1024)),
    "middling": ((1, 1), (768, 4096), (768, 4096), (512, 6144)),
    "large": ((1, 1), (3072, 10240), (3072, 10240), (256, 10240)),
    "thin": ((1, 1), (512, 16384), (8, 256), (512, 16384)),
    "batched": ((2, 1024), (64, 2048), (32, 2048), (32, 2048)),
    "scores": ((8, 256), (256, 4096), (128, 4096), (32, 256)),
    "long sum": ((1, 2), (32, 1536), (32, 1536), (2048, 262144)),
    "few results": ((1, 64), (8, 96), (8, 96), (128, 262144)),
    "matrix-vector": ((1, 256), (32, 65536), (1, 1), (8, 2048)),
    "many small": ((16, 16384), (8, 160), (8, 160), (8, 512)),
    "any": ((1, 4), (64, 16384), (16, 16384), (32, 16384)),
}
_ODD = (((1, 1), *[(1, 2**21)] * 3), ((1, 2**16), *[(1, 2**21)] * 3))  # in any size and layout
_SHARES = {
    Structure.OPERAND: 6,
    Structure.DENSE: 8,
    Structure.SYMMETRIC: 3,
    Structure.RESULT: 3,
    Structure.MIRRORED: 1,
}
_MOST_ODD_MULTIPLICATIONS = 2**34
_TINY_BYTES = 1 << 17


def products(precision: str, seed: int) -> Iterator[Product]:
    """Without end. The kinds take turns, so that any time budget has them all, and half are odd."""
    rng = random.Random(f"{precision} {seed}")
    for regular, odd in zip(itertools.cycle(_KINDS.values()), itertools.cycle(_ODD)):
        for ranges in (regular, odd):
            yield next(filter(None, (_draw(rng, precision, ranges) for _ in itertools.count())))


def _draw(rng: random.Random, precision: str, ranges: tuple[tuple[int, int], ...]) -> Product | None:
    dtype, is_odd = DTYPES[precision], ranges in _ODD
    batch, *sizes = (int(math.exp(rng.uniform(math.log(low), math.log(high))) + 1e-9) for low, high in ranges)
    # Real sizes are often round, and then their tiles come out even.
    multiple = rng.choice((1, 8) if is_odd else (8, 64, 256))
    m, n, k = (size - size % multiple or size - size % 8 or size for size in sizes)
    if not is_odd and rng.random() < 0.25:
        batch, m, n, k = (2 ** round(math.log2(size)) for size in (batch, m, n, k))
    (structure,) = rng.choices([*_SHARES], [*_SHARES.values()])
    n, k = (n, m) if structure is Structure.OPERAND else (n, k) if structure is Structure.DENSE else (m, k)
    largest = batch * max(m * k, k * n, m * n) * dtype.itemsize
    if largest > MATRIX_BYTES or (
        (is_odd or dtype.is_complex) and batch * m * n * k > _MOST_ODD_MULTIPLICATIONS
    ):
        return None
    if largest < _TINY_BYTES and rng.random() < 0.6:  # or half of all would take no longer than a launch
        return None

    def matrix(rows: int, cols: int, by_columns: bool) -> torch.Tensor:
        return (
            matrix(cols, rows, False).mT
            if by_columns
            else torch.empty(batch, rows, cols, dtype=dtype, device="meta")
        )

    layouts = (
        [rng.random() < share for share in (0.33, 0.5, 0.2)]
        if is_odd
        else [False, structure >= Structure.RESULT, False]
    )
    a, b, d = map(matrix, (m, k, m), (k, n, n), layouts)
    c = d if structure is not Structure.OPERAND and rng.random() < 0.3 else None
    b = a.mT if structure is Structure.SYMMETRIC else b
    fills, tf32 = rng.random() < 0.6, precision == "tf32"
    return describe_product(structure, a, b, c, d, fills=fills, tf32=tf32, scalars=scalars_like(1.0, 1.0))
