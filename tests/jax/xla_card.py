"""The `host_card` under XLA: its CPU backend calls the real handler, which launches to the fake driver."""

import ctypes
import functools
import math
import threading

import torch

from tests.support.fake_driver import POISON
from tests.support.host_kernels import at
from trimat_cutlass._jit import driver
from trimat_cutlass._plan.builder import BUFFER_ALIGNMENT
from trimat_cutlass._plan.validator import validate
from trimat_cutlass.jax import _handler, _lowering, _xla
from trimat_cutlass.jax._request import Request

STREAM = 0x5157

_register = functools.cache(_handler.register)


class XlaCard:
    """`served` gets the request of each call."""

    def __init__(self, host_card, monkeypatch):
        self.host_card, self.served, self._lock = host_card, [], threading.Lock()
        self.runner, self.stream_of = _handler.runner, _xla.stream_of
        _register("cpu")
        monkeypatch.setattr(_lowering, "cards", lambda platform: {0: host_card.card})
        monkeypatch.setattr(driver, "driver_card", lambda device: host_card.card)
        monkeypatch.setattr(driver, "load_kernel", lambda program, device: program)
        for name in ("start", "compile"):
            monkeypatch.setattr(_handler.POOL, name, lambda programs, arch: None)
        monkeypatch.setattr(_xla, "stream_of", lambda frame: STREAM)
        watched = functools.wraps(self.runner)(lambda *key: functools.partial(self._run, *key))
        watched.cache_clear = self.runner.cache_clear
        monkeypatch.setattr(_handler, "runner", watched)

    def _run(self, text, device, buffers, stream):
        """With a plan that is valid for XLA's buffers, of which those that are new hold poison."""
        run, request = self.runner(text, device), Request.of_text(text)
        plan, results, pointers, _ = request.planned(self.host_card.card)
        given = len(request.operands)
        sizes = [x.tensor().nbytes for x in request.operands.values()]
        sizes += [math.prod(x.shape) * x.dtype.itemsize for x in results]
        slots = {slot: x for slot, x in zip(plan.pointers, pointers, strict=True) if x}
        extents = {slot: sizes[index] - offset for slot, (index, offset) in slots.items()}
        validate(plan, self.host_card.card, extents, [slot for slot, x in slots.items() if x[0] >= given])
        sizes.append(request.workspace_bytes + BUFFER_ALIGNMENT)
        for address, size in zip(buffers[given:], sizes[given:], strict=True):
            if address not in buffers[:given]:
                ctypes.memset(address, POISON, size)
        with self._lock:  # XLA runs independent calls at once, and the emulator cannot
            start = buffers[-1] + -buffers[-1] % BUFFER_ALIGNMENT
            self.host_card.driver.workspace = at(start, torch.uint8, (request.workspace_bytes,), (1,))
            self.served.append(request)
            run(buffers, stream)
