"""Each row-wise tile operation by itself, on each kind of tile."""

import ctypes
import math

import pytest
import torch

from tests.support.host_card import execute
from trimat_cutlass._jit.spec import Launch, Plan, Pointer, Program
from trimat_cutlass._jit.toolchain import compile_program

DEVICE = "cuda"
THREADS, COLS = 128, 128
FACTOR = 0.75
OPERATIONS = ("row_max", "row_sum", "exp_of_difference", "scale_rows", "divide_by_sum")

# The tile's type, who shares a row, where element i of thread t lies, and how many rows the block covers.
LAYOUTS = {
    "own rows": ("RegisterTile<float, 1, 128>", "Lanes{1}", "t", "i", 128),
    "register tile": (
        "RegisterTile<float, 4, 8>",
        "Lanes{16}",
        "t / 16 * 4 + i / 8",
        "t % 16 + i % 8 * 16",
        32,
    ),
    "float64 tile": (
        "RegisterTile<double, 2, 4>",
        "Lanes{32}",
        "t / 32 * 2 + i / 4",
        "t % 32 * 4 + i % 4",
        8,
    ),
    "several warps": ("RegisterTile<float, 1, 2>", "Threads{64}", "t / 64", "t % 64 * 2 + i", 2),
    # As the PTX manual gives the accumulators of mma.m16n8 side by side, and those of wgmma.m64n128.
    "fragment": (
        "Fragment<128>",
        "fragment_lanes()",
        "t / 32 * 16 + t % 32 / 4 + (i & 2) * 4",
        "(i >> 2) * 8 + t % 4 * 2 + (i & 1)",
        64,
    ),
}

SOURCE = """
#include "tile/row_ops.cuh"
using namespace trimat;
using TestTile = @tile;
using T = decltype(+TestTile{}.x[0]);
struct Arguments { const T *x, *per_row; T* out; long long operation; };

template <int kRows, int kSize, int kRun>
TRIMAT_INLINE void apply(Tile<T, kRows, kSize, kRun>& tile, const Arguments& p) {
  const int t = threadIdx.x;
  T per_row[kRows];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    tile.x[i] = p.x[(@row) * 128 + @col];
    per_row[tile.row(i)] = p.per_row[@row];
  }
  if (p.operation == 0) row_max(tile, per_row, @sharers);
  if (p.operation == 1) row_sum(tile, per_row), join_row_sums(per_row, @sharers);
  if (p.operation == 2) exp_of_difference(tile, per_row, T(0.75));
  if (p.operation == 3) scale_rows(tile, per_row);
  if (p.operation == 4) divide_by_sum(tile, per_row);
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    p.out[(@row) * 128 + @col] = p.operation < 2 ? per_row[tile.row(i)] : tile.x[i];
  }
}

extern "C" __global__ void row_operation(const __grid_constant__ Arguments p) {
  TestTile tile;
  apply(tile, p);
}
"""


class Arguments(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("x", "per_row", "out", "operation"))


def program_of(layout):
    text = SOURCE
    for name, value in zip(("@tile", "@sharers", "@row", "@col"), LAYOUTS[layout][:4], strict=True):
        text = text.replace(name, value)
    return Program("row_operation", layout, text)


def applied(layout, operation, x, per_row):
    out = torch.full_like(x, math.nan)
    tensors = {"x": x, "per_row": per_row, "out": out}
    values = tuple(Pointer(slot, 0, tensor.nbytes, slot == "out") for slot, tensor in tensors.items())
    launch = Launch(program_of(layout), 1, THREADS, Arguments(operation=OPERATIONS.index(operation)), values)
    execute(Plan((launch,), tuple(tensors), (), {}), tensors)
    return out


def test_the_probe_compiles():
    assert compile_program(program_of("fragment"), "sm_80").code


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_operation_by_itself(layout):
    rows, dtype = LAYOUTS[layout][-1], torch.float64 if "float64" in layout else torch.float32
    # Small integers make sums and exponents exact.
    x = (
        torch.randint(-20, 20, (rows, COLS), device=DEVICE).to(dtype)
        - torch.arange(rows, device=DEVICE)[:, None]
    )
    per_row = torch.randint(1, 40, (rows, 1), device=DEVICE).to(dtype)
    close = {"rtol": 3 * torch.finfo(dtype).eps, "atol": 0}

    base = x.amax(1, keepdim=True) + torch.tensor([[-5], [5]], device=DEVICE).repeat(rows // 2, 1)
    assert torch.equal(
        applied(layout, "row_max", x, base), x.amax(1, keepdim=True).maximum(base).expand_as(x)
    )
    assert torch.equal(applied(layout, "row_sum", x, 0 * per_row), x.sum(1, keepdim=True).expand_as(x))
    assert torch.equal(applied(layout, "scale_rows", x, per_row), x * per_row)

    hidden, base = x.clone(), x.amax(1, keepdim=True)
    hidden[:, 3] = -math.inf
    expected = (FACTOR * (hidden - base).double()).exp2().to(dtype)
    hidden[0], base[0], expected[0] = -math.inf, -math.inf, 0
    torch.testing.assert_close(applied(layout, "exp_of_difference", hidden, base), expected, **close)

    expected = x / per_row
    x[0], per_row[0], expected[0] = math.nan, 0, 0
    torch.testing.assert_close(applied(layout, "divide_by_sum", x, per_row), expected, **close)
