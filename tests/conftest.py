import gc
import os
import random

import pytest
import torch

pytest_plugins = [
    "tests.support.exhaustive",
    "tests.support.host_threads",
    "tests.support.host_card",
    "tests.support.product_ops",
    "tests.support.rank_pool",
]

# For this process and those that it starts. The workers fill the cores, so more threads would only spin, and
# Inductor would take ten seconds to try out the vector instructions.
SETTINGS = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}

NEEDS_GPU = "needs an NVIDIA GPU, sm_80 or newer"
# On a GPU, these go first.
LONGEST = (
    "test_opinfo",
    "test_sanitizer",
    "tune/test_command",
    "test_a_kernel_matches",
    "test_example",
    "products/test_kernels",
)
KEPT_BYTES = 2**30  # of GPU memory, by a worker between tests


def has_gpu():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where a GPU test would be skipped")


def pytest_configure(config):
    os.environ.update(SETTINGS | dict(os.environ))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if config.getoption("--require-gpu") and not has_gpu():
        raise pytest.UsageError(f"--require-gpu {NEEDS_GPU}, and PyTorch {torch.__version__} finds none")
    # xdist would leave one worker with a whole run of long tests.
    if has_gpu():
        config.option.maxschedchunk = 1
    elif getattr(config.option, "dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_collection_modifyitems(items):
    if has_gpu():
        # Neighbours need the same programs, which their workers would all compile at once.
        random.Random(0).shuffle(items)
        items.sort(key=lambda item: [word not in item.nodeid for word in LONGEST])
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=NEEDS_GPU))


def pytest_collection_finish():
    # The collector would go through all of PyTorch's objects again and again.
    gc.freeze()
    gc.set_threshold(50_000)


def refuse_skip(report, config):
    if config.getoption("--require-gpu") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--require-gpu forbids this: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return refuse_skip(report, item.config) if item.get_closest_marker("gpu") else report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A module that skips itself takes its GPU tests with it."""
    return refuse_skip((yield), collector.config)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request):
    if request.param == "host_card":
        request.getfixturevalue("host_card")
        return torch.device("cpu")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _frees_large_memory():
    """Workers share the card, and a test that finds too little of it free skips."""
    yield
    if torch.cuda.memory_reserved() > KEPT_BYTES:
        torch.cuda.empty_cache()
