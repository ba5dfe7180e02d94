"""Split-K within a cluster, in each precision and with each count of splits."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.products.test_kernels import HOPPER, assert_all_right, problem
from tests.support.host_card import execute
from tests.support.product_cases import DENSE, OPERAND, RESULT, SYMMETRIC, Case
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._products.kernels import sm90
from trimat_cutlass._tune.shapes import DTYPES
from trimat_cutlass._tune.trials import candidates, plan_of

each_precision = pytest.mark.parametrize(
    "precision", [key for key, tiles in sm90.TILES.items() for tile in tiles if tile.splits_in_cluster]
)


def cases_by_splits(precision):
    """In one layout, since each is a program."""
    dtype = DTYPES[precision]
    step = 128 // dtype.itemsize
    base = Case(dtype, DENSE, 72, 40, 17 * step - 8, "rcr", tf32=precision == "tf32")
    square = base._replace(n=72)
    return {
        # Some splits of its first rows have no terms.
        4: base._replace(structure=OPERAND, m=9 * step, n=8, k=9 * step, unit=True),
        8: base._replace(m=8, c="row", integers=False),
        6: square._replace(structure=SYMMETRIC, c="d"),
        3: square._replace(structure=RESULT, k=8 * step, fills=True),
        2: base._replace(k=8 * step, layouts="rcc", batches=((2,), (2,))),
    }


def check(precision, device):
    for splits, case in cases_by_splits(precision).items():

        def prepare(p, key=f"split in a cluster / {splits}"):
            found = candidates(p, HOPPER).items()
            (candidate,) = (x for name, (_, x) in found if name.endswith(key))
            plan = plan_of(candidate, p, HOPPER)
            assert len(plan.launches) == 1 < plan.main.cluster_blocks and not plan.workspace
            return lambda tensors, alpha, beta, fill: execute(plan, tensors, alpha, 0, beta, 0, fill)

        assert_all_right([case], device, prepare)


@pytest.mark.sampled(at_most=1)
@each_precision
def test_thread_by_thread(host_threads, precision):
    check(precision, "cpu")


@pytest.mark.sampled(at_most=1)
@each_precision
def test_every_count_of_splits(hopper, precision):
    check(precision, hopper)


def test_a_triangle_beyond_the_result_has_no_tiles_to_split():
    p = problem(Case(torch.float64, RESULT, 64, 64, 512, "rcr", diagonal=-64, fills=True))
    assert PRODUCTS.choose(p, HOPPER, "sm90").plan.main.cluster_blocks == 1


ON_EIGHT_SMS = """
from torch.cuda.green_contexts import GreenContext
from tests.products.test_cluster_split import check
context = GreenContext.create(num_sms=8, device_id=0)
context.set_context()
check("16-bit", "cuda")
context.pop_context()
"""


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_the_largest_cluster_fits_the_smallest_green_context():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    command, checkout = [sys.executable, "-c", ON_EIGHT_SMS], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
