"""Pins what the users' pages show, and nothing else. An entry goes only with an upgrade step."""

import dataclasses
import inspect
import itertools
import re
from inspect import Parameter
from math import inf
from pathlib import Path

import pytest
import torch

import trimat_cutlass as tc
from trimat_cutlass._bench import groups
from trimat_cutlass._cli import _parser


# fmt: off
class Released:
    def trmm(a, b, *, upper=False, left=True, unitriangular=False, diagonal=0, alpha=1.0,
             out=None, out_dtype=None, kernel=None): ...
    def trtrmm(a, b, *, a_upper=False, b_upper=False, alpha=1.0, out=None, out_dtype=None, kernel=None): ...
    def gemm(a, b, c=None, *, alpha=1.0, beta=1.0, out=None, out_dtype=None, kernel=None): ...
    def gemmt(a, b, c=None, *, upper=False, diagonal=0, alpha=1.0, beta=1.0, fill=0.0, mirror=False,
              out=None, out_dtype=None, kernel=None): ...
    def syrk(a, c=None, *, alpha=1.0, beta=1.0, out=None, out_dtype=None, kernel=None): ...
    def herk(a, c=None, *, alpha=1.0, beta=1.0, out=None, out_dtype=None, kernel=None): ...
    def trimat_forward(qkv, *, scale=None, fill=-inf, out=None, out_dtype=None, kernel=None): ...
    def causal_scores(q, k, *, scale=None, diagonal=None, fill=-inf,
                      out=None, out_dtype=None, kernel=None): ...
    def causal_softmax(scores, *, diagonal=None, key_mask=None, out=None, out_dtype=None, kernel=None): ...
    def causal_probs(q, k, *, scale=None, diagonal=None, key_mask=None,
                     window=None, softcap=None, sinks=None, segment_ids=None,
                     out=None, out_dtype=None, kernel=None): ...
    def causal_attention(q, k, v, *, scale=None, diagonal=None, key_mask=None,
                         window=None, softcap=None, sinks=None, segment_ids=None,
                         dropout_p=0.0, return_lse=False, out=None, out_dtype=None, kernel=None): ...
    def trsm(a, b, *, upper=False, left=True, unitriangular=False, alpha=1.0,
             out=None, out_dtype=None, kernel=None): ...
    def trtri(a, *, upper=False, unitriangular=False, out=None, out_dtype=None, kernel=None): ...
    def cholesky(a, *, upper=False, out=None, out_dtype=None, kernel=None): ...
    def cholesky_ex(a, *, upper=False, out=None, out_dtype=None, kernel=None): ...
    def cholesky_solve(b, factor, upper=False, *, out=None, out_dtype=None, kernel=None): ...
    def cholesky_inverse(factor, upper=False, *, out=None, out_dtype=None, kernel=None): ...
    def lu_factor(a, *, out=None, kernel=None): ...
    def lu_factor_ex(a, *, out=None, kernel=None): ...
    def qr(a, mode="reduced", *, out=None, kernel=None): ...
    def geqrf(a, *, out=None, kernel=None): ...
    def householder_product(a, tau, *, out=None, kernel=None): ...
    def lstsq(a, b, *, out=None, kernel=None): ...
    def lu_solve(LU, pivots, b, *, left=True, adjoint=False, out=None, kernel=None): ...
    def solve(a, b, *, left=True, out=None, kernel=None): ...
    def solve_ex(a, b, *, left=True, out=None, kernel=None): ...
    def inv(a, *, out=None, kernel=None): ...
    def inv_ex(a, *, out=None, kernel=None): ...
    def slogdet(a, *, out=None, kernel=None): ...
    def accelerate(*, solves=True, matmul=True, attention=True): ...
    def is_available(): ...
    def explain(op, /, *args, arch=None, **kwargs): ...
    def verify(op, /, *args, **kwargs): ...
# fmt: on


