"""NVRTC and the headers that it needs."""

import functools
import io
from pathlib import Path
from typing import NamedTuple

from .source import KERNEL_ROOT, full_source
from .spec import Program


class Compiled(NamedTuple):
    code: bytes
    log: str  # includes ptxas's report of registers and spills


@functools.cache
def _cutlass_include_path() -> list[str]:
    import cutlass_library
    from cuda.pathfinder import find_nvidia_header_directory

    cccl = Path(find_nvidia_header_directory("cccl"))
    folders = [
        KERNEL_ROOT / "cutlass" / "stand_ins",
        Path(cutlass_library.source_path) / "include",
        cccl,
        cccl.parent,
        find_nvidia_header_directory("cudart"),
    ]
    return [str(folder) for folder in folders]


def compile_program(program: Program, arch: str, target: str = "cubin") -> Compiled:
    """Compiles to "cubin" or "ptx", with no cache and no GPU."""
    import cuda.core

    options = cuda.core.ProgramOptions(
        name=f"{program.entry}.cu",
        arch=arch,
        std="c++17",
        device_as_default_execution_space=True,
        include_path=_cutlass_include_path() if program.needs_cutlass else None,
        ptxas_options=["-v"],
    )
    log = io.StringIO()
    compiled = cuda.core.Program(full_source(program), "c++", options).compile(target, logs=log)
    return Compiled(bytes(compiled.code), log.getvalue())
