"""Every public function and class says what it takes, returns and raises, and its example is true."""

import dataclasses
import doctest
import inspect
import re

import pytest
import torch

import trimat_cutlass as tc

PUBLIC = [getattr(module, name) for module in (tc, tc.optim) for name in module.__all__ if name != "optim"]
SHAPE = re.compile(r"`\([^`]*\)`")

every_public = pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)


def missing_parts(public):
    text = inspect.getdoc(public)
    parameters = [p for name, p in inspect.signature(public).parameters.items() if not name.startswith("_")]
    headings = ["Example:"]
    if not dataclasses.is_dataclass(public):
        headings += ["Raises:"] + ["Args:"] * bool(parameters) + ["Returns:"] * inspect.isfunction(public)
    missing = [heading for heading in headings if f"\n{heading}" not in text]
    prose = text.partition("\nExample:")[0]
    entries = {}
    for names, meaning in re.findall(r"^    (\w+(?:, \w+)*): (.*)", prose, re.MULTILINE):
        entries |= dict.fromkeys(names.split(", "), meaning)
    for parameter in parameters:
        # A flag may be explained where its effect is, as in "with `upper=True`".
        if parameter.name not in entries and not re.search(rf"\b{parameter.name}[=`]", prose):
            missing.append(parameter.name)
        elif parameter.annotation is torch.Tensor and not SHAPE.search(entries.get(parameter.name, "")):
            missing.append(f"the shape of {parameter.name}")
    return missing


def run_example(public, **names):
    names |= {"tc": tc, "torch": torch}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(public), names, public.__name__, None, 0)
    outcome = doctest.DocTestRunner(verbose=False).run(example)
    assert outcome.attempted and not outcome.failed


@every_public
def test_a_docstring_has_every_part(public):
    assert missing_parts(public) == []


@every_public
@pytest.mark.filterwarnings("ignore:.*does nothing here")
def test_an_example_is_true(public):
    run_example(public)


def test_the_docstring_of_register():
    transformers = pytest.importorskip("transformers")
    from trimat_cutlass.integrations.transformers import register

    assert missing_parts(register) == []
    run_example(register, register=register, transformers=transformers)


def test_missing_parts_are_found():
    def function(a: torch.Tensor, b: torch.Tensor, *, flag: bool = False):
        """A sum.

        Args:
            a: `(..., N)`.
            b: a tensor.
        Returns: `(..., N)`.
        """

    assert missing_parts(function) == ["Example:", "Raises:", "the shape of b", "flag"]
