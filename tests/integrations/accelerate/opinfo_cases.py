"""PyTorch's own samples and gradient checks under the switch. test_opinfo.py runs this in a process apart."""

import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import gradcheck, gradgradcheck

import trimat_cutlass as tc
from trimat_cutlass.integrations.accelerate import _speed

# The name of an OpInfo, and that of its kernel in the report.
PRODUCTS = {"mm": "mm", "bmm": "bmm", "addmm": "addmm", "baddbmm": "baddbmm", "matmul": "bmm"}
SOLVES = {
    "cholesky": "cholesky",
    "linalg.cholesky": "linalg_cholesky_ex",
    "linalg.cholesky_ex": "linalg_cholesky_ex",
    "linalg.solve_triangular": "linalg_solve_triangular",
    "triangular_solve": "triangular_solve",
    "cholesky_solve": "cholesky_solve",
    "cholesky_inverse": "cholesky_inverse",
}
LU = {
    **dict.fromkeys(("linalg.lu_factor", "linalg.lu_factor_ex", "linalg.lu", "lu"), "linalg_lu_factor_ex"),
    **dict.fromkeys(("linalg.slogdet", "logdet"), "linalg_slogdet"),
    "linalg.det": "linalg_det",
    **dict.fromkeys(("linalg.lu_solve", "lu_solve"), "linalg_lu_solve"),
    **dict.fromkeys(("linalg.solve", "linalg.solve_ex"), "linalg_solve_ex"),
    **dict.fromkeys(("linalg.inv", "linalg.inv_ex"), "linalg_inv_ex"),
}
QR = {
    "linalg.qr": "linalg_qr",
    "geqrf": "geqrf",
    "linalg.householder_product": "linalg_householder_product",
    "linalg.lstsq": "linalg_lstsq",
}
KERNELS = PRODUCTS | SOLVES | LU | QR
WITH_COMPLEX = PRODUCTS | SOLVES | LU
OPS = [op for op in op_db if op.name in KERNELS and not op.variant_test_name]

pytestmark = pytest.mark.filterwarnings("ignore")
every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
differentiable = pytest.mark.parametrize(
    "op", [x for x in OPS if x.supports_autograd], ids=lambda op: op.name
)


def as_tuple(x):
    return tuple(x) if isinstance(x, tuple) else (x,)


def tensors(sample):
    return [x for x in (sample.input, *sample.args) if isinstance(x, torch.Tensor)]


def outcome(op, sample, **more):
    try:
        return as_tuple(op(sample.input, *sample.args, **sample.kwargs, **more))
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return type(error), str(error)


def assert_same(got, want):
    if isinstance(want[0], type):
        assert got == want
    else:
        # Sums cancel, so an entry's error scales with the largest entry.
        for x, y in zip(got, want, strict=True):
            scale = y.abs().max().item() if y.numel() and (y.is_floating_point() or y.is_complex()) else 0
            tolerance = scale * (2e-5 if y.dtype.to_real() == torch.float32 else 1e-11)
            torch.testing.assert_close(x, y, rtol=0, atol=tolerance, check_stride=y.numel() > 0)


def dtypes(op):
    return [torch.float32, *[torch.float64] * (op.name not in PRODUCTS)]


def complex_dtypes(op):
    kinds = dtypes(op)[-1:] if op.name in LU else dtypes(op)  # LU has many samples
    return [dtype.to_complex() for dtype in kinds] * (op.name in WITH_COMPLEX)


def as_conjugated_view(x):
    return x.conj_physical().conj() if isinstance(x, torch.Tensor) else x


@every_op
def test_samples(op, switched):
    for dtype in dtypes(op) + complex_dtypes(op):
        given = list(op.sample_inputs(switched.type, dtype))
        for sample in given:  # a product with a complex alpha or beta is passed on
            sample.kwargs |= {name: x.real for name, x in sample.kwargs.items() if isinstance(x, complex)}
        samples = [*given, *(sample.noncontiguous() for sample in given)]
        if dtype.is_complex and op.name not in LU:  # for which PyTorch resolves such views first
            samples += [sample.transform(as_conjugated_view) for sample in given]
        plain = [outcome(op, sample) for sample in samples]
        for sample, want in zip(samples, plain, strict=True):
            with tc.accelerate() as handle:
                assert_same(outcome(op, sample), want)
            is_gels = sample.kwargs.get("driver", "gels") == "gels"  # the one of CUDA
            pivots = sample.args[0] if op.name == "lu" else sample.kwargs.get("pivot", True)
            if op.name != "matmul" and pivots and is_gels and all(x.numel() for x in tensors(sample)):
                assert handle.report().taken == {KERNELS[op.name]: 1}, (handle.report(), sample)
        with tc.accelerate() as handle:
            for sample in given:
                outcome(op, sample)
        assert handle.report().taken[KERNELS[op.name]]


