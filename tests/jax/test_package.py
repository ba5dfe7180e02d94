import importlib
import re
import sys
from pathlib import Path

import pytest

import trimat_cutlass.jax as tj


def test_only_compat_touches_private_names():
    files = Path(tj.__file__).parents[1].rglob("*.py")
    private = re.compile(r"\bjax(lib)?(\.\w+)*\._[a-z]|module_context")
    found = {x.name for x in files if private.search(x.read_text(encoding="utf-8").replace("..jax.", ""))}
    assert found == {"_compat.py"}


def test_without_jax_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ImportError, match=r"trimat-cutlass\[jax\]"):
        importlib.reload(tj)
