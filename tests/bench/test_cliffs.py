import collections
import json
import shlex
from dataclasses import replace

import pytest

from tests.bench.support import CPU, H100_RATES, command
from tests.support.switch import switch_on
from trimat_cutlass._bench import cliffs, tables
from trimat_cutlass._bench.case import PRECISIONS, Case
from trimat_cutlass._bench.families import CLIFF_RECIPES
from trimat_cutlass._bench.report import Report, Row
from trimat_cutlass._bench.runner import Runner
from trimat_cutlass._bench.timing import WallTimer
from trimat_cutlass._cli import bench
from trimat_cutlass._torch.sample import ROLES, Sample


@pytest.fixture
def small_shapes(monkeypatch):
    monkeypatch.setattr(cliffs, "MOST_BYTES", 2**16)


def test_the_seed_decides_the_shapes():
    assert cliffs.cases(3, 20) == cliffs.cases(3, 40)[:20]
    assert len({case.call for seed in (3, 4) for case in cliffs.cases(seed, 20)}) == 40


def test_the_shapes_cover_every_operation_precision_and_layout_within_bounds():
    cases = cliffs.cases(0, 800)
    assert {case.op for case in cases} == {
        "trmm",
        "trtrmm",
        "gemm",
        "gemmt",
        "syrk",
        "causal_scores",
        "trimat_forward",
        "causal_softmax",
        "causal_probs",
        "causal_attention",
        "causal_attention_backward",
    }
    assert {case.precision for case in cases} == set(PRECISIONS)
    assert {flag for case in cases for flag in case.variant.flags} >= {"upper", "right", "shared", "add"}
    for layout in ("column_major", "unaligned"):
        assert {role for case in cases for role in getattr(case.variant, layout)} == set(ROLES)
    for case in cases:
        sample = case.sample()
        assert sum(x.nbytes for x in sample.args) <= 2 * cliffs.MOST_BYTES, case.call
    for sizes in zip(*(case.shape for case in cases if case.op == "gemm"), strict=True):
        digits = collections.Counter(len(str(size)) for size in sizes)
        assert all(digits[count] for count in (1, 2, 3, 4)), digits
    assert max(max(case.shape) for case in cases) > 10**6


def test_the_solves_have_shapes_of_their_own_that_pytorch_can_hold():
    cases = cliffs.cases(0, 300, "solve_cliffs")
    assert {case.op for case in cases} == {x.name for x in CLIFF_RECIPES["solve_cliffs"] if x.largest_sizes}
    assert {case.precision for case in cases} == {"bfloat16", "float16", "float32", "float64"}
    assert any("shared" in case.variant.flags for case in cases)
    for case in cases:
        assert case.shape[0] * case.shape[1] ** 2 <= cliffs.MOST_BYTES, case.call


def test_complex_shapes_have_groups_of_their_own():
    cases = cliffs.cases(0, 80, "complex_cliffs")
    assert {case.op for case in cases} == {"trmm", "trtrmm", "gemm", "gemmt", "syrk", "herk"}
    assert {case.precision for case in cases} == {"complex64", "complex128"}
    assert {case.sample().args[0].is_conj() for case in cases} == {False, True}


@pytest.mark.parametrize("group", cliffs.GROUPS)
def test_a_shape_is_repeated_by_its_command(group):
    for case in cliffs.cases(1, 60, group):
        (again,), _ = bench.selection(command(*shlex.split(case.command)[2:]))
        assert replace(again, name=case.name, group=case.group) == case


@pytest.mark.parametrize("group", cliffs.GROUPS)
def test_a_run_checks_every_shape_and_can_be_saved(group, on_cpu, small_shapes, tmp_path, capsys):
    saved = tmp_path / "cliffs.json"
    assert bench.run(command(group, "--seed", 7, "--count", 40, "--budget", 1, "--save", saved)) == 0
    text, rows = capsys.readouterr().out, json.loads(saved.read_text())["rows"]
    assert len(rows) == 40 and all(set(row["errors"]) == {"torch", "eager"} for row in rows)
    assert f"trimat bench {group} --seed 7 --count 40" in text and "Of 40 random shapes, 0 failed" in text
    assert bench.run(command(group, "--load", saved)) == 0
    assert capsys.readouterr().out == text


def test_pytorchs_own_call_can_be_timed_under_the_switch(on_cpu, small_shapes, monkeypatch, capsys):
    switch_on(CPU, monkeypatch)
    monkeypatch.setenv("TRIMAT_NATIVE_GATE", "0")
    shapes = "--shape", "1,4", "--shape", "2,99"
    words = "--accelerate", "--budget", 1, "--json"
    assert bench.run(command("--op", "cholesky_ex", "--dtype", "float32", *shapes, *words)) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [set(row["errors"]) for row in rows] == [{"passed on", "eager"}, {"taken over", "eager"}]
    assert bench.run(command("solve_cliffs", "--count", 2, *words[:-1])) == 0
    text = capsys.readouterr().out
    assert "below 0.95x" in text and "--peer eager --accelerate" in text


def test_the_worst_shapes_come_first():
    def row(time, **more):
        fields = {"kernels": {"x": time}, "peers": {"eager": 10.0}, "command": f"again {time}", **more}
        return Row(f"cliff{time}", "cliffs", "", "gemm", "float32", (), "x", **fields)

    rows = [row(5.0), row(40.0), row(11.0), row(99.0, failures={"x": "wrong result"})]
    text = tables.render(Report("card", "", [], rows=rows), markdown=True)
    assert "| 0.25x | 40.0 | 10.0 | x | again 40.0 |\n| 0.91x | 11.0 |" in text
    assert "1 failed, 1 are below 0.85x of PyTorch and 2 below 1x. The median is 0.91x." in text
    assert "FAILED cliff99.0, x: wrong result; repeat it with `again 99.0`" in text


def test_a_failing_shape_does_not_end_the_run(on_cpu, small_shapes, monkeypatch, capsys):
    first = cliffs.cases(0, 1)[0]

    def explain(self, *args, original=Sample.explain):
        return 1 / 0 if self.counts == first.sample().counts else original(self, *args)

    monkeypatch.setattr(Sample, "explain", explain)
    assert bench.run(command("cliffs", "--count", 3)) == 1
    text = capsys.readouterr().out
    assert "Of 3 random shapes, 1 failed" in text and f"by zero; repeat it with `{first.command}`" in text


@pytest.mark.exhaustive
def test_after_a_fault_of_the_device_a_fresh_process_measures_the_rest():
    class Faulted(WallTimer):
        def synchronize(self):
            raise RuntimeError("an illegal memory access")

    cases = [Case(f"row{size}", "trmm", "float32", (1, size, 4)) for size in (3, 4, 5)]
    lost, *rest = Runner(Faulted(CPU), budget_ms=0.001).rows(cases, H100_RATES)
    assert "illegal memory access" in lost.failures["run"]
    assert [(row.name, row.failures) for row in rest] == [("row4", {}), ("row5", {})]
    assert all(row.ratio > 0 for row in rest)
