"""`--exhaustive`, and the two marks by which a test leaves work to it. CONTRIBUTING.md describes them."""

import collections
import itertools
import random

import pytest

_LEFT_OUT = pytest.StashKey[int]()
_run = {"exhaustive": False}


@pytest.fixture(scope="session")
def exhaustive(pytestconfig):
    """For a test that loops over its cases."""
    return pytestconfig.getoption("--exhaustive")


def share(count):
    """How many of `count` random or like cases to run: all with --exhaustive, else a third."""
    return count if _run["exhaustive"] else -(-count // 3)


def some(cases):
    """A seeded `share` of them, in their order."""
    cases = list(cases)
    return [cases[i] for i in sorted(random.Random(0).sample(range(len(cases)), share(len(cases))))]


def only_exhaustive(*values, **options):
    """A `pytest.param` that is left out on the CPU."""
    return pytest.param(*values, **options, marks=pytest.mark.exhaustive("cpu"))


def cover(traits):
    """Few of the keys, whose sets of traits hold all that there are."""
    seen = set()
    while not traits[best := max(traits, key=lambda key: len(traits[key] - seen))] <= seen:
        seen |= traits[best]
        yield best


def pytest_addoption(parser):
    summary = "add the sweeps over architectures and cases, packaging, and other libraries' suites"
    parser.addoption("--exhaustive", action="store_true", help=summary)


def pytest_configure(config):
    _run["exhaustive"] = config.getoption("--exhaustive")


def _place(item):
    return "gpu" if item.get_closest_marker("gpu") else "cpu"


def _sample(items, crossed):
    """Few of one test's cases, with each value of each parameter, and each combination of the `crossed`."""

    def traits(item):
        values = {name: id(value) for name, value in item.callspec.params.items()}
        return {*values.items(), tuple(values[name] for name in crossed)}

    return cover({x: traits(x) for x in random.Random(items[0].originalname).sample(items, len(items))})


def _default(items):
    kept, sampled = set(), collections.defaultdict(list)
    for item in items:
        if any(mark.args in ((), (_place(item),)) for mark in item.iter_markers("exhaustive")):
            continue
        mark = item.get_closest_marker("sampled")
        if mark and _place(item) == "cpu":
            sampled[item.function, mark.args, mark.kwargs.get("at_most")].append(item)
        else:
            kept.add(item)
    for (_, crossed, most), cases in sampled.items():
        kept.update(itertools.islice(_sample(cases, crossed), most))
    return kept


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    kept = set(items) if config.getoption("--exhaustive") else _default(items)
    left_out = [item for item in items if item not in kept]
    items[:] = [item for item in items if item in kept]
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
