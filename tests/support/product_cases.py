"""Seeded lists of matrix products that gather around the edges of the kernels' tiles."""

import functools
import itertools
import random
from typing import NamedTuple

import torch

from trimat_cutlass._products.problem import Structure

DENSE, OPERAND, RESULT, SYMMETRIC, MIRRORED = Structure
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128)

ALIGNED = (8, 56, 64, 72, 128, 136, 256, 264, 520)
RAGGED = (1, 2, 63, 65, 129, 257)
# The batch dimensions of a and b. The last pair is more than one launch can take.
BATCHES = (
    *[((), ())] * 5,
    ((3,), (3,)),
    ((), (3,)),
    ((3,), ()),
    ((2, 1), (1, 3)),
    ((2, 1, 2), (1, 3, 1)),
    ((2, 1, 2, 1), (1, 3, 1, 2)),
)


class Case(NamedTuple):
    """d of m x n, summed over k. With left=False, the triangle a is the k x n factor."""

    dtype: torch.dtype
    structure: Structure
    m: int
    n: int
    k: int
    layouts: str = "rrr"  # row- or column-major, for a, b and d
    placements: tuple[str, ...] = ("tight",) * 3  # see product_harness.allocate
    batches: tuple[tuple[int, ...], ...] = ((), ())
    left: bool = True
    upper: bool = False
    unit: bool = False
    diagonal: int = 0
    fills: bool = False
    c: str | None = None
    wide: bool = False  # a float32 result from 16-bit operands
    tf32: bool = False
    b_upper: bool | None = None  # for a second triangle
    conj: str = ""  # which of a, b and c are lazily conjugated
    hermitian: bool = False
    imaginary: tuple[bool, bool] = (False, False)  # whether alpha and beta are complex
    integers: bool = True
    extreme: str | None = None  # see product_harness._make_extreme

    def __str__(self):
        changed = (
            f"{name}={getattr(self, name)}"
            for name, default in self._field_defaults.items()
            if name == "layouts" or getattr(self, name) != default
        )
        return f"{self.structure.name} {self.m}x{self.n}x{self.k} {' '.join(changed)}"


def extreme_cases(cases):
    """A share of the cases again, with NaN and Inf, or at the ends of float32's range."""
    found = []
    for index, case in enumerate([case for case in cases if case.integers][::3]):
        can_scale = case.dtype.to_real() == torch.float32 and not (case.tf32 or case.unit)
        found.append(case._replace(extreme=("non-finite", "huge", "tiny")[index % 3 * can_scale]))
    return found


def _sizes(rng, family):
    """m, n, k and the batches."""
    batches = rng.choice(BATCHES)
    match family:
        case "aligned":
            return *rng.choices(ALIGNED, k=3), batches
        case "ragged":
            return *rng.choices(RAGGED * 2 + ALIGNED, k=3), batches
        case "narrow":
            m, k = rng.choices((*ALIGNED, *RAGGED, 1032), k=2)
            return m, rng.choice((1, 1, 1, 2, 3, 4, 5, 8, 16)), k, batches
        case "empty":
            return *rng.choices((8, 65, 136), k=2), 0, batches
        case "many":
            size, count = rng.choice(((8, 66000), (16, 700), (24, 300), (64, 300), (136, 70)))
            return size, size, size, ((count,), (count,))
        case "compact":
            return *rng.choices((1, 3, 8, 17, 24, 33, 50, 63), k=3), batches
        case "long":  # few tiles, which kernels split along k
            shapes = (
                (8, 8, 16384),
                (64, 136, 4104),
                (264, 64, 8200),
                (2056, 64, 2056),
                (129, 1, 9001),
                (520, 1, 2056),
            )
            return *rng.choice(shapes), ((), ())
        case "large":  # more tiles than SMs
            return *rng.choice(((2056, 2312, 520), (3080, 3080, 136), (2312, 2056, 2312))), ((), ())
        case "wave":  # a last wave of a few long tiles
            return 2176, 2048, 4096, ((), ())
    raise ValueError(family)


