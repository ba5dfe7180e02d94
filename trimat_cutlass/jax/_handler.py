"""The function that XLA calls for a request. It launches the plan on XLA's stream, in XLA's buffers."""

import functools
import operator
import threading
from collections.abc import Callable, Generator
from typing import Any

import jax

from .._jit import driver
from .._jit.launch import Device, Executable
from .._jit.pool import POOL
from .._plan.builder import BUFFER_ALIGNMENT
from .._plan.matrix import VECTOR_BYTES
from .._torch.call_cache import MAX_RUNNERS
from . import _xla as xla
from ._request import Request

TARGET = "trimat_cutlass"


class _Lent(threading.local):
    """The stream and the workspace of the call that this thread serves."""

    stream = workspace = 0

    def data_ptr(self) -> int:
        return self.workspace


_LENT = _Lent()


@functools.lru_cache(MAX_RUNNERS)
def runner(text: bytes, device: int) -> Callable[[list[int], int], None]:
    """It takes the addresses of the buffers, and the stream. One that has been dropped is planned again."""
    request, card = Request.of_text(text), driver.driver_card(device)
    plan, _, pointers, scalars = request.planned(card)
    if plan is None or plan.workspace_bytes > request.workspace_bytes:
        raise RuntimeError(
            f"this {request.operation} was compiled for another card, profile or version of trimat_cutlass, "
            "whose plan needs less workspace; compile the function again"
        )
    POOL.compile([launch.program for launch in plan.launches], card.arch)
    execute = Executable(plan, Device(device, lambda _: _LENT.stream, lambda size: _LENT))

    def run(buffers: list[int], stream: int) -> None:
        if any(address % VECTOR_BYTES for address in buffers):
            raise RuntimeError(f"an array is not aligned to {VECTOR_BYTES} bytes; pass a copy")
        _LENT.stream, _LENT.workspace = stream, buffers[-1] + -buffers[-1] % BUFFER_ALIGNMENT
        execute(*[0 if x is None else buffers[x[0]] + x[1] for x in pointers], *scalars)

    return run


def _serve(frame: Any) -> None:
    # XLA may capture the launches in a CUDA graph, whose replays need no Python.
    if xla.answer_query(frame, xla.COMMAND_BUFFER_COMPATIBLE):
        _Entry.api = frame.api[0]
        return
    buffers, stream = xla.addresses(frame.args) + xla.addresses(frame.rets), xla.stream_of(frame)
    runner(xla.only_attribute(frame), xla.device_of(frame))(buffers, stream)


def _answers() -> Generator[int | None, int, None]:
    """Is sent the address of each call frame, and gives an XLA error or None.

    For a callback that raises, ctypes returns whatever is on the stack. A Ctrl-C that came while XLA ran is
    raised as soon as Python is entered: before a function's `try`, but within that of a waiting generator.
    """
    error = None
    while True:
        try:
            while True:
                _serve(xla.CallFrame.from_address((yield error)))
                error = None
        except GeneratorExit:
            return
        except xla.XlaError as made:
            error = made.args[0]
        except BaseException as raised:
            code = xla.INTERNAL if isinstance(raised, Exception) else xla.CANCELLED
            error = xla.new_error(_Entry.api, f"trimat_cutlass.jax: {type(raised).__name__}: {raised}", code)


class _Entry(threading.local):
    """Calls reach this thread's generator without running any Python on the way."""

    api: Any = None
    __call__ = property(operator.attrgetter("send"))

    def __init__(self) -> None:
        answers = _answers()
        next(answers)
        self.send = answers.send


_HANDLER = xla.Handler(_Entry())  # type: ignore[arg-type]


def register(platform: str) -> None:
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_HANDLER), platform)


register("CUDA")
