"""Compiled programs, kept on disk."""

from .spec import Program
from .toolchain import compile_program


def cubin(program: Program, arch: str) -> bytes:
    return compile_program(program, arch).code
