"""What tiles and kernels cost: the user's profile from `trimat tune`, or else the shipped H100's.

Both are files of one format. The shipped one is never stale, so it must list every tile of the engines.
"""

import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..._jit import cache
from ..._jit.source import KERNEL_ROOT
from ..._jit.spec import Card
from .effort import Prices
from .estimate import Speed

_log = logging.getLogger("trimat_cutlass")

_FORMAT = 1
_PLANNERS = Path(__file__).parent
_SHIPPED = _PLANNERS / "h100_costs.json"
_KERNEL_FOLDERS = ("arch", "cutlass", "products", "tile")


@dataclass(frozen=True, eq=False)
class Table:
    """Of one precision: a `Speed` for an engine's tiles and CUTLASS's plans, or each kernel's `Prices`."""

    rows: Mapping[str, Any]
    tuned: bool = False  # whether the user's own timings gave it

    @functools.cached_property
    def has_cutlass(self) -> bool:
        return any(map(is_cutlass, self.rows))


Costs = Mapping[str, Table]  # by names like "sm90 float64" and "kernels float64"


def is_cutlass(row: str) -> bool:
    return row.startswith("cutlass_")


def profile_path(card: Card) -> Path:
    return cache.folder().parent / "trimat_profiles" / f"sm_{card.capability}-{card.sm_count}.json"


@functools.cache
def costs_of(card: Card) -> Costs:
    path = profile_path(card)
    try:
        return _checked(json.loads(path.read_bytes()), card)
    except (FileNotFoundError, NotADirectoryError):
        return shipped_costs()
    except _Stale as error:
        fault = str(error)
    except OSError as error:
        fault = f"it cannot be read ({error.strerror})"
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError):
        fault = "it is damaged"
    _log.warning("trimat_cutlass ignores the profile %s: %s. Run `trimat tune`, or delete it.", path, fault)
    return shipped_costs()


@functools.cache
def shipped_costs() -> Costs:
    tables = json.loads(_SHIPPED.read_bytes())["costs"]
    return {name: Table(_rows(name, rows)) for name, rows in tables.items()}


def write_costs(costs: Costs, card: Card, card_name: str, path: Path) -> None:
    """By an atomic rename, so that a process that starts meanwhile reads a whole file."""
    content = {
        "format": _FORMAT,
        "card": {"name": card_name, "capability": card.capability, "multiprocessors": card.sm_count},
        "sources": _sources(),
        "tuned": [name for name, table in costs.items() if table.tuned],
        "columns": {"tiles": Speed._fields, "kernels": Prices._fields},
        "costs": {name: dict(table.rows) for name, table in costs.items()},
    }
    # A line for each tile.
    text = re.sub(r"\[[^\]]*\]", lambda row: " ".join(row[0].split()), json.dumps(content, indent=2))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class _Stale(Exception):
    pass


def _checked(content: Any, card: Card) -> Costs:
    if content["format"] != _FORMAT:
        raise _Stale("it has another format")
    if not _describes(content["card"], card):
        raise _Stale(f"it is for another card, {content['card']['name']}")
    if content["sources"] != _sources():
        raise _Stale("the kernels have changed since it was measured")
    costs = {}
    for name, shipped in shipped_costs().items():
        rows = _rows(name, content["costs"][name])
        if any(row not in rows and not is_cutlass(row) for row in shipped.rows):
            raise KeyError(name)
        costs[name] = Table(rows, name in content["tuned"])
    return costs


def _describes(measured: Any, card: Card) -> bool:
    if (measured["capability"], measured["multiprocessors"]) != (card.capability, card.sm_count):
        return False
    # An H100 and an H200 are the same Card. Planning alone does not start CUDA to tell them apart.
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    names = [torch.cuda.get_device_name(index) for index in devices if Card.of_device(index) == card]
    return not names or measured["name"] in names


def _rows(table: str, rows: Any) -> dict[str, Any]:
    kind = Prices if table.startswith("kernels") else Speed
    for row in rows.values():
        if not all(0 <= x < 1e6 for x in row) or len(row) != len(kind._fields):
            raise ValueError(row)
    return {name: kind(*row) for name, row in rows.items()}


def _sources() -> str:
    """A hash of the product kernels, and of the modules that hold their tiles and the estimate."""
    kernels = [path for folder in _KERNEL_FOLDERS for path in sorted((KERNEL_ROOT / folder).glob("*.cu*"))]
    files = [*kernels, *sorted(_PLANNERS.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