def draw(rng, dtype, structure, family, layouts, **fixed):
    """A case of that family, random in all that is not fixed."""
    m, n, k, batches = _sizes(rng, family)
    left = fixed.pop("left", structure is not OPERAND or rng.random() < 0.7)
    square = family in ("aligned", "ragged") and rng.random() < 0.5
    if fixed.get("b_upper") is not None:
        n = k = m
    elif structure is MIRRORED:
        n = m
    elif structure is SYMMETRIC:
        n, batches = m, (batches[0],) * 2
    elif structure is RESULT and (square or (family == "long" and n == 1)):
        n = m
    elif structure is OPERAND and square:
        k = m
    if not left or (family == "narrow" and structure is not OPERAND and rng.random() < 0.5):
        m, n = n, m

    kinds = ("tight", "padded")
    if family in ("ragged", "narrow"):
        kinds = (*kinds, "odd") * 3 + ("strided",)
    fields = {"placements": tuple(rng.choices(kinds, k=3)), "integers": rng.random() < 0.8}
    if structure in (OPERAND, RESULT):
        rows, cols = (m, n) if structure is RESULT else (m, k) if left else (k, n)
        unit = fixed.get("unit", structure is OPERAND and rng.random() < 0.3)
        diagonals = (0, 0, 0, 0, cols - rows, 1, -1, 37, -70, 130)
        if family in ("aligned", "ragged"):
            diagonals += (cols + 5, -rows - 5)
        fields |= {
            "upper": rng.random() < 0.5,
            "unit": unit,
            "diagonal": 0 if unit else rng.choice(diagonals),
        }
        fields["fills"] = structure is RESULT and rng.random() < 0.5
    if structure is MIRRORED:
        fields["upper"] = rng.random() < 0.5
    if structure is not OPERAND:
        addends = ("d", "row-major", "column-major", "odd", "row", "column")
        fields["c"] = rng.choice((None,) * (9 if structure is RESULT else 2) + addends)
    if dtype.is_complex:
        fields["conj"] = "".join(x for x in "abc" if rng.random() < 0.3)
        fields["hermitian"] = structure in (RESULT, SYMMETRIC) and rng.random() < 0.5
        fields["imaginary"] = tuple(
            rng.random() < 0.4 and not fixed.get("hermitian", fields["hermitian"]) for _ in "ab"
        )
    return Case(dtype, structure, m, n, k, layouts, batches=batches, left=left, **(fields | fixed))


