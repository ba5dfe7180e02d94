"""`trimat run`: a whole program under `accelerate()`."""

import argparse
import atexit
import os
import runpy
import sys
from types import TracebackType
from typing import Any

from ..integrations.accelerate import Acceleration, accelerate

_INF = "Inf in an operand of a float32 product or solve may give NaN where PyTorch gives Inf."


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a Python program with PyTorch's calls taken over",
        usage="trimat run [-h] [--no-solves] [--no-matmul] [--no-attention] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Runs a program as python would, under trimat_cutlass.accelerate(). At its end, "
        f"stderr gets a report of the calls that were taken over and passed on. {_INF}",
        allow_abbrev=False,  # a program's own option could be an ambiguous start of ours
    )
    add = parser.add_argument
    add("--no-solves", action="store_true", help="leave Cholesky and triangular solves to PyTorch")
    add("--no-matmul", action="store_true", help="leave matrix products to PyTorch")
    add("--no-attention", action="store_true", help="leave scaled_dot_product_attention to PyTorch")
    add("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    add("program", nargs=argparse.REMAINDER, metavar="PROGRAM", help="a script or module, and its arguments")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    words = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words:
        raise ValueError("no program is given; expected `trimat run script.py` or `trimat run -m module`")
    program = words[0]
    if not args.is_module and not os.path.exists(program):
        raise ValueError(f"there is no file {program!r}; expected a script, or -m before a module's name")
    sys.argv = list(words)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if args.is_module else os.path.dirname(os.path.realpath(program))
    handle = accelerate(solves=not args.no_solves, matmul=not args.no_matmul, attention=not args.no_attention)
    # Registered first, this runs last: after the program's threads and its own handlers.
    atexit.register(_report, handle, os.getpid())
    try:
        if args.is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    except Exception as error:
        frames = _own_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _own_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        frames = frames.tb_next
    return frames


def _report(handle: Acceleration, process: int) -> None:
    if os.getpid() != process:  # a forked child
        return
    handle.remove()
    report = handle.report()
    print("\ntrimat run:", report, *[_INF] * bool(report.taken), sep="\n", file=sys.stderr)
