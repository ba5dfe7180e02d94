"""`trimat doctor`: what is installed, what is missing, and how to mend it."""

import argparse
import platform
from collections.abc import Callable

import torch

import trimat_cutlass as tc

from .._jit import cache, toolchain
from .._jit.spec import Card, Program
from .._plan.family import OLDEST_CAPABILITY

_PROBE = Program(
    "trimat_probe",
    "a test of the compiler and the headers",
    '#include "cutlass/prelude.cuh"\nextern "C" __global__ void trimat_probe() {}\n',
    needs_cutlass=True,
)


class _NoteError(Exception):
    """Worth knowing, but the library works."""


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "check the versions, headers, card and cache, and say how to mend what is missing"
    subparsers.add_parser("doctor", help=summary, description=summary).set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "trimat": lambda: f"{tc.__version__} on Python {platform.python_version()}",
        "PyTorch": lambda: str(torch.__version__),
        "cuda-bindings": _bindings,
        "NVRTC": lambda: _dotted(toolchain.nvrtc_version()),
        "CUTLASS": lambda: _headers(toolchain.cutlass_headers()),
        "CCCL": lambda: _headers(toolchain.cccl_headers()),
        "CUDA headers": lambda: _headers(toolchain.runtime_headers()),
        "test compile": _test_compile,
        "GPU": _cards,
        "test run": _test_run,
        "cache": _cache,
    }
    faults = 0
    for name, check in checks.items():
        try:
            verdict, detail = "ok", check()
        except _NoteError as note:
            verdict, detail = "note", str(note)
        except RuntimeError as fault:
            verdict, detail, faults = "FAULT", str(fault), faults + 1
        except Exception as fault:  # a broken installation can raise anything
            verdict, detail, faults = "FAULT", f"{type(fault).__name__}: {fault}", faults + 1
        print(f"{verdict:<6}{name:<15}{detail}", flush=True)
    print(f"Found {faults} fault(s)." if faults else "Found no fault.")
    return 1 if faults else 0


def _bindings() -> str:
    toolchain.bindings("driver")
    from cuda.bindings import __version__

    return __version__


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _headers(headers: toolchain.Headers) -> str:
    return f"{_dotted(headers.version)} in {headers.folder}"


def _test_compile() -> str:
    card = Card.of_device(0) if torch.cuda.is_available() else Card.typical(90)
    toolchain.compile_program(_PROBE, card.arch)
    return f"a kernel that includes CUTLASS compiles for {toolchain.supported_arch(card.arch)}"


def _cards() -> str:
    built = torch.version.cuda
    if not torch.cuda.is_available():
        cause, remedy = (
            ("PyTorch finds no GPU", f"check that nvidia-smi shows it, with a driver for CUDA {built}")
            if built
            else ("this PyTorch is built without CUDA", "install a PyTorch built for CUDA 12 or 13")
        )
        raise _NoteError(f"none: {cause}, so only CPU tensors are served. To use a GPU, {remedy}.")
    cards = [Card.of_device(index) for index in range(torch.cuda.device_count())]
    found = "; ".join(
        f"{torch.cuda.get_device_name(index)} ({card.arch}, {card.sm_count} SMs, "
        f"{card.shared_bytes // 1024} KiB of shared memory)"
        for index, card in enumerate(cards)
    )
    if all(card.capability < OLDEST_CAPABILITY for card in cards):
        raise RuntimeError(f"{found}. The kernels need sm_{OLDEST_CAPABILITY} (Ampere) or newer.")
    major, rest = divmod(toolchain.bindings("driver").cuDriverGetVersion()[1], 1000)
    found += f", driver for CUDA {major}.{rest // 10}"
    if major < toolchain.nvrtc_version()[0]:
        raise RuntimeError(
            f"{found}, which cannot load what NVRTC {_dotted(toolchain.nvrtc_version())} compiles. "
            "Update the driver, or run: pip uninstall nvidia-cuda-nvrtc; "
            f"pip install 'cuda-python=={major}.*' 'cuda-toolkit[nvrtc,cudart,cccl]=={major}.*'"
        )
    return found


def _test_run() -> str:
    if not torch.cuda.is_available():
        raise _NoteError("none, as there is no GPU")
    ones = torch.ones(3, 3, device="cuda")
    sums = tc.trmm(ones, ones[0], kernel="reference").tolist()
    if sums != [1, 2, 3]:
        raise RuntimeError(f"a kernel gave {sums}, where [1, 2, 3] is right")
    return f"a kernel gives the right result on {ones.device}"


def _cache() -> str:
    try:
        cache.check_writable()
    except OSError as error:
        raise _NoteError(
            f"{cache.folder()} cannot be written ({error.strerror}), so new kernels are compiled again in "
            "every process. Set TRIMAT_CACHE_DIR to a folder that can."
        ) from error
    return f"{cache.count()} compiled kernel(s) in {cache.folder()}"
