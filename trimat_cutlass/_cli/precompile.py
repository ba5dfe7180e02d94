"""`trimat precompile`: fills the kernel cache ahead of the first call."""

import argparse
import logging
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

from .._bench.families import KERNEL_NAMES
from .._jit import cache
from .._jit.pool import Job, cores
from ..integrations.accelerate._gate import build as build_gate
from . import catalogue, options


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "compile kernels into the cache, in parallel; no GPU is needed"
    parser = subparsers.add_parser("precompile", help=summary, description=summary)
    parser.add_argument(
        "--arch", nargs="+", type=options.card, help="such as sm_90 (default: this machine's GPU)"
    )
    parser.add_argument(
        "--dtype", nargs="+", choices=options.DTYPES, default=list(options.DTYPES), help="(default: all)"
    )
    parser.add_argument(
        "--kernel",
        nargs="+",
        choices=KERNEL_NAMES,
        metavar="NAME",
        help="all programs of these kernels (default: those that dispatch chooses); from %(choices)s",
    )
    parser.add_argument("--jobs", type=options.positive, default=cores(), help="(default: %(default)s)")
    parser.add_argument("--list", action="store_true", help="name the programs, and compile nothing")
    parser.set_defaults(run=_run)


def _name(job: Job) -> str:
    program, arch = job
    return f"{program.entry} ({program.label}) for {arch}"


def _jobs(arguments: argparse.Namespace) -> list[Job]:
    cards = arguments.arch or list(filter(None, [options.present_card()]))
    if not cards:
        raise ValueError("there is no GPU here, so name the architecture, as in --arch sm_90")
    print("Planning...", file=sys.stderr)
    precisions = catalogue.precisions(options.DTYPES[name] for name in arguments.dtype)
    calls = [call for precision in precisions for call in catalogue.calls(precision)]
    jobs: list[Job] = []
    for kernel in arguments.kernel or [None]:
        found = [
            (program, card.arch) for card in cards for program in catalogue.launches(calls, card, kernel)
        ]
        if kernel is None and "float16" in arguments.dtype:
            found += [(program, card.arch) for card in cards for program in catalogue.muon_programs(card)]
        if kernel is None:
            dtypes = [options.DTYPES[name] for name in arguments.dtype]
            found += [
                (program, card.arch) for card in cards for program in catalogue.sharded_programs(dtypes)
            ]
        if not found:
            raise ValueError(f"the kernel {kernel} serves none of these dtypes on these architectures")
        jobs += found
    return list(dict.fromkeys(jobs))


def _compile(job: Job) -> None:
    cache.cubin(*job)
    if not cache.holds(*job):
        raise RuntimeError(f"{_name(job)} could not be stored in {cache.folder()}")


def _compile_all(jobs: list[Job], threads: int) -> None:
    logger = logging.getLogger("trimat_cutlass")
    level = logger.level
    logger.setLevel(logging.WARNING)  # the progress lines say the same
    pool = ThreadPoolExecutor(threads)
    try:
        running = {pool.submit(_compile, job): job for job in jobs}
        for done, future in enumerate(as_completed(running), 1):
            future.result()
            print(f"[{done}/{len(jobs)}] compiled {_name(running[future])}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
        logger.setLevel(level)


def _run(arguments: argparse.Namespace) -> int:
    jobs = _jobs(arguments)
    if arguments.list:
        print(*map(_name, jobs), sep="\n")
        return 0
    missing = [job for job in jobs if not cache.holds(*job)]
    if missing:
        cache.check_writable()
        print(f"Compiling {len(missing)} program(s), {arguments.jobs} at a time.", file=sys.stderr)
        _compile_all(missing, arguments.jobs)
    build_gate(wait=True)
    cache.share()
    print(f"Compiled {len(missing)} program(s); {len(jobs) - len(missing)} were already in {cache.folder()}.")
    return 0
