"""The switch changes only the last bits of any program. TRIMAT_TEST_PROGRAMS multiplies their number."""

import os
from itertools import compress

import pytest
import torch

import trimat_cutlass as tc
from tests.integrations.accelerate.program_operations import OPERATIONS, OUT_FORMS
from tests.integrations.accelerate.random_programs import draw, observe
from tests.support.exhaustive import share
from trimat_cutlass._torch import autograd
from trimat_cutlass.integrations.accelerate import _overrides

pytestmark = pytest.mark.filterwarnings("ignore")

TIMES = int(os.environ.get("TRIMAT_TEST_PROGRAMS", 1))
REWRITTEN = [name for name in OPERATIONS if "triangle" in name]
# Of the largest entry, or of 1. The operands are well conditioned, and their entries are at most 3.
TOLERANCES = {torch.float16: 2e-3, torch.float32: 2e-5, torch.float64: 1e-12}


def assert_same_tensor(got, want, dtype, checks_strides):
    (x, x_strides, x_requires_grad), (y, y_strides, y_requires_grad) = got, want
    tolerance = max(TOLERANCES[dtype], TOLERANCES.get(y.dtype, 0)) * max(
        y.abs().max().item() if y.numel() else 0, 1
    )
    torch.testing.assert_close(x, y, rtol=0, atol=tolerance)
    assert x_requires_grad == y_requires_grad
    if checks_strides:
        counts = [size > 1 for size in y.shape]
        assert [*compress(x_strides, counts)] == [*compress(y_strides, counts)]


def assert_same_stage(stage, got, want, program):
    if isinstance(got, Exception) and not isinstance(want, Exception):
        raise got
    if isinstance(want, Exception):
        assert type(got) is type(want), want
        assert stage != "results" or str(got) == str(want)  # later ones name a node
        return
    has_values = not {leaf.flaw for leaf in program.leaves} & {"negated", "zero"}
    for x, y in zip(got, want, strict=True):
        assert (x is None) == (y is None)
        if y is not None and (has_values or not y[0].is_floating_point()):
            assert_same_tensor(x, y, program.dtype, checks_strides=stage != "gradients of order 2")


def may_be_right(program, device):
    """Compiled code does not notice every change to a saved tensor, and is then wrong without the switch."""
    eager = program._replace(
        forward="plain", wanted=[i for i, x in enumerate(program.leaves) if x.requires_grad]
    )
    return not any(isinstance(x, Exception) for x in observe(eager, device, with_switch=False).values())


def check(programs, device):
    """It returns what was taken over."""
    with tc.accelerate(solves=False, matmul=False) as watcher:
        for program in programs:
            if program.forward == "compiled" and not may_be_right(program, device):
                program = program._replace(changed=None)
            # In this order, what the switch leaves behind shows too.
            switched, plain = (observe(program, device, with_switch) for with_switch in (True, False))
            for stage, want in plain.items():
                try:
                    assert_same_stage(stage, switched[stage], want, program)
                except Exception as error:
                    raise AssertionError(f"the {stage} differ in {program}") from error
    return watcher.report().taken


@pytest.fixture(autouse=True)
def _small_gradients_are_spared_too(monkeypatch):
    monkeypatch.setattr(autograd, "LEAST_ASKED_ENTRIES", 0)


def test_every_overridden_kernel_has_an_operation():
    names = {name for part in ("matmul", "solves") for name in _overrides._KERNELS[part]}
    assert {name for name in names if hasattr(torch.ops.aten, name.partition(".")[0])} <= {*OPERATIONS}


@pytest.mark.parametrize("first", OPERATIONS)
def test_eager(first, switched):
    count = TIMES * share(90 if first in _overrides._GRADIENTS or "attention" in first else 24)
    taken = check((draw(first, index) for index in range(count)), switched)
    if any(first in part for part in _overrides._KERNELS.values()):
        assert first.partition(".")[0].strip("_") in taken
    assert (
        not first.startswith(("_linalg_det.", "_linalg_slogdet.", "linalg.lu"))
        or "linalg_lu_factor_ex" in taken
    )
    assert "attention" not in first or "scaled_dot_product_attention" in taken
    assert first not in _overrides._GRADIENTS or f"{first} gradient" in taken


@pytest.mark.sampled(at_most=4)
@pytest.mark.parametrize("first", [name for name in OPERATIONS if name not in OUT_FORMS])
def test_compiled(first, switched):
    count = TIMES * (share(9) if first in REWRITTEN else 1)
    taken = check((draw(first, index, forward="compiled") for index in range(count)), switched)
    assert first not in REWRITTEN or any(name.startswith("compiled") for name in taken)


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("first", [name for name in OPERATIONS if name in _overrides._GRADIENTS])
def test_compiled_autograd(first, switched):
    taken = check((draw(first, index, backward="compiled autograd") for index in range(3 * TIMES)), switched)
    assert f"{first} gradient" in taken
