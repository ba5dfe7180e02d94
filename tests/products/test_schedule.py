"""The engines' tile order and masks: the very header that the GPU runs, compiled for the CPU."""

import ctypes
import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from trimat_cutlass._jit.source import KERNEL_ROOT
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._products.dispatch import KERNELS, PRODUCTS
from trimat_cutlass._products.kernels.arguments import engine_arguments
from trimat_cutlass._products.kernels.schedule import squares_in_order
from trimat_cutlass._products.problem import Structure, describe_product

BLOCK = 64
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path_factory.mktemp("schedule") / "schedule.so"
    source = Path(__file__).with_name("schedule_on_host.cpp")
    options = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", f"-I{KERNEL_ROOT}"]
    subprocess.run(["g++", *options, source, "-o", library], check=True)
    loaded = ctypes.CDLL(str(library))
    loaded.is_unmasked.restype = ctypes.c_bool
    return loaded


def product(structure, batch, m, n, k, **flags):
    a, b, d = (
        torch.empty(batch, *shape, dtype=torch.bfloat16, device="meta") for shape in [(m, k), (k, n), (m, n)]
    )
    return describe_product(structure, a, a.mT if structure is Structure.SYMMETRIC else b, None, d, **flags)


@st.composite
def products(draw, structures=tuple(Structure), two_triangles=False):
    structure = draw(st.sampled_from(structures))
    m, n, k = (draw(st.integers(1, limit)) for limit in (2000, 2000, 5000))
    flags = {}
    if structure in (Structure.OPERAND, Structure.RESULT):
        unit = structure is Structure.OPERAND and draw(st.booleans())
        flags = {
            "upper": draw(st.booleans()),
            "unit": unit,
            "diagonal": 0 if unit else draw(st.integers(-m, n)),
        }
    if two_triangles and structure is Structure.OPERAND and draw(st.booleans()):
        n, k, flags = m, m, {"upper": flags["upper"], "b_upper": draw(st.booleans())}
    return product(
        structure, draw(st.integers(1, 3)), m, m if structure >= Structure.SYMMETRIC else n, k, **flags
    )


def listed_jobs(header, launch, tile, triangular_b):
    jobs = np.zeros((launch.arguments.schedule.jobs, 9), dtype=np.int32)
    getattr(header, f"jobs_{tile}")(
        ctypes.byref(launch.arguments), triangular_b, ctypes.c_void_p(jobs.ctypes.data)
    )
    return jobs


def jobs_of(header, p, tile, card):
    launch = PRODUCTS.choose(p, card, f"sm90_{tile}").plan.main
    return listed_jobs(header, launch, tile, p.triangular_b), launch


def in_blocks(mask, side=BLOCK):
    by_rows = np.logical_or.reduceat(mask, range(0, mask.shape[0], side), axis=0)
    return np.logical_or.reduceat(by_rows, range(0, mask.shape[1], side), axis=1)


def band_of(p, cols):
    return np.triu(np.tril(np.ones((p.m, cols), dtype=bool), p.band[1]), p.band[0])


@seeded
@given(products(two_triangles=True), st.sampled_from(["64x64", "128x256"]), st.sampled_from([4, 114, 132]))
def test_every_needed_block_is_computed_once(header, p, tile, sm_count):
    card = Card.typical(90)._replace(sm_count=sm_count)
    if KERNELS[f"sm90_{tile}"].refusal(p, card):
        tile = "64x64"
    rows, (jobs, _) = int(tile.split("x")[0]), jobs_of(header, p, tile, card)
    needed = np.ones([math.ceil(size / BLOCK) for size in (p.m, p.n, p.k)], dtype=bool)
    if p.structure is Structure.OPERAND:
        needed &= in_blocks(band_of(p, p.k))[:, None, :]
    elif p.structure is not Structure.DENSE:
        needed &= in_blocks(band_of(p, p.n))[:, :, None]
    if p.triangular_b:
        needed &= in_blocks((np.tril if p.b_upper else np.triu)(np.ones((p.n, p.k), dtype=bool)))
    counts = np.zeros((*p.batch, *needed.shape), dtype=np.int8)
    for *batch, row, col, cols, _, begin, end in jobs:
        counts[tuple(batch)][
            row // BLOCK : (row + rows) // BLOCK, col // BLOCK : (col + cols) // BLOCK, begin:end
        ] += 1
    assert (counts[..., needed] == 1).all()
    assert counts.max() <= 1
    partials = jobs[jobs[:, 6] >= 0, 6]
    assert partials.tolist() == list(range(len(partials)))


