"""The fused passes, element by element. Without steps, the update is the direction over its norm."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.exhaustive import only_exhaustive
from tests.support.muon_cases import exact_iteration, update_of
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._jit.toolchain import compile_program
from trimat_cutlass._plan.validator import validate
from trimat_cutlass.optim import Muon, _composed, _newton_schulz, _passes, _stacking, orthogonalize

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
LR, DECAY, MOMENTUM = 2.0, 0.125, 0.9
GUARD = 777.0

# From a tensor of the full size to a view of it.
LAYOUTS = {
    "dense": ((72, 68), lambda x: x),
    "odd": ((67, 65), lambda x: x),
    "column-major": ((20, 36), lambda x: x.mT),
    "sliced rows": ((12, 48), lambda x: x[1:-1, 4:40]),
    "misaligned": ((12 * 24 + 1,), lambda x: x[1:].view(12, 24)),
    "every other": ((18, 50), lambda x: x[::2, ::2]),
    "one row": ((1, 5000), lambda x: x),
    "one column": ((9, 1), lambda x: x),
    "stacked": ((2, 3, 12, 20), lambda x: x.transpose(0, 1)[..., :16].mT),
    "flattened": ((12, 3, 3, 8), lambda x: x.permute(0, 3, 1, 2)),
}


@pytest.fixture(params=["host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    if request.param == "host_card":
        request.getfixturevalue("host_card")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def only_fused(monkeypatch):
    monkeypatch.delattr(_composed, "step")


def guarded(shape, view, dtype, device):
    """Random values, amid memory that must stay as it is."""
    whole = torch.full(shape, GUARD, dtype=dtype, device=device)
    return view(whole).copy_(torch.randn(view(whole).shape, dtype=F64))


def guards_of(x):
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage()).eq(GUARD).sum()


def optimizer_of(weights, **options):
    for param, grad, _ in weights:
        param.grad_dtype = None
        param.grad = grad
    group = {"params": [param for param, _, _ in weights], "lr": LR, "weight_decay": DECAY, **options}
    optimizer = Muon([group], momentum=MOMENTUM, ns_steps=0)
    for param, _, average in weights:
        optimizer.state[param]["momentum_buffer"] = average
    return optimizer


def check_step(weights, **options):
    for param, _, _ in weights:
        param.mul_(param.numel() ** -0.5)  # or its rounding would hide the move
    before = [[x.clone() for x in weight] for weight in weights]
    guards = [guards_of(x) for weight in weights for x in weight]
    optimizer_of(weights, **options).step()
    assert guards == [guards_of(x) for weight in weights for x in weight]
    for (param, grad, average), (old, old_grad, old_average) in zip(weights, before, strict=True):
        assert torch.equal(grad, old_grad)
        torch.testing.assert_close(average, old_average.lerp(old_grad, 1 - MOMENTUM), rtol=0, atol=0)
        direction = grad.double().lerp(average.double(), MOMENTUM if options.get("nesterov", True) else 1)
        matrices = direction.flatten(1) if options.get("matrices") == "flattened" else direction
        rows, cols = matrices.shape[-2:]
        move = LR * max(1, rows / cols) ** 0.5 * matrices / matrices.norm(dim=(-2, -1), keepdim=True)
        move, kept = move.view(param.shape), (1 - LR * DECAY) * old.double()
        # The direction is rounded to bfloat16, which may move its norm as much, and then to float16.
        bound = (2**-7 + 2**-11) * move.abs() + torch.finfo(param.dtype).eps * (kept.abs() + move.abs())
        assert ((param.double() - (kept - move)).abs() <= bound + 1e-7).all()


def weights_of(count, shape, view, dtype, device):
    return [[guarded(shape, view, dtype, device) for _ in range(3)] for _ in range(count)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_any_strides(layout, dtype, card, only_fused):
    matrices = layout if layout in ("stacked", "flattened") else None
    check_step(weights_of(3, *LAYOUTS[layout], dtype, card), matrices=matrices)


@pytest.mark.parametrize("dtype", [F16, F64])
@pytest.mark.parametrize("nesterov", [True, False])
def test_every_dtype(dtype, nesterov, card, only_fused):
    check_step(weights_of(2, *LAYOUTS["dense"], dtype, card), nesterov=nesterov)


def test_each_tensor_has_its_own_layout_and_dtype(card, only_fused):
    def tensor(kind, dtype=F32):
        shape, view = [((12, 24), lambda x: x), ((24, 12), lambda x: x.mT), LAYOUTS["misaligned"]][kind]
        return guarded(shape, view, dtype, card)

    weights = [[tensor(i), tensor(j), tensor(k)] for i in range(3) for j in range(3) for k in range(3)]
    check_step([*weights, [tensor(0, BF16), tensor(0), tensor(0)]])


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "flattened"])
@pytest.mark.parametrize("dtype", [F32, F16])
def test_orthogonalize_reads_any_strides_and_rounds_once(layout, dtype, card, monkeypatch):
    monkeypatch.delattr(_stacking, "_stacked_in_torch")
    x = guarded(*LAYOUTS[layout], dtype, card)
    exact = x.double() / x.double().norm(dim=(-2, -1), keepdim=True)
    torch.testing.assert_close(orthogonalize(x, steps=0).double(), exact, rtol=2**-11 + 2**-20, atol=2**-25)


def test_a_gradient_may_be_expanded(card, only_fused):
    (param, grad, average), *_ = weights_of(1, (12, 24), lambda x: x, F32, card)
    check_step([[param, grad[:1].expand(12, 24), average]])


def test_more_tensors_than_one_launch_takes(card, only_fused):
    check_step(weights_of(67, (2, 4, 12), lambda x: x, F32, card), matrices="stacked")


def test_a_parameter_with_more_matrices_than_a_stack_holds(target, monkeypatch):
    monkeypatch.setattr(_newton_schulz, "WORKSPACE_BYTES", 3000)
    check_step(weights_of(2, (1, 3, 5, 8, 16), lambda x: x, F32, target), matrices="stacked")


def test_what_the_kernels_cannot_describe_is_still_served(card):
    check_step(weights_of(2, (3, 4, 8, 16), lambda x: x[:, :3], F32, card), matrices="stacked")
    check_step(weights_of(2, (8, 3, 4, 4), lambda x: x[..., :3, :3], F32, card), matrices="flattened")
    (param, grad, average), *_ = weights_of(1, (12, 24), lambda x: x, F32, card)
    check_step([[param, torch.complex(grad, grad).conj().imag, average]])


@pytest.mark.parametrize("spoil", [lambda x: x[:5], lambda x: x[:1].expand(12, 24)], ids=["shape", "overlap"])
def test_a_momentum_that_does_not_fit_is_refused(spoil, card):
    (param, grad, average), *_ = weights_of(1, (12, 24), lambda x: x, F32, card)
    before = param.clone()
    with pytest.raises(RuntimeError):
        optimizer_of([[param, grad, spoil(average)]]).step()
    assert torch.equal(param, before)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_takes_two_steps(card):
    param = torch.ones(64, 64, device=card)
    param.grad = torch.zeros_like(param)
    Muon([param, param], lr=1, weight_decay=0.5).step()
    assert param.eq(0.25).all()


def test_a_bad_gradient_spoils_only_its_own_matrix(card, only_fused):
    param = torch.zeros(5, 9, 20, device=card)
    param.grad = grad = torch.randn_like(param)
    grad[3] *= 1e30
    exact = exact_iteration(grad[[0, 3, 4]])
    grad[1, 3, 3], grad[2, 8, 19] = torch.nan, torch.inf
    Muon([{"params": [param], "matrices": "stacked"}], lr=1).step()
    assert param[1:3].isnan().all()
    torch.testing.assert_close(-param[[0, 3, 4]].double(), exact, rtol=0, atol=0.01)


@pytest.mark.parametrize("capability", [80, 120])
def test_other_cards_call_the_general_products(capability, host_card, only_fused):
    host_card.card, grad = Card.typical(capability), torch.randn(3, 70, 20)
    found = update_of(Muon, grad, {"matrices": "stacked"})
    torch.testing.assert_close(found.double(), exact_iteration(grad), rtol=0, atol=0.01)
    assert len(host_card.launched) == 17


def test_inference_mode_changes_nothing(card, only_fused):
    with torch.inference_mode():
        check_step(weights_of(1, *LAYOUTS["dense"], F32, card))


def test_a_rate_on_the_card_counts(card, only_fused):
    check_step(weights_of(1, *LAYOUTS["dense"], F32, card), lr=torch.tensor(LR, device=card))


def test_a_default_device_does_not_turn_the_kernels_off(card, only_fused):
    weights = weights_of(1, *LAYOUTS["dense"], F32, card)
    with card:
        check_step(weights)


def test_autograd_notices_the_step(card, only_fused):
    param = torch.randn(8, 8, device=card, requires_grad=True)
    loss, param.grad = param.square().sum(), torch.ones_like(param)
    Muon([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "trace",
    [
        lambda step, *x: make_fx(step)(*x),
        only_exhaustive(lambda step, *x: torch.compile(step, backend="aot_eager")),
    ],
    ids=["make_fx", "compile"],
)
def test_a_traced_step_still_moves_the_parameters(trace, card):
    param = torch.zeros(8, 24, device=card)
    param.grad = torch.randn_like(param)
    optimizer = Muon([param], lr=1, momentum=0)
    step = trace(lambda: optimizer.step())
    param.zero_()
    step()
    torch.testing.assert_close(-param.double(), exact_iteration(param.grad), rtol=0, atol=0.01)


@pytest.mark.gpu
def test_a_graph_repeats_the_bits_of_eager_steps_and_follows_the_rate(only_fused):
    shapes = [(768, 2304), (1030, 257), (512, 512)] * 3
    grads, lr = [torch.randn(shape, device="cuda") for shape in shapes], torch.tensor(0.1, device="cuda")
    eager, graphed = (Muon([torch.ones_like(grad) for grad in grads], lr=lr) for _ in range(2))
    for optimizer in (eager, graphed):
        for param, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
            param.grad = grad
        optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.step()
    for _ in range(3):
        for x in (*grads, lr):
            x.uniform_()
        eager.step()
        graph.replay()
    found, wanted = ([x.param_groups[0]["params"], x.state_dict()["state"]] for x in (graphed, eager))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64])
@pytest.mark.parametrize("shape", [(2048, 3072), (1001, 2051)])
def test_large_matrices(shape, dtype, only_fused):
    check_step(weights_of(2, shape, lambda x: x, dtype, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 8192, 2048), (68, 2048, 2048)])
def test_the_workspace_is_bounded(shape, only_fused):
    experts = torch.zeros(shape, dtype=BF16, device="cuda")
    experts.grad = torch.randn_like(experts[0]).expand(shape)
    optimizer = Muon([{"params": [experts], "matrices": "stacked"}])
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert 0.5e9 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2e9


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize(("capability", "dtype"), [(80, BF16), (90, F32), (100, F16), (120, F64)])
@pytest.mark.parametrize("aligned", [True, False])
def test_the_plans_are_valid_and_compile_without_spills(capability, dtype, aligned):
    card, matrices = Card.typical(capability), _passes.Matrices(dtype, (3, 10, 20), (200, 20, 1))
    works = [
        (_passes.gather(card, 40, matrices, matrices, aligned), ("stack", "gains", "average")),
        (_passes.update(card, 40, matrices, aligned), "param"),
        (
            _passes.normalize(card, matrices._replace(dtype=F32 if dtype is F64 else dtype), aligned),
            ("stack", "gains"),
        ),
        (_passes.rescale(card, matrices), "stack"),
    ]
    for work, written in works:
        extents = dict.fromkeys(work.pointers, 600 * dtype.itemsize) | {"stack": 40 * 3 * 16 * 24 * 2}
        validate(work, card, extents, [slot for slot in work.pointers if slot.startswith(written)])
        for program in {launch.program for launch in work.launches}:
            assert not re.search(r"\b[1-9]\d* bytes (spill|stack)", compile_program(program, card.arch).log)
