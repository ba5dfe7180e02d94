"""`--exhaustive` adds the tests that are marked so, and gives those that take the fixture more cases."""

import pytest

_LEFT_OUT = pytest.StashKey[int]()


def first(count, values):
    """Parameters of a test, of which only the first `count` run by default."""
    values = list(values)
    return [*values[:count], *map(only_exhaustive, values[count:])]


def only_exhaustive(value):
    """One parameter, or a tuple of several, or a `pytest.param`."""
    if hasattr(value, "marks"):
        return pytest.param(*value.values, marks=[*value.marks, pytest.mark.exhaustive], id=value.id)
    return pytest.param(*(value if isinstance(value, tuple) else [value]), marks=pytest.mark.exhaustive)


@pytest.fixture(scope="session")
def exhaustive(pytestconfig):
    return pytestconfig.getoption("--exhaustive")


def pytest_addoption(parser):
    summary = "add the sweeps over architectures and cases, packaging, and other libraries' suites"
    parser.addoption("--exhaustive", action="store_true", help=summary)


def _is_left_out(item):
    """`exhaustive("cpu")` still runs on a GPU, where the test is cheap or the only one of its kind."""
    on_gpu = item.get_closest_marker("gpu")
    return any(not (mark.args == ("cpu",) and on_gpu) for mark in item.iter_markers("exhaustive"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    left_out = [] if config.getoption("--exhaustive") else list(filter(_is_left_out, items))
    if left_out:
        items[:] = [item for item in items if not _is_left_out(item)]
        config.hook.pytest_deselected(items=left_out)
    config.stash[_LEFT_OUT] = getattr(config, "workeroutput", {})["left_out"] = len(left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect."""
    if output := getattr(node, "workeroutput", None):
        node.config.stash[_LEFT_OUT] = output.get("left_out", 0)


def pytest_terminal_summary(terminalreporter, config):
    if count := config.stash.get(_LEFT_OUT, 0):
        terminalreporter.write_line(f"{count} tests were left out. --exhaustive runs them too.")