@seeded
@given(products([Structure.OPERAND]), st.sampled_from(["64x64", "256x128"]))
def test_a_triangle_that_becomes_b_has_every_needed_block_computed_once(header, p, tile):
    def aligned(x):
        return x._replace(dtype=torch.float32, row_stride=8192, batch_strides=(0, 0, 2**26))

    assume(p.structure is Structure.OPERAND and min(p.m, p.n, p.k) > 1)
    p = replace(p, a=aligned(p.a), b=aligned(p.b), d=aligned(p.d), tf32=True)
    launch = PRODUCTS.choose(p, Card.typical(90), f"sm90_{tile}").plan.main
    assert launch.arguments.product.structure == Structure.DENSE
    jobs, rows = listed_jobs(header, launch, tile, triangular_b=True), int(tile.split("x")[0])
    needed = in_blocks(band_of(p, p.k))
    counts = np.zeros((p.batch_count, math.ceil(p.n / BLOCK), *needed.shape), dtype=np.int8)
    for _, _, matrix, row, col, cols, _, begin, end in jobs:
        counts[
            matrix, row // BLOCK : (row + rows) // BLOCK, col // BLOCK : (col + cols) // BLOCK, begin:end
        ] += 1
    assert (counts[..., needed] == 1).all()
    assert counts.max() <= 1


@seeded
@given(st.integers(1, 3), st.integers(1, 40), st.sampled_from([64, 8192]))
def test_a_packed_triangle_has_each_quarter_of_its_tiles_once(header, batch, side, k):
    p = product(Structure.SYMMETRIC, batch, 128 * side - 8, 128 * side - 8, k)
    arguments = PRODUCTS.choose(p, Card.typical(90), "sm90_symmetric_128x128").plan.main.arguments.engine
    jobs = np.zeros((arguments.schedule.jobs, 4), dtype=np.int32)
    header.packed_128(ctypes.byref(arguments), ctypes.c_void_p(jobs.ctypes.data))
    counts = np.zeros((batch, 2 * side, 2 * side), dtype=int)
    for matrix, row, col, guest in jobs // (1, BLOCK, BLOCK, 1):
        if guest:
            counts[matrix, row : row + 2, row : row + 2] += np.tri(2, dtype=int)
            counts[matrix, col + (guest > 1), col + (guest > 2)] += guest < 4
        else:
            counts[matrix, row : row + 2, col : col + 2] += 1
    assert (counts == np.tri(2 * side)).all()


@seeded
@given(products([Structure.RESULT]), st.booleans())
def test_scores_visit_every_written_square_once(header, p, fills):
    assume(p.structure is Structure.RESULT)
    p = replace(p, fills=fills)
    arguments = engine_arguments(p, squares_in_order(p, 128))
    squares = np.zeros((arguments.schedule.jobs, 3), dtype=np.int32)
    header.squares_128(ctypes.byref(arguments), ctypes.c_void_p(squares.ctypes.data))
    written = in_blocks(band_of(p, p.n) | fills, 128)
    counts = np.zeros((p.batch_count, *written.shape), dtype=int)
    np.add.at(counts, tuple((squares // (1, 128, 128)).T), 1)
    assert (counts[:, written] == 1).all()
    assert counts.max() <= 1


@seeded
@given(products([Structure.OPERAND]), st.data())
def test_a_block_is_masked_exactly_when_it_holds_something_else(header, p, data):
    row = data.draw(st.integers(0, (p.m - 1) // BLOCK)) * BLOCK
    arguments = PRODUCTS.choose(p, Card.typical(90), "sm90_64x64").plan.main.arguments
    read_as_is = (band_of(p, p.k) & ~(np.eye(p.m, p.k, dtype=bool) & p.unit))[row : row + BLOCK]
    blocks = range(math.ceil(p.k / BLOCK))
    unmasked = [header.is_unmasked(ctypes.byref(arguments), row, block) for block in blocks]
    assert unmasked == [read_as_is[:, block * BLOCK : (block + 1) * BLOCK].all() for block in blocks]


@pytest.mark.parametrize(("batch", "size"), [(1, 4096), (1, 6000), (1, 8192), (66, 512)])
@pytest.mark.parametrize("upper", [False, True])
def test_workers_get_nearly_equal_shares_of_a_triangle(header, batch, size, upper):
    p = product(Structure.OPERAND, batch, size, size, size, upper=upper)
    jobs, launch = jobs_of(header, p, "128x256", Card.typical(90))
    lengths, workers = jobs[:, 8] - jobs[:, 7], launch.blocks
    waves = range(math.ceil(len(jobs) / workers))
    taken = [
        [i for wave in waves if (i := header.job_index(wave, w, workers)) < len(jobs)] for w in range(workers)
    ]
    assert sorted(i for indices in taken for i in indices) == list(range(len(jobs)))
    assert max(lengths[indices].sum() for indices in taken) <= 1.05 * lengths.sum() / workers
