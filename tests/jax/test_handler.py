"""The handler that XLA calls: its structs, its stream, its faults, and how long a compiled function lasts."""

import _thread
import ctypes
import functools
import operator
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from cuda.bindings import driver

import trimat_cutlass.jax as tj
from tests.jax.cases import N, assert_close, positive_definite, wide
from tests.jax.conftest import on_cards
from tests.jax.xla_card import STREAM
from trimat_cutlass._bench.case import matmul_precision
from trimat_cutlass._jit.driver import driver_card
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._jit.toolchain import compile_program
from trimat_cutlass.jax import _failed_factor, _handler, _xla
from trimat_cutlass.jax._request import Operand, Request

A = positive_definite((N, N), "float32")
L = np.linalg.cholesky(wide(A))

# Where the fields that the handler uses lie in the installed c_api.h.
FIELDS = {
    ("Api", "Api"): "create_error=XLA_FFI_Error_Create get_stream=XLA_FFI_Stream_Get "
    "get_device=XLA_FFI_DeviceOrdinal_Get",
    ("CallFrame", "CallFrame"): "extension=extension_start api ctx args rets attrs",
    ("Buffers", "Args"): "size items=args",
    ("Buffers", "Rets"): "size items=rets",
    ("Attributes", "Attrs"): "attrs",
    ("Buffer", "Buffer"): "data",
    ("ByteSpan", "ByteSpan"): "ptr len",
    ("Version", "Api_Version"): "major_version minor_version",
    ("Metadata", "Metadata"): "api_version traits",
    ("MetadataExtension", "Metadata_Extension"): "type=extension_base.type metadata",
    ("ErrorArguments", "Error_Create_Args"): "message errc",
    ("StreamArguments", "Stream_Get_Args"): "ctx stream",
    ("DeviceArguments", "DeviceOrdinal_Get_Args"): "ctx device_ordinal",
}


def test_the_structs_are_those_of_the_header():
    lines = ['#include "xla/ffi/api/c_api.h"', f"static_assert(XLA_FFI_API_MAJOR == {_xla.VERSION[0]});"]
    for (ours, theirs), fields in FIELDS.items():
        for names in (field.split("=") for field in fields.split()):
            offset = getattr(getattr(_xla, ours), names[0]).offset
            lines.append(f"static_assert(offsetof(XLA_FFI_{theirs}, {names[-1]}) == {offset});")
    command = ["g++", "-fsyntax-only", "-fpermissive", "-w", f"-I{jax.ffi.include_dir()}", "-xc++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_launches_go_to_the_stream_of_xla_and_torch_allocates_nothing(xla_card, monkeypatch):
    streams, driver = [], xla_card.host_card.driver
    launch = driver.on_launch
    driver.on_launch = lambda seen: (streams.append(int(seen.config.hStream)), launch(seen))
    monkeypatch.setattr(driver, "_allocate", None)
    assert_close(tj.cholesky_inverse(L.astype("float32")), np.linalg.inv(wide(A)), "float32")
    assert set(streams) == {STREAM} and xla_card.served[0].workspace_bytes > 0


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_kernel_for_failed_factors_compiles(arch):
    assert compile_program(_failed_factor.PROGRAM, arch, "cubin").code


@on_cards
def test_a_compiled_function_outlives_its_plan_and_serves_any_thread(place):
    compiled = jax.jit(tj.cholesky).lower(A).compile()
    first = np.array(compiled(A))
    _handler.runner.cache_clear()
    with ThreadPoolExecutor(4) as threads:
        assert all((x == first).all() for x in threads.map(lambda _: np.array(compiled(A)), range(8)))
    assert_close(first, L, "float32")


def test_the_lowered_text_depends_on_the_call_alone(xla_card):
    """It is the key of JAX's persistent cache, so it must hold no number of a plan, and no address."""

    def text(alpha):
        return jax.jit(functools.partial(tj.trsm, alpha=alpha)).lower(A, A).as_text()

    first, other = text(2.0), text(3.0)
    _handler.runner.cache_clear()
    assert text(2.0) == first != other


def test_pytorchs_tf32_setting_does_not_count():
    request = Request("syrk", {"a": Operand((512, 512), "float32")}, {"alpha": 1.0, "beta": 0.0})
    before = request.planned(Card.typical(90)).plan.main.program
    with matmul_precision("tf32"):
        assert request.planned(Card.typical(90)).plan.main.program == before


def fails(match):
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=match)


def test_a_fault_is_an_xla_error_and_the_next_call_works(xla_card, monkeypatch):
    def factor():
        return np.array(jax.jit(tj.cholesky)(A))

    fake = xla_card.host_card.driver
    with monkeypatch.context() as patch, fails("could not launch .*CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        patch.setattr(fake, "status", driver.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)
        factor()
    with monkeypatch.context() as patch, fails("GPU context is not available"):  # XLA's own, on the CPU
        patch.setattr(_xla, "stream_of", xla_card.stream_of)
        factor()
    assert_close(factor(), L, "float32")


@on_cards
def test_a_plan_that_outgrows_its_workspace_is_refused(place):
    """As may happen to an executable that was saved by another version."""
    request = Request("cholesky_inverse", {"factor": Operand(A.shape, "float32")}, {"upper": False})
    results = jax.ShapeDtypeStruct(A.shape, A.dtype), jax.ShapeDtypeStruct((128,), np.uint8)
    with fails("compile the function again"):
        jax.block_until_ready(jax.ffi.ffi_call(_handler.TARGET, results)(A, request=request.text()))


def test_an_interrupt_that_is_waiting_becomes_an_error(xla_card, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    tj.cholesky(A).block_until_ready()
    monkeypatch.setattr(_xla, "new_error", lambda api, message, code: 1000 + code)
    frame = _xla.CallFrame()
    # No Python runs between the two, as none does while XLA works.
    calls = _thread.interrupt_main, functools.partial(_handler._HANDLER, ctypes.addressof(frame))
    assert list(map(operator.methodcaller("__call__"), calls)) == [None, 1000 + _xla.CANCELLED]


@pytest.mark.gpu
def test_the_driver_describes_the_card_as_pytorch_does():
    assert driver_card(0) == Card.of_device(0)


_PROCESS = """
import faulthandler, gc, sys, jax, numpy as np, torch
import trimat_cutlass.jax as tj
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
for scale in map(float, sys.argv[2:]):
    solve = jax.jit(lambda a, b: tj.trsm(tj.cholesky(a), b, alpha=scale))
    assert (solve(4 * np.eye(300, dtype="float32"), np.ones(300, "float32")) == scale / 2).all()
assert not torch.cuda.is_initialized()
print(sum(hits))

# The handler needs the GIL, so no way of waiting may keep that, and Python must be able to end under it.
faulthandler.dump_traceback_later(120, exit=True)
busy = jax.jit(lambda a: jax.lax.fori_loop(0, 200, lambda _, x: tj.cholesky(x / 1000 + a), a))
for wait in (jax.block_until_ready, np.asarray, lambda x: x.delete(), lambda x: gc.collect(), lambda x: None):
    wait(busy(busy(jax.device_put(np.eye(300, dtype="float32")))))
"""


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_whole_processes(tmp_path):
    """They share the persistent cache, PyTorch starts no CUDA in them, and they exit with calls in flight."""

    def hits(*scales):
        command = [sys.executable, "-c", _PROCESS, tmp_path, *scales]
        return int(subprocess.check_output(command, cwd=Path(__file__).parents[2]))

    assert hits("2", "6") < hits("6", "2")
