"""The cache of calls. A runner holds all that calls with the same layouts and flags have in common."""

import functools
import math
import operator
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._jit.spec import Card, Plan
from .bypass import BYPASS
from .checks import as_scalar, check, check_kernel_name
from .compat import allocator, current_stream, fp32_precision
from .operation import Call, KernelOperation, Lowering, Operation, Shape, keeps_part_of_out
from .overlap import check_writable, extent, overlap, same_layout

MAX_RUNNERS = 2048
T = TypeVar("T")

# Takes a call's tensors, their addresses as `signature` lists them, its scalars and its `out`.
Runner = Callable[[tuple[Any, ...], list[int], tuple[Any, ...], Tensor | None], Any]

RUNNERS: dict[Hashable, Runner] = {}  # by signature
SWITCH_RUNNERS: dict[Hashable, Runner | str] = {}  # those of `accelerate`, or why it passes a call on
# For a KV cache that grows, by `_growth_key`: the length and the plan of a first call, and from the second
# length on a runner that takes a length before its other arguments.
_FIRST_LENGTHS: dict[Hashable, tuple[int, Plan]] = {}
_GROWING_RUNNERS: dict[Hashable, Callable[..., Any]] = {}
_INSERTING = threading.Lock()
_META = torch.device("meta")
_MAY_USE_TF32 = (torch.float32, torch.complex64)


def tf32_allowed(dtype: torch.dtype) -> bool:
    return (
        dtype in _MAY_USE_TF32
        and fp32_precision("cuda", "matmul") == "tf32"
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"  # as in cuBLAS, it outranks the program's setting
    )


def signature(
    op: Operation,
    tensors: tuple[Any, ...],
    flags: tuple[Any, ...],
    scalars: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    kernel: Any,
) -> tuple[tuple[Any, ...], list[int]]:
    """A key that holds all that the checks and the plan depend on, and the addresses: 0, the tensors', out's.

    The key has the type of each option, because True == 1 == 1.0. Every warm call pays for each line here.
    """
    key = [flags, op, out_dtype, kernel, op.variant(scalars), fp32_precision("cuda", "matmul")]
    for option in flags + scalars:
        key.append(type(option))
    addresses = [0]
    layouts: list[Any] = []
    for x in (*tensors, out):
        if x is None:
            address = 0
            key.append(None)
        else:
            address, dtype = x.data_ptr(), x.dtype
            aligned = address % 16 == 0 if address else None
            key += (dtype, x.device, aligned, x.is_neg(), dtype.is_complex and x.is_conj())
            layouts += (x.shape, x.stride())
        addresses.append(address)
    return (*key, tuple(layouts)), addresses


def _growth_key(op: Operation, tensors: tuple[Any, ...], key: tuple[Any, ...]) -> tuple[int, Hashable] | None:
    """The length of a growing operand, and the signature without it. A call with `out` has none."""
    growth = op.growth(tensors, key[0]) if key[-2] is None else None
    return growth and (growth[0], (growth[1], key[1:-1]))


def patched_runner(op: Operation, tensors: tuple[Any, ...], key: tuple[Any, ...]) -> Runner | None:
    """A runner that patches the plan of another length, if the call is on a growing KV cache."""
    growth = _growth_key(op, tensors, key)
    if growth and (runner := _GROWING_RUNNERS.get(growth[1])):
        patched: Runner = functools.partial(runner, growth[0])
        return remember(RUNNERS, key, patched)
    return None


def run(op: Operation, call: Call) -> Any:
    """Runs a call on real tensors. The first of its kind is checked and planned."""
    key, addresses = signature(op, *call)
    runner = RUNNERS.get(key) or patched_runner(op, call.tensors, key) or add_runner(op, call, key)
    return runner(call.tensors, addresses, call.scalars, call.out)


def add_runner(op: Operation, call: Call, key: tuple[Any, ...]) -> Runner:
    shape = check_fully(op, call)
    return remember(RUNNERS, key, make_runner(op, call, shape, _growth_key(op, call.tensors, key)))


def remember(cache: dict[Hashable, T], key: Hashable, entry: T) -> T:
    """Makes room by dropping the oldest entry."""
    with _INSERTING:
        if len(cache) >= MAX_RUNNERS and key not in cache:
            del cache[next(iter(cache))]
        cache[key] = entry
    return entry


def clear() -> None:
    for cache in (RUNNERS, SWITCH_RUNNERS, _FIRST_LENGTHS, _GROWING_RUNNERS):
        cache.clear()


def check_fully(op: Operation, call: Call) -> Shape:
    """`check`, and what cannot be asked while sizes are symbolic."""
    shape = check(op, call)
    check_kernel_name(op, call)
    if call.out is not None:
        check_writable("out", call.out)
    return shape


