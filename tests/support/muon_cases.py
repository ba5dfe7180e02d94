"""Muon by its definition, in float64 and through singular values, and matrices that are hard for it."""

import math
from unittest import mock

import torch

from trimat_cutlass._products.kernels import symmetric
from trimat_cutlass.optim import _fused, orthogonalize
from trimat_cutlass.optim._rule import Rule, Weight
from trimat_cutlass.optim._schedule import Schedule

QUINTIC = (3.4445, -4.775, 2.0315)


def exact_iteration(x, steps=(QUINTIC,) * 5, eps=1e-7):
    u, values, vh = torch.linalg.svd(x.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True).clamp(min=eps)
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return u * values.unsqueeze(-2) @ vh


def exact_by_products(x):
    """The same for large matrices, whose singular values would take seconds."""
    if x.shape[-2] > x.shape[-1]:
        return exact_by_products(x.mT).mT
    x = x.double() / x.double().norm(dim=(-2, -1), keepdim=True)
    for a, b, c in (QUINTIC,) * 5:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def update_of(optimizer, grad, group=None, **options):
    """What one step makes of a gradient, without momentum or the rate's factor."""
    param = torch.zeros_like(grad, requires_grad=True)
    param.grad = grad.clone()
    optimizer([{"params": [param], **(group or {})}], lr=1, momentum=0, **options).step()
    rows, cols = grad.flatten(1).shape if group == {"matrices": "flattened"} else grad.shape[-2:]
    return -param.detach() / math.sqrt(max(1, rows / cols))


def error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()


def take_muon_steps(dtype, device="cuda"):
    """For compute-sanitizer: every tile, on whole and ragged vectors. No call is left for it to force."""
    rule = Rule(0.1, 0.1, 0.9, True, 1e-7, Schedule.of(2, QUINTIC), max, flattened=False)
    tiles = [x for x in symmetric.TILES["16-bit"] if not x.is_lone]  # which serves nothing but Gram matrices
    for tile, shape in zip(tiles, [(264, 400), (301, 197), (136, 136), (67, 131)], strict=True):
        weights = [Weight(*(torch.randn(shape, dtype=dtype).to(device) for _ in range(3))) for _ in range(2)]
        with mock.patch.dict(symmetric.TILES, {"16-bit": (tile,)}):
            _fused.step(weights, _fused.layout_of(weights[0], flattened=False), rule, 1.0)
            orthogonalize(weights[0].grad, steps=7)
    return ()


def _with_spectrum(rows, cols, spectrum):
    order = min(rows, cols)
    u, v = (torch.linalg.qr(torch.randn(size, order)).Q for size in (rows, cols))
    return u * spectrum(torch.arange(1.0, order + 1)) @ v.mT


HARD = {
    "gaussian": torch.randn,
    "power law": lambda rows, cols: _with_spectrum(rows, cols, lambda i: 1 / i),
    "steep": lambda rows, cols: _with_spectrum(rows, cols, lambda i: 1e-6 ** (i / len(i))),
    "rank one": lambda rows, cols: torch.randn(rows, 1) * torch.randn(cols),
    # These keep their rank after rounding too, so they show the errors of the iteration alone.
    "one column": lambda rows, cols: torch.randn(rows, 1) * (torch.arange(cols) == 1),
    "one row": lambda rows, cols: torch.randn(cols) * (torch.arange(rows) == 1)[:, None],
    "three columns": lambda rows, cols: torch.randn(rows, cols) * (torch.arange(cols) < 3),
    "three rows": lambda rows, cols: torch.randn(rows, cols) * (torch.arange(rows) < 3)[:, None],
    "graded rows": lambda rows, cols: torch.logspace(0, -6, rows)[:, None] * torch.randn(rows, cols),
}
