"""The coefficients of the cost model: the user's profile from `trimat tune`, or else the shipped one."""

import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._jit import cache
from .._jit.source import KERNEL_ROOT
from .._jit.spec import Card
from .cost_model import Coefficients

_log = logging.getLogger("trimat_cutlass")

_FOLDER = Path(__file__).parent
_KERNEL_FOLDERS = ("arch", "cutlass", "products", "tile")
MOST_COEFFICIENT, MOST_OVERLAP = 1e3, 5.0

Table = Mapping[str, Coefficients]  # by `Features.row`


class Profile(NamedTuple):
    tables: Mapping[str, Table]  # by precision
    tuned: frozenset[str] = frozenset()  # the precisions that the user's own timings gave


class _Stale(Exception):
    pass


def profile_path(card: Card) -> Path:
    return cache.folder().parent / "trimat_profiles" / f"sm_{card.capability}-{card.sm_count}.json"


@functools.cache
def profile_of(card: Card) -> Profile:
    path = profile_path(card)
    try:
        return _checked(json.loads(path.read_bytes()), card)
    except (FileNotFoundError, NotADirectoryError):
        return shipped_profile()
    except _Stale as error:
        fault = str(error)
    except OSError as error:
        fault = f"it cannot be read ({error.strerror})"
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError):
        fault = "it is damaged"
    _log.warning("trimat_cutlass ignores the profile %s: %s. Run `trimat tune`, or delete it.", path, fault)
    return shipped_profile()


@functools.cache
def shipped_profile() -> Profile:
    """It is never stale, so it must have every row."""
    tables = json.loads((_FOLDER / "coefficients.json").read_bytes())["tables"]
    return Profile(
        {name: {row: Coefficients(*x) for row, x in rows.items()} for name, rows in tables.items()}
    )


def write_profile(profile: Profile, card: Card, card_name: str, path: Path) -> None:
    """By an atomic rename, so that a process that starts meanwhile reads a whole file."""
    content = {
        "card": {"name": card_name, "capability": card.capability, "sm_count": card.sm_count},
        "sources": _sources(),
        "tuned": sorted(profile.tuned),
        "columns": Coefficients._fields,
        "tables": profile.tables,
    }
    # A line for each row.
    text = re.sub(r"\[[^\]]*\]", lambda row: " ".join(row[0].split()), json.dumps(content, indent=2))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _checked(content: Any, card: Card) -> Profile:
    if content["sources"] != _sources():
        raise _Stale("the kernels or the cost model have changed since it was measured")
    if not _describes(content["card"], card):
        raise _Stale(f"it is for another card, {content['card']['name']}")
    tables = {
        name: {row: Coefficients(*content["tables"][name][row]) for row in rows}
        for name, rows in shipped_profile().tables.items()
    }
    for row in (row for table in tables.values() for row in table.values()):
        if not (all(0 <= x <= MOST_COEFFICIENT for x in row) and row.overlap <= MOST_OVERLAP):
            raise ValueError(row)
    return Profile(tables, frozenset(content["tuned"]))


def _describes(measured: Any, card: Card) -> bool:
    if (measured["capability"], measured["sm_count"]) != (card.capability, card.sm_count):
        return False
    # An H100 and an H200 are the same Card. Planning alone does not start CUDA to tell them apart.
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    names = [torch.cuda.get_device_name(index) for index in devices if Card.of_device(index) == card]
    return not names or measured["name"] in names


def _sources() -> str:
    """A hash of the product kernels, and of the modules that hold their traits and the model."""
    kernels = [path for folder in _KERNEL_FOLDERS for path in sorted((KERNEL_ROOT / folder).glob("*.cu*"))]
    files = [*kernels, _FOLDER / "cost_model.py", *sorted(_FOLDER.glob("kernels/*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
