"""Timings, and the file that keeps them: a line of JSON for the card, and then one for each product."""

import json
import lzma
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._jit.spec import Card, Rates
from .._plan.kernel import dtype_name
from .._plan.matrix import Matrix
from .._products.problem import SPARE_BYTES, Product, Structure

_OPTIONS = ("upper", "diagonal", "unit", "fills", "tf32", "b_upper", "sums", "may_cancel", "shift")


class Timed(NamedTuple):
    product: Product
    microseconds: dict[str, float]  # by the `key` of a candidate
    weight: float = 1.0  # in the fit
    favorite: str | None = None  # a candidate that should win a near tie


class Timings(NamedTuple):
    card: Card
    card_name: str
    products: list[Timed]


def card_line(card: Card, name: str) -> str:
    return json.dumps(
        {
            "name": name,
            "capability": card.capability,
            "sm_count": card.sm_count,
            "shared_bytes": card.shared_bytes,
        }
    )


def timed_line(timed: Timed) -> str:
    p = timed.product
    matrices = {name: _matrix_entry(getattr(p, name)) for name in p.POINTERS}
    options = {name: value for name in _OPTIONS if (value := getattr(p, name)) != getattr(Product, name)}
    times = {key: float(f"{time:.4g}") for key, time in timed.microseconds.items()}
    product = {"structure": p.structure.name, "batch": p.batch, **matrices, **options}
    return json.dumps(
        {"product": product, "microseconds": times, "weight": timed.weight, "favorite": timed.favorite}
    )


def _matrix_entry(x: Matrix | None) -> list[Any] | None:
    return x and [x.slot, dtype_name(x.dtype), *x[2:8]]


def read_timings(path: Path) -> Timings:
    try:
        content = path.read_bytes()
        head, *lines = map(
            json.loads, (lzma.decompress(content) if path.suffix == ".xz" else content).splitlines()
        )
        capability, name = int(head["capability"]), str(head["name"])
        card = Card(capability, int(head["sm_count"]), int(head["shared_bytes"]), Rates.of(capability, name))
        timed = [
            Timed(_product(**x["product"]), dict(x["microseconds"]), x["weight"], x["favorite"])
            for x in lines
        ]
        numbers = [
            card.sm_count,
            *(x for p, times, weight, _ in timed for x in (p.m, p.n, p.k, *p.batch, weight, *times.values())),
        ]
        if not all(0 < x < math.inf for x in numbers):
            raise ValueError("a value is out of range")
        return Timings(card, name, timed)
    except (ValueError, TypeError, KeyError, AttributeError, lzma.LZMAError) as error:
        raise ValueError(f"{path} is not a file from this version's --save-timings ({error!r})") from error


def _product(structure: str, batch: list[int], a: Any, b: Any, c: Any, d: Any, **options: Any) -> Product:
    a, b, c, d = (
        x and Matrix._make((x[0], getattr(torch, x[1]), *x[2:6], tuple(x[6]), x[7], 0, False))
        for x in (a, b, c, d)
    )
    options |= {"scalars": (1.0, 0.0, 1.0, 0.0, 0.0), "spare_bytes": SPARE_BYTES}
    return Product(Structure[structure], a, b, c, d, tuple(batch), **options)
