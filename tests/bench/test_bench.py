import argparse
import ctypes
import functools
import json
import math
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.linalg import blas

import trimat_cutlass as tc
from tests.bench.support import CPU, H100, H100_RATES, command
from trimat_cutlass._bench import cublas, cusolver, groups, host, jobs, programs, roofline, tables
from trimat_cutlass._bench.case import Case, matmul_precision
from trimat_cutlass._bench.reference import TOLERANCES, errors
from trimat_cutlass._bench.report import Figure, Report, Row
from trimat_cutlass._bench.runner import Runner
from trimat_cutlass._bench.timing import GraphTimer, WallTimer, timer_for
from trimat_cutlass._cli import bench, demo
from trimat_cutlass._products import samples
from trimat_cutlass._torch.sample import Sample, Variant, launches


def tiny(case):
    shape = tuple(min(size, most) for size, most in zip(case.shape, (2, 19, 5, 32), strict=False))
    baseline = case.baseline and tiny(case.baseline)
    return replace(case, shape=shape, kernel=None, baseline=baseline, name=case.op)


@pytest.mark.parametrize("group", sorted({case.group for case in groups.CASES}))
def test_every_kind_of_row_runs_and_agrees_with_float64(group, monkeypatch):
    monkeypatch.setattr(samples, "SLICE_ELEMENTS", 200)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    for case in dict.fromkeys(tiny(case) for case in groups.select([group])[0]):
        row = Runner(WallTimer(CPU), budget_ms=0.001).run(case, H100_RATES)
        assert not row.failures, (row.call, row.failures)
        assert row.ratio > 0 and set(row.errors) == {*row.kernels, *row.peers}


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["trmm", "syrk", "trmm_backward"])
def test_graph_replays_are_timed_and_checked(op):
    runner = Runner(timer_for(torch.device("cuda", 0)), budget_ms=1)
    with runner.timer.active():
        row = runner.run(Case("row", op, "float32", (1, 256, 128)))
    assert not row.failures and row.ratio > 0
    assert op == "trmm_backward" or f"cublas {op}" in row.peers


@pytest.mark.parametrize(
    ("name", "expected"),
    (
        {"S1": 77, "S2": 138, "S6": 184, "T1": 714, "T4": 21, "T7": 26, "T9": 515, "T12": 143}
        | {"G1": 714, "G6": 1031, "G7": 2290, "A1": 69, "A3": 347, "A4": 97, "A5": 178}
        | {"P1": 238, "P2": 344, "P3": 11, "P4": 2.4, "P5": 3.2, "L1": 233, "L2": 39, "L3": 40, "L4": 816}
        | {
            "V1": 515,
            "V4": 11,
            "V5": 41,
            "V7": 51,
            "V8": 172,
            "V9": 31,
            "C7": 31,
            "C10": 516,
            "C11": 11,
            "C12": 344,
        }
    ).items(),
)
def test_roofline_at_known_rates(name, expected):
    assert roofline.roofline_us(groups.ROWS[name], H100_RATES) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("fill", [0.0, -math.inf, math.nan])
@pytest.mark.parametrize("damage", [math.nan, math.inf, 7.5])
@pytest.mark.parametrize("place", [(1, 8, 2), (0, 3, 4)], ids=["inside", "outside"])
def test_one_wrong_element_is_found(fill, damage, place, monkeypatch):
    monkeypatch.setattr(samples, "SLICE_ELEMENTS", 40)
    a, b = torch.randn(2, 9, 4), torch.randn(2, 4, 9)
    right = (a @ b).masked_fill(torch.ones(9, 9, dtype=torch.bool).triu(1), fill)
    wrong = right.clone()
    wrong[place] = 1.0 if math.isnan(damage) and right[place].isnan() else damage
    good, bad, misshapen = errors(
        samples.exact_triangle(samples.exact_product(a, b), None if math.isnan(fill) else fill),
        [right, wrong, right[0]],
    )
    assert good <= TOLERANCES["float32"] < bad and misshapen == math.inf


