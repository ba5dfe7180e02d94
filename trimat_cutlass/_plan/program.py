"""Makes a program from a kernel's file, its compile-time configuration and the struct of its arguments."""

import ctypes
import functools

import torch

from .._jit.spec import Program, layout_checks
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
def _checks(arguments: type[ctypes.Structure]) -> str:
    """For the struct itself, which must have a CUDA_NAME, and for those within it that have one."""
    names = {x: x.CUDA_NAME for x in _structs(arguments) if x is arguments or hasattr(x, "CUDA_NAME")}
    return "".join(layout_checks(struct, f"trimat::{name}") for struct, name in names.items())


def _structs(kind: type) -> list[type[ctypes.Structure]]:
    if issubclass(kind, ctypes.Array):
        return _structs(kind._type_)  # type: ignore[arg-type]
    if issubclass(kind, ctypes.Structure):
        return [*(x for _, member, *_ in kind._fields_ for x in _structs(member)), kind]
    return []