@functools.cache
def card_of(device: torch.device) -> Card | None:
    return Card.of_device(device.index) if device.type == "cuda" else None


def load(plan: Plan, call: Call, lowering: Lowering) -> Any:
    return loader(call.tensors[0].device)(plan)


@functools.cache
def loader(device: torch.device) -> Callable[[Plan], Any]:
    from .._jit.launch import Device, Executable
    from .._jit.pool import POOL

    # PyTorch's allocator keeps freed memory for its stream, so a workspace outlives its kernels.
    empty = allocator(device)
    own = Device(device.index, current_stream, lambda size: empty((size,), (1,), torch.uint8))
    arch = Card.of_device(device.index).arch

    def load(plan: Plan) -> Executable:
        POOL.compile([launch.program for launch in plan.launches], arch)
        return Executable(plan, own)

    return load


def reason_for_torch(call: Call, shape: Shape, card: Card | None) -> str | None:
    """Why the `torch` kernel serves this call, or None if it does not."""
    if call.kernel == "torch":
        return "forced by kernel='torch'"
    if card is not None:
        return "the result is empty, so nothing is launched" if 0 in shape else None
    if call.kernel is not None:
        raise ValueError(
            f"kernel={call.kernel!r} cannot serve this call: the tensors are on {call.tensors[0].device}, "
            "where the only kernel is 'torch'. Move them to a GPU, or plan for one with explain(..., arch=)"
        )
    return "the tensors are not on a CUDA device"


def blank_results(op: Operation, call: Call, shape: Shape) -> list[Tensor]:
    """Meta tensors that are laid out as the results will be. The first result is `out`, if it can be."""
    given = [call.out] if call.out is not None and op.takes_out(call) else []
    outputs = op.outputs(call, shape)[len(given) :]
    return given + [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=_META) for x in outputs]


def make_runner(
    op: Operation,
    call: Call,
    shape: Shape,
    growth: tuple[int, Hashable] | None = None,
    results: Sequence[Tensor] = (),
    most_workspace: float = math.inf,
    most_step_bytes: float = math.inf,
) -> Runner:
    """The runner of a call that has passed its checks. It keeps none of the call's tensors.

    `results` may be `blank_results` with other strides. Beyond `most_workspace` bytes it raises MemoryError.
    """
    device = call.tensors[0].device
    card, results = card_of(device), results or blank_results(op, call, shape)
    options = Call((), call.flags, (), None, call.out_dtype, call.kernel)
    indirect = functools.partial(_indirectly, op, options)
    if not isinstance(op, KernelOperation) or reason_for_torch(call, shape, card):
        return functools.partial(
            _in_torch, op, lambda *x: op.compute(*x), options, _allocators(results, device)
        )
    assert card is not None
    is_lazy = _is_lazy(call.out) or any(_is_lazy(x, op.reads_conjugates) for x in call.tensors)
    if is_lazy or not (call.out is None or op.takes_out(call)):
        return indirect

    lowering = op.lower(call, *results)
    room = min(op.step_bytes(call, results[0]), most_step_bytes)
    choice = op.family().choose(lowering.problem, card, call.kernel, room)
    if choice.in_torch:
        compute = functools.partial(_compute_lowered, op, choice.in_torch.compute, call.out is not None)
        return functools.partial(_in_torch, op, compute, options, _allocators(results, device))
    if choice.plan.workspace_bytes > most_workspace:
        raise MemoryError
    bind = functools.partial(_launching, op, call, results, lowering, indirect)
    if growth:
        _learn_growth(
            *growth, choice.plan, lambda plan: (execute := load(plan, call, lowering), bind(execute))
        )
    return bind(load(choice.plan, call, lowering))


def _allocators(results: Sequence[Tensor], device: torch.device) -> list[Callable[[], Tensor]]:
    return [functools.partial(allocator(device), (*x.shape,), x.stride(), x.dtype) for x in results]


def _launching(
    op: Operation,
    call: Call,
    results: Sequence[Tensor],
    lowering: Lowering,
    indirect: Runner,
    execute: Callable[..., None],
) -> Runner:
    sources, views, launch_scalars = (*call.tensors, *results), lowering.views, lowering.scalars
    select = operator.itemgetter(*[0 if view is None else view[0] + 1 for view in views])
    offsets = [0 if view is None else view[1].data_ptr() - sources[view[0]].data_ptr() for view in views]
    shifted = any(offsets)
    allocate, *allocate_others = _allocators(results, call.tensors[0].device)
    out_bytes, inputs = 0, []
    if call.out is not None:
        out_bytes, overwritten = extent(call.out), op.overwritten(call)
        inputs = [
            (
                index,
                extent(sources[index]),
                index == overwritten and same_layout(sources[index], call.out),
            )
            for index in {view[0] for view in views if view and view[0] < len(call.tensors)}
        ]

    def launch(tensors: tuple[Any, ...], addresses: list[int], scalars: tuple[Any, ...], out: Any) -> Any:
        if out is None:
            out = allocate()
            addresses[-1] = out.data_ptr()
        else:
            for index, size, in_place in inputs:
                gap = addresses[index + 1] - addresses[-1]
                if -size < gap < out_bytes and (gap or not in_place) and overlap(tensors[index], out):
                    return indirect(tensors, addresses, scalars, out)
        if allocate_others:
            out = (out, *[other() for other in allocate_others])
            addresses += [x.data_ptr() for x in out[1:]]
        pointers = tuple(map(operator.add, select(addresses), offsets)) if shifted else select(addresses)
        execute(*(pointers + launch_scalars(*scalars)))
        return out

    return launch


