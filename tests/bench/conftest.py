import pytest

from tests.bench.support import CPU
from trimat_cutlass._bench import roofline, session
from trimat_cutlass._cli import bench


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(bench, "_gpu", lambda: CPU)
    monkeypatch.setattr(session, "measure_rates", lambda timer: roofline.measure_rates(timer, 16))
