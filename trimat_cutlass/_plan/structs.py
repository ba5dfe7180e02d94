"""Reads the struct of a kernel's arguments from its CUDA source, so that it is declared once.

Every program asserts that the compiler lays the struct out as ctypes does: see program.py.
"""

import ctypes
import re
from typing import Any

from .._jit.source import KERNEL_ROOT
from .kernel import Strides

_TYPES: dict[str, Any] = {
    "int": ctypes.c_int32,
    "uint32": ctypes.c_uint32,
    "int64": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "Structure": ctypes.c_int32,
    "Band": ctypes.c_int32 * 2,
    "Strides": Strides,
}


def cuda_struct(file: str, name: str, *nested: Any, **lengths: int) -> Any:
    """The ctypes form of `trimat::NAME`, whose data must come before its methods.

    `nested` are the other structs within it, and `lengths` the constants that size its arrays.
    """
    types = _TYPES | {x.CUDA_NAME.split("::")[-1]: x for x in nested}
    text = (KERNEL_ROOT / file).read_text(encoding="utf-8").partition(f"struct {name.split('::')[-1]} {{")[2]
    data = re.split(r"TRIMAT_INLINE|template|};", re.sub(r"//.*|\bconst\b", "", text))[0]
    fields = []
    for kind, declarators in re.findall(r"(\w+)([^;]+);", data):
        for star, field, length in re.findall(r"(\*?)\s*(\w+)(?:\[(\w+)\])?", declarators):
            own: Any = ctypes.c_void_p if star else types[kind]
            fields.append((field, own * int(lengths.get(length, length)) if length else own))
    return type(name, (ctypes.Structure,), {"CUDA_NAME": name, "_fields_": fields})
