"""Cuts a long sum into parts, for kernels whose blocks would otherwise leave the card idle.

See products/parts.cuh. The tensor-core engines split k by themselves, tile by tile.
"""

import ctypes
from collections.abc import Callable
from dataclasses import replace

import torch

from ..._jit.spec import Card, Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div, config_struct, dtype_name
from ..problem import Product, Structure
from .arguments import PRODUCT_LAYOUT_CHECKS, ProductArguments, product_values

_THREADS = 256


class PartedArguments(ctypes.Structure):
    _fields_ = (
        ("product", ProductArguments),
        ("part_stride", ctypes.c_int64),
        ("parts", ctypes.c_uint32),
        ("part_length", ctypes.c_int32),
    )


class _AddArguments(ctypes.Structure):
    _fields_ = (
        ("sums", ctypes.c_void_p),
        ("product", ProductArguments),
        *((name, ctypes.c_int32) for name in ("parts", "log_lanes")),
    )


PARTED_CHECKS = PRODUCT_LAYOUT_CHECKS + layout_checks(PartedArguments, "trimat::PartedProduct")
_ADD_CHECKS = PRODUCT_LAYOUT_CHECKS + layout_checks(_AddArguments, "trimat::AddPartsArguments")


def compensates(card: Card, dtype: torch.dtype) -> bool:
    """Whether compensated float32 takes the place of float64 totals. See arch/compensated.cuh."""
    return card.rates.slow_float64 and dtype not in (torch.float64, torch.complex128)


def reach(p: Product) -> int:
    """How far along k any row reads."""
    return max(min(p.k, p.m + p.band[1]), 0) if p.structure is Structure.OPERAND else p.k


def launch_in_parts(
    p: Product,
    builder: Builder,
    wanted: int,
    multiple: int,
    launch_of: Callable[[Product, PartedArguments], Launch],
) -> None:
    """At most `wanted` parts, whose length is a `multiple`. `launch_of` gives the launch of one part."""
    length = max(ceil_div(reach(p), max(wanted, 1) * multiple), 1) * multiple
    parts = ceil_div(reach(p), length)
    if parts <= 1:
        builder.launch(launch_of(p, PartedArguments(ProductArguments.of(p), 0, 1, p.k)))
        return
    count = p.batch_count * p.m * p.n
    # One buffer, seen as a batch with one more dimension in front.
    dtype = torch.promote_types(p.dtype, torch.float32)
    every = builder.matrix("partials", dtype, (parts, *p.batch), p.m, p.n, p.n)
    step = replace(
        p,
        structure=min(p.structure, Structure.RESULT),
        c=None,
        d=every._replace(batch_strides=every.batch_strides[1:], row_stride=p.n * (p.m > 1)),
        fills=False,
        scalars=(1.0, 0.0, 0.0, 0.0, 0.0),
    )
    launch = launch_of(step, PartedArguments(ProductArguments.of(step), count, parts, length))
    sums = every.pointer((parts, *p.batch))
    values = (*launch.values[:3], sums._replace(writes=True), *launch.values[4:])
    builder.launch(launch._replace(blocks=launch.blocks * parts, values=values))

    log_lanes = min(max(parts.bit_length() - 3, 0), 5)
    config = config_struct(In=p.dtype, Out=p.d.dtype, kCompensated=compensates(builder.card, p.dtype))
    text = config + '#include "products/add_parts.cu"\n' + _ADD_CHECKS
    adding = Launch(
        Program("trimat_add_parts", f"{dtype_name(p.dtype)} to {dtype_name(p.d.dtype)}", text),
        ceil_div(count << log_lanes, _THREADS),
        _THREADS,
        _AddArguments(None, ProductArguments.of(p), parts, log_lanes),
        (sums, *product_values(p)),
        dependent_launch=True,
    )
    builder.launch(adding, main=False)
