"""Being a good guest: import, memory, threads, streams, graphs, huge tensors and foreign arrays."""

import gc
import itertools
import os
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import trimat_cutlass as tc
from tests.support.product_ops import NAN, assert_same, make, plain, wide
from trimat_cutlass._jit.launch import Executable
from trimat_cutlass._torch import call_cache

HALF = torch.bfloat16
# Long enough that work on a wrong stream would overtake it.
STALL_CYCLES = 400_000_000

IMPORT_THEN_FORK = """
import os, sys, torch
before = set(sys.modules)
import trimat_cutlass as tc
heavy = ("cuda", "cutlass_library", "jax", "sympy", "transformers")
heavy += ("torch._dynamo", "torch.distributed.tensor")
assert not [name for name in heavy if name in set(sys.modules) - before], "at import"
assert not torch.cuda.is_initialized()
if os.fork() == 0:
    ones = torch.ones(2, 2, device=sys.argv[1], dtype=torch.bfloat16)
    right = tc.trmm(ones, ones).tolist() == [[1, 1], [2, 2]]
    os._exit(0 if right and "torch._dynamo" not in sys.modules else 1)
assert os.wait()[1] == 0, "in the child"
"""


def test_import_is_light_and_a_fork_works(device, tmp_path):
    path = os.pathsep.join(filter(None, [str(Path(tc.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", IMPORT_THEN_FORK, device.type]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_100000_shapes_leave_memory_flat_and_need_no_new_program(host_card, monkeypatch):
    programs = set()

    def load(work, call, lowering):
        programs.update(launch.program for launch in work.launches)
        return Executable(work, host_card.driver.device())

    host_card.skip_kernels()
    monkeypatch.setattr(call_cache, "load", load)
    half, single = torch.empty(10_000, dtype=HALF), torch.empty(10_000)

    def rows(storage, *shape):
        return storage.as_strided(shape, (*[0] * (len(shape) - 2), 8, 1))

    def decode(op, batch, length, caches):
        return op(rows(half, batch + 1, 1, 8), *[rows(half, batch + 1, length, 8)] * caches)

    # The calls that are cheapest to plan make up the number, and each kind gets at least 5,000 shapes.
    kinds = [
        lambda batch, length: decode(tc.causal_scores, batch, length, 1),
        lambda batch, length: decode(tc.causal_attention, batch, length, 2),
        *[lambda batch, length: tc.trmm(rows(single, batch, length), single[:length])] * 4,
        *[lambda batch, length: tc.causal_softmax(rows(half, batch, 1, length))] * 14,
    ]
    shapes = list(itertools.product(range(1, 101), range(1, 1001)))
    random.Random(0).shuffle(shapes)
    # Each batch keeps a plan for its tiny KV caches and one for its short ones. The first shapes miss some.
    for shape in itertools.product(range(1, 101), (20, 21, 100, 101)):
        decode(tc.causal_attention, *shape, 2)
    measured = []
    for part in (shapes[:10_000], shapes[10_000:]):
        for call, shape in zip(itertools.cycle(kinds), part):
            call(*shape)
        gc.collect()
        measured.append((sys.getallocatedblocks(), len(programs)))
    (blocks_before, programs_before), (blocks, program_count) = measured
    assert len(call_cache.RUNNERS) == call_cache.MAX_RUNNERS
    assert blocks - blocks_before < 2_250  # a leak of one object a shape in any one kind would be twice this
    assert program_count == programs_before


def test_the_call_cache_is_bounded(host_card, monkeypatch):
    host_card.skip_kernels()
    monkeypatch.setattr(call_cache, "MAX_RUNNERS", 8)
    for n in range(1, 20):
        tc.trmm(torch.ones(n, n), torch.ones(n))
    assert len(call_cache.RUNNERS) == 8


def test_a_new_shape_skips_the_dispatcher(host_card):
    host_card.skip_kernels()
    q = torch.ones(2, 8, 8)
    with profile(activities=[ProfilerActivity.CPU]) as events:
        tc.causal_attention(q, q, q)
    assert len(call_cache.RUNNERS) == 1
    assert not [event.name for event in events.events() if event.name.startswith("trimat_cutlass::")]


def test_plans_keep_no_tensor_alive(target):
    tensors = make([(8, 8)] * 4, HALF, target)
    tc.gemm(*tensors[:3], out=tensors[3])
    tc.causal_scores(*tensors[:2])
    references = [weakref.ref(x) for x in tensors]
    del tensors
    assert [reference() for reference in references] == [None] * 4


def test_updating_blocks_of_one_matrix_takes_no_temporary(host_card):
    (matrix,) = make([(12, 12)])
    panel, corner = matrix[4:, :4], matrix[4:, 4:]
    expected = plain(tc.syrk)(panel, corner, alpha=-1.0)
    tc.syrk(panel, corner, alpha=-1.0, out=corner)
    assert_same(corner, expected)
    assert [p.d.row_stride for p in host_card.launched] == [12]


def test_threads_share_a_plan(target):
    inputs = [make([(40, 40), (40, 24)], HALF, target) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: [tc.trmm(*pair) for _ in range(20)], inputs))
    for (a, b), repeats in zip(inputs, results, strict=True):
        assert_same(torch.stack(repeats), (wide(a).tril() @ wide(b)).expand(20, -1, -1))


@pytest.mark.gpu
def test_work_runs_on_the_current_stream_without_synchronising():
    a, b, later = make([(64, 64)] * 3, HALF, "cuda")
    stream = torch.cuda.Stream()
    for cycles in (0, STALL_CYCLES):  # the first round loads and allocates, which may wait
        b.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)
            result = tc.trmm(a, b.copy_(later))
        still_running = not stream.query()
        stream.synchronize()
    assert still_running
    assert_same(result, wide(a).tril() @ wide(later))


IN_A_GREEN_CONTEXT = """
import sys, torch, trimat_cutlass as tc
from torch.cuda.green_contexts import GreenContext
a, b, new = (torch.randint(-3, 4, (512, 512), device="cuda").bfloat16() for _ in range(3))
expected = (a.tril().float() @ new.float()).bfloat16()
kernels = [None, "sm80", *(name for name in tc.explain(tc.trmm, a, b).candidates if "256x256" in name)]
tc.trmm(a, b)  # loaded before the context exists, and the others within it
torch.cuda.synchronize()
context = GreenContext.create(num_sms=16, device_id=0)
context.set_context()
for kernel in kernels * 3:
    b.zero_()
    torch.cuda._sleep(20_000_000)
    assert torch.equal(tc.trmm(a, b.copy_(new), kernel=kernel), expected), kernel
context.pop_context()
assert all(torch.equal(tc.trmm(a, b, kernel=kernel), expected) for kernel in kernels)
"""


@pytest.mark.gpu
def test_work_keeps_its_order_in_a_green_context():
    command = [sys.executable, "-c", IN_A_GREEN_CONTEXT]
    done = subprocess.run(command, cwd=Path(tc.__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_a_graph_follows_its_inputs():
    a, b = make([(65, 65), (65, 33)], HALF, "cuda")
    tc.trmm(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tc.trmm(a, b)
        with pytest.raises(RuntimeError, match="being captured"):
            tc.verify(tc.trmm, a, b)
    for _ in range(2):
        for x, fresh in zip((a, b), make([a.shape, b.shape], HALF, "cuda"), strict=True):
            x.copy_(fresh)
        tc.trmm(a.clone(), b.clone())
        graph.replay()
        assert_same(result, wide(a).tril() @ wide(b))


def test_a_warm_call_runs_no_other_op(host_card):
    host_card.skip_kernels()
    qkv, out = torch.ones(2, 8, 3, 2, 8), torch.ones(2, 2, 8, 8)
    for _ in range(2):
        with profile(activities=[ProfilerActivity.CPU]) as events:
            tc.trimat_forward(qkv, fill=None, out=out)
            tc.trimat_forward(qkv)
    assert [event.name for event in events.events() if "::" in event.name] == ["aten::empty_strided"]


@pytest.mark.gpu
def test_more_batches_than_a_grid_dimension():
    q, k = torch.randint(-3, 4, (2, 65536, 8, 4, 64), dtype=torch.float16, device="cuda")
    assert_same(tc.causal_scores(q, k), plain(tc.causal_scores)(q.float(), k.float()))


@pytest.mark.gpu
def test_more_elements_than_32_bit_offsets_reach():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    q, k = torch.randint(-3, 4, (2, 1, 65, 8192, 64), dtype=HALF, device="cuda")
    out = torch.full((1, 65, 8192, 8192), NAN, dtype=HALF, device="cuda")
    tc.causal_scores(q, k, out=out)
    for head in (0, 32, 64):
        expected = plain(tc.causal_scores)(q[0, head].float(), k[0, head].float()).to(HALF)
        torch.testing.assert_close(out[0, head], expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_cupy_arrays_are_ordered_with_their_stream():
    cupy = pytest.importorskip("cupy")
    a, later = make([(64, 64)] * 2, torch.float16, "cuda")
    b, out, copy = (torch.zeros_like(a) for _ in range(3))
    arrays = [cupy.from_dlpack(x) for x in (a, b, out)]
    theirs = cupy.cuda.Stream(non_blocking=True)
    view, ours = torch.cuda.ExternalStream(theirs.ptr), torch.cuda.Stream()
    tc.trmm(a, b, out=out)
    for stalled in (view, ours):
        for x in (b, out, copy):
            x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stalled):
            torch.cuda._sleep(STALL_CYCLES)
        with torch.cuda.stream(view):
            b.copy_(later)
        with theirs, torch.cuda.stream(ours):
            result = tc.trmm(*arrays[:2], out=arrays[2])
        with torch.cuda.stream(view):
            copy.copy_(out)
        torch.cuda.synchronize()
        assert result.data_ptr() == out.data_ptr()
        assert_same(copy, wide(a).tril() @ wide(later))


@pytest.mark.gpu
def test_jax_arrays_are_taken(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    (a,) = make([(64, 64)], torch.float16)
    array = jax.device_put(a.numpy())
    assert_same(tc.trmm(array, array), wide(a).tril() @ wide(a))
    with pytest.raises(ValueError, match="out is a read-only"):
        tc.trmm(array, array, out=array)
