"""`trimat tune`: measures the card, and stores its profile for dispatch."""

import argparse
import fnmatch
import logging
import os
import statistics
import tempfile
from pathlib import Path

import torch
from tqdm import tqdm

from .._jit.pool import cores
from .._jit.spec import Card
from .._plan.family import OLDEST_CAPABILITY
from .._products.profiles import Profile, profile_of, profile_path, write_profile
from .._tune.measure import Timer, measure
from .._tune.shapes import DTYPES
from .._tune.timings import Timings, card_line, read_timings, timed_line
from . import options

_COLUMNS = "{:<12}{:>7}{:>24}{:>24}  {}"
_FEWEST_SHAPES = 30


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "measure this machine's GPU, and store the profile by which dispatch chooses a kernel"
    parser = subparsers.add_parser("tune", help=summary, description=summary)
    add = parser.add_argument
    add("--seconds", type=options.positive, default=120, help="of timing, after the compiles (default: 120)")
    add("--precision", nargs="+", choices=DTYPES, default=list(DTYPES), help="(default: all)")
    add("--seed", type=int, default=0, help="of the shapes (default: 0)")
    add("--jobs", type=options.positive, default=cores(), help="compiles at a time (default: %(default)s)")
    add("--output", type=Path, metavar="FILE", help="write the profile here, and leave the card's alone")
    add("--keep", nargs="+", default=[], metavar="PATTERN", help="rows of coefficients to leave as they are")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--save-timings", type=Path, metavar="FILE", help="also keep every timing, as it is taken")
    add("--from-timings", type=Path, nargs="+", metavar="FILE", help="fit saved timings; no GPU is needed")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from .._tune.fit import Sample, fit  # SciPy is slow to import

    card, card_name, timed = _read(arguments) if arguments.from_timings else _measure(arguments)
    tables, tuned = profile_of(card)
    samples = {
        x: [s for own in timed if own.product.precision == x and (s := Sample.of(own, card))] for x in tables
    }
    samples = {name: own for name, own in samples.items() if len(own) >= _FEWEST_SHAPES}
    if not samples:
        raise RuntimeError(
            f"a fit needs {_FEWEST_SHAPES} timed shapes of a precision; give it more --seconds"
        )
    print(f"{card_name}: {sum(len(x.microseconds) for x in timed)} timings of {len(timed)} shapes.")
    print("The time of the chosen candidate over that of the best one measured, on a held-out third:\n")
    lines = [_COLUMNS.format("Precision", "Shapes", "Before: mean, worst", "Fitted: mean, worst", "Result")]
    for name, own in tqdm(samples.items(), "Fitting"):
        kept = {row for pattern in arguments.keep for row in fnmatch.filter(tables[name], pattern)}
        trained = fit(tables[name], [x for index, x in enumerate(own) if index % 3], kept)
        before, after = ([x.slowdown(table) for x in own[::3]] for table in (tables[name], trained))
        if is_better := statistics.geometric_mean(after) < statistics.geometric_mean(before):
            tables, tuned = {**tables, name: fit(tables[name], own, kept)}, tuned | {name}
        figures = (f"{statistics.geometric_mean(x):.3f}, {max(x):.2f}" for x in (before, after))
        lines.append(_COLUMNS.format(name, len(own), *figures, "fitted" if is_better else "kept"))
    path = arguments.output or profile_path(card)
    write_profile(Profile(tables, tuned), card, card_name, path)
    print(*lines, f"\nWrote {path}.", sep="\n")
    return 0


def _read(arguments: argparse.Namespace) -> Timings:
    files = [read_timings(path) for path in arguments.from_timings]
    if len({(file.card, file.card_name) for file in files}) > 1:
        raise ValueError("these timings are of different cards")
    timed = [x for file in files for x in file.products if x.product.precision in arguments.precision]
    _check_writable(arguments.output or profile_path(files[0].card))
    return files[0]._replace(products=timed)


def _open_card() -> tuple[Card, str, Timer]:
    card = options.present_card()
    if card is None or card.capability < OLDEST_CAPABILITY:
        raise RuntimeError(f"tuning needs a GPU of sm_{OLDEST_CAPABILITY} or newer, or else --from-timings")
    from .._tune.stopwatch import Stopwatch

    return card, torch.cuda.get_device_name(), Stopwatch(torch.device("cuda", torch.cuda.current_device()))


def _check_writable(path: Path) -> None:
    """Fails now, and not after minutes of timing."""
    if path.exists() and not path.is_file():
        raise ValueError(f"the profile cannot be written to {path}, which is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def _measure(arguments: argparse.Namespace) -> Timings:
    card, name, timer = _open_card()
    _check_writable(arguments.output or profile_path(card))
    logging.getLogger("trimat_cutlass").setLevel(logging.WARNING)  # the bar counts the compiles
    found = []
    with open(arguments.save_timings or os.devnull, "w", buffering=1, encoding="utf-8") as file:
        print(card_line(card, name), file=file)
        for timed in measure(
            timer, card, arguments.precision, arguments.seconds, arguments.seed, arguments.jobs
        ):
            found.append(timed)
            print(timed_line(timed), file=file)
    return Timings(card, name, found)
