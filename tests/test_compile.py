"""Every kernel compiles, with no GPU, within each card's limits; the tuned ones do not spill.

A kernel's file has up to hundreds of programs, and by default one of them is compiled for Hopper.
`--exhaustive` takes one for each function, precision and tile, and other cards: the one with the most shared
memory, and among equals a seeded random one. TRIMAT_COMPILE_ALL=1 then takes them all.
The solves have few programs, which tests/solves/test_dispatch.py sweeps.
"""

import collections
import functools
import itertools
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.built import built
from trimat_cutlass._attention import dispatch as attention
from trimat_cutlass._bench.families import KERNEL_NAMES, RECIPES, SOLVES
from trimat_cutlass._cli import catalogue, options
from trimat_cutlass._jit.source import KERNEL_ROOT
from trimat_cutlass._jit.spec import Card, Program
from trimat_cutlass._jit.toolchain import compile_program, fingerprint
from trimat_cutlass._products import dispatch as products
from trimat_cutlass._torch.sample import Variant

EVERYTHING = os.environ.get("TRIMAT_COMPILE_ALL") == "1"
PRECISIONS = list(catalogue.precisions(options.DTYPES.values()))
# `folded` has no program of its own.
KERNELS = [x for x in KERNEL_NAMES if x != "folded" and (x in products.KERNELS or x in attention.KERNELS)]
HOPPER = Card.typical(90)
# The tests of these folders compile their own.
_ELSEWHERE = ("optim", "jax", "distributed")
FILES = sorted(
    str(x.relative_to(KERNEL_ROOT)) for x in KERNEL_ROOT.rglob("*.cu") if x.parent.name not in _ELSEWHERE
)
BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
# For the files that no operation needs at its typical sizes.
RARE_CALLS = [
    ("gemm", (1, 4, 4096, 4096), BF16, Variant()),
    ("gemm", (1, 4, 4, 99999), BF16, Variant()),
    ("gemm", (1, 999, 999, 999), BF16, Variant(unaligned=("a",))),
    ("herk", (1, 2048, 2048), torch.complex64, Variant()),
    ("gemm", (1, 9999, 99, 2), F32, Variant()),
    ("trmm", (1, 4096, 1), BF16, Variant()),
    ("trmm", (99999, 17, 17), BF16, Variant()),
    ("causal_softmax", (1, 4096, 2), BF16, Variant()),
    ("causal_attention", (1, 4096, 2, 64), BF16, Variant(("one_query",))),
    ("causal_attention_backward", (100, 64, 8, 64), F32, Variant()),
    ("causal_attention_backward", (1, 512, 4, 64), F64, Variant(("documents",))),
    ("causal_attention_backward", (1, 512, 4, 64), BF16, Variant(("grouped",))),
    ("trsm", (9999, 16, 4), F32, Variant()),
    ("trtri", (9999, 65), F32, Variant()),
    ("cholesky_ex", (9999, 65), F32, Variant()),
    ("cholesky_backward", (9999, 8), F32, Variant()),
    ("geqrf", (9999, 100, 1), F32, Variant()),
    ("solve", (9999, 32, 4), F64, Variant()),
    ("lu_factor_ex", (1, 40000), F32, Variant()),
    ("lstsq", (99, 32, 16, 1), F32, Variant()),
]
ONE_IN, FEWEST_CALLS = 32, 12
REGISTERS_PER_BLOCK, RESERVED_STACK_BYTES = 65536, 1024
SLOW_CODE = re.compile(r"\b[1-9]\d* bytes spill|instructions are serialized|setmaxnreg.*ignored")


def is_tuned(kernel):
    return kernel.startswith(("sm80", "sm90", "simt", "tri_shared", "decode"))