def test_tf32_accuracy_does_not_pass_for_float32():
    a, b = torch.randn(2, 128, 128)
    (error,) = errors(samples.exact_product(a, b), [a.half().float() @ b.half().float()])
    assert TOLERANCES["float32"] * 8 < error < TOLERANCES["tf32"]


def column_major_view(pointer, rows, columns, leading, scalar):
    assert leading >= rows
    memory = np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(scalar)), (columns, leading))
    return memory.T[:rows]


@pytest.mark.parametrize("dtype", cublas.TYPES)
def test_cublas_is_called_by_the_conventions_of_blas(dtype, monkeypatch):
    letter, scalar = cublas.TYPES[dtype]
    handle, integer, pointer, number = 2**40 + 8, ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(scalar)

    @ctypes.CFUNCTYPE(integer, pointer, *[integer] * 6, number, *[pointer, integer] * 3)
    def trmm(given, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb, c, ldc):
        order = n if side else m
        a, b = column_major_view(a, order, order, lda, scalar), column_major_view(b, m, n, ldb, scalar)
        flags = {"side": side, "lower": 1 - uplo, "trans_a": trans, "diag": diag}
        column_major_view(c, m, n, ldc, scalar)[:] = blas.dtrmm(alpha[0], a, b, **flags)
        return given != handle

    @ctypes.CFUNCTYPE(integer, pointer, *[integer] * 4, *[number, pointer, integer] * 2)
    def syrk(given, uplo, trans, n, k, alpha, a, lda, beta, c, ldc):
        a = column_major_view(a, *((k, n) if trans else (n, k)), lda, scalar)
        c = column_major_view(c, n, n, ldc, scalar)
        c[:] = blas.dsyrk(alpha[0], a, beta[0], c, trans=trans, lower=1 - uplo)
        return given != handle

    library = SimpleNamespace(**{f"cublas{letter}trmm_v2": trmm, f"cublas{letter}syrk_v2": syrk})
    monkeypatch.setattr(cublas, "_library", lambda: library)
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: handle)
    monkeypatch.setattr(cublas, "_serves", lambda a: True)
    for op, column_major, peer_count in (("trmm", (), 3), ("syrk", (), 2), ("syrk", ("a",), 2)):
        case = Case("row", op, str(dtype).removeprefix("torch."), (1, 7, 5), Variant((), column_major))
        row = Runner(WallTimer(CPU), budget_ms=0.001).run(case)
        assert not row.failures and len(row.peers) == peer_count


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", cublas.TYPES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_cusolver_is_called_by_the_conventions_of_lapack(device, dtype, count, monkeypatch):
    letter, scalar = cublas.TYPES[dtype]

    def potrf(handle, uplo, n, a, lda, *rest):
        a = column_major_view(a, n, n, lda, scalar)
        a[np.tril_indices(n)] = np.linalg.cholesky(a)[np.tril_indices(n)]
        return uplo

    def batched(handle, uplo, n, pointers, lda, info, count):
        starts = ctypes.cast(pointers, ctypes.POINTER(ctypes.c_void_p))[:count]
        return sum(potrf(handle, uplo, n, a, lda) for a in starts)

    routines = dict.fromkeys(("Create", "Destroy", "SetStream", f"{letter}potrf_bufferSize"), lambda *args: 0)
    routines |= {f"{letter}potrf": potrf, f"{letter}potrfBatched": batched}
    if device == "cpu":
        library = SimpleNamespace(**{f"cusolverDn{name}": x for name, x in routines.items()})
        monkeypatch.setattr(cusolver, "_library", lambda: library)
        monkeypatch.setattr(cusolver, "_stream", lambda: 0)
        monkeypatch.setattr(cusolver, "_serves", lambda a: True)
    case = replace(groups.ROWS["C1"], precision=str(dtype).removeprefix("torch."), shape=(count, 7))
    row = Runner(WallTimer(torch.device(device)), budget_ms=0.001).run(case)
    assert not row.failures and set(row.peers) == {"eager", "cusolver potrf"}