ATTRIBUTES = {
    "Explanation": {"kernel", "reason", "candidates", "source"},
    "Verification": {"kernel", "max_error", "mismatches", "worst", "passed", "__bool__"},
}
# Each of these is two ops, NAME and NAME_out.
OP_ARGUMENTS = {
    "trmm": "Tensor a, Tensor b, bool upper, bool left, bool unitriangular, SymInt diagonal, Scalar alpha",
    "trtrmm": "Tensor a, Tensor b, bool a_upper, bool b_upper, Scalar alpha",
    "gemm": "Tensor a, Tensor b, Tensor? c, Scalar alpha, Scalar beta",
    "gemmt": "Tensor a, Tensor b, bool upper, SymInt diagonal, Scalar alpha, Scalar? fill",
    "syrk": "Tensor a, Tensor? c, Scalar alpha, Scalar beta",
    "herk": "Tensor a, Tensor? c, Scalar alpha, Scalar beta",
    "trimat_forward": "Tensor qkv, Scalar? scale, Scalar? fill",
    "causal_scores": "Tensor q, Tensor k, SymInt? diagonal, Scalar? scale, Scalar? fill",
    "causal_softmax": "Tensor scores, Tensor? key_mask, SymInt? diagonal",
    "causal_probs": "Tensor q, Tensor k, Tensor? key_mask, SymInt? diagonal, Scalar? scale",
    "causal_attention": "Tensor q, Tensor k, Tensor v, Tensor? key_mask, SymInt? diagonal, Scalar? scale",
    "trsm": "Tensor a, Tensor b, bool upper, bool left, bool unitriangular, Scalar alpha",
    "trtri": "Tensor a, bool upper, bool unitriangular",
    "cholesky_solve": "Tensor b, Tensor factor, bool upper",
    "cholesky_inverse": "Tensor factor, bool upper",
}
LAST = "ScalarType? out_dtype, str? kernel"
OPTIONS = "SymInt? window=None, Scalar? softcap=None, Tensor? sinks=None, Tensor? segment_ids=None"
APPENDED = {
    "gemmt": ", Tensor? c=None, Scalar beta=1., bool mirror=False",
    "causal_probs": f", {OPTIONS}",
    "causal_attention": f", {OPTIONS}, Scalar dropout_p=0., Tensor? seeds=None",
}
ARGUMENTS = {name: f"{own}, {LAST}{APPENDED.get(name, '')}" for name, own in OP_ARGUMENTS.items()}
OF_LU_SOLVE = "Tensor LU, Tensor pivots, Tensor b, bool left, bool adjoint, str? kernel"
SCHEMAS = {
    **{name: f"({arguments}) -> Tensor" for name, arguments in ARGUMENTS.items()},
    **{f"{name}_out": f"(Tensor(a!) out, {arguments}) -> ()" for name, arguments in ARGUMENTS.items()},
    "cholesky_ex": f"(Tensor a, bool upper, {LAST}) -> (Tensor, Tensor)",
    "qr": "(Tensor a, bool complete, str? kernel) -> (Tensor, Tensor)",
    "geqrf": "(Tensor a, str? kernel) -> (Tensor, Tensor)",
    "householder_product": "(Tensor a, Tensor tau, str? kernel) -> Tensor",
    "lstsq": "(Tensor a, Tensor b, str? kernel) -> (Tensor, Tensor)",
    "lu_factor_ex": "(Tensor a, str? kernel) -> (Tensor, Tensor, Tensor)",
    "lu_solve": f"({OF_LU_SOLVE}) -> Tensor",
    "lu_solve_out": f"(Tensor(a!) out, {OF_LU_SOLVE}) -> ()",
    "solve_ex": "(Tensor a, Tensor b, bool left, str? kernel) -> (Tensor, Tensor, Tensor, Tensor)",
    "inv_ex": "(Tensor a, str? kernel) -> (Tensor, Tensor)",
    "slogdet": "(Tensor a, str? kernel) -> (Tensor, Tensor, Tensor, Tensor)",
}
# By their heading in docs/kernels.md. Tile names are diagnostics.
KERNELS = {
    "Every operation": "reference torch",
    "Products and causal scores": "sm90 sm80 sm80_strided sm90_scores sm80_small vector simt panels dots "
    "sm90_short_k few_rows sm90_symmetric sm90_fp16x3 direct as_real cutlass_sm80 cutlass_sm90 "
    "sm80_skinny folded "
    "sm80_words sm80_dots outer tri_naive tri_registers tri_vectorized tri_shared tiled",
    "Solves and Cholesky": "blocked sm80 strips vector batched resident small cutlass_sm80",
    "LU": "blocked sm80 small cutlass_sm80",
    "QR and least squares": "small blocked cutlass_sm80",
    "Softmax and attention": "softmax sm90 sm80 decode products tiled",
}
BENCH_GROUPS = (
    "S T G A B D W P L V C U Q M J X orders lu_orders residuals steps variants solve_variants "
    "between sm80 backward long sizes sweep cliffs solve_cliffs lu_cliffs qr_cliffs host llama gpt2"
)
DTYPES = "float16|bfloat16|float32|float64|complex64|complex128"
# a|b stands for a line with a, and one with b.
COMMAND_LINES = [
    "demo|doctor|clear-cache",
    "trmm 3 4 -0.5",
    "sharded 64 --dtype float32|float64 --repeats 2 --predict 2 4 --tflops 100 --gbps 50 100",
    "run --no-solves|--no-matmul|--no-attention|-m program --its-option",
    "bench S T2 --no-fill --kernel sm80 --budget 5 --sweep --without compile --save x --plot x.png",
    "bench cliffs|solve_cliffs --seed 1 --count 2 --solves-plot x.png",
    "bench --load x y --json|--markdown",
    "bench --shape 1,8,8 --shape 2,8,8 --dtype bfloat16|float16|tf32|float32|float64",
    "bench --op trmm|trmm_backward|trtrmm|syrk|gemmt|gemm",
    "bench --op trimat_forward|causal_scores|causal_probs|causal_attention",
    "bench --op causal_softmax|causal_attention_backward",
    "bench --peer cublas|cusolver|eager|layouts|matmul|sdpa|torch.compile",
    "bench --op trsm|trtri|cholesky_ex|cholesky_backward|cholesky_solve|cholesky_inverse",
    "bench --op trsm_backward|trtri_backward|cholesky_solve_backward|cholesky_inverse_backward",
    "bench --op lu_factor_ex|lu_solve|solve|inv|slogdet|solve_backward|inv_backward --adjoint",
    "bench --accelerate --op qr|geqrf|householder_product|lstsq --complete|--r-only",
    "emit causal_attention_backward|cholesky_ex",
    f"emit {'|'.join(OP_ARGUMENTS)} --shape 1,8,8 --kernel tiled --arch sm_90 --ptx",
    f"emit --dtype {DTYPES} --out-dtype float32",
    "emit --tf32|--upper|--right|--unit|--add|--no-fill|--key-mask|--column-major",
    "bench|emit --shared|--b-upper|--add-narrow|--mirror|--one-query|--grouped|--window|--documents",
    "bench|emit --column-major|--unaligned a b out",
    "tune --seconds 5 --seed 1 --jobs 2 --output x --keep z --save-timings|--from-timings y",
    "tune --precision 16-bit tf32 float32 float64 complex64 complex128",
    f"precompile --arch sm_80 sm_90 --dtype float32 {DTYPES} --jobs 2 --list",
    "precompile --kernel sm80 reference",
]
DEFAULTS = {
    "trmm": "128 128 1",
    "bench": "--seed 0 --count 500",
    "tune": "--seconds 120",
    "emit": "trmm --dtype bfloat16",
    "precompile": f"--dtype {DTYPES.replace('|', ' ')}",
}


