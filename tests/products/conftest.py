import functools

import pytest

from tests.products.test_kernels import HOPPER, assert_all_right, launch
from tests.support.host_threads import run_threads
from trimat_cutlass._jit.spec import Card


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def check(request):
    """On a card of one SM, so that small cases get the layouts of large ones."""
    if request.param == "cpu":
        request.getfixturevalue("host_card").driver.on_launch = run_threads
    card = (HOPPER if request.param == "cpu" else Card.of_device(0))._replace(sm_count=1)
    return lambda kernel, cases: assert_all_right(
        cases, request.param, functools.partial(launch, kernel, card)
    )
