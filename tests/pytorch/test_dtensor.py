"""DTensor arguments, with real processes that talk over gloo on loopback."""

import pytest

from tests.support import dtensor_worker, muon_worker
from tests.support.exhaustive import only_exhaustive
from tests.support.rank_pool import WORLD


@pytest.mark.parametrize("worker", [dtensor_worker, only_exhaustive(muon_worker)], ids=lambda x: x.__name__)
def test_sharded_results_and_gradients(on_ranks, worker):
    on_ranks(worker.check_all, WORLD)