@every_op
def test_out(op, switched):
    forms = {
        "fitting": lambda x: torch.full_like(x, 7),
        "strided": lambda x: x.new_full((*x.shape, 2), 7)[..., 0],
        "empty": lambda x: x.new_empty(0),
        "too large": lambda x: x.new_empty(x.numel() + 1),
        "integer": lambda x: torch.empty_like(x, dtype=torch.int64),
    }
    taken = 0
    samples = [
        x for x in op.sample_inputs(switched.type, torch.float32) if all(y.numel() for y in tensors(x))
    ]
    for sample in samples[:: len(samples) // 8 + 1]:
        results = outcome(op, sample)
        outcome(
            op, sample, out=tuple(map(torch.clone, results)) if results[1:] else results[0].clone()
        )  # warns once
        for form in forms.values():
            plain, ours = (tuple(map(form, results)) if results[1:] else form(results[0]) for _ in range(2))
            with warnings.catch_warnings(record=True) as theirs:
                warnings.simplefilter("always")
                want = outcome(op, sample, out=plain)
            with tc.accelerate() as handle, warnings.catch_warnings(record=True) as own:
                warnings.simplefilter("always")
                got = outcome(op, sample, out=ours)
            assert_same(got, want)
            assert [str(x.message) for x in own] == [str(x.message) for x in theirs]
            if not isinstance(want[0], type):
                assert all(x is y for x, y in zip(got, as_tuple(ours), strict=True))
            taken += sum(handle.report().taken.values())
    # With out=, these are left alone.
    assert taken or not op.supports_out or op.name in ("cholesky", "triangular_solve", "linalg.lstsq")


@every_op
def test_errors_and_other_dtypes(op, switched):
    samples = [error.sample_input for error in op.error_inputs(switched.type)] if op.error_inputs_func else []
    for dtype in (torch.int32, torch.float16, *[torch.complex64] * (op.name not in WITH_COMPLEX)):
        samples += [
            sample.transform(lambda x, dtype=dtype: x.to(dtype) if isinstance(x, torch.Tensor) else x)
            for sample in list(op.sample_inputs(switched.type, torch.float32))[-2:]
        ]
    for sample in samples:
        want = outcome(op, sample)
        with tc.accelerate() as handle:
            got = outcome(op, sample)
        assert not handle.report().taken
        if isinstance(want[0], type):
            assert got == want
        else:
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@differentiable
def test_gradients_are_those_of_pytorch(op, switched):
    def gradients(sample):
        result = [x for x in outcome(op, sample) if x.requires_grad][-1]
        weights = torch.linspace(-1, 2, result.numel(), device=switched).view(result.shape)
        inputs = [x for x in tensors(sample) if x.requires_grad]
        return torch.autograd.grad(
            result,
            inputs,
            weights.to(result.dtype) * (1 + 2j if result.is_complex() else 1),
            materialize_grads=True,
        )

    kinds = dtypes(op)[-1:] + complex_dtypes(op)[-1:]
    samples = [x for dtype in kinds for x in op.sample_inputs(switched.type, dtype, requires_grad=True)]
    pairs = [(x, gradients(x)) for x in samples if any(y.requires_grad for y in tensors(x))]
    with tc.accelerate() as handle:
        for sample, want in pairs:
            assert_same(gradients(sample), want)
    has_own = op.name in SOLVES and op.name != "triangular_solve"
    assert handle.report().taken[f"{KERNELS[op.name]} gradient" if has_own else KERNELS[op.name]]


@differentiable
def test_gradient_checks(op, switched, monkeypatch):
    monkeypatch.setattr(_speed, "of_dense_product", lambda a, b: None)  # the checks need float64
    samples = op.sample_inputs(switched.type, torch.float64, requires_grad=True)
    samples = [x for x in samples if any(y.requires_grad and y.numel() for y in tensors(x))]
    options = {"fast_mode": True, "nondet_tol": op.gradcheck_nondet_tol}
    with tc.accelerate() as handle:
        for sample in samples:

            def function(*inputs, sample=sample):
                rest = sample.args[len(inputs) - 1 :]
                result = op.gradcheck_wrapper(op.get_op(), *inputs, *rest, **sample.kwargs)
                return sample.output_process_fn_grad(result)

            inputs = tensors(sample)
            forward = {"check_forward_ad": op.supports_forward_ad, "check_batched_forward_grad": False}
            assert gradcheck(function, inputs, check_batched_grad=op.check_batched_grad, **forward, **options)
            assert gradgradcheck(function, inputs, check_batched_grad=op.check_batched_gradgrad, **options)
    assert handle.report().taken[KERNELS[op.name]]