def test_a_peer_that_beats_pytorch_does_not_hide_it():
    row = Row("C1", "C", "call", "cholesky_ex", "float32", (1, 7), "x", None, {"x": 10.0})
    row.peers = {"eager": 30.0, "cusolver potrf": 20.0}
    text = tables.render(Report("card", "versions", [], rows=[row]), markdown=True)
    assert "| cusolver potrf | 20.0 | 2.00x |" in text and "| eager | 30.0 | 3.00x |" in text


def test_a_wrong_row_and_a_crashing_row_fail_the_run_and_spare_the_others(on_cpu, monkeypatch, capsys):
    def contender(self, kernel, original=Sample.contender):
        right = original(self, kernel)
        calls = {3: lambda: right.call() + 1, 4: lambda: 1 / 0}
        return right._replace(call=calls.get(self.args[0].size(0), right.call))

    monkeypatch.setattr(Sample, "contender", contender)
    assert bench.run(command("--shape=1,3,2", "--shape=1,4,2", "--shape=1x5x2", "--json")) == 1
    output = capsys.readouterr()
    wrong, crashed, right = json.loads(output.out)["rows"]
    assert "wrong result" in wrong["failures"]["torch"] and wrong["ratio"] is None
    assert "ZeroDivisionError" in crashed["failures"]["torch"]
    assert not right["failures"] and right["ratio"] > 0 and right["floor_us"] > 0
    assert "3/3 shape3" in output.err


def test_a_saved_run_shows_as_it_did_when_measured(on_cpu, tmp_path, capsys):
    saved = tmp_path / "run.json"
    words = ["--op", "gemmt", "--dtype", "float32", "--no-fill", "--shape", "2,8,4"]
    assert bench.run(command(*words, "--save", saved, "--markdown")) == 0
    measured = capsys.readouterr().out
    assert bench.run(command("--load", saved, saved, "--markdown")) == 0
    assert capsys.readouterr().out == measured
    assert "| shape1 | gemmt float32 2x8x4, fill=None | torch |" in measured and " ".join(words) in measured


@pytest.mark.exhaustive
def test_saved_runs_give_ratios_the_sweep_and_a_plot(tmp_path, capsys):
    def row(name, group, kernels, size=256):
        peers = {"matmul": 30.0, "cublas trmm": 20.0}
        return Row(name, group, name, "trmm", "float32", (1, size, size), "x", 4.0, kernels, peers)

    rows = [row("T9", "T", {"x": 10.0}), row("near", "sweep", {"x": 10.5, "y": 10.0})]
    rows += [row("far", "sweep", {"x": 15.0, "y": 10.0})]
    rows += [row(f"sizes{size}", "sizes", {"x": 10.0}, size) for size in (256, 512)]
    saved, picture = tmp_path / "run.json", tmp_path / "plot.png"
    saved.write_text(Report("card", "", [], H100_RATES, rows, [Figure("import", 0.2, "s")]).to_json())
    assert bench.run(command("--load", saved, "--markdown", "--plot", picture)) == 0
    text = capsys.readouterr().out
    assert "| T9 | T9 | x | 10.0 | cublas trmm | 20.0 | 2.00x | 4.0 | 40% |\n" in text
    assert "| far | x | 15.0 | y | 10.0 | 50% |" in text and "on 1 of 2 shapes" in text
    assert "| import | 0.20 s |  |" in text
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert bench.run(command("--load", saved)) == 0
    text = capsys.readouterr().out
    assert re.search(r"2.00x +4.0 +40%\n", text) and re.search(r"import +0.20 s\n", text)


def test_a_run_that_was_saved_with_targets_still_loads(tmp_path):
    row = {"name": "T9", "group": "T", "call": "", "op": "trmm", "precision": "tf32", "shape": [1, 8, 8]}
    rows = [row | {"target": 2.5, "limit_us": None, "floor_us": 4.0, "meets_target": True}]
    figures = [{"name": "import", "value": 0.2, "unit": "s", "limit": 0.1, "detail": ""}]
    saved = tmp_path / "run.json"
    saved.write_text(
        json.dumps({"card": "", "versions": "", "commands": [], "rows": rows, "figures": figures})
    )
    report = Report.load([saved])
    assert report.rows[0].floor_us == 4 and report.figures == [Figure("import", 0.2, "s")]


