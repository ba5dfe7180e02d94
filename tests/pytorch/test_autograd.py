"""The nodes that all operations record: under compiled autograd, and with gradients that nobody wants."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import trimat_cutlass as tc
from tests.support.switch import compiled_autograd
from trimat_cutlass._torch import autograd
from trimat_cutlass._torch.registration import OPERATIONS

# By function, the number of its operands. Each is a batch of positive definite matrices.
OPERANDS = {
    **dict.fromkeys(("syrk", "herk", "trtri", "cholesky", "cholesky_inverse", "causal_softmax"), 1),
    **dict.fromkeys(("trmm", "trtrmm", "trsm", "cholesky_solve", "causal_scores", "causal_probs"), 2),
    **dict.fromkeys(("solve", "lstsq"), 2),
    "inv": 1,
    **dict.fromkeys(("gemm", "gemmt", "causal_attention"), 3),
}
CALLS = {name: getattr(tc, name) for name in OPERANDS} | {
    "trimat_forward": lambda *x: tc.trimat_forward(torch.stack(x, 2).unsqueeze(3), fill=0.0),
    "causal_scores": functools.partial(tc.causal_scores, fill=0.0),
    "cholesky_ex": lambda a: tc.cholesky_ex(a).L,
    "lu_factor": lambda a: tc.lu_factor(a).LU,
    "lu_factor_ex": lambda a: tc.lu_factor_ex(a).LU,
    "lu_solve": lambda a, b: tc.lu_solve(a, torch.full((2, 8), 8, dtype=torch.int32, device=a.device), b),
    "solve_ex": lambda a, b: tc.solve_ex(a, b).result,
    "inv_ex": lambda a: tc.inv_ex(a).inverse,
    "slogdet": lambda a: tc.slogdet(a).logabsdet,
    "qr": lambda a: sum(tc.qr(a)),
    "geqrf": lambda a: tc.geqrf(a[..., :4]).a,
    "householder_product": lambda a, tau: tc.householder_product(a, tau[:, 0]),
}
OPERANDS |= dict.fromkeys(("cholesky_ex", "lu_factor", "lu_factor_ex", "inv_ex", "slogdet", "qr", "geqrf"), 1)
OPERANDS |= {"trimat_forward": 3, "lu_solve": 2, "solve_ex": 2, "householder_product": 2}


def operands(name, device):
    x = torch.randn(OPERANDS[name], 2, 8, 8, device=device) / 4
    return [y.requires_grad_() for y in x @ x.mT + torch.eye(8, device=device)]


def loss(name, *inputs):
    return CALLS[name](*inputs).sin().sum()


def test_every_public_operation_is_listed():
    assert {name for name in OPERATIONS if name in tc.__all__} == {*CALLS}


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith("_ex")])
def test_compiled_autograd_follows_an_eager_call(name, device):
    torch.compiler.reset()
    inputs = operands(name, device)
    want, total = torch.autograd.grad(loss(name, *inputs), inputs), loss(name, *inputs)
    with compiled_autograd():
        total.backward()
    torch.testing.assert_close([x.grad for x in inputs], want)


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("terms", [2, 16], ids=["joined to k", "summed in the kernel"])
def test_compiled_autograd_adds_up_a_broadcast(terms, device):
    torch.compiler.reset()
    a = torch.ones(2, 1, 4, 4, device=device, requires_grad=True)
    total = tc.trmm(a, torch.ones(2, 3, 4, terms, device=device)).sum()
    with compiled_autograd():
        total.backward()
    torch.testing.assert_close(a.grad, 3 * terms * a.tril())


def test_compiled_autograd_tells_the_options_of_two_calls_apart(device):
    torch.compiler.reset()
    for upper, alpha in ((False, 1.0), (True, 1.0), (True, 2.0)):
        a = torch.ones(2, 2, device=device, requires_grad=True)
        total = tc.trmm(a, torch.ones_like(a), upper=upper, alpha=alpha).sum()
        with compiled_autograd("aot_eager"):
            total.backward()
        torch.testing.assert_close(a.grad, 2 * alpha * (a.triu() if upper else a.tril()))


@pytest.mark.parametrize("name", CALLS)
def test_checkpointing_reruns_without_the_mode_of_the_first_run(name, device):
    inputs = operands(name, device)
    with FlopCounterMode(display=False):
        total = checkpoint(loss, name, *inputs, use_reentrant=False)
    want = torch.autograd.grad(loss(name, *inputs), inputs)
    torch.testing.assert_close(torch.autograd.grad(total, inputs), want)


@pytest.mark.parametrize("name", [name for name in CALLS if OPERANDS[name] > 1])
@pytest.mark.parametrize("are_leaves", [True, False])
def test_each_gradient_may_be_wanted_alone(are_leaves, name, device, monkeypatch):
    monkeypatch.setattr(autograd, "LEAST_ASKED_ENTRIES", 0)
    inputs = [x if are_leaves else x * 1 for x in operands(name, device)]
    total = loss(name, *inputs)
    for x, want in zip(inputs, torch.autograd.grad(total, inputs, retain_graph=True), strict=True):
        total.backward(inputs=x, retain_graph=True)
        torch.testing.assert_close(x.grad, want)
        torch.testing.assert_close(torch.autograd.grad(total, x, retain_graph=True)[0], want)


@pytest.mark.parametrize("function", [tc.trmm, tc.trsm, lambda a, b: tc.cholesky_solve(b, a)])
@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_gradient_that_is_not_wanted_is_not_computed(is_leaf, function, host_card):
    host_card.skip_kernels()
    a, b = torch.eye(256, requires_grad=True), torch.ones(256, 1, requires_grad=True)
    total = function(a if is_leaf else a * 1, b).sum()
    host_card.launched.clear()
    torch.autograd.grad(total, b)
    assert len(host_card.launched) == 1


def test_a_node_that_is_called_by_hand_gives_all_its_gradients(monkeypatch):
    monkeypatch.setattr(autograd, "LEAST_ASKED_ENTRIES", 0)
    a, b, other = (torch.ones(1, 1, requires_grad=True) for _ in range(3))
    result, seen = tc.trmm(a, b), []
    other.register_hook(lambda grad: seen.extend(result.grad_fn.apply(grad)[1:]))
    other.sum().backward()
    assert [x.item() for x in seen] == [1, 1]
