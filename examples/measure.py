"""What the examples share: the choice of device, timing, and the line that reports a comparison."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

HAS_GPU = torch.cuda.is_available()


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    result.add_argument(
        "--device", type=torch.device, default="cuda" if HAS_GPU else "cpu", help="where to run"
    )
    return result


def size(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive size, got {text}")
    return int(text)


def start(device: torch.device) -> None:
    torch.manual_seed(0)
    if device.type == "cuda":
        print(
            f"Running on {torch.cuda.get_device_name(device)}. The first run compiles its kernels.",
            flush=True,
        )
    else:
        print("Running on the CPU, where every call is plain PyTorch: expect no speed-up.", flush=True)


def microseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median time of a warm eager call, its host time included."""
    on_gpu = device.type == "cuda"
    calls, times = 10 if on_gpu else 1, []
    for _ in range(4):
        begin = time.perf_counter()
        for _ in range(calls):
            call()
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - begin) / calls * 1e6)
    return statistics.median(times[1:])


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return ((result.double() - exact).norm() / exact.norm()).item()


def report(
    name: str, error: float, tolerance: float, ours: float, theirs: float, peer: str = "PyTorch"
) -> bool:
    """Prints one comparison, and says whether its error is acceptable. NaN is not."""
    passed = error <= tolerance
    verdict = "" if passed else f"  FAILED: the tolerance is {tolerance:.1e}"
    times = f"{ours:9,.0f} µs  {peer} {theirs:9,.0f} µs  speed-up {theirs / ours:.2f}x"
    print(f"{name:<24} error {error:.1e}  {times}{verdict}")
    return passed