def test_the_solves_plot_has_each_row_in_its_panel_and_line(tmp_path, monkeypatch, capsys):
    def row(op, shape, ratio):
        times = {"kernels": {"x": 1.0}, "peers": {"eager": ratio}}
        return Row(f"{op}{shape}", "orders", "", op, "float32", shape, "x", **times)

    rows = [row("cholesky_ex", (1, 64), 3), row("cholesky_ex", (1, 16), 2), row("cholesky_ex", (9, 16), 4)]
    rows += [row("trsm", (1, 64, 64), 5), row("trsm", (1, 64, 1), 0.5)]
    saved, picture, drawn = tmp_path / "run.json", tmp_path / "plot.png", {}
    saved.write_text(Report("card", "", [], rows=rows).to_json())
    assert bench.run(command("--load", saved, "--solves-plot", picture)) == 0
    assert picture.read_bytes().startswith(b"\x89PNG")

    def look(figure, *args, **options):
        drawn.update(
            {x.get_title(): [line.get_xydata().tolist() for line in x.lines[1:]] for x in figure.axes}
        )

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", look)
    bench.run(command("--load", saved, "--solves-plot", picture))
    assert {title: lines for title, lines in drawn.items() if lines} == {
        "cholesky_ex": [[[16, 2], [64, 3]], [[16, 4]]],
        "trsm, n columns": [[[64, 5]]],
        "trsm, 1 column": [[[64, 0.5]]],
    }
    assert bench.run(command("--load", saved, "--plot", picture)) == 2
    assert "no rows of the group 'sizes'" in capsys.readouterr().err


@pytest.mark.parametrize(("option", "group"), [("--plot", "sizes"), ("--solves-plot", "orders lu_orders")])
def test_a_plot_measures_its_own_groups(option, group):
    assert bench.selection(command(option, "x.png")) == groups.select(group.split())


def test_the_sweep_times_the_candidates_that_could_win(monkeypatch):
    plan = SimpleNamespace(
        kernel="sm90", candidates=("sm90", "sm80", "cutlass_sm80", "tiled", "tri_naive", "torch")
    )
    monkeypatch.setattr(Sample, "explain", lambda *args: [plan])
    runner = Runner(WallTimer(CPU), without=["cutlass_*"])
    small, large = (Case("", "trmm", "float32", (1, size, size), group="sweep") for size in (8, 4096))
    assert runner._kernels(small, small.sample()) == (
        "sm90",
        {"sm90": None, "sm80": "sm80", "tiled": "tiled"},
    )
    assert list(runner._kernels(large, large.sample())[1]) == ["sm90", "sm80"]