def _learn_growth(length: int, key: Hashable, plan: Plan, bind: Callable[[Plan], tuple[Any, Runner]]) -> None:
    from .._jit.patching import Patcher, can_patch

    other_length, other_plan = _FIRST_LENGTHS.pop(key, (length, plan))
    if other_length == length or not can_patch(plan, other_plan):
        remember(_FIRST_LENGTHS, key, (length, plan))
        return
    executable, runner = bind(plan)
    patcher, lock = Patcher(executable, plan, other_plan, other_length - length), threading.Lock()

    def patched(wanted: int, *arguments: Any) -> Any:
        with lock:
            patcher.patch(wanted - length)
            return runner(*arguments)

    remember(_GROWING_RUNNERS, key, patched)


def _is_lazy(x: Tensor | None, reads_conjugates: bool = False) -> bool:
    return x is not None and (x.is_neg() or (x.is_conj() and not reads_conjugates))


def resolved(tensors: tuple[Any, ...], reads_conjugates: bool = False) -> tuple[Any, ...]:
    """The tensors with lazy negation carried out, and lazy conjugation unless the kernels read that."""
    return tuple(x.resolve_conj().resolve_neg() if _is_lazy(x, reads_conjugates) else x for x in tensors)


def _compute_lowered(
    op: KernelOperation, compute: Callable[..., None], may_alias: bool, call: Call, *results: Tensor
) -> None:
    """Runs a TorchKernel. It writes as it goes, so it gets copies of the inputs that `out` overlaps."""

    def is_overwritten(index: int, x: Tensor, out: Tensor) -> bool:
        in_place = index == op.overwritten(call) and x.data_ptr() == out.data_ptr() and same_layout(x, out)
        return not in_place and overlap(x, out)

    if may_alias:
        inputs = [
            x.clone() if x is not None and is_overwritten(i, x, results[0]) else x
            for i, x in enumerate(call.tensors)
        ]
        call = call._replace(tensors=tuple(inputs))
    problem, views, scalars = op.lower(call, *results)
    by_slot = {slot: view[1] for slot, view in zip(problem.POINTERS, views, strict=True) if view}
    compute(problem, by_slot, scalars(*call.scalars))


def _in_torch(
    op: Operation,
    compute: Callable[..., None],
    options: Call,
    allocators: Sequence[Callable[[], Tensor]],
    tensors: tuple[Any, ...],
    addresses: list[int],
    scalars: tuple[Any, ...],
    out: Tensor | None,
) -> Any:
    if _is_lazy(out):
        return _indirectly(op, options, tensors, addresses, scalars, out)
    results = [allocators[0]() if out is None else out, *(allocate() for allocate in allocators[1:])]
    if any(x.numel() for x in results):
        with BYPASS, torch.no_grad(), torch.autocast(results[0].device.type, enabled=False):
            # torch.matmul picks its algorithm, and so its bits, by requires_grad.
            detached = [x if x is None else x.detach() for x in resolved(tensors)]
            compute(op.call(detached, options.flags, tuple(map(as_scalar, scalars)), *options[3:]), *results)
    return results[0] if op.results == 1 else tuple(results)


def _indirectly(
    op: Operation,
    options: Call,
    tensors: tuple[Any, ...],
    addresses: list[int],
    scalars: tuple[Any, ...],
    out: Tensor | None,
) -> Any:
    """Serves lazy views, and an `out` that overlaps an input or has the wrong layout, through temporaries."""
    inputs = resolved(tensors, op.reads_conjugates)
    call = op.call(inputs, options.flags, scalars, out, options.out_dtype, options.kernel)
    if out is None or (any(map(operator.is_not, inputs, tensors)) and not _is_lazy(out)):
        return run(op, call)
    first = op.outputs(call, tuple(out.shape))[0]
    temporary = allocator(out.device)(first.shape, first.strides, out.dtype)
    if keeps_part_of_out(call):
        temporary.copy_(out)
    results = run(op, call._replace(out=temporary))
    return out.copy_(results) if op.results == 1 else (out.copy_(results[0]), *results[1:])
