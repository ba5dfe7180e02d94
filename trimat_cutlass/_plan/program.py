"""Makes a program from a kernel's file, its compile-time configuration and the struct of its arguments."""

import ctypes
import functools
from typing import Any

import torch

from .._jit.spec import Program
from .kernel import CUDA_TYPES


def program(
    entry: str, file: str, label: str, arguments: type[ctypes.Structure], **config: torch.dtype | int | bool
) -> Program:
    """`entry` is the kernel's name after "trimat_", and `config` becomes `struct Config`."""
    text = f'{_config_struct(**config)}#include "{file}"\n{_checks(arguments)}'
    return Program(f"trimat_{entry}", label, text)


@functools.lru_cache(maxsize=None, typed=True)
def _config_struct(**members: torch.dtype | int | bool) -> str:
    """The CUDA text of `struct Config`, which holds all that a kernel file needs at compile time."""
    lines = [
        f"  using {name} = {CUDA_TYPES[value]};\n"
        if isinstance(value, torch.dtype)
        else f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};\n"
        for name, value in members.items()
    ]
    return '#include "arch/numeric.cuh"\nstruct Config {\n' + "".join(lines) + "};\n"


@functools.cache
def _checks(kind: Any) -> str:
    """CUDA text that fails to compile unless a struct, and each within it, is laid out as in ctypes."""
    if issubclass(kind, ctypes.Array):
        return _checks(kind._type_)
    if not hasattr(kind, "CUDA_NAME"):
        return ""
    name, (fields, members) = f"trimat::{kind.CUDA_NAME}", zip(*kind._fields_, strict=True)
    checks = [f"sizeof({name}) == {ctypes.sizeof(kind)}"]
    checks += [f"TRIMAT_OFFSET({name}, {field}) == {getattr(kind, field).offset}" for field in fields]
    return "".join([*map(_checks, dict.fromkeys(members)), *(f"static_assert({x});\n" for x in checks)])
