"""Another library's kernel for the same operation wins, whichever of the two came first."""

import contextlib
from pathlib import Path

import pytest
import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils.flop_counter import FlopCounterMode

import trimat_cutlass as tc
from trimat_cutlass._torch import compat
from trimat_cutlass.integrations.accelerate import _graphs, _overrides, _report

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")


@contextlib.contextmanager
def doubling(name, device):
    """A library whose kernel gives twice what the one before it does."""
    backend = device.type.upper()
    previous = torch.library.get_kernel(f"aten::{name}", backend)
    with torch.library._scoped_library("aten", "IMPL") as library:
        kernel = lambda keys, *args: 2 * previous.call_boxed(keys, *args)  # noqa: E731
        library.impl(name, kernel, backend, with_keyset=True)
        yield


@contextlib.contextmanager
def constant(name, device):
    """A library whose kernel gives sevens."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        # PyTorch has a Python kernel of its own for bmm.
        options = {"allow_override": True} if name == "bmm" else {}
        library.impl(name, lambda a, *args, **_: torch.full_like(a, 7), device.type.upper(), **options)
        yield


def entry_of_square(device):
    """Under a mode, PyTorch looks a Python kernel up by its name. Ours passes this product on."""
    x = torch.ones(2, 2, dtype=torch.float64, device=device)
    with FlopCounterMode(display=False), no_dispatch():
        entry = (x @ x)[0, 0].item()
    assert (x @ x)[0, 0].item() == entry
    return entry


@pytest.mark.parametrize("name", ["mm", "bmm", "cholesky_solve"])
@pytest.mark.parametrize("we_are_first", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_their_kernel_serves_the_call(requires_grad, we_are_first, name, switched):
    x = torch.eye(2, device=switched).expand(*[3] * (name == "bmm"), 2, 2).requires_grad_(requires_grad)
    makers = [lambda: constant(name, switched), tc.accelerate][:: -1 if we_are_first else 1]
    with makers[0]():
        getattr(torch, name)(x, x)  # whatever is remembered from this must not outlast the next step
        with makers[1]():
            assert getattr(torch, name)(x, x).unique().tolist() == [7]


@pytest.mark.parametrize("we_are_first", [False, True])
def test_their_attention_serves_the_call(we_are_first, switched):
    q, k = (torch.ones(1, heads, 4, 8, device=switched) for heads in (4, 2))
    makers = [lambda: constant("scaled_dot_product_attention", switched), tc.accelerate]
    with makers[we_are_first](), makers[not we_are_first]():
        out = torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
    assert out.unique().tolist() == [7]


def test_theirs_may_call_ours_and_end_first(switched):
    with tc.accelerate() as handle:
        with doubling("mm", switched):
            assert entry_of_square(switched) == 4
        assert entry_of_square(switched) == 2
    assert handle.report().passed == {"mm": {_report.DENSE: 4}}


def test_theirs_may_call_ours_and_end_last(switched):
    handle = tc.accelerate()
    with doubling("mm", switched):
        handle.remove()
        with tc.accelerate(solves=False, matmul=False) as watcher:
            assert entry_of_square(switched) == 4
        assert not watcher.report().passed
    with tc.accelerate() as handle:
        assert entry_of_square(switched) == 2
    assert handle.report().passed == {"mm": {_report.DENSE: 2}}
    assert compat.is_built_in("mm", switched.type.upper())


def test_a_graph_keeps_the_products_that_are_theirs(switched):
    def backend(graph, inputs):
        _graphs.rewrite(graph)
        return graph

    torch.compiler.reset()
    x = torch.ones(2, 2, device=switched)
    with constant("mm", switched), tc.accelerate() as handle:
        assert torch.compile(lambda x: x.tril() @ x, backend=backend)(x).unique().tolist() == [7]
    assert handle.report().passed == {"compiled triangle @ dense": {_report.OVERRIDDEN: 1}}


@contextlib.contextmanager
def overridden_by_pytorch(name, backend):
    """As newer releases do for bmm on CUDA."""
    place = Path(torch.__file__).parent / "_native" / "registry.py"
    library = eval(compile("torch.library.Library('aten', 'IMPL')", place, "eval"))
    try:
        previous = torch.library.get_kernel(f"aten::{name}", backend)
        library.impl(name, previous.call_boxed, backend, with_keyset=True)
        yield
    finally:
        library._destroy()


def test_pytorchs_own_override_is_no_other_library(switched):
    backend, x = switched.type.upper(), torch.ones(2, 2, 2, device=switched)
    is_built_in = compat.is_built_in("bmm", backend)
    with (
        overridden_by_pytorch("bmm", backend) if is_built_in else contextlib.nullcontext(),
        tc.accelerate() as handle,
    ):
        assert [(y @ y.clone())[0, 0, 0].item() for y in (x, x.double())] == [2, 2]
        with constant("bmm", switched):
            assert (x @ x)[0, 0, 0].item() == 7
    assert handle.report().taken == {"bmm": 1}


def test_this_release_of_pytorch_has_only_kernels_that_count_as_its_own():
    parts = _overrides._KERNELS.keys() - (() if torch.version.cuda else {"attention"})
    names = [name for part in parts for name in _overrides._KERNELS[part]]
    for name in (name for name in names if hasattr(torch.ops.aten, name.partition(".")[0])):
        assert compat.is_pytorchs(name, "CUDA" if torch.version.cuda else "CPU"), name
        # A kernel for a backend would take such an operation's gradient away.
        assert not torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{name}", "CompositeImplicitAutograd"
        )
