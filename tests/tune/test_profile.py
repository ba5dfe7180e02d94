"""Dispatch follows the user's profile, and ignores one that it cannot trust."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import trimat_cutlass as tc
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._products import profiles
from trimat_cutlass._products.cost_model import Coefficients
from trimat_cutlass._products.profiles import (
    Profile,
    profile_of,
    profile_path,
    shipped_profile,
)

CARD = Card.typical(80)
TABLE, SMALL_TILE, CUTLASS = "float64", "sm80_32x32, 6 stages", "cutlass_sm80 64x64"
FAST, SLOW = (Coefficients._make(x for _ in Coefficients._fields) for x in (0, 4))


def store(rows, card=CARD, precision=TABLE):
    tables = shipped_profile().tables
    tuned = Profile({**tables, precision: {**tables[precision], **rows}}, frozenset([precision]))
    profiles.write_profile(tuned, card, "Made-up", profile_path(CARD))
    profile_of.cache_clear()


def explain(size=4096, op=tc.trmm, dtype=torch.float64, arch="sm_80", columns=None):
    a, b = (torch.empty(size, n, dtype=dtype, device="meta") for n in (size, columns or size))
    return tc.explain(op, a, b, arch=arch)


def test_a_profile_decides_for_its_own_card_and_precision_and_explain_says_so(caplog):
    before = explain()
    store({SMALL_TILE: FAST})
    assert explain().kernel == "sm80_32x32" != before.kernel
    assert "profile" in explain().reason
    for other in (before, explain(dtype=torch.float32), explain(arch="sm_86")):
        assert "profile" not in other.reason and other.kernel != "sm80_32x32"
    assert not caplog.records


def test_cutlass_gets_the_long_calls_on_which_it_is_fastest():
    store({CUTLASS: FAST})
    assert explain().kernel == explain(op=tc.gemm).kernel == "cutlass_sm80"
    assert "CUTLASS" in explain().reason and "profile" in explain().reason
    assert explain(256, columns=4096).kernel.startswith("sm80_")
    store({CUTLASS: SLOW})
    assert explain().kernel.startswith("sm80_")


def test_no_profile_lifts_a_filter_for_accuracy():
    store(dict.fromkeys((CUTLASS, "sm80_small_16x16"), FAST), precision="float32")
    kernels = [explain(size, dtype=torch.float32).kernel for size in (200, 400, 4096)]
    assert kernels[0] == "sm80_small_16x16" and not any("small" in x or "cutlass" in x for x in kernels[1:])


def edited(change):
    def spoil(path, monkeypatch):
        content = json.loads(path.read_text())
        change(content)
        path.write_text(json.dumps(content))

    return spoil


def with_row(row):
    return edited(lambda content: content["tables"][TABLE].update({SMALL_TILE: row}))


def with_changed_source(folder, name):
    def spoil(path, monkeypatch):
        copy = shutil.copytree(getattr(profiles, folder), path.parent / "sources")
        monkeypatch.setattr(profiles, folder, copy)
        assert profile_of.__wrapped__(CARD).tuned  # where the sources lie does not count
        (copy / name).write_text((copy / name).read_text() + "\n")

    return spoil


def on_a_twin_card(path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(Card, "of_device", lambda index: CARD)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Made-up")
    assert profile_of.__wrapped__(CARD).tuned
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Its twin")


FAULTS = {
    "card": (lambda *_: store({SMALL_TILE: FAST}, Card.typical(86)), "another card"),
    "name": (on_a_twin_card, "another card"),
    "kernel": (with_changed_source("KERNEL_ROOT", "products/sm80_engine.cu"), "have changed"),
    "tiles": (with_changed_source("_FOLDER", "kernels/sm80.py"), "have changed"),
    "cut": (lambda path, _: path.write_bytes(path.read_bytes()[:500]), "damaged"),
    "binary": (lambda path, _: path.write_bytes(b"\xff\xfe\x80"), "damaged"),
    "list": (lambda path, _: path.write_text("[]"), "damaged"),
    "folder": (lambda path, _: path.unlink() or path.mkdir(), "cannot be read"),
    "no table": (edited(lambda content: content["tables"].pop("tf32")), "damaged"),
    "no row": (edited(lambda content: content["tables"][TABLE].pop("sm80_64x64, 4 stages")), "damaged"),
    "overlap": (with_row(FAST._replace(overlap=500)), "damaged"),
    "short row": (with_row([0, 0, 0, 0]), "damaged"),
    **{
        f"value {x}": (with_row(FAST._replace(step=x)), "damaged")
        for x in (float("nan"), 1e300, -1, "1", None)
    },
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stale_or_damaged_profile_is_ignored_with_one_warning(fault, monkeypatch, caplog):
    spoil, words = FAULTS[fault]
    before = explain()
    store({SMALL_TILE: FAST})
    spoil(profile_path(CARD), monkeypatch)
    explain(1024)
    assert explain() == before
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert words in record.message and str(profile_path(CARD)) in record.message


@pytest.mark.exhaustive
def test_coefficients_are_read_on_first_use_and_only_once():
    store({SMALL_TILE: FAST})
    script = """
import sys, torch
opened = []
sys.addaudithook(lambda event, x: event == "open" and str(x[0]).endswith(".json") and opened.append(x[0]))
import trimat_cutlass as tc
print(len(opened))
for size in (1024, 2048, 4096):
    a = torch.empty(size, size, dtype=torch.float64, device="meta")
    kernel = tc.explain(tc.trmm, a, a, arch="sm_80").kernel
print(len(opened), kernel)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0", "2", "sm80_32x32"]
