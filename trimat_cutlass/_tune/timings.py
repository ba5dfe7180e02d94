"""Timings, and the file that keeps them: a line of JSON for the card, and then one for each shape."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

from .._jit.spec import Card, Rates
from .._products.problem import Structure
from .shapes import DTYPES, Shape
from .trials import Trial


class Race(NamedTuple):
    shape: Shape
    microseconds: dict[Trial, float]


class Timings(NamedTuple):
    card: Card
    card_name: str
    races: list[Race]


def card_line(card: Card, name: str) -> str:
    sizes = {"multiprocessors": card.sm_count, "shared_bytes": card.shared_bytes}
    return json.dumps({"name": name, "capability": card.capability, **sizes})


def race_line(race: Race) -> str:
    trials = [(*trial, round(time, 3)) for trial, time in race.microseconds.items()]
    return json.dumps({"shape": race.shape._asdict(), "trials": trials})


def read_timings(path: Path) -> Timings:
    try:
        head, *lines = map(json.loads, path.read_bytes().splitlines())
        capability, name = int(head["capability"]), str(head["name"])
        sizes = int(head["multiprocessors"]), int(head["shared_bytes"])
        card = Card(capability, *sizes, Rates.of(capability, name))
        races = [
            Race(Shape(**line["shape"]), {Trial(*trial): float(time) for *trial, time in line["trials"]})
            for line in lines
        ]
        if card.sm_count < 1 or not all(map(_is_sound, races)):
            raise ValueError("a value is out of range")
        return Timings(card, name, races)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is not a file from --save-timings ({error!r})") from error


def _is_sound(race: Race) -> bool:
    shape, times = race
    return (
        shape.precision in DTYPES
        and shape.structure in Structure.__members__
        and re.fullmatch("([rc]{3})?", shape.layouts) is not None
        and min(shape.batch, shape.m, shape.n, shape.k) > 0
        and all(trial.splits > 0 and 0 < time < math.inf for trial, time in times.items())
    )
