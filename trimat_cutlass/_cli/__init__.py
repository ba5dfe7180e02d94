"""The `trimat` command. A subcommand is a module whose `register` adds a parser and sets its `run`."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from .. import __version__
from ..integrations.accelerate._switch import suspended
from . import bench, clear_cache, demo, doctor, emit, precompile, run, sharded, trmm, tune

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trimat",
        description="Fast triangular products, solves, Cholesky and causal attention for PyTorch on GPUs.",
        epilog="Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (trmm, demo, run, bench, sharded, emit, precompile, tune, doctor, clear_cache):
        command.register(subparsers)
    return parser


@contextlib.contextmanager
def _showing_compiles() -> Iterator[None]:
    logger, handler = logging.getLogger("trimat_cutlass"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(trmm.with_numbers_marked([*(sys.argv[1:] if argv is None else argv)]))
    try:
        with _showing_compiles(), suspended():  # what a command compares with is PyTorch's own
            status = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (TypeError, ValueError, RuntimeError, OSError, ImportError) as error:
        if os.environ.get("TRIMAT_TRACEBACK") == "1":
            raise
        print(f"trimat: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, TypeError | ValueError) else 1
    return status
