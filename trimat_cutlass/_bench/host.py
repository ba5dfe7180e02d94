"""What a call costs besides its kernel: host time, planning, extra memory, the import and the first call."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import trimat_cutlass as tc

from .._torch.operation import as_tuple
from .._torch.sample import Variant
from .case import Case, matmul_precision
from .groups import ROWS
from .report import Figure
from .timing import WallTimer

SMALL_CASES = (
    Case("trmm", "trmm", "bfloat16", (1, 256, 256)),
    Case("syrk", "syrk", "bfloat16", (1, 256, 256)),
    Case("gemm", "gemm", "bfloat16", (1, 256, 256, 256)),
    Case("causal_scores", "causal_scores", "bfloat16", (1, 256, 2, 64)),
)
MEMORY_CASES = (
    *(ROWS[name] for name in ("S1", "S4", "T2", "T9", "T11", "G2")),
    replace(ROWS["T2"], name="unaligned", shape=(1, 4095, 4095)),
)
KNOWN_SHAPES = tuple(replace(SMALL_CASES[0], shape=(1, size, size)) for size in range(1024, 512, -16))
DECODING = Case("decoding", "causal_attention", "bfloat16", (1, 512, 8, 128), Variant(("one_query",)))
CASES = (*SMALL_CASES, *MEMORY_CASES, *KNOWN_SHAPES, DECODING)

_BURST, _ROUNDS = 100, 15  # A burst is shorter than the launch queue, so the host never waits.
_GROWING_ROUNDS = 5

Args = Sequence[torch.Tensor]

_FRESH_PROCESS = """
import sys, time, torch
start = time.perf_counter()
import trimat_cutlass
imported = time.perf_counter() - start
a = torch.randn(256, 256, dtype=torch.bfloat16, device=sys.argv[1])
a.sum().item()
start = time.perf_counter()
result = trimat_cutlass.trmm(a, a)
result.cpu()
print(imported, time.perf_counter() - start)
"""


def host_times(timer: WallTimer, cases: Sequence[Case]) -> list[Figure]:
    """Warm calls beside torch.mm: of each case, and then of the first in the states that training is in."""
    samples = [case.sample(timer.device) for case in cases]
    first, size = samples[0], cases[0].shape[1]
    squares = [torch.randn(size, size, dtype=first.make.dtype, device=timer.device)] * 2

    def beside_mm(name: str, op: Callable[..., Any], args: Args, of_mm: Args) -> Figure:
        rounds = [
            (_burst(timer, op, [args] * _BURST), _burst(timer, torch.mm, [of_mm] * _BURST))
            for _ in range(_ROUNDS)
        ]
        return _ratio(f"host time of {name}", rounds, "x torch.mm")

    def in_state(state: str, change: Callable[[torch.Tensor], torch.Tensor]) -> Figure:
        args, of_mm = ([change(x) for x in tensors] for tensors in (first.args, squares))
        return beside_mm(f"{cases[0].op} {state}", first.function, args, of_mm)

    figures = [
        beside_mm(sample.function.__name__, sample.function, sample.args, squares) for sample in samples
    ]
    figures.append(in_state("that needs gradients", lambda x: x.detach().requires_grad_()))
    with torch.autocast(timer.device.type, torch.bfloat16):
        figures.append(in_state("under autocast", torch.Tensor.bfloat16))
        figures.append(in_state("under autocast, from float32", torch.Tensor.float))
    return figures


def planning(timer: WallTimer, known: Sequence[Case]) -> Figure:
    """What the first call of a shape takes more than the second. A known shape nearby loads the programs."""
    rounds = []
    for case in known:
        new = replace(case, shape=(case.shape[0], *(size - 8 for size in case.shape[1:])))
        neighbour, sample = case.sample(timer.device), new.sample(timer.device)
        neighbour.function(*neighbour.args)
        rounds.append([_burst(timer, sample.function, [sample.args]) for _ in range(2)])
    first, second = (statistics.median(times) for times in zip(*rounds, strict=True))
    detail = f"{known[0].op}, median of {len(known)} shapes: {first:.0f} µs at first, then {second:.0f} µs"
    return Figure("planning a new shape", first - second, "µs", detail)


def growing_cache(timer: WallTimer, case: Case) -> Iterator[Figure]:
    """One query on keys and values that are a token longer at each call, beside calls of one length."""
    batch, start, heads, size = case.shape
    sample = replace(case, shape=(batch, start + _BURST * _GROWING_ROUNDS, heads, size)).sample(timer.device)
    q, *cache = sample.args
    layouts: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
        "slices of one buffer": lambda x, length: x[:, :, :length],
        "packed, as by torch.cat": lambda x, length: x.flatten()[: x[:, :, :length].numel()].view(
            batch, heads, length, size
        ),
    }
    for layout, shorten in layouts.items():
        rounds = []
        for first in range(start, start + _BURST * _GROWING_ROUNDS, _BURST):
            calls = [(q, *(shorten(x, length) for x in cache)) for length in range(first, first + _BURST)]
            rounds.append([_burst(timer, sample.function, each) for each in (calls, calls[-1:] * _BURST)])
        yield _ratio(f"host time on a growing KV cache, {layout}", rounds, "x a warm call")


def _burst(timer: WallTimer, op: Callable[..., Any], calls: Sequence[Args]) -> float:
    timer.synchronize()
    start = time.perf_counter()
    for args in calls:
        op(*args)
    return (time.perf_counter() - start) / len(calls) * 1e6


def _ratio(name: str, rounds: Sequence[Sequence[float]], unit: str) -> Figure:
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    return Figure(name, ours / theirs, unit, f"{ours:.1f} µs against {theirs:.1f} µs")


def extra_memory(case: Case, device: torch.device) -> Figure:
    """The peak of one call beyond its operands and its result."""
    with matmul_precision(case.precision):
        sample = case.sample(device)
        call = sample.contender(case.kernel).call
        torch.cuda.reset_peak_memory_stats(device)
        results = as_tuple(call())
        # Allocated bytes would count the allocator's rounding too.
        stats = torch.cuda.memory_stats(device)
    if not stats.get("requested_bytes.all.peak"):
        raise RuntimeError("this allocator does not count requested bytes; use PyTorch's native one")
    extra = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
    operands = sum(x.nbytes for x in sample.args) / 2**20
    detail = f"{case.call}; operands {operands:,.0f} MiB, result {results[0].nbytes / 2**20:,.0f} MiB"
    return Figure(f"extra memory of {case.name}", extra / 2**20, "MiB", detail)


def start_up(device: torch.device) -> list[Figure]:
    """Two fresh processes with one new kernel cache: the first finds it cold, the second warm."""
    with tempfile.TemporaryDirectory() as folder:
        (_, cold), (imported, warm) = (_fresh_process(device, folder) for _ in range(2))
    return [
        Figure("import trimat_cutlass", imported, "s", "after import torch"),
        Figure("first call, cold cache", cold, "s", "trmm bfloat16 1x256x256"),
        Figure("first call, warm cache", warm, "s", "trmm bfloat16 1x256x256"),
    ]


def _fresh_process(device: torch.device, cache_folder: str) -> list[float]:
    paths = filter(None, [str(Path(tc.__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "TRIMAT_CACHE_DIR": cache_folder, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-c", _FRESH_PROCESS, str(device)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    if process.returncode:
        raise RuntimeError(f"a fresh process failed: {process.stderr[-300:]}")
    return [float(word) for word in process.stdout.split()[-2:]]
