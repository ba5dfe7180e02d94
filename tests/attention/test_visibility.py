"""Attention's ranges, masks and tile orders: the very header that the GPU runs, compiled for the CPU."""

import ctypes
import itertools
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimat_cutlass._attention.kernels.arguments import AttentionArguments
from trimat_cutlass._jit.source import KERNEL_ROOT

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
Visit = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 5)


class Range(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_int), ("end", ctypes.c_int))

    def indices(self):
        return list(range(self.begin, self.end))


def compiled(tmp_path_factory, query_tile, key_tile, options):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path_factory.mktemp("visibility") / "visibility.so"
    source = Path(__file__).with_name("visibility_on_host.cpp")
    flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", f"-I{KERNEL_ROOT}"]
    flags += [f"-DQUERY_TILE={query_tile}", f"-DKEY_TILE={key_tile}", f"-DOPTIONS={options}"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    loaded = ctypes.CDLL(str(library))
    for name in ("keys_of_query", "keys_of_any", "keys_of_all", "queries_of_key", "key_tiles", "query_tiles"):
        getattr(loaded, name).restype = Range
    loaded.query_tile, loaded.key_tile = query_tile, key_tile
    return loaded


@pytest.fixture(scope="module", params=[(128, 128), (128, 32), (64, 64)], ids=str)
def header(request, tmp_path_factory):
    return compiled(tmp_path_factory, *request.param, 0)


@pytest.fixture(scope="module")
def local_header(tmp_path_factory):
    return compiled(tmp_path_factory, 64, 32, 1)


def near_tile_edges(low, high):
    edges = [x + step for x in range(-512, 513, 32) for step in (-1, 0, 1) if low <= x + step <= high]
    return st.integers(low, high) | st.sampled_from(edges)


@st.composite
def problems(draw):
    queries, keys = draw(near_tile_edges(1, 400)), draw(near_tile_edges(1, 400))
    diagonal = draw(st.just(keys - queries) | near_tile_edges(-queries, keys - 1))
    return AttentionArguments(batch=(1, 1, 1), queries=queries, keys=keys, diagonal=diagonal)


@st.composite
def batches(draw):
    batch = tuple(draw(st.integers(1, limit)) for limit in (2, 3, 9))
    return AttentionArguments(batch=batch, queries=draw(st.integers(1, 2000)))


def causal(p):
    return np.tril(np.ones((p.queries, p.keys), dtype=bool), p.diagonal)


def where(flags):
    return np.flatnonzero(flags).tolist()


def written(function, p, shape, *arguments):
    out = np.full(shape, -1, dtype=np.int8)
    function(ctypes.byref(p), *arguments, ctypes.c_void_p(out.ctypes.data))
    return out


def visits(function, p, *arguments):
    found = []
    function(ctypes.byref(p), *arguments, Visit(lambda *place: found.append(place)))
    return found


def all_tiles(header, p, across=1):
    return list(itertools.product(*map(range, (*p.batch, math.ceil(p.queries / header.query_tile), across))))


@seeded
@given(problems(), st.sampled_from([1, 16, 64]))
def test_ranges_of_keys_match_the_triangle(header, p, rows):
    mask = causal(p)
    for top in range(0, p.queries, rows):
        assert header.keys_of_query(ctypes.byref(p), top).indices() == where(mask[top])
        assert header.keys_of_any(ctypes.byref(p), top, rows).indices() == where(
            mask[top : top + rows].any(0)
        )
        assert header.keys_of_all(ctypes.byref(p), top, rows).indices() == where(
            mask[top : top + rows].all(0)
        )


@seeded
@given(problems())
def test_a_tile_is_visited_exactly_when_it_holds_something_seen(header, p):
    by_rows = np.logical_or.reduceat(causal(p), range(0, p.queries, header.query_tile), axis=0)
    needed = np.logical_or.reduceat(by_rows, range(0, p.keys, header.key_tile), axis=1)
    for query_tile, row in enumerate(needed):
        assert header.key_tiles(ctypes.byref(p), query_tile).indices() == (where(row) or [0])
    for key_tile, column in enumerate(needed.T):
        assert header.query_tiles(ctypes.byref(p), key_tile).indices() == (where(column) or [len(needed) - 1])


@seeded
@given(problems())
def test_the_mask_in_words_is_the_triangle(header, p):
    assert np.array_equal(written(header.seen_in_words, p, (p.queries, p.keys)), causal(p))


@seeded
@given(problems(), st.booleans())
def test_the_mask_of_elements_is_the_triangle_and_the_key_mask(header, p, masked):
    p.batch = (1, 1, 2)
    expected = np.stack([causal(p)] * 2)
    if masked:
        key_mask = (np.random.default_rng(0).random((2, 3 * p.keys)) < 0.7)[:, ::3]
        p.key_mask = key_mask.ctypes.data
        p.key_mask_strides.batch[2], p.key_mask_strides.col = key_mask.strides
        expected &= key_mask[:, None]
    assert np.array_equal(written(header.seen, p, expected.shape), expected)
    for top in range(0, p.queries, header.query_tile):
        by_tile = expected[:, top : top + header.query_tile].any(1)
        assert np.array_equal(written(header.seen_by_tile, p, by_tile.shape, top), by_tile)


@seeded
@given(problems(), near_tile_edges(1, 400) | st.just(2**62), st.sampled_from([None, 3, 100]))
def test_windows_and_documents(local_header, p, window, document):
    header, p.window, at = local_header, window, ctypes.byref(p)
    if document:
        p.keys, p.diagonal = p.queries, min(p.diagonal, p.queries - 1)
    mask = causal(p) & (np.arange(p.keys) - np.arange(p.queries)[:, None] > p.diagonal - window)
    if document:
        runs = np.cumsum(np.random.default_rng(0).random(p.keys) * document < 1)
        ranges = np.stack([runs.searchsorted(runs), runs.searchsorted(runs, "right")], 1).astype(np.int32)
        p.documents, mask = ranges.ctypes.data, mask & (runs == runs[:, None])
    for function in (header.seen, header.seen_in_words):
        assert np.array_equal(written(function, p, mask.shape), mask)
    assert [header.queries_of_key(at, key).indices() for key in range(p.keys)] == [*map(where, mask.T)]
    assert header.may_hide(at) or mask.any(0)[: p.queries + p.diagonal].all()
    for index, top in enumerate(range(0, p.queries, header.query_tile)):
        rows, needed = mask[top : top + header.query_tile], written(header.seen_by_tile, p, p.keys, top)
        assert (rows.any(0) <= needed).all() and (needed <= mask.any(0)).all()
        assert header.keys_of_all(at, top, header.query_tile).indices() == where(rows.all(0))
        check_tiles(header.key_tiles(at, index), rows, header.key_tile)
    for index, left in enumerate(range(0, p.keys, header.key_tile)):
        check_tiles(header.query_tiles(at, index), mask.T[left : left + header.key_tile], header.query_tile)


def check_tiles(tiles, rows, size):
    """There is at least one, and they hold all that is seen. Where every row sees something, no more."""
    needed = sorted({index // size for index in where(rows.any(0))})
    assert set(needed) <= set(tiles.indices()) and 0 <= tiles.begin < tiles.end <= math.ceil(
        rows.shape[1] / size
    )
    assert tiles.indices() == needed or not rows.any(1).all() or len(rows) < 32


@seeded
@given(batches(), st.sampled_from([1, 7, 132]))
def test_every_key_tile_is_taken_once_for_its_group(header, p, workers):
    p.keys = p.queries
    tiles = list(itertools.product(*map(range, (*p.batch[:2], 1, math.ceil(p.keys / header.key_tile), 1))))
    assert sorted(x for i in range(workers) for x in visits(header.for_each_key_tile, p, i, workers)) == tiles
    assert sorted(x for i in range(len(tiles)) for x in visits(header.key_tile_of_block, p, i)) == tiles


def test_a_range_does_not_overflow_at_the_largest_size(header):
    size = 2**31 - 1
    p = AttentionArguments(queries=size, keys=size, diagonal=size - 1)
    assert header.keys_of_query(ctypes.byref(p), size - 1).end == size


@seeded
@given(batches(), st.sampled_from([1, 2, 7, 132]))
def test_persistent_blocks_take_every_query_tile_once(header, p, workers):
    taken = [x for worker in range(workers) for x in visits(header.for_each_query_tile, p, worker, workers)]
    assert sorted(taken) == all_tiles(header, p)


@seeded
@given(batches())
def test_a_block_for_each_tile_takes_every_query_tile_once(header, p):
    tiles = all_tiles(header, p)
    assert sorted(x for block in range(len(tiles)) for x in visits(header.tile_of_block, p, block)) == tiles


@seeded
@given(batches(), st.integers(1, 3), st.sampled_from([1, 7, 132]))
def test_every_job_of_every_query_tile_is_taken_once(header, p, across, workers):
    taken = [x for worker in range(workers) for x in visits(header.for_each_job, p, across, worker, workers)]
    assert sorted(taken) == all_tiles(header, p, across)


@seeded
@given(batches())
def test_opposite_tiles_count_from_the_other_end(header, p):
    tiles = range(math.ceil(p.queries / header.query_tile))
    assert [header.opposite(ctypes.byref(p), tile) for tile in tiles] == list(reversed(tiles))


@pytest.mark.parametrize(("matrices", "length"), [(32, 4096), (132, 1024), (8, 16384), (2, 16384)])
def test_persistent_blocks_get_nearly_equal_shares(header, matrices, length):
    p, workers = AttentionArguments(batch=(1, 1, matrices), queries=length, keys=length), 132
    shares = [
        sum(
            len(header.key_tiles(ctypes.byref(p), tile).indices())
            for *_, tile, _ in visits(header.for_each_query_tile, p, worker, workers)
        )
        for worker in range(workers)
    ]
    assert max(shares) <= 1.05 * sum(shares) / workers
