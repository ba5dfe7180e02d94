"""`trimat bench`: the project's kernels beside their peers and rooflines."""

import argparse
import importlib.util
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .._bench import cliffs, groups, plot, tables
from .._bench.case import PRECISIONS, Case, variant_words
from .._bench.families import RECIPES
from .._bench.report import Report
from .._bench.runner import Runner
from .._bench.session import Session
from .._bench.timing import timer_for
from . import options

_PEERS = sorted(
    {"eager", "cusolver", *(family for recipe in RECIPES.values() for family in recipe.strongest_peers)}
)


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time the kernels beside their peers and rooflines",
        description="Times the kernels beside their peers and rooflines, and checks them against float64. "
        "The exit status is 1 if a result is wrong or a row could not run.",
    )
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"rows like T2, or groups: {', '.join(groups.GROUPS)} (S T G A)",
    )
    add("--op", choices=RECIPES, default="trmm", metavar="OP", help="for --shape: %(choices)s (trmm)")
    add(
        "--shape",
        type=options.shape,
        action="append",
        default=[],
        help=f"sizes of your own: {options.SHAPES}",
    )
    add("--dtype", choices=PRECISIONS, default="bfloat16", help="for --shape (bfloat16)")
    add("--peer", choices=_PEERS, action="append", default=[], help="for --shape (the strongest)")
    add("--seed", type=int, default=cliffs.SEED, help="of the random shapes of the cliffs (%(default)s)")
    add("--count", type=options.positive, default=cliffs.COUNT, help="how many of them (%(default)s)")
    ours = parser.add_mutually_exclusive_group()
    ours.add_argument("--kernel", help="force this kernel in every row")
    ours.add_argument(
        "--accelerate", action="store_true", help="time PyTorch's own call with accelerate() and without"
    )
    add(
        "--sweep",
        action="store_true",
        help="time every candidate kernel over a grid of shapes, or on --shape",
    )
    add("--without", action="append", default=[], metavar="PATTERN", help="leave out peers or swept kernels")
    add("--budget", type=options.positive, metavar="MS", help="milliseconds of replays for each row")
    add("--save", type=Path, metavar="FILE", help="keep the results as JSON, updated as the run goes")
    add("--load", type=Path, nargs="+", metavar="FILE", help="show saved results instead; needs no GPU")
    add("--plot", type=Path, metavar="FILE", help="draw the products' speed-up, from the group 'sizes'")
    add(
        "--solves-plot",
        type=Path,
        metavar="FILE",
        help="the same for the solves, from 'orders' and 'lu_orders'",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON instead of the table")
    form.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    options.add_variant(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    try:
        if _plotted(args) and not importlib.util.find_spec("matplotlib"):
            raise ValueError("a plot needs `pip install matplotlib`")
        report = _loaded(args) if args.load else _measured(args)
        print(report.to_json() if args.json else tables.render(report, args.markdown))
        for group, path in _plotted(args).items():
            plot.draw(report, group, path)
    except (ValueError, OSError) as error:
        print(f"trimat bench: {error}", file=sys.stderr)
        return 2
    return int(report.failed)


def _plotted(args: argparse.Namespace) -> dict[str, Path]:
    """The plots, by the first group that they need."""
    return {group: path for group, path in (("sizes", args.plot), ("orders", args.solves_plot)) if path}


def _plotted_groups(args: argparse.Namespace) -> list[str]:
    return [group for name in _plotted(args) for group in plot.GROUPS[name]]


def _loaded(args: argparse.Namespace) -> Report:
    report = Report.load(args.load)
    if args.names:
        cases, special_groups = groups.select(args.names)
        names, whole_groups = {case.name for case in cases}, {name.lower() for name in args.names}
        report.rows = [
            row for row in report.rows if row.name in {*names, *special_groups} or row.group in whole_groups
        ]
        report.figures = report.figures if "host" in special_groups else []
    if args.save:
        args.save.write_text(report.to_json() + "\n")
    return report


def _measured(args: argparse.Namespace) -> Report:
    cases, special_groups = selection(args)
    runner = Runner(timer_for(_gpu()), args.budget, args.without)
    command = shlex.join(["trimat", "bench", *_measuring_words(args)])
    return Session(runner, command, args.save).run(cases, special_groups)


def selection(args: argparse.Namespace) -> tuple[list[Case], list[str]]:
    names = [*args.names, *["sweep"] * (args.sweep and not args.shape), *_plotted_groups(args)]
    names = names or ([] if args.shape else [*groups.DEFAULT_GROUPS])
    cases, special_groups = groups.select(names, args.seed, args.count)
    variant, group = options.variant(args), "sweep" if args.sweep else "custom"
    for index, shape in enumerate(args.shape, 1):
        case = Case(f"shape{index}", args.op, args.dtype, shape, variant, group, peers=tuple(args.peer))
        case.sample()  # It refuses wrong sizes and options.
        cases.append(case)
    cases = [replace(case, kernel=args.kernel or case.kernel, accelerated=args.accelerate) for case in cases]
    return cases, special_groups


def _measuring_words(args: argparse.Namespace) -> list[str]:
    """The arguments that repeat this measurement, without the paths that it was written to."""
    words = [
        *args.names,
        *_plotted_groups(args),
        *["--sweep"] * args.sweep,
        *["--accelerate"] * args.accelerate,
    ]
    if any(name.lower() in cliffs.GROUPS for name in args.names):
        words += ["--seed", str(args.seed), "--count", str(args.count)]
    if args.shape:
        words += ["--op", args.op, "--dtype", args.dtype, *variant_words(options.variant(args))]
    pairs = [("--shape", ",".join(map(str, shape))) for shape in args.shape]
    pairs += [("--peer", family) for family in args.peer] + [("--without", name) for name in args.without]
    pairs += [("--kernel", args.kernel), ("--budget", args.budget)]
    return words + [str(word) for pair in pairs if pair[1] for word in pair]


def _gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise ValueError(
            "it needs an NVIDIA GPU, and PyTorch sees none. `trimat demo` runs on the CPU, "
            "and `trimat bench --load FILE` shows a saved run."
        )
    return torch.device("cuda", torch.cuda.current_device())
