"""Builds and loads gate.cpp. It is optional: without a C++ compiler, small calls go through Python.

It is compiled against the installed PyTorch, since the stable C interface can neither call a kernel that it
has replaced nor let an exception through.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

from ..._jit import cache
from ..._torch import compat

_SOURCE = Path(__file__).with_name("gate.cpp")
_TORCH = Path(torch.__file__).parent
_DIGEST = 64  # characters at the end of the file
# With the target and then the compiler's command as arguments. The target appears whole or not at all.
_SCRIPT = """target=$1 new=$1.$$.tmp; shift
nice "$@" -o "$new" && sum=$(sha256sum <"$new") && printf %.64s "$sum" >>"$new" && mv "$new" "$target"
rm -f "$new"
"""

_loaded: list[ctypes.PyDLL] = []


class Rule(ctypes.Structure):
    """Which calls the gate passes on. See gate.cpp."""

    _fields_ = (
        *((name, ctypes.c_int32) for name in ("first", "second", "is_product", "single_only")),
        ("least", ctypes.c_double),
        ("plain_keys", ctypes.c_uint64),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("small", "of_dtype")),
        *((name, ctypes.c_int64 * 3) for name in ("orders", "least_for")),
    )


def _is_wanted() -> bool:
    return os.environ.get("TRIMAT_NATIVE_GATE") != "0"


def _path() -> Path:
    build = torch.__version__, torch.version.git_version, (_TORCH / "lib" / "libtorch_cpu.so").stat().st_size
    key = repr((_SOURCE.read_bytes(), build, platform.machine(), platform.libc_ver()))
    return cache.entry_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.so"


def library() -> ctypes.PyDLL | None:
    if not _loaded and _is_wanted():
        with contextlib.suppress(OSError):
            content = (path := _path()).read_bytes()
            is_whole = hashlib.sha256(content[:-_DIGEST]).hexdigest().encode() == content[-_DIGEST:]
            if is_whole and path.stat().st_uid in (0, os.getuid()):  # It runs with this user's rights.
                native = ctypes.PyDLL(str(path))
                native.trimat_gate_new.restype = native.trimat_gate_register.restype = ctypes.c_void_p
                _loaded.append(native)
    return _loaded[0] if _loaded and _is_wanted() else None


def build(wait: bool) -> None:
    """Unless this waits, the compiler runs detached, so that even a short program leaves the gate behind."""
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if library() or not (compiler and _is_wanted()):
        return
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
    command = [compiler, "-std=c++20", "-O1", "-DNDEBUG", abi, "-shared", "-fPIC", f"-I{_TORCH}/include"]
    command += [str(_SOURCE), f"-L{_TORCH}/lib", "-ltorch_cpu", "-lc10"]
    with contextlib.suppress(OSError):
        cache.entry_folder().mkdir(parents=True, exist_ok=True)
        shell = ["sh", "-c", _SCRIPT if wait else f"({_SCRIPT}) &", "sh", str(_path())]
        quiet = subprocess.DEVNULL
        subprocess.run([*shell, *command], stdin=quiet, stdout=quiet, stderr=quiet, check=False)


start_build = functools.cache(functools.partial(build, wait=False))


def in_front(name: str, key: str, rule: Rule, register: Callable[[], None]) -> Callable[[], None] | None:
    """Registers a Python kernel, and in front of it the gate if there is one. Gives what removes that."""
    native, (operation, _, overload) = library(), f"aten::{name}".encode().partition(b".")
    gate = native and native.trimat_gate_new(operation, overload, compat.key_number(key), ctypes.byref(rule))
    register()
    if not (native and gate):
        return None
    registration = ctypes.c_void_p(native.trimat_gate_register(ctypes.c_void_p(gate)))
    return lambda: native.trimat_gate_remove(registration)
