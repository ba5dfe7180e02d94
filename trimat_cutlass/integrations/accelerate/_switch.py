"""The switch. Each of its parts is on while any handle asks for it."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator

import torch

from ..._jit.spec import Card
from ._report import Report, Tally, tally, warn_of_no_gpu

BACKEND = "CUDA"

_LOCK = threading.RLock()
_wishes: dict["Acceleration", set[str]] = {}  # by handle
_installed: dict[str, Callable[[], None]] = {}  # by part, what removes it


class Acceleration:
    """What `accelerate` returns. As a context manager, it removes itself at the end."""

    def __init__(self, parts: set[str]) -> None:
        self._start = tally()
        self._end: Tally | None = None
        if not _has_supported_gpu():
            warn_of_no_gpu()
            return
        with _LOCK:
            _wishes[self] = parts
            _update()

    def remove(self) -> None:
        """Gives PyTorch its calls back, but for those that another handle asks for."""
        with _LOCK:
            if self._end is None:
                self._end = tally()
            _wishes.pop(self, None)
            _update()

    def report(self) -> Report:
        """The calls of all threads from `accelerate()` until now, or until `remove()`."""
        return Report._of((tally() if self._end is None else self._end) - self._start)

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def accelerate(*, solves: bool = True, matmul: bool = True, attention: bool = True) -> Acceleration:
    """From now on, in every thread, PyTorch's own CUDA calls run on this library where that is faster.

    Args:
        solves: triangular solves, Cholesky, LU and QR, and what is made of them, with gradients.
        matmul: float32 products, `x @ x.mT`, and under torch.compile products with `tril` or `triu`.
        attention: causal float32 `scaled_dot_product_attention` without dropout or a mask, with gradients.
    Returns: a handle with `remove()` and `report()`, which is also a context manager.
    Raises: `TypeError` for an argument that is no bool. Without a supported GPU it only warns.
    Example:
        >>> with tc.accelerate() as handle:
        ...     factor = torch.linalg.cholesky(torch.eye(2))
        >>> handle.report().taken  # only large CUDA calls are taken over
        {}
    """
    parts = {"solves": solves, "matmul": matmul, "attention": attention}
    for name, value in parts.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} has type {type(value).__name__}; expected a bool")
    parts |= {"graphs": matmul, "uncovered": solves}
    return Acceleration({name for name, value in parts.items() if value})


def is_available() -> bool:
    """Whether there is an NVIDIA GPU of sm_80 or newer, and NVRTC to compile for it.

    Returns: a bool. Where there is a GPU, finding that out starts CUDA.
    Raises: nothing, and it never warns.
    Example:
        >>> device = "cuda" if tc.is_available() else "cpu"
        >>> tc.cholesky(torch.eye(1, device=device)).item()
        1.0
    """
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        from ..._jit.toolchain import supported_arch

        for index in range(torch.cuda.device_count() if torch.version.cuda else 0):
            card = Card.of_device(index)
            if card.capability >= 80:
                return bool(supported_arch(card.arch))
    return False


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Sets the handles aside, in all threads. The benchmark's peers run within this."""
    with _LOCK:
        aside = _wishes.copy()
        _wishes.clear()
        _update()
    try:
        yield
    finally:
        with _LOCK:
            _wishes.update({handle: parts for handle, parts in aside.items() if handle._end is None})
            _update()


def _update() -> None:
    wanted = set().union(*_wishes.values())
    for part in _installed.keys() - wanted:
        _installed.pop(part)()
    for part in sorted(wanted - _installed.keys()):
        from . import _graphs, _overrides

        _installed[part] = _graphs.install(BACKEND) if part == "graphs" else _overrides.install(part, BACKEND)


def _has_supported_gpu() -> bool:
    # Counting does not start CUDA, so a program may still fork or choose its devices. Asking for a
    # capability would, so until then an old card is only noticed by the calls that it gets.
    count = torch.cuda.device_count() if torch.version.cuda else 0
    if not torch.cuda.is_initialized():
        return count > 0
    return any(torch.cuda.get_device_capability(index) >= (8, 0) for index in range(count))
