"""The structs of kernels' arguments, as Python reads them from CUDA source."""

import ctypes

import pytest

from trimat_cutlass._jit.toolchain import compile_program
from trimat_cutlass._plan import structs
from trimat_cutlass._plan.kernel import Strides
from trimat_cutlass._plan.program import program

SOURCE = """
struct Inner { int x; };
struct InnerMost { double wrong; };
struct Outer {
  const void *a, *b;  // a comment; with a semicolon
  float* many[kCount];
  int64 size,
      constant[2];
  Strides strides;
  Inner inner;

  TRIMAT_INLINE int method() const { int local; return local; }
};
"""


def test_members_are_read_up_to_the_first_method(tmp_path, monkeypatch):
    (tmp_path / "x.cu").write_text(SOURCE)
    monkeypatch.setattr(structs, "KERNEL_ROOT", tmp_path)
    inner = structs.cuda_struct("x.cu", "own::Inner")
    assert inner._fields_ == [("x", ctypes.c_int32)]
    assert dict(structs.cuda_struct("x.cu", "Outer", inner, kCount=3)._fields_) == {
        "a": ctypes.c_void_p,
        "b": ctypes.c_void_p,
        "many": ctypes.c_void_p * 3,
        "size": ctypes.c_int64,
        "constant": ctypes.c_int64 * 2,
        "strides": Strides,
        "inner": inner,
    }


def test_a_misread_struct_does_not_compile():
    steps, shape = (structs.cuda_struct("optim/stack.cuh", f"optim::{x}") for x in ("Steps", "StackShape"))
    wrong = structs.cuda_struct("optim/passes.cuh", "optim::Update", steps, shape, kMostTensors=31)
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compile_program(program("none", "optim/passes.cuh", "", wrong), "sm_80")