def test_selection():
    def names(*words):
        return [case.name for case in bench.selection(command(*words))[0]]

    assert names() == names("S", "T", "G", "A") and len(names()) == 30
    assert names("L") == ["L1", "L2", "L3", "L4"]
    assert names("t2", "S", "S1") == ["T2", "S1", "S2", "S3", "S4", "S5", "S6"]
    assert len(names("--sweep")) == 128 and names("--sweep", "--shape", "1,8,8") == ["shape1"]
    assert len({case.name for case in groups.CASES}) == len(groups.CASES)
    cases, special = bench.selection(command("T1", "host", "--kernel", "sm80"))
    assert [case.kernel for case in cases] == ["sm80"] and special == ["host"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs an NVIDIA GPU"),
        (["T99"], "no row or group is called 'T99'"),
        (["--shape", "8,8"], "batch,M,N"),
        (["--shape", "1,8,8", "--no-fill"], "trmm has no option --no-fill"),
        (["--load", __file__], "not a run saved by trimat bench"),
        (["--load", "missing.json"], "missing.json"),
    ],
)
def test_clear_errors(words, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert bench.run(command(*words)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_group_host(on_cpu, monkeypatch, capsys):
    monkeypatch.setattr(host, "SMALL_CASES", [tiny(case) for case in host.SMALL_CASES])
    monkeypatch.setattr(host, "KNOWN_SHAPES", [replace(host.KNOWN_SHAPES[0], shape=(1, 24, 24))])
    monkeypatch.setattr(host, "DECODING", tiny(host.DECODING))
    monkeypatch.setattr(host, "MEMORY_CASES", ())
    monkeypatch.setattr(host, "_BURST", 3)
    assert bench.run(command("host", "--json")) == 0
    figures = {figure["name"]: figure for figure in json.loads(capsys.readouterr().out)["figures"]}
    assert figures.pop("planning a new shape")["unit"] == "µs"
    assert len(figures) == 4 + 3 + 2 + 3 and all(figure["value"] > 0 for figure in figures.values())


@pytest.fixture
def bursts(monkeypatch):
    """Each burst's function, arguments and state of autocast. They take 50 and 20 µs in turn."""
    found = []

    def burst(timer, op, calls):
        found.append(SimpleNamespace(op=op, calls=calls, autocast=torch.is_autocast_enabled("cpu")))
        return 50.0 if len(found) % 2 else 20.0

    monkeypatch.setattr(host, "_burst", burst)
    return found


def test_torch_mm_is_timed_in_the_same_state(bursts):
    figures = host.host_times(WallTimer(CPU), [tiny(host.SMALL_CASES[0])])
    assert [figure.value for figure in figures] == [2.5] * 4
    for op in (tc.trmm, torch.mm):
        states = [
            (x.requires_grad, burst.autocast, x.dtype)
            for burst in bursts
            if burst.op is op
            for x in burst.calls[0]
        ]
        assert list(dict.fromkeys(states)) == [
            (False, False, torch.bfloat16),
            (True, False, torch.bfloat16),
            (False, True, torch.bfloat16),
            (False, True, torch.float32),
        ]


def test_planning_is_timed_on_shapes_that_nothing_has_planned(bursts):
    known = [replace(case, precision="float32") for case in host.KNOWN_SHAPES[-2:]]
    assert host.planning(WallTimer(CPU), known).value == 30
    sizes = {burst.calls[0][0].size(0) for burst in bursts}
    assert len(sizes) == 2 and not sizes & {case.shape[1] for case in host.CASES}


def test_the_cache_grows_by_one_token_a_call(bursts):
    figures = list(host.growing_cache(WallTimer(CPU), tiny(host.DECODING)))
    assert [figure.value for figure in figures] == [2.5, 2.5]
    growing = [call for burst in bursts[::2] for call in burst.calls]
    assert [(q.size(2), k.size(2), v.size(2)) for q, k, v in growing] == [
        (1, n, n) for n in range(19, 519)
    ] * 2
    assert [k.is_contiguous() for _, k, _ in growing] == [False] * 500 + [True] * 500
    assert all(len({k.shape for _, k, _ in burst.calls}) == 1 for burst in bursts[1::2])


@pytest.fixture
def small_jobs(on_cpu, monkeypatch):
    sizes = {"M1": (2, 16), "M2": (1, 48), "gpt2": (2, 16, 2, 8), "llama": (2, 16, 2, 8)}
    smaller = {name: job._replace(sizes=sizes.get(name.partition("/")[0])) for name, job in jobs.JOBS.items()}
    monkeypatch.setattr(jobs, "JOBS", smaller)
    monkeypatch.setattr(jobs, "_BUDGET_MS", 1)
    monkeypatch.setattr(jobs, "FEWEST_ROUNDS", 1)
    monkeypatch.setattr(programs, "LAYERS", {16: [(16, 48)], 48: [(48, 16)]})
    monkeypatch.setattr(programs, "LLAMA", dict.fromkeys(programs.LLAMA, 2) | {"vocab_size": 50})


@pytest.mark.parametrize(
    "names", [["M1", "M2"], ["gpt2/float32", "gpt2/bfloat16"], ["llama/4x2048", "llama/1x8192"]], ids=str
)
def test_whole_programs_are_measured_and_checked(small_jobs, names, capsys):
    assert bench.run(command(jobs.group_of(names[0]), "--json")) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["name"] for row in rows] == names
    assert all(row["ratio"] > 0 and row["errors"]["trimat"] > 0 for row in rows)


def test_a_wrong_muon_fails_its_row(small_jobs, monkeypatch, capsys):
    monkeypatch.setattr(programs, "Muon", functools.partial(programs.Muon, ns_steps=4))
    assert bench.run(command("m2")) == 1
    assert "FAILED M2, trimat: wrong result" in capsys.readouterr().out


def test_demo_without_a_gpu_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert demo.run(argparse.Namespace()) == 0
    text = capsys.readouterr().out
    assert "No NVIDIA GPU" in text and "Passed." in text
    assert all(f"\n{op} " in text for op in ("trmm", "gemm", "trimat_forward", "trsm", "cholesky_ex"))


def test_demo_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        tc, "verify", lambda *args, **options: SimpleNamespace(passed=False, max_error=9, kernel="x")
    )
    assert demo.run(argparse.Namespace()) == 1
    output = capsys.readouterr()
    assert "errs by 9 times" in output.err and "Passed." not in output.out


