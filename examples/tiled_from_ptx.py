"""Emits the `tiled` kernel as PTX, loads it from that text, runs it and verifies the result.

This is how to take a kernel into a program of your own: given the PTX, a launch needs only the driver.
PTX and its argument struct match only the version that emitted them, so renew both after an upgrade.
"""

import argparse
import ctypes
import subprocess
import sys
from typing import Any

import torch

import trimat_cutlass as tc

TILE = 16
TRIANGULAR_OPERAND = 1


class Strides(ctypes.Structure):
    _fields_ = (("row", ctypes.c_int64), ("col", ctypes.c_int64), ("batch", ctypes.c_int64 * 3))


class Product(ctypes.Structure):
    """The kernel's one parameter. `trimat emit` without --ptx shows it, with comments."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("a", "b", "c", "d")),
        *((name, ctypes.c_double) for name in ("alpha", "alpha_imag", "beta", "beta_imag", "fill")),
        *((name, Strides) for name in ("a_strides", "b_strides", "c_strides", "d_strides")),
        ("batch", ctypes.c_uint32 * 3),
        *((name, ctypes.c_int32) for name in ("m", "n", "k", "structure", "low", "high")),
        *((name, ctypes.c_int32) for name in ("unit", "fills", "c_has_result_type")),
        ("b_band", ctypes.c_int32 * 2),
        ("summed", ctypes.c_int32),
    )


def emit_ptx() -> str:
    command = ["emit", "trmm", "--dtype", "float64", "--kernel", "tiled", "--ptx"]
    print("trimat", *command, flush=True)
    return subprocess.check_output([sys.executable, "-m", "trimat_cutlass", *command], text=True)


def lower_trmm(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor) -> Product:
    """d = a.tril() @ b, whose triangle is where low <= column - row <= high."""
    m, n = d.shape
    return Product(
        a=a.data_ptr(),
        b=b.data_ptr(),
        d=d.data_ptr(),
        alpha=1.0,
        a_strides=Strides(*a.stride()),
        b_strides=Strides(*b.stride()),
        d_strides=Strides(*d.stride()),
        batch=(1, 1, 1),
        m=m,
        n=n,
        k=m,
        structure=TRIANGULAR_OPERAND,
        low=-m,
        high=0,
        summed=1,
    )


def launch(ptx: str, product: Product) -> None:
    from cuda.bindings import driver

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise RuntimeError(f"the driver failed: {result[0].name}")
        return result[-1]

    module = checked(driver.cuModuleLoadData(ptx.encode() + b"\0"))
    kernel = checked(driver.cuModuleGetFunction(module, b"trimat_tiled"))
    grid, block = (-(-product.m // TILE) * -(-product.n // TILE), 1, 1), (TILE * TILE, 1, 1)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(product))
    stream = torch.cuda.current_stream()
    checked(
        driver.cuLaunchKernel(kernel, *grid, *block, 0, stream.cuda_stream, ctypes.addressof(parameters), 0)
    )
    stream.synchronize()
    checked(driver.cuModuleUnload(module))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("m", type=int, nargs="?", default=333, help="the triangle's size")
    parser.add_argument("n", type=int, nargs="?", default=77, help="the columns of the dense operand")
    arguments = parser.parse_args()
    m, n = arguments.m, arguments.n
    if min(m, n) < 1:
        parser.error("the sizes must be positive")

    ptx = emit_ptx()
    print(f"Emitted {len(ptx.splitlines())} lines of PTX:")
    print(*(f"  {line}" for line in ptx.splitlines() if line.startswith((".target", ".visible"))), sep="\n")
    if not torch.cuda.is_available():
        print("There is no GPU here, so the PTX was not loaded or run.")
        return 0

    # Sums of small integers are exact in any order, so the results must be equal.
    a, b = (torch.randint(-4, 5, (m, cols), dtype=torch.float64, device="cuda") for cols in (m, n))
    result = torch.full_like(b, torch.nan)
    launch(ptx, lower_trmm(a, b, result))
    wrong = int((result != tc.trmm(a, b, kernel="reference")).sum())
    print(f"Ran it on {torch.cuda.get_device_name()}: {wrong} of {m * n} elements differ from the reference.")
    print("Failed." if wrong else "Passed.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
