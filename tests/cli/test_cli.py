"""The `trimat` command, but for `bench` and `demo`."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import trimat_cutlass as tc
from trimat_cutlass._cli import catalogue, main
from trimat_cutlass._jit import cache, toolchain
from trimat_cutlass._jit.spec import Card
from trimat_cutlass.integrations.accelerate import _gate

CHECKOUT = Path(__file__).parents[2]
COMMANDS = ["trmm", "demo", "run", "bench", "sharded", "emit", "precompile", "tune", "doctor", "clear-cache"]
ONE_PROGRAM = "precompile --arch sm_80 --kernel tri_naive --dtype float32"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def trimat(capsys):
    def call(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMAT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRIMAT_NATIVE_GATE", "0")
    return tmp_path / "cache"


@pytest.fixture
def short_catalogue(monkeypatch):
    """Planning the whole of it takes ten seconds for each dtype."""
    calls = catalogue.calls
    monkeypatch.setattr(catalogue, "calls", lambda precision: calls(precision)[::37])


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.exhaustive
def test_python_dash_m_lists_every_command():
    text = subprocess.check_output(
        [sys.executable, "-m", "trimat_cutlass", "--help"], cwd=CHECKOUT, text=True
    )
    assert re.findall(r"^    ([a-z-]+)\s", text, re.MULTILINE) == COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, trimat):
    status, out, _ = trimat(f"{command} --help")
    assert status == 0 and out.startswith(f"usage: trimat {command}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("trmm 0", "positive whole number"),
        ("trmm 8 1.5", "positive whole number"),
        ("trmm 8 8 nan", "finite number"),
        ("emit --arch sm_75", "sm_80 or newer"),
        ("emit gemm --shape 64,64", "gemm takes batch,M,N,K"),
        ("bench --shape 1,0,8", "positive whole number"),
        ("bench cliffs --count 0", "positive whole number"),
        ("emit syrk --unit", "syrk has no option --unit"),
        ("emit causal_scores --dtype complex64", "complex64"),
        ("emit --kernel nonsense", "does not exist"),
        ("emit --kernel torch", "no CUDA source"),
        ("emit --kernel cutlass_sm80", "no TRMM for 16-bit types"),
        ("precompile", "--arch sm_90"),
        ("precompile --arch sm_80 --kernel cutlass_sm90 --dtype float64", "serves none"),
    ],
)
def test_bad_input_gets_a_message(line, message, trimat, no_gpu, short_catalogue):
    status, out, err = trimat(line)
    assert (status, out) == (2, "") and message in err


def test_trmm_without_a_gpu_says_what_did_not_run(trimat, no_gpu):
    status, out, _ = trimat("trmm")
    assert status == 0 and out.endswith("Passed.\n")
    assert "M = 128, N = 128, alpha = 1" in out
    assert "CPU tensors" in out and "CUTLASS instance did not run" in out


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", ["", "333 77 -0.1", "1 1 3"])
def test_trmm_runs_the_classic_instance(sizes, trimat):
    status, out, err = trimat(f"trmm {sizes}")
    assert status == 0 and "Sm80 TensorOp" in out and out.endswith("Passed.\n"), out + err


@pytest.mark.parametrize("wrong", [1e9, float("nan")])
def test_trmm_shows_a_mismatch(wrong, trimat, no_gpu, monkeypatch):
    def faulty(*args, right=tc.trmm, **kwargs):
        right(*args, **kwargs)[5, 2] = wrong

    monkeypatch.setattr(tc, "trmm", faulty)
    status, out, _ = trimat("trmm 9 4 -0.5")
    assert status == 1 and "1 of 36" in out and f"[5, 2] is {wrong}" in out and "Passed." not in out


def test_emit_prints_the_classic_instance(trimat):
    status, out, _ = trimat("emit trmm --dtype float64 --column-major --kernel cutlass_sm80 --arch sm_80")
    assert status == 0
    for shape in ("64, 64, 16", "32, 32, 16", "8, 8, 4"):
        assert f"GemmShape<{shape}>" in out
    assert "FillMode::kLower" in out and "SideMode::kLeft" in out and "DiagType::kNonUnit" in out


@pytest.mark.parametrize(
    ("line", "operands", "keywords"),
    [
        ("trmm --shape 2,512,64 --upper", [meta(2, 512, 512), meta(2, 512, 64)], {"upper": True}),
        (
            "trmm --shape 1,512,256 --right --unit --dtype float64",
            [meta(512, 512, dtype=torch.float64), meta(256, 512, dtype=torch.float64)],
            {"left": False, "unitriangular": True},
        ),
        ("gemm --shape 1,64,32,16 --column-major b", [meta(64, 16), meta(32, 16).mT], {}),
        (
            "gemmt --shape 1,256,64 --no-fill",
            [meta(256, 64), meta(64, 256)],
            {"fill": None, "out": meta(256, 256)},
        ),
        (
            "syrk --shape 1,256,64 --add --out-dtype float32",
            [meta(256, 64), meta(256, 256, dtype=torch.float32)],
            {"out_dtype": torch.float32},
        ),
        ("gemm --shape 1,512,512,512 --unaligned a", [meta(512, 513)[:, 1:], meta(512, 512)], {}),
        ("trimat_forward", [meta(8, 1024, 3, 12, 64)], {}),
        ("causal_scores", [meta(8, 12, 1024, 64)] * 2, {}),
        ("causal_softmax", [meta(8, 12, 1024, 1024)], {}),
        (
            "causal_probs --key-mask",
            [meta(8, 12, 1024, 64)] * 2,
            {"key_mask": meta(8, 1024, dtype=torch.bool)},
        ),
        ("causal_attention --shape 1,4096,32,128", [meta(1, 32, 4096, 128)] * 3, {}),
        (
            "trsm --shape 1,512,64 --right --upper",
            [meta(512, 512), meta(64, 512)],
            {"left": False, "upper": True},
        ),
        ("trtri --shape 99,8 --unit", [meta(99, 8, 8)], {"unitriangular": True}),
        ("cholesky_ex --dtype float64", [meta(4096, 4096, dtype=torch.float64)], {}),
        ("cholesky_solve --shape 1,512,1", [meta(512, 1), meta(512, 512)], {}),
        ("cholesky_inverse --shape 2,300 --upper", [meta(2, 300, 300)], {"upper": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_emit_prints_the_plan_of_the_same_call(line, operands, keywords, trimat):
    plan = tc.explain(getattr(tc, line.split()[0]), *operands, arch="sm_90", **keywords)
    status, out, err = trimat(f"emit {line} --arch sm_90")
    assert status == 0, err
    assert out.startswith(f"// Kernel {plan.kernel} for sm_90a") and out.endswith(plan.source)


def test_emit_allows_tf32_for_that_plan_alone(trimat):
    before = torch.backends.cuda.matmul.fp32_precision
    line = "emit gemm --dtype float32 --kernel cutlass_sm80"
    assert trimat(f"{line} --tf32").out != trimat(line).out
    assert torch.backends.cuda.matmul.fp32_precision == before


def test_emit_prints_ptx_and_tells_of_the_compile_on_stderr(trimat):
    status, out, err = trimat("emit --kernel tiled --arch sm_86 --ptx")
    assert status == 0 and ".target sm_86" in out and ".entry trimat_tiled" in out
    assert err.count("compiling trimat_tiled") == 1 and "compiling" not in out


def test_precompile_stores_what_a_call_needs(trimat, cache_root, short_catalogue):
    status, out, err = trimat(
        "precompile --arch sm_80 sm_90 --kernel tri_naive tri_registers --dtype float32"
    )
    assert status == 0 and "Compiled 4 " in out and "[4/4] compiled trimat_tri_" in err
    a = meta(77, 77, dtype=torch.float32)
    program = tc.explain(tc.causal_scores, a, a, kernel="tri_naive", arch="sm_90")._choice.plan.main.program
    assert cache.holds(program, "sm_90a")
    assert "Compiled 0 program(s); 1 were already" in trimat(ONE_PROGRAM).out


@pytest.mark.exhaustive
def test_precompile_lists_the_programs_of_default_dispatch(trimat, cache_root):
    status, out, _ = trimat("precompile --arch sm_90 --dtype bfloat16 --list")
    assert status == 0 and cache.count() == 0
    arch = Card.typical(90).arch
    for op, *operands in [
        (tc.trmm, meta(4096, 4096), meta(4096, 4096)),
        (tc.trmm, meta(500, 500), meta(500, 500)),
        (tc.trmm, meta(3000, 3000), meta(3000)),
        (tc.trmm, *[meta(8192, 16, 16)] * 2),
        (tc.syrk, meta(1536, 7168)),
        (tc.trimat_forward, meta(8, 1024, 3, 12, 64)),
        (tc.causal_probs, *[meta(8, 12, 1024, 64)] * 2),
        (tc.causal_attention, *[meta(1, 32, 4096, 128)] * 3),
        (tc.trsm, meta(3000, 3000), meta(3000, 5000)),
        (tc.trsm, meta(3000, 3000).mT, meta(3000)),
        (tc.trtri, meta(500, 12, 12)),
        (tc.cholesky, meta(10_000, 10_000)),
        (tc.cholesky_solve, meta(7, 200, 9), meta(200, 200)),
        (tc.cholesky_inverse, meta(2000, 2000)),
    ]:
        for launch in tc.explain(op, *operands, arch=arch)._choice.plan.launches:
            assert f"{launch.program.entry} ({launch.program.label}) for {arch}" in out.splitlines()


@pytest.mark.parametrize(("umask", "readers"), [(0o022, 0o044), (0o077, 0)])
def test_precompiled_entries_are_as_readable_as_their_folder(
    umask, readers, trimat, cache_root, short_catalogue
):
    before = os.umask(umask)
    try:
        assert trimat(ONE_PROGRAM).status == 0
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o066 for path in cache.folder().rglob("*")} == {readers}


@pytest.mark.exhaustive
def test_precompile_builds_the_native_gate(trimat, cache_root, short_catalogue, monkeypatch):
    monkeypatch.setenv("TRIMAT_NATIVE_GATE", "1")
    monkeypatch.setattr(_gate, "_loaded", [])
    assert trimat(ONE_PROGRAM).status == 0
    assert list(cache_root.rglob("*.so")) == [_gate._path()]
    assert trimat("clear-cache").status == 0 and not _gate._path().exists()


def test_precompile_takes_the_solves_kernel_names(trimat, short_catalogue):
    status, out, _ = trimat("precompile --arch sm_80 --dtype float64 --kernel small --list")
    assert status == 0 and "trimat_solve_" in out


def test_precompile_fails_where_it_cannot_store(trimat, cache_root, short_catalogue):
    cache_root.write_text("a file, not a folder")
    status, _, err = trimat(ONE_PROGRAM)
    assert status == 1 and str(cache_root) in err


def test_clear_cache_removes_only_its_own_entries(trimat, cache_root, short_catalogue):
    assert "Removed 0 " in trimat("clear-cache").out and not cache_root.exists()
    trimat(ONE_PROGRAM)
    # The second is where another user of cuda.core's cache would keep an entry.
    others = {cache_root / "notes.txt", cache_root / "entries" / "ab" / "cdef"}
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("not the project's")
    assert "Removed 1 " in trimat("clear-cache").out
    assert {path for path in cache_root.rglob("*") if path.is_file()} == others


def test_doctor_reports_a_sound_installation(trimat, cache_root, no_gpu):
    status, out, _ = trimat("doctor")
    assert status == 0 and str(cache_root) in out
    assert re.search(r"^ok +NVRTC +13\.", out, re.MULTILINE)
    assert re.search(r"^ok +CUTLASS +4\.2", out, re.MULTILINE)
    assert re.search(r"^note +GPU +none", out, re.MULTILINE)


@pytest.mark.gpu
def test_doctor_names_the_card(trimat):
    status, out, _ = trimat("doctor")
    assert status == 0 and torch.cuda.get_device_name() in out, out


def test_doctor_says_how_to_mend_what_is_missing(trimat, cache_root, monkeypatch):
    cache_root.write_text("a file, not a folder")
    monkeypatch.setattr(toolchain, "cutlass_headers", toolchain.cutlass_headers.__wrapped__)
    monkeypatch.setitem(sys.modules, "cutlass_library", None)
    status, out, _ = trimat("doctor")
    assert status == 1
    assert re.search(r"^FAULT +CUTLASS .*pip install 'nvidia-cutlass", out, re.MULTILINE)
    assert re.search(r"^note +cache .*Set TRIMAT_CACHE_DIR", out, re.MULTILINE)


def test_emit_says_that_panels_have_no_source(trimat):
    status, out, err = trimat("emit trmm --shape 1,8192,8192 --arch sm_100")
    assert status != 0 and not out and "panels is plain PyTorch" in err
