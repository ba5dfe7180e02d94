"""A whole family in one file: an operation with two results, whose plan is made of blocked products.

`two_steps(a, b)` is `(y, tri(a) @ y)` for `y = tri(a) @ b`.
"""

import dataclasses
import functools

import pytest
import torch

import trimat_cutlass as tc
from tests.support.product_ops import NAN, assert_same, make
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._plan.family import Family
from trimat_cutlass._plan.kernel import Kernel
from trimat_cutlass._plan.matrix import Matrix, fit_batch
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._products.problem import Product, Structure
from trimat_cutlass._torch import call_cache, registration
from trimat_cutlass._torch.entry import apply
from trimat_cutlass._torch.operation import RESULT_OPTIONS, Expectation, KernelOperation, Lowering, Output


@dataclasses.dataclass
class TwoSteps:
    POINTERS = ("a", "b", "y", "z")
    SCALARS = ("alpha",)
    traits = frozenset()

    batch: tuple
    matrices: list
    repeats: tuple


def blocked_trmm(builder, batch, a, b, d, alpha):
    """The two halves of the triangle, and then the square below them, added in place."""
    size, half = a.rows, a.rows // 2

    def rows(x, top, count):
        return x.block(top, 0, count, x.cols)

    step = functools.partial(Product, batch=batch, scalars=(alpha, 0.0, 1.0, 0.0, 0.0))
    for top, count in ((0, half), (half, size - half)):
        corner = a.block(top, top, count, count)
        PRODUCTS.add(step(Structure.OPERAND, corner, rows(b, top, count), None, rows(d, top, count)), builder)
    below = rows(d, half, size - half)
    PRODUCTS.add(
        step(Structure.DENSE, a.block(half, 0, size - half, half), rows(b, 0, half), below, below), builder
    )


def plan(p, builder):
    a, b, y, z = p.matrices
    blocked_trmm(builder, p.batch, a, b, y, "alpha")
    blocked_trmm(builder, p.batch, a, y, z, 1.0)


BLOCKED = Kernel("blocked", frozenset(), plan)
FAMILY = Family({"blocked": BLOCKED}, lambda p, card: [("blocked", "the only one")])


class TwoStepsOperation(KernelOperation):
    name = "two_steps"
    schema = f"Tensor a, Tensor b, {RESULT_OPTIONS}, Scalar alpha=1.0"
    results = 2
    core_ranks = (2, 2, 2, 2)
    saves_result = True

    def shape(self, call):
        a, b = call.tensors
        return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])

    def outputs(self, call, shape):
        return [Output(shape, call.dtype)] * 2

    def compute(self, call, y, z):
        for result, value in zip((y, z), plain(*call.tensors, call.scalars.alpha), strict=True):
            result.copy_(value)

    def family(self):
        return FAMILY

    def lower(self, call, y, z):
        tensors, batch = (*call.tensors, y, z), y.shape[:-2]
        slots = zip(TwoSteps.POINTERS, tensors, strict=True)
        problem = TwoSteps(
            *fit_batch(batch, [Matrix.of(slot, x.expand(*batch, -1, -1)) for slot, x in slots])
        )
        return Lowering(problem, list(enumerate(tensors)), lambda alpha: (alpha,))

    def expected(self, call, reference):
        a, b = call.tensors
        zero = torch.zeros(self.shape(call), device=a.device)
        residual = Expectation(zero, zero, observe=lambda y, z: z - a.tril() @ y)
        return [Expectation(call.scalars.alpha * a.tril() @ b, zero), residual]

    def gradients(self, call, result, grad, needed):
        (a, b), (y, z) = call.tensors, result
        of_y, of_z = (torch.zeros_like(z) if x is None else x for x in grad)
        of_y = call.scalars.alpha * (of_y + tc.trmm(a.mT, of_z, upper=True))
        of_a = tc.gemmt(of_z, y.mT) + tc.gemmt(of_y, b.mT)
        return of_a.sum_to_size(a.shape), tc.trmm(a.mT, of_y, upper=True).sum_to_size(b.shape)


OPERATION = registration.register(TwoStepsOperation())
del registration.OPERATIONS["two_steps"]  # other tests list the library's own


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setitem(registration.OPERATIONS, "two_steps", OPERATION)


def two_steps(a, b, *, alpha=1.0, out_dtype=None, kernel=None):
    return apply(OPERATION, (a, b), (), (alpha,), None, out_dtype, kernel)


def plain(a, b, alpha=1.0):
    y = alpha * a.tril() @ b
    return y, a.tril() @ y


def assert_both_same(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        assert_same(x, y)


@pytest.mark.parametrize("shapes", [[(6, 6), (6, 3)], [(2, 1, 301, 301), (3, 301, 131)]], ids=str)
def test_steps_over_blocks_are_one_plan(target, shapes):
    a, b = make(shapes, device=target)
    hidden = a.masked_fill(torch.ones_like(a, dtype=torch.bool).triu(1), NAN)
    for alpha in (0.5, -2.0):
        assert_both_same(two_steps(hidden, b, alpha=alpha), plain(a, b, alpha))


def test_steps_reuse_their_workspace(host_card, monkeypatch):
    monkeypatch.setattr("trimat_cutlass._products.dispatch.MODELED", {"sm90": ""})  # each step then copies
    two_steps(*make([(301, 301), (301, 131)]))
    (work,) = host_card.planned
    assert len(work.workspace) >= 6
    assert work.workspace_bytes <= 2 * max(x.size for x in work.workspace.values()) + 128


def test_each_result_has_a_gradient(target):
    inputs = make([(2, 4, 4), (4, 3)], device=target, requires_grad=True)
    for loss in (lambda y, z: y.sum(), lambda y, z: z.sum(), lambda y, z: (y * z).sum()):
        assert_both_same(
            *(torch.autograd.grad(loss(*f(*inputs, alpha=2.0)), inputs) for f in (two_steps, plain))
        )


def test_it_is_a_full_citizen(host_card):
    a, b = make([(2, 4, 4), (4, 3)])
    assert_both_same(torch.vmap(two_steps, (0, None))(a, b), plain(a, b))
    assert_both_same(torch.compile(two_steps, fullgraph=True, backend="aot_eager")(a, b), plain(a, b))
    # A program that was written before `alpha` was added.
    assert_both_same(torch.ops.trimat_cutlass.two_steps(a, b, None, None), plain(a, b))
    assert tc.explain(two_steps, a, b).candidates == ("blocked", "torch")


def test_verify_checks_the_residual(host_card, monkeypatch):
    a, b = make([(4, 4), (4, 3)])
    assert tc.verify(two_steps, a, b).passed
    y, z = plain(a, b)
    monkeypatch.setattr(call_cache, "run", lambda op, call: (y, z + torch.eye(4, 3)))
    report = tc.verify(two_steps, a, b)
    assert not report.passed and report.mismatches == 3


def test_a_kernel_is_refused_what_it_does_not_list():
    x = Matrix.of("a", torch.empty(1, 1, 1, 256, 64, dtype=torch.bfloat16, device="meta"))
    d = Matrix.of("d", torch.empty(1, 1, 1, 256, 256, dtype=torch.bfloat16, device="meta"))
    scores, card = Product(Structure.RESULT, x, x.transposed, None, d, (1, 1, 1)), Card.typical(90)
    assert "sm90_scores" in PRODUCTS.candidates(scores, card)
    with pytest.raises(ValueError, match="does not take c with a triangular result"):
        PRODUCTS.choose(dataclasses.replace(scores, c=d), card, "sm90_scores")
