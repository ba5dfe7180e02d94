"""`trimat clear-cache`."""

import argparse

from .._jit import cache


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "remove the compiled kernels, and nothing else, from the cache folder"
    subparsers.add_parser("clear-cache", help=summary, description=summary).set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    print(f"Removed {cache.clear()} compiled kernel(s) from {cache.folder()}.")
    return 0