@functools.cache
def calls(precision):
    """A share of each operation's, so that one with few calls is not left out."""
    found = []
    for op, group in itertools.groupby(catalogue.calls(precision), lambda call: call.op):
        if op not in SOLVES:
            group = list(group)
            share = len(group) if EVERYTHING else min(len(group), max(len(group) // ONE_IN, FEWEST_CALLS))
            found += random.Random(op).sample(group, share)
    return found


def own_card(kernel):
    return Card.typical(90 if needs_hopper(kernel) else 80)


@functools.cache
def telling_calls(kernel, precision):
    """One for each program and size of shared memory, so that the others are not planned for every card."""
    found = {}
    # A tile serves nearly every call, and planning them all takes longer than compiling.
    for call in calls(precision)[:: 4 if is_one_tile(kernel) else 1]:
        for launch in catalogue.launches([call], own_card(kernel), kernel).values():
            found.setdefault((launch.program, launch.shared_bytes), call)
    return list(dict.fromkeys(found.values()))


def groups(kernel, card):
    """The kernel's launches, grouped by function and precision, each group in a seeded random order."""
    found = collections.defaultdict(list)
    for precision in PRECISIONS:
        among = calls(precision) if EVERYTHING else telling_calls(kernel, precision)
        for program, launch in catalogue.launches(among, card, kernel).items():
            found[program.entry, precision].append(launch)
    for launches in found.values():
        random.Random(kernel).shuffle(launches)
    return found


@functools.cache
def ptxas_report(program, arch):
    return built(
        fingerprint(program, arch), lambda path: path.write_text(compile_program(program, arch).log)
    ).read_text()


def faults(launch, card, tuned):
    log = ptxas_report(launch.program, card.arch)
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    shared = launch.shared_bytes + sum(map(int, re.findall(r"(\d+) bytes smem", log)))
    found = [line for line in log.splitlines() if tuned and SLOW_CODE.search(line)]
    if shared > card.shared_bytes:
        found.append(f"{shared} bytes of shared memory, of {card.shared_bytes}")
    if (stack := int(re.search(r"(\d+) bytes stack frame", log)[1])) > RESERVED_STACK_BYTES:
        found.append(f"{stack} bytes of stack, for which the driver would allocate memory")
    if registers * launch.threads > REGISTERS_PER_BLOCK:
        found.append(f"{registers} registers for each of {launch.threads} threads")
    return [f"{launch.program.entry} ({launch.program.label}) on {card.arch}: {fault}" for fault in found]


def check(launches, card, tuned):
    distinct = {launch.program: launch for launch in launches}.values()
    assert distinct, "the catalogue holds no call that this kernel serves"
    with ThreadPoolExecutor(2) as pool:
        found = [x for each in pool.map(lambda launch: faults(launch, card, tuned), distinct) for x in each]
    assert not found, "\n".join(found)


def check_own_programs(launches, card):
    """All of them for an A100 and for Hopper. For other cards, the hungriest of each function."""
    if card.capability not in (80, 90) and not EVERYTHING:
        by_size = sorted(launches, key=lambda launch: launch.shared_bytes)
        launches = {launch.program.entry: launch for launch in by_size}.values()
    check(launches, card, tuned=card.capability == 90)


def needs_hopper(kernel):
    return "sm90" in kernel


def is_one_tile(kernel):
    """As sm80_64x64 is, whose programs the kernel sm80 also has."""
    return re.fullmatch(r"(sm\d+|simt|sm80_words)_\d+x\d+", kernel) is not None


def hungriest(launches):
    return max(launches, key=lambda launch: launch.shared_bytes)


def file_of(program):
    return re.findall(r'#include "(.*\.cu)"', program.text)[-1]


def calls_of_every_kind():
    """Typical calls come first, so that a file is compiled as they need it."""
    for dtype, recipe in itertools.product((BF16, F32, F64), RECIPES.values()):
        if dtype in recipe.dtypes:
            precision = catalogue.Precision(dtype, dtype)
            yield catalogue.Call(recipe.name, recipe.typical_sizes, Variant(), precision)
    for op, sizes, dtype, variant in RARE_CALLS:
        yield catalogue.Call(op, sizes, variant, catalogue.Precision(dtype, dtype))


@functools.cache
def first_launches():
    found, among = {}, list(calls_of_every_kind())
    for kernel in (None, *KERNEL_NAMES, "panels"):
        for launch in catalogue.launches(among, HOPPER, kernel).values():
            found.setdefault(file_of(launch.program), launch)
    return found


@pytest.mark.parametrize("file", FILES)
def test_a_program_of_every_file_compiles(file):
    assert file in first_launches(), "RARE_CALLS needs a call that launches it"
    check([first_launches()[file]], HOPPER, tuned=not re.search("repair|reference", file))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_family_compiles_for_its_own_architecture(kernel):
    card = own_card(kernel)
    found = groups(kernel, card).values()
    check(
        [x for group in found for x in (group if EVERYTHING else [hungriest(group)])], card, is_tuned(kernel)
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kernel", "capability"),
    [
        (name, capability)
        for name in KERNELS
        for capability in (86, 89, 90, 100, 120)
        # A tile needs only the card with the least shared memory, and sm_89 has the limits of sm_86.
        if not needs_hopper(name)
        and (EVERYTHING or capability == 86 or not (capability == 89 or re.search(r"_\d+x\d+$", name)))
    ],
)
def test_a_portable_family_fits_other_cards(kernel, capability):
    card = Card.typical(capability)
    by_entry = collections.defaultdict(list)
    for (entry, _), group in groups(kernel, card).items():
        by_entry[entry] += group
    launches = [launch for group in by_entry.values() for launch in group]
    assert hungriest(launches).shared_bytes <= card.shared_bytes, hungriest(launches).program.label
    if EVERYTHING or not is_one_tile(kernel):
        check(launches if EVERYTHING else map(hungriest, by_entry.values()), card, tuned=False)


SPILLS = """
extern "C" __global__ void __launch_bounds__(1024) faulty(float* x, int steps) {
  float r[100];
#pragma unroll
  for (int i = 0; i < 100; ++i) r[i] = x[i + threadIdx.x];
  while (steps--) {
#pragma unroll
    for (int i = 0; i < 100; ++i) r[i] *= r[(i + 1) % 100];
  }
#pragma unroll
  for (int i = 0; i < 100; ++i) x[i + threadIdx.x] = r[i];
}
"""
IGNORES_SETMAXNREG = """
extern "C" __global__ void faulty() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
"""
SERIALISES_WGMMA = """
extern "C" __global__ void faulty(float* x, unsigned long long tile, int steps) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  while (steps--) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));
    d[0] *= x[steps];  // while the product is still under way
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  x[threadIdx.x] = d[0] + d[1] + d[2] + d[3];
}
"""


@pytest.mark.parametrize(
    ("text", "word"),
    [(SPILLS, "spill"), (IGNORES_SETMAXNREG, "setmaxnreg"), (SERIALISES_WGMMA, "serialized")],
    ids=["spill", "setmaxnreg", "wgmma"],
)
def test_the_check_knows_how_ptxas_reports_slow_code(text, word):
    log = compile_program(Program("faulty", "on purpose", text), "sm_90a").log
    assert any(word in report for report in SLOW_CODE.findall(log)), log