def signature_breaks(released, current):
    """The parameters that would make a call of `released` fail, or mean something else, in `current`."""
    old, new = (inspect.signature(function).parameters for function in (released, current))

    def is_kept(name):
        was, now = old[name], new.get(name)
        if now is None or (was.default is not was.empty and now.default != was.default):
            return False
        if was.kind is Parameter.KEYWORD_ONLY:
            return now.kind in (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        return now.kind is was.kind and (
            was.kind is Parameter.VAR_KEYWORD or list(old).index(name) == list(new).index(name)
        )

    def is_required(parameter):
        variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        return parameter.default is parameter.empty and not variadic

    changed = [name for name in old if not is_kept(name)]
    return changed + [name for name in new if name not in old and is_required(new[name])]


def extends(released, current):
    """Whether the schema `current` is `released`, with at most more arguments that have defaults."""
    arguments, results = released.split(") -> ")
    added = r"(, \*|, [^,=]+=(\[.*?\]|[^,]+))*"
    return re.fullmatch(rf"{re.escape(arguments)}{added}\) -> {re.escape(results)}", current) is not None


@pytest.mark.parametrize("name", [name for name in vars(Released) if not name.startswith("_")])
def test_a_signature(name):
    assert name in tc.__all__
    assert signature_breaks(getattr(Released, name), getattr(tc, name)) == []


def test_every_export_is_recorded():
    assert set(tc.__all__) - set(vars(Released)) == {"optim", *ATTRIBUTES}


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_class(name):
    cls = getattr(tc, name)
    assert ATTRIBUTES[name] <= {*dir(cls), *(field.name for field in dataclasses.fields(cls))}


def test_the_jax_module():
    pytest.importorskip("jax")
    import trimat_cutlass.jax as tj

    # tests/jax checks that their keywords are those pinned here, less `out`.
    functions = "cholesky cholesky_inverse cholesky_solve herk syrk trmm trsm trtri"
    assert set(functions.split()) <= set(tj.__all__) and signature_breaks(lambda: None, tj.accelerate) == []


def test_the_transformers_module():
    pytest.importorskip("transformers")
    from trimat_cutlass.integrations.transformers import register

    assert signature_breaks(lambda: None, register) == []


@pytest.mark.filterwarnings("ignore:.*does nothing here")
def test_the_handle_of_accelerate():
    with tc.accelerate(solves=False, matmul=False) as handle:
        handle.remove()
    report = handle.report()
    assert (report.taken, report.passed, report.uncovered, report.compile_seconds) == ({}, {}, {}, 0)


def test_the_optim_module():
    def orthogonalize(x, *, steps=5, coefficients=(3.4445, -4.775, 2.0315), eps=1e-7): ...

    assert signature_breaks(orthogonalize, tc.optim.orthogonalize) == []
    assert issubclass(tc.optim.Muon, torch.optim.Optimizer)  # Its own tests pin its arguments to PyTorch's.


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema(name):
    current = str(getattr(torch.ops.trimat_cutlass, name).default._schema)
    assert extends(f"trimat_cutlass::{name}{SCHEMAS[name]}", current), current


@pytest.mark.parametrize("heading", KERNELS)
def test_the_kernel_names_are_those_of_the_docs(heading):
    page = (Path(__file__).parent.parent / "docs" / "kernels.md").read_text(encoding="utf-8")
    section = page.partition(f"\n## {heading}\n")[2].partition("\n#")[0]
    first_column = "".join(re.findall(r"^\|[^|]*", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_column)) == set(KERNELS[heading].split())


@pytest.mark.parametrize(
    ("op", "heading"),
    [
        (tc.trmm, "Products and causal scores"),
        (tc.trsm, "Solves and Cholesky"),
        (tc.solve, "LU"),
        (tc.lstsq, "QR and least squares"),
        (tc.causal_probs, "Softmax and attention"),
    ],
)
def test_the_kernel_names_are_taken(op, heading):
    x = torch.empty(8, 8, device="meta")  # for which only the name is checked
    for name in f"{KERNELS['Every operation']} {KERNELS[heading]}".split():
        op(x, x, kernel=name)
    with pytest.raises(ValueError, match="unheard_of"):
        op(x, x, kernel="unheard_of")


def test_the_benchmarks_groups():
    assert set(BENCH_GROUPS.lower().split()) <= {name.lower() for name in groups.GROUPS}


@pytest.mark.parametrize("line", COMMAND_LINES, ids=lambda line: line[:40])
def test_a_command_line(line):
    for words in itertools.product(*(word.split("|") for word in line.split())):
        assert callable(_parser().parse_args(words).run)


@pytest.mark.parametrize("command", DEFAULTS)
def test_a_commands_defaults(command):
    assert _parser().parse_args([command]) == _parser().parse_args([command, *DEFAULTS[command].split()])


def test_the_version_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        _parser().parse_args(["--version"])
    assert capsys.readouterr().out == f"{tc.__version__}\n"


@pytest.mark.parametrize(
    ("current", "breaks"),
    [
        (lambda a, b=1, c=2, *, new=0, flag=False: ..., []),
        (lambda x, b=1, *, flag=False: ..., ["a", "x"]),
        (lambda a, c=2, b=1, *, flag=False: ..., ["b"]),
        (lambda a, *, b=1, flag=False: ..., ["b"]),
        (lambda a, b=1, *, flag=True: ..., ["flag"]),
        (lambda a, b=1, *, flag=False, new: ..., ["new"]),
    ],
)
def test_the_signature_check_allows_only_additions(current, breaks):
    assert signature_breaks(lambda a, b=1, *, flag=False: ..., current) == breaks


@pytest.mark.parametrize(
    ("current", "allowed"),
    [
        ("f(Tensor(a!) a, int n, bool b=False, *, int[] c=[1, 2]) -> Tensor", True),
        ("f(Tensor(a!) a, int n, bool b) -> Tensor", False),
        ("f(Tensor(a!) a, bool b=False, int n) -> Tensor", False),
        ("f(Tensor a, int n) -> Tensor", False),
        ("f(Tensor(a!) a, int n) -> (Tensor, Tensor)", False),
    ],
)
def test_the_schema_check_allows_only_additions(current, allowed):
    assert extends("f(Tensor(a!) a, int n) -> Tensor", current) == allowed
