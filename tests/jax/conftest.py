import os

import pytest

from tests.conftest import has_gpu

# The workers share the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "0" if has_gpu() else "1")  # a third of the time
jax = pytest.importorskip("jax", reason="needs JAX, which `./run test --exhaustive` installs")
jax.config.update("jax_num_cpu_devices", 2)

from tests.jax.xla_card import XlaCard  # noqa: E402
from trimat_cutlass.jax import _handler, _speed, _switch  # noqa: E402

_CACHES = jax.make_user_context(None)


def own_caches():
    """Within it, JAX neither finds nor leaves a trace or an executable for other tests."""
    return _CACHES(object())


@pytest.fixture
def xla_card(host_card, monkeypatch):
    _switch._working_cards.cache_clear()
    with jax.default_device(jax.devices("cpu")[0]), own_caches():
        yield XlaCard(host_card, monkeypatch)
    _handler.runner.cache_clear()
    _switch._working_cards.cache_clear()


@pytest.fixture(params=["cpu", "host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The devices of each way to run: JAX's own operations, the handler on the host, and the GPU."""
    if request.param == "host_card":
        request.getfixturevalue("xla_card")
    devices = jax.devices("cuda" if request.param == "cuda" else "cpu")
    with jax.default_device(devices[0]), jax.enable_x64(True):
        yield devices


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(_speed, "gains", lambda request, is_differentiated: True)
    with own_caches():
        yield


on_cards = pytest.mark.parametrize(
    "place", ["host_card", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
