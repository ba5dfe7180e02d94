"""Keeps `accelerate` away from the calls that this package itself makes to PyTorch."""

import contextlib
import threading


class _Bypass(threading.local, contextlib.ContextDecorator):
    """Within `with BYPASS`, this thread's calls run on PyTorch's own kernels."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


BYPASS = _Bypass()
