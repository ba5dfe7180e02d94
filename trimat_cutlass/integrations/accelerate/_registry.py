"""Our kernels' places in PyTorch's dispatcher. Another library's kernel wins, whichever came first."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._torch.compat import (
    close_library,
    forget_kernels,
    implement_unlisted,
    is_in_backward,
    is_pytorchs,
    kernel_origin,
    never_traced,
    registrations_stamp,
)
from . import _gate

# A thread may have entered a kernel, and be waiting for the GIL, while another removes it. PyTorch would
# free the kernel under it, so the latest ones are held here.
_RETIRED_KERNELS = 4096
_retired: list[Any] = []
_covered: list["Registration"] = []
_ungated: set["Registration"] = set()
# A kernel asks for the gate after so many calls. A prime meets every place in a loop.
_CALLS_WORTH_A_GATE = 1009


class Registration:
    """A kernel of ours for one operation of aten and one dispatch key."""

    def __init__(self, name: str, key: str) -> None:
        self.name, self.key, self.is_on = name, key, True
        self.previous = torch.library.get_kernel(f"aten::{name}", key).call_boxed
        self._listed_as = f"aten/{name}/{key}"
        self._known: tuple[tuple[int, ...], bool] = (), False
        self._passed = 0

    def register(self, kernel: Callable[..., Any], with_keyset: bool, rule: _gate.Rule) -> "Registration":
        self._library = torch.library.Library("aten", "IMPL", self.key)
        self._arguments = kernel, with_keyset, rule
        implement = functools.partial(
            implement_unlisted, self._library, self.name, never_traced(kernel), with_keyset
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            remove_gate = _gate.in_front(self.name, self.key, rule, implement)
        # At exit too, the gate must go before the kernel that it calls.
        self._remove_gate = weakref.finalize(self._library, remove_gate or bool)
        if remove_gate is None:
            _ungated.add(self)
        self._kernel = torch.library.get_kernel(f"aten::{self.name}", self.key)
        self._origin = kernel_origin(self.name, self.key)
        return self

    def note_passed_call(self) -> None:
        self._passed += 1
        if not self._passed % _CALLS_WORTH_A_GATE and self in _ungated:
            _add_gates()

    def is_covered(self) -> bool:
        """Whether another kernel has come on top. Asking the dispatcher each time would slow small calls."""
        stamp, known = registrations_stamp(self._listed_as), self._known
        if stamp != known[0]:
            known = self._known = stamp, self._is_covered_now()
        return known[1]

    def _is_covered_now(self) -> bool:
        return kernel_origin(self.name, self.key) != self._origin

    def remove(self) -> None:
        """A library that came later may call this kernel as if it were PyTorch's. It then stays, but idle."""
        self.is_on = False
        _ungated.discard(self)
        if self._is_covered_now():
            _covered.append(self)
        else:
            self._unregister()

    def _unregister(self) -> None:
        _retired[:] = [*_retired, self._kernel][-_RETIRED_KERNELS:]
        self._remove_gate()
        close_library(self._library)
        forget_kernels(self.name)


def _add_gates() -> None:
    """The dispatcher has no lock for its callers, so unasked it is changed only while no other may call."""
    if _gate.library() is None:
        return _gate.start_build()
    main = threading.main_thread()
    # Python names the threads of the autograd engine Dummy.
    others = [x for x in threading.enumerate() if not x.name.startswith(("trimat_cutlass", "Dummy-"))]
    if others == [main] == [threading.current_thread()] and not is_in_backward():
        for registration in _ungated.copy():
            _ungated.remove(registration)
            if not registration._is_covered_now():
                registration._unregister()
                registration.register(*registration._arguments)
    return None


def is_foreign(name: str, key: str) -> bool:
    """Whether the kernel that serves this operation of aten is another library's."""
    return not is_pytorchs(name, key) and __file__ not in kernel_origin(name, key)


def remove_uncovered() -> None:
    waiting, _covered[:] = _covered.copy(), []
    for registration in waiting:
        registration.remove()
