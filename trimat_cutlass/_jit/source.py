"""The full text of a program, with the project's own headers written in."""

import functools
import re
from pathlib import Path

from .spec import Program

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the kernels inside the package; a checkout holds them beside it.
KERNEL_ROOT = (_PACKAGE if (_PACKAGE / "custom_kernels").is_dir() else _PACKAGE.parent) / "custom_kernels"

_OWN_INCLUDE = re.compile(r'^#include "([\w/]+\.cuh?)"\n', re.MULTILINE)


@functools.cache
def _read(name: str) -> str:
    return (KERNEL_ROOT / name).read_text(encoding="utf-8").replace("#pragma once\n", "")


def full_source(program: Program) -> str:
    """The text that is compiled. A hash of it covers every header of the project that it uses."""
    included: set[str] = set()

    def expand(match: re.Match[str]) -> str:
        name = match[1]
        if name in included:
            return ""
        included.add(name)
        return f"// ---- {name}\n{_OWN_INCLUDE.sub(expand, _read(name))}\n"

    return _OWN_INCLUDE.sub(expand, program.text)
