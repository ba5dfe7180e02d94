"""Runs the very CUDA text of a kernel on the CPU, thread by thread, under g++ and emulator/."""

import ctypes
import functools
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from cuda.bindings import driver

from tests.support.built import built
from trimat_cutlass._jit.driver import LaunchAttribute, LaunchConfig
from trimat_cutlass._jit.source import full_source

_EMULATOR = Path(__file__).with_name("emulator")
_REPLACED = "|".join(re.findall(r"(?m)^(?:\w+ )+(\w+)\(", (_EMULATOR / "ptx.h").read_text()))
_NAMESPACES = (
    "",
    "::sm80",
    "::sm90",
    "::fp16x3",
    "::simt",
    "::panels",
    "::solves",
    "::solves::lu",
    "::solves::qr",
)
_EDITS = {
    rf"(TRIMAT_INLINE \w+ )({_REPLACED})\(": r"\1unused_\2(",
    r"struct Barrier \{": "struct UnusedBarrier {",
    r"static_assert\(TRIMAT_OFFSET.*": "",
    r"extern __shared__ .* (\w+)\[\];": r"static char* const& \1 = host::memory;",
    r'asm volatile\("" : .*;': ";",
    r'asm volatile\("fma.rn.f32 .*: "\+f"\((.*)\) : "f"\((.*)\), "f"\((.*)\)\);': r"\1 = fmaf(\2, \3, \1);",
    r'asm\("cvt.f32.f16 .*': "wide = host::widen_half(x.bits);",
    r'asm\("cvt.rn.f16.f32 .*': "y.bits = host::round_half(x);",
    r'asm\("cvt.rn.bf16.f32 .*': "y.bits = host::round_bfloat16(x);",
    r"kLongestRun = \d+": "kLongestRun = 128",  # so that attention's short sums are carried too
}
_OPTIONS = "-std=c++20 -march=native -ffp-contract=off -fno-strict-aliasing -fno-math-errno -w -shared -fPIC"
_RUNTIME_OPTIONS = "-O3 -fno-trapping-math -fno-semantic-interposition -fcf-protection=none"
# Most kernels take longer to optimise than to run. Hidden, the libraries share no static variables.
_KERNEL_OPTIONS = "-O0 -fno-exceptions -fvisibility=hidden -fno-asynchronous-unwind-tables -nostdlib"
_FAULTS = (
    None,
    "its threads wait for each other forever",
    "it writes beyond its shared memory",
    "its threads meet at __syncthreads from different lines",
    "it makes a misaligned access, or one to another block that has ended or that the emulator lacks",
)


@functools.cache
def _toolchain():
    """g++'s version, the CPU's features and the emulator's text."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    macros = subprocess.check_output(["g++", "-march=native", "-dM", "-E", "-"], input="", text=True)
    return sorted(macros.splitlines()), [path.read_text() for path in sorted(_EMULATOR.iterdir())]


def _built(text, options, *libraries):
    options = [*_OPTIONS.split(), *options.split(), f"-I{_EMULATOR}"]
    command = ["g++", *options, "-xc++", "-", "-xnone", *libraries]
    return built(
        (text, command, _toolchain()),
        lambda path: subprocess.run([*command, "-o", path], input=text, text=True, check=True),
    )


@functools.cache
def _library(program):
    text = full_source(program)
    for pattern, replacement in _EDITS.items():
        text = re.sub(pattern, replacement, text)
    # A kernel may lie in any of these namespaces.
    visible = "".join(f"namespace trimat{x} {{}}\nusing namespace trimat{x};\n" for x in _NAMESPACES)
    text = f'#include "ptx.h"\n{text}\n{visible}HOST_ENTRY({program.entry})\n'
    return ctypes.CDLL(_built(text, _KERNEL_OPTIONS, _built('#include "runtime.cpp"', _RUNTIME_OPTIONS)))


def _cluster_blocks(config):
    """The bindings do not read the attributes of a configuration that they did not make."""
    own = LaunchConfig.from_address(config.getPtr())
    attributes = (LaunchAttribute * own.attribute_count).from_address(own.attributes)
    wanted = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    return next((x.value[0] for x in attributes if x.id == wanted), 1)


def run_threads(seen, resident=1):
    """`resident` blocks or clusters run at a time. More than one would share any static shared memory."""
    config = seen.config
    sizes = config.gridDimX, config.blockDimX, config.sharedMemBytes, _cluster_blocks(config), resident
    fault = _FAULTS[_library(seen.program).launch(ctypes.c_void_p(seen.parameters), *sizes)]
    assert not fault, f"{seen.program.entry}: {fault}"


@pytest.fixture
def host_threads(host_card):
    """`host_card`, with the kernels themselves in place of their stand-ins."""
    host_card.driver.on_launch = run_threads
    return host_card