def test_programs_are_known_before_anything_runs():
    case = Case("row", "trmm", "float32", (1, 64, 64), kernel="tiled")
    cases = [
        case,
        replace(case, kernel="no such kernel"),
        replace(case, baseline=replace(case, kernel="reference")),
    ]
    programs = Runner(WallTimer(CPU)).programs(cases, H100)
    assert [program.entry for program in programs] == ["trimat_tiled", "trimat_reference"]


@pytest.mark.parametrize("group", [group for group in groups.GROUPS if group not in groups.SPECIAL_GROUPS])
def test_every_row_can_be_planned_at_its_full_size(group):
    for case in groups.select([group], count=100)[0]:
        with matmul_precision(case.precision):
            assert all(map(launches, case.sample().explain(H100, case.kernel))), case.call


@pytest.mark.parametrize("copied", [0, 2**20])
def test_extra_memory_is_the_peak_beyond_what_stays(monkeypatch, copied):
    stats = {"requested_bytes.all.current": 100, "requested_bytes.all.peak": 100 + copied}
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: stats)
    figure = host.extra_memory(Case("row", "syrk", "float64", (1, 8, 16)), CPU)
    assert figure.value == copied / 2**20


def test_the_group_between_reaches_every_family_that_dispatch_chooses():
    kernels = {case.sample().explain(H100, None)[0].kernel for case in groups.select(["between"])[0]}
    families = {re.sub(r"_\d+x\d+", "", kernel) for kernel in kernels}
    assert families >= {"sm90", "sm90_scores", "sm80", "sm80_small", "vector"}


def test_the_graph_timer_divides_by_the_calls_in_a_graph_and_poisons_first(monkeypatch):
    gpu = SimpleNamespace(now_ms=0.0, capturing=None)

    class Graph(list):
        def capture_begin(self, pool, capture_error_mode):
            gpu.capturing = self

        def capture_end(self):
            gpu.capturing = None

        def pool(self):
            return 0, 1

        def replay(self):
            for kernel in self:
                kernel()

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self, stream):
            self.time = gpu.now_ms

        def elapsed_time(self, end):
            return end.time - self.time

    def launcher(microseconds, written):
        out = torch.zeros(4)

        def kernel():
            gpu.now_ms += microseconds / 1000
            out[:written] = 1

        def call():
            kernel() if gpu.capturing is None else gpu.capturing.append(kernel)
            return out

        return call

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: SimpleNamespace(synchronize=lambda: None))
    timings = GraphTimer(CPU).race({"whole": launcher(50, 4), "partial": launcher(20, 3)}, 100)
    assert [timing.microseconds for timing in timings.values()] == pytest.approx([50, 20])
    assert [int(timing.results[0].isnan().sum()) for timing in timings.values()] == [0, 1]
    assert 50 < gpu.now_ms < 120