@functools.cache
def general_cases(dtype):
    """For every kernel. The rarer types keep to few layouts, since each is a program to compile."""
    rng = random.Random(0)
    counts = {"aligned": 5, "ragged": 3, "narrow": 4}
    cases = []

    def add(structure, family, layouts, count=1, **fixed):
        cases.extend(draw(rng, dtype, structure, family, layouts, **fixed) for _ in range(count))

    def add_variant(layouts, **fixed):
        for structure, (family, count) in itertools.product(Structure, counts.items()):
            add(structure, family, layouts, count, left=True, **fixed)
        for structure, family in itertools.product(Structure, ("long", "large")):
            add(structure, family, layouts, left=True, **fixed)

    def add_two_triangles(layouts):
        for upper, b_upper in itertools.product((False, True), repeat=2):
            for family in ("aligned", "aligned", "ragged", "ragged", rng.choice(("many", "large"))):
                add(OPERAND, family, layouts, upper=upper, b_upper=b_upper, left=True, unit=False, diagonal=0)

    if dtype == torch.float16:
        add_variant("rcr")
        add(RESULT, "aligned", "rcr", 6, c=None)
    else:
        for structure, pair in itertools.product(Structure, ("rr", "rc", "cr", "cc")):
            for family, count in counts.items():
                for _ in range(count):
                    add(structure, family, pair + rng.choice("rrc"))
            add(structure, "long", pair + rng.choice("rrc"))
        for structure, family in itertools.product(Structure, ("empty", "many", "many", "large", "large")):
            add(structure, family, rng.choice(("rrr", "rcr", "crr", "ccc")))
        for structure in Structure:
            add(structure, "wave", "rrr")
        for unit, upper, size in itertools.product((False, True), (False, True), (72, 1032)):
            cases.append(Case(dtype, OPERAND, size, 1, size, upper=upper, unit=unit))  # an aligned vector
        for family in ("aligned", "ragged"):
            add(RESULT, family, "rcr", 10, upper=False, c=None)  # causal scores
        for layouts in ("rrr", "ccc"):
            add_two_triangles(layouts)
    if dtype in (torch.float16, torch.bfloat16):
        add_variant("rcr", wide=True)
        for few, wide, k in itertools.product((1, 3, 8), (8, 72, 1032), (5, 33, 600)):
            rest = {"c": rng.choice((None, "d", "row")), "batches": rng.choice((((), ()), ((3,), (3,))))}
            cases.append(Case(dtype, DENSE, few, wide, k, rng.choice("rc") + "rr", **rest))
            cases.append(Case(dtype, DENSE, wide, few, k, "c" + rng.choice("rc") + "r", wide=few == 3))
    if dtype == torch.float32:
        add_variant("rcr", tf32=True)
        for layouts in ("crr", "rrr", "ccc"):  # the first is copied, and all go through registers
            add_variant(layouts, tf32=True)
    return cases


@functools.cache
def tight_cases(dtype):
    """Small matrices with no gaps, most of which start within a vector."""
    rng = random.Random(0)
    forms = [{}] * 30 + [{"wide": dtype.itemsize == 2, "tf32": True}] * 10
    return [
        draw(
            rng,
            dtype,
            structure,
            "compact",
            "".join(rng.choices("rc", k=3)),
            placements=("tight",) * 3,
            **form,
        )
        for structure, form in itertools.product(Structure, forms)
    ]


def _trmm(layouts, **fixed):
    return {"structure": OPERAND, "layouts": layouts, "left": True, "upper": False, "unit": False} | fixed


def _gemm(layouts, **fixed):
    return {"structure": DENSE, "layouts": layouts} | fixed


def _result(structure, layouts, **fixed):
    return {"structure": structure, "layouts": layouts} | fixed


_MIXED = {"conj": ("a", "b", "ac", "bc")}  # one plan serves them all
_WHOLE = {"families": ("aligned",) * 14 + ("empty", "many", "long", "long", "large")}
_LARGE = {"families": ("large",) * 3 + ("wave",)}
_ANY = ("aligned",) * 4 + ("ragged",) * 16 + ("narrow",) * 5 + ("empty", "many", "long", "long")

