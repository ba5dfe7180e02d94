"""Every row that `trimat bench` knows by name."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .._torch.sample import Variant
from . import cliffs, jobs, switch
from .case import OPERANDS, PRECISIONS, Case
from .families import RECIPES

_GPT2, _LLAMA, _LONG = (8, 1024, 12, 64), (1, 4096, 32, 128), (2, 8192, 32, 128)
_MAIN_PRECISIONS = ("bfloat16", "float32", "float64")
_PLAIN, _NO_FILL, _A_BY_COLUMNS = Variant(), Variant(("no_fill",)), Variant(column_major=("a",))
_DECODING = Variant(("one_query", "grouped"))
_WINDOW, _DOCUMENTS = Variant(("grouped", "window")), Variant(("grouped", "documents"))
_POTRF = ("eager", "cusolver")

ROWS = {
    case.name: replace(case, group=case.name[0])
    for case in (
        Case("S1", "trimat_forward", "float32", _GPT2, _NO_FILL),
        Case("S2", "trimat_forward", "float32", _GPT2),
        Case("S3", "trimat_forward", "tf32", _GPT2, _NO_FILL),
        Case("S4", "trimat_forward", "bfloat16", _GPT2, _NO_FILL),
        Case("S5", "trimat_forward", "bfloat16", _GPT2),
        Case("S6", "trimat_forward", "bfloat16", _LLAMA, _NO_FILL),
        Case("T1", "trmm", "bfloat16", (1, 8192, 8192)),
        Case("T2", "trmm", "bfloat16", (1, 4096, 4096)),
        Case("T3", "trmm", "bfloat16", (1, 1024, 1024)),
        Case("T4", "trmm", "bfloat16", (1, 8192, 64)),
        Case("T5", "trmm", "bfloat16", (96, 1024, 64)),
        Case("T6", "trmm", "bfloat16", (64, 512, 512)),
        Case("T7", "trmm", "bfloat16", (4096, 64, 64)),
        Case("T8", "trmm", "tf32", (1, 4096, 4096)),
        Case("T9", "trmm", "float32", (1, 4096, 4096)),
        Case("T10", "trmm", "float64", (1, 8192, 8192)),
        Case("T11", "trmm", "float64", (1, 4096, 4096)),
        Case("T12", "trmm", "float64", (64, 512, 512)),
        Case("G1", "syrk", "bfloat16", (1, 8192, 8192)),
        Case("G2", "syrk", "bfloat16", (1, 4096, 4096)),
        Case("G3", "syrk", "float32", (1, 4096, 4096)),
        Case("G4", "gemmt", "bfloat16", (1, 4096, 4096)),
        Case("G5", "gemm", "bfloat16", (1, 4096, 4096, 4096)),
        Case("G6", "gemm", "float32", (1, 4096, 4096, 4096)),
        Case("G7", "gemm", "float64", (1, 4096, 4096, 4096)),
        Case("A1", "causal_probs", "bfloat16", _GPT2),
        Case("A2", "causal_probs", "float32", _GPT2),
        Case("A3", "causal_probs", "bfloat16", _LLAMA),
        Case("A4", "causal_attention", "float32", _GPT2),
        Case("A5", "causal_attention", "bfloat16", _LLAMA),
        Case("B1", "causal_attention_backward", "bfloat16", _LLAMA),
        Case("B2", "causal_attention_backward", "bfloat16", _GPT2),
        Case("B3", "causal_attention_backward", "bfloat16", _LONG, Variant(("grouped",))),
        Case("B4", "causal_attention_backward", "float32", _GPT2),
        Case("D1", "causal_attention", "bfloat16", (1, 32768, 32, 128), _DECODING),
        Case("D2", "causal_attention", "bfloat16", (32, 4096, 32, 128), _DECODING),
        Case("D3", "causal_attention", "bfloat16", (1, 2048, 32, 128), _DECODING),
        Case("W1", "causal_attention_backward", "bfloat16", _LONG, _WINDOW, peers=("flex",)),
        Case("W2", "causal_attention_backward", "bfloat16", _LONG, _DOCUMENTS, peers=("flex",)),
        Case("P1", "trtrmm", "bfloat16", (1, 8192)),
        Case("P2", "trtrmm", "float32", (1, 4096), Variant(("b_upper",))),
        Case("P3", "syrk", "bfloat16", (1, 2048, 2048)),
        Case("P4", "syrk", "bfloat16", (1, 768, 3072)),
        Case("P5", "trmm", "tf32", (1, 1024, 1024)),
        Case("P6", "trmm", "float32", (1, 4096, 4096), kernel="simt", peers=("matmul",)),
        Case("L1", "syrk", "bfloat16", (1, 256, 1_500_000), _A_BY_COLUMNS),
        Case("L2", "syrk", "float32", (1, 32, 1_000_000), _A_BY_COLUMNS),
        Case("L3", "gemm", "bfloat16", (1, 1, 64, 1_000_000)),
        Case("L4", "gemm", "bfloat16", (128, 16, 64, 131_072), _A_BY_COLUMNS),
        Case("V1", "trsm", "float32", (1, 4096, 4096)),
        Case("V2", "trsm", "float64", (1, 4096, 4096)),
        Case("V3", "trsm", "float64", (1, 1024, 8192)),
        Case("V4", "trsm", "float32", (1, 4096, 64)),
        Case("V5", "trsm", "float32", (1, 8192, 1)),
        Case("V6", "trsm", "float32", (64, 512, 512)),
        Case("V7", "trsm", "float32", (4096, 64, 64)),
        Case("V8", "trtri", "float32", (1, 4096)),
        Case("V9", "trtri", "float32", (4096, 64)),
        Case("C1", "cholesky_ex", "float32", (1, 1024), peers=_POTRF),
        Case("C2", "cholesky_ex", "float32", (1, 4096), peers=_POTRF),
        Case("C3", "cholesky_ex", "float32", (1, 16384), peers=_POTRF),
        Case("C4", "cholesky_ex", "float64", (1, 4096), peers=_POTRF),
        Case("C5", "cholesky_ex", "float64", (1, 16384), peers=_POTRF),
        Case("C6", "cholesky_ex", "float32", (4, 2048), peers=_POTRF),
        Case("C7", "cholesky_ex", "float32", (64, 512), peers=_POTRF),
        Case("C8", "cholesky_ex", "float32", (4096, 64), peers=_POTRF),
        Case("C9", "cholesky_ex", "float64", (256, 128), peers=_POTRF),
        Case("C10", "cholesky_backward", "float32", (1, 4096)),
        Case("C11", "cholesky_solve", "float32", (1, 4096, 16)),
        Case("C12", "cholesky_inverse", "float32", (1, 4096)),
        Case("C13", "cholesky_ex", "float32", (4096, 65), peers=_POTRF),
        Case("U1", "lu_factor_ex", "float32", (1, 1024)),
        Case("U2", "lu_factor_ex", "float32", (1, 4096)),
        Case("U3", "lu_factor_ex", "float64", (1, 4096)),
        Case("U4", "solve", "float32", (1, 16384, 16)),
        Case("U5", "lu_factor_ex", "float32", (64, 512)),
        Case("U6", "lu_factor_ex", "float32", (4096, 64)),
        Case("U7", "inv", "float32", (1, 4096)),
        Case("U8", "inv", "float32", (1024, 64)),
        Case("U9", "solve", "float32", (65536, 8, 1)),
        Case("Q1", "qr", "float32", (1, 4096, 4096)),
        Case("Q2", "qr", "float64", (1, 4096, 4096)),
        Case("Q3", "qr", "float32", (1, 1024, 1024)),
        Case("Q4", "qr", "float32", (1, 100_000, 256)),
        Case("Q5", "geqrf", "float32", (64, 512, 512)),
        Case("Q6", "geqrf", "float32", (4096, 64, 64)),
        Case("Q7", "qr", "float32", (1024, 32, 16)),
        Case("Q8", "lstsq", "float32", (1, 65536, 1024, 1)),
        Case("Z1", "cholesky_ex", "complex64", (1, 4096)),
        Case("Z2", "cholesky_ex", "complex128", (1, 4096)),
        Case("Z3", "trsm", "complex64", (1, 4096, 4096)),
        Case("Z4", "cholesky_system", "complex64", (45864, 16, 1)),
        Case("Z5", "herk", "complex64", (1, 4096, 4096)),
        Case("Z6", "lu_factor_ex", "complex64", (1, 4096)),
    )
}


def _numbered(group: str, cases: Iterator[Case]) -> list[Case]:
    return [replace(case, name=f"{group}{index}", group=group) for index, case in enumerate(cases, 1)]


def _steps() -> Iterator[Case]:
    for kernel in ("tri_naive", "tri_registers", "tri_vectorized", "tri_shared"):
        yield replace(ROWS["S1"], name=f"S1/{kernel}", group="steps", kernel=kernel)


def _variants() -> Iterator[Case]:
    of_trmm = ("upper", "right", "column_major", "unit")
    for name, variants in {
        "T2": ("float16", *of_trmm),
        "T5": ("float16", *of_trmm),
        "T8": of_trmm,
        "T9": of_trmm,
        "T11": of_trmm,
        "S4": ("float16",),
        "G4": ("float16", "upper", "column_major"),
    }.items():
        for word in variants:
            case = replace(ROWS[name], name=f"{name}/{word}", group="variants", baseline=ROWS[name])
            if word in PRECISIONS:
                yield replace(case, precision=word)
            else:
                variant = Variant(column_major=OPERANDS) if word == "column_major" else Variant((word,))
                yield replace(case, variant=variant)


def _solve_variants() -> Iterator[Case]:
    for row in (row for row in ROWS.values() if row.group in ("V", "C", "U", "Q")):
        case = replace(row, group="solve_variants", baseline=row)
        for flag in ("upper", "right", "unit"):
            if flag in RECIPES[row.op].flags:
                yield replace(case, name=f"{row.name}/{flag}", variant=Variant((flag,)))
        yield replace(case, name=f"{row.name}/column_major", variant=Variant(column_major=OPERANDS))
        batch, order, *columns = row.shape
        for name, change in (("less", -1), ("more", 1)):
            yield replace(case, name=f"{row.name}/one_{name}", shape=(batch, order + change, *columns))


def _between() -> Iterator[Case]:
    squares = [(1, size, size) for size in (100, 500, 1000, 2001, 4095)]
    few_columns = [(1, 500, 1), (1, 4096, 1), (1, 4095, 3), (1, 4096, 8), (1, 500, 64), (64, 512, 1)]
    many_small = [(8192, 16, 16), (4096, 32, 32), (4096, 50, 50), (2048, 64, 64), (4096, 32, 1)]
    heads = [(2, 1024, 8, size) for size in (32, 80, 96, 128, 256)]
    for precision in _MAIN_PRECISIONS:
        calls: list[tuple[str, Sequence[tuple[int, ...]], Variant]] = [
            ("trmm", squares + few_columns + many_small, _PLAIN),
            ("trmm", [(256, 1024, 1), (32, 512, 64)], Variant(("shared",))),
            ("syrk", [(1, 500, 500), (1, 1000, 4095)], _PLAIN),
            ("gemmt", [(1, 1000, 1000), (2048, 64, 64)], _PLAIN),
            ("causal_scores", [*heads, (2, 1000, 12, 64), (2, 1023, 12, 64)], _PLAIN),
            ("causal_scores", [(1, 16384, 32, 128), (8, 4095, 12, 64)], Variant(("one_query",))),
        ]
        for op, shapes, variant in calls:
            yield from (Case("", op, precision, shape, variant, peers=("eager",)) for shape in shapes)


def _sizes() -> Iterator[Case]:
    for precision in ("bfloat16", "float16", "tf32", "float32", "float64"):
        for size in (256, 512, 1024, 2048, 4096, 8192):
            yield Case("", "trmm", precision, (1, size, size))
            yield Case("", "syrk", precision, (1, size, size))
            yield Case("", "trimat_forward", precision, (1, size, 8, 64), variant=_NO_FILL)


def _orders() -> Iterator[Case]:
    orders = (1, 4, 16, 17, 33, 64, 65, 200, 512, 1001, 2048, 4097, 8192)
    of_squares = ("trtri", "cholesky_ex", "cholesky_backward", "cholesky_inverse")
    for precision, n in itertools.product(("float32", "float64"), orders):
        for batch in sorted({1, min(max(2**23 // n**2, 1), 2**16)}):
            calls: list[tuple[str, tuple[int, ...]]] = [(op, (batch, n)) for op in of_squares]
            calls += [("cholesky_solve", (batch, n, 8))]
            calls += [("trsm", (batch, n, columns)) for columns in sorted({1, 8, n})]
            yield from (Case("", op, precision, shape) for op, shape in calls)
    for op, shape in (("cholesky_ex", (1, 32768)), ("trsm", (1, 32768, 1)), ("trsm", (1, 32768, 512))):
        yield Case("", op, "float32", shape)


def _lu_orders() -> Iterator[Case]:
    orders = (1, 4, 16, 32, 33, 64, 65, 200, 512, 1001, 2048, 4097, 8192)
    for precision, n in itertools.product(("float32", "float64"), orders):
        for batch in sorted({1, min(max(2**23 // n**2, 1), 2**16)}):
            yield from (Case("", op, precision, (batch, n)) for op in ("lu_factor_ex", "inv"))
            yield Case("", "solve", precision, (batch, n, 8))
            yield Case("", "lu_solve", precision, (batch, n, 8), _A_BY_COLUMNS)  # as factors are
    yield from (Case("", "solve", precision, (1, 16384, 8)) for precision in ("float32", "float64"))


def _sweep() -> Iterator[Case]:
    squares = [(1, size, size) for size in (256, 500, 1024, 2048, 3000, 4096)]
    thin = [(1, 4096, 1), (1, 4096, 8), (1, 4096, 64), (1, 2048, 512), (1, 256, 8192)]
    batches = [(4096, 16, 16), (2048, 64, 64), (256, 128, 128), (32, 512, 512), (48, 1024, 64)]
    common: dict[str, Sequence[tuple[int, ...]]] = {
        "trmm": squares + thin + batches,
        "syrk": [(1, 512, 512), (1, 1024, 1024), (1, 2048, 2048), (1, 256, 8192), (16, 768, 3072)],
        "gemmt": [(1, 1024, 1024), (1, 2000, 2000), (1, 4096, 256), (1024, 64, 64)],
        "gemm": [(1, 512, 512, 512), (1, 2048, 2048, 2048), (1, 4096, 64, 4096)],
        "causal_scores": [(8, 128, 12, 64), (1, 1024, 12, 64), (4, 1024, 12, 64), (1, 2048, 8, 128)],
    }
    for precision in (*_MAIN_PRECISIONS, "tf32"):
        for op, shapes in common.items():
            yield from (Case("", op, precision, shape) for shape in shapes)


_SM80_GEMM = replace(ROWS["G5"], name="gemm cutlass_sm80", kernel="cutlass_sm80")
CASES = (
    *ROWS.values(),
    *_steps(),
    *_variants(),
    *_solve_variants(),
    *_numbered("between", _between()),
    replace(ROWS["T2"], name="T2/sm80", group="sm80", kernel="sm80", baseline=_SM80_GEMM),
    replace(ROWS["T2"], name="T2/backward", group="backward", op="trmm_backward"),
    Case("long", "causal_attention", "bfloat16", (1, 65536, 2, 128), group="long"),
    *_numbered("sizes", _sizes()),
    *_numbered("orders", _orders()),
    *_numbered("lu_orders", _lu_orders()),
    *_numbered("sweep", _sweep()),
)
DEFAULT_GROUPS = ("S", "T", "G", "A")
SPECIAL_GROUPS = ("host", "residuals", "memory")  # measured by modules of their own
_MEMBERSHIPS = (*(case.group for case in CASES), *map(jobs.group_of, switch.all_jobs()))
GROUPS = (*dict.fromkeys(_MEMBERSHIPS), *cliffs.GROUPS, *SPECIAL_GROUPS)


def select(
    names: Sequence[str], seed: int = cliffs.SEED, count: int = cliffs.COUNT
) -> tuple[list[Case], list[str]]:
    """The cases, and the jobs and special groups, that `names` stand for, each once, in the order given."""
    cases: dict[Case, None] = {}
    special: dict[str, None] = {}
    for name in names:
        wanted = name.lower()
        found = [case for case in CASES if wanted in (case.name.lower(), case.group.lower())]
        if wanted in cliffs.GROUPS:
            found = cliffs.cases(seed, count, wanted)
        elif wanted in SPECIAL_GROUPS:
            special[wanted] = None
        elif rows := [x for x in switch.all_jobs() if wanted in (x.lower(), jobs.group_of(x).lower())]:
            special.update(dict.fromkeys(rows))
        elif not found:
            raise ValueError(
                f"no row or group is called {name!r}; expected a row like T2, or {', '.join(GROUPS)}"
            )
        cases.update(dict.fromkeys(found))
    return list(cases), list(special)