# CUTLASS compiles the triangle and all three layouts in, at seconds a plan, so its tests name their plans.
PLANS = {
    ("cutlass_sm80", torch.float16): [_gemm("rcr", **_WHOLE), _gemm("crr", wide=True, **_WHOLE)],
    ("cutlass_sm80", torch.bfloat16): [
        _gemm("rrr", **_WHOLE),
        _gemm("rrc", **_WHOLE),
        _gemm("rcr", wide=True, **_WHOLE),
    ],
    ("cutlass_sm80", torch.float32): [
        _trmm("rrr"),
        _trmm("rcr", upper=True, unit=True, **_WHOLE),
        _trmm("crr", left=False, **_WHOLE),
        _trmm("rrr", tf32=True, **_WHOLE),
        _trmm("ccc", upper=True, unit=True, tf32=True),
        _gemm("rrr", **_WHOLE),
        _gemm("ccr"),
        _gemm("rcr", tf32=True),
    ],
    ("cutlass_sm80", torch.float64): [
        _trmm("ccc"),
        _trmm("rrr", upper=True),
        _trmm("crr", unit=True),
        _trmm("rrr", left=False, upper=True, unit=True),
        _gemm("rrr"),
        _trmm("rcc", upper=True, unit=True),
    ],
    ("cutlass_sm80", torch.complex64): [
        _trmm("rrr"),
        _trmm("ccr", upper=True, unit=True),
        _trmm("rrr", left=False, unit=True, **_MIXED),
        _trmm("rrc", upper=True, tf32=True),
        _result(SYMMETRIC, "rcr", hermitian=True),
        _gemm("rrr"),
        _result(RESULT, "ccr", **_MIXED),
        _gemm("rcr", tf32=True, **_MIXED),
        _trmm("rcr", b_upper=True, diagonal=0, conj=("", "a", "b")),
    ],
    ("cutlass_sm80", torch.complex128): [
        _trmm("rrr", unit=True),
        _trmm("ccc", upper=True, **_MIXED),
        _result(SYMMETRIC, "crr", hermitian=True),
        _gemm("rcr"),
    ],
    ("cutlass_sm90", torch.float64): [
        _trmm("rrr"),
        _trmm("crr", left=False, unit=True),
        _trmm("rrr", **_LARGE),
        _trmm("ccc", upper=True, unit=True, **_LARGE),
        _result(SYMMETRIC, "rcr"),
        _gemm("rrr", **_LARGE),
        _result(RESULT, "crr"),
        _gemm("ccr"),
    ],
    ("cutlass_sm90", torch.complex128): [
        _trmm("rrr", **_MIXED),
        _trmm("ccr", upper=True, unit=True),
        _result(SYMMETRIC, "rcr", hermitian=True),
        _trmm("rrr", left=False),
        _gemm("rrr", **_MIXED),
        _result(SYMMETRIC, "crr", hermitian=False),
        _result(MIRRORED, "ccr", upper=False),
        _trmm("ccc", upper=True, b_upper=False, diagonal=0, conj=("", "a", "b")),
    ],
}


def plan_cases(kernel, dtype):
    """A list of cases for each plan."""
    rng = random.Random(0)
    for plan in PLANS[kernel, dtype]:
        fixed = dict(plan)
        conjugations = fixed.pop("conj", ("", "", "ab", "c") if dtype.is_complex else ("",))
        families = fixed.pop("families", _ANY)
        yield [draw(rng, dtype, family=x, conj=rng.choice(conjugations), **fixed) for x in families]


@functools.cache
def symmetric_cases(dtype):
    """Aligned ones, in the two layouts in which a and b.mT are alike."""
    rng, cases = random.Random("symmetric"), []
    sides = (8, 56, 72, 136, 192, 200, 264, 456, 1032)
    for n, structure, layouts in itertools.product(sides, (SYMMETRIC, MIRRORED), ("rcr", "crr")):
        batches = rng.choice(BATCHES[3:7] if structure is MIRRORED else BATCHES[3:6])
        placements = tuple(rng.choices(("tight", "padded"), k=3))
        k = rng.choice((8, 72, 520, 1096))
        cases.append(
            Case(dtype, structure, n, n, k, layouts, placements, batches, integers=rng.random() < 0.8)
        )
    return cases


@functools.cache
def narrow_batch_cases(dtype):
    """One matrix for a batch of narrow ones, of which some lie side by side already."""
    rng, cases = random.Random("narrow batch"), []
    for layouts, n, structure in itertools.product(("rrr", "rcr", "rrc"), (3, 24), (OPERAND, DENSE)):
        batches = (), rng.choice(((5,), (2, 3), (2, 1, 2)))
        placements = "tight", *rng.choices(("tight", "tight", "odd"), k=2)
        cases.append(Case(dtype, structure, 72, n, 72, layouts, placements, batches))
    return [
        *cases,
        Case(dtype, OPERAND, 3, 40, 40, "rrc", batches=((), (7,)), left=False, upper=True, unit=True),
        Case(dtype, DENSE, 5, 72, 33, "crr", batches=((4,), ()), wide=dtype.itemsize == 2),
    ]
