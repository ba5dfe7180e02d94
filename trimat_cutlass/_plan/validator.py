"""Finds faults in a plan without running it. `explain`, `verify` and the tests check every plan."""

import ctypes
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .._jit.spec import Card, Launch, Plan, Pointer, TensorMap
from .builder import BUFFER_ALIGNMENT
from .kernel import LINE_BYTES, MAX_BLOCKS
from .matrix import VECTOR_BYTES

_ELEMENT_BYTES = {"FLOAT16": 2, "BFLOAT16": 2, "FLOAT32": 4, "TFLOAT32": 4, "FLOAT64": 8}


class InvalidPlan(RuntimeError):
    """A fault of this library, not of its caller."""


def validate(plan: Plan, card: Card, extents: Mapping[str, int], results: Collection[str]) -> None:
    """`extents` has the bytes that each of the call's tensors spans, and `results` may be written."""
    faults = [
        f"{launch.program.entry}: {fault}"
        for launch in plan.launches
        for fault in itertools.chain(
            _limit_faults(launch, card),
            _value_faults(launch, plan),
            *(_pointer_faults(pointer, plan, extents, results) for pointer in _pointers(launch)),
            *map(_map_faults, launch.tensor_maps),
        )
    ]
    if faults := [*faults, *_memory_faults(plan, results)]:
        raise InvalidPlan(f"trimat_cutlass made a faulty plan, please report it: {'; '.join(faults)}")


def _pointers(launch: Launch) -> list[Pointer]:
    return [x for x in launch.values if isinstance(x, Pointer)] + [x.start for x in launch.tensor_maps]


def _limit_faults(launch: Launch, card: Card) -> Iterator[str]:
    if not 0 < launch.blocks <= MAX_BLOCKS or launch.blocks % launch.cluster_blocks:
        yield f"{launch.blocks} blocks in clusters of {launch.cluster_blocks}"
    if not 0 < launch.threads <= 1024:
        yield f"{launch.threads} threads"
    if not 0 <= launch.shared_bytes <= card.shared_bytes:
        yield f"{launch.shared_bytes} bytes of shared memory"
    if card.capability < 90 and (launch.cluster_blocks > 1 or launch.dependent_launch or launch.tensor_maps):
        yield f"clusters, early starts and tensor maps do not exist on {card.arch}"


@functools.cache
def _leaf_types(kind: Any) -> tuple[Any, ...]:
    if issubclass(kind, ctypes.Structure):
        return tuple(leaf for _, member, *_ in kind._fields_ for leaf in _leaf_types(member))
    if issubclass(kind, ctypes.Array):
        return _leaf_types(kind._type_) * kind._length_  # type: ignore[operator]
    return (kind,)


def _value_faults(launch: Launch, plan: Plan) -> Iterator[str]:
    fields = iter(_leaf_types(type(launch.arguments)))
    for value in launch.values:
        wanted = ctypes.c_void_p if value is None or isinstance(value, Pointer) else ctypes.c_double
        if next(fields, None) is not wanted:
            yield f"{value!r} fills a field of another type"
        if isinstance(value, str) and value not in plan.scalars:
            yield f"there is no scalar {value!r}"
    if ctypes.c_void_p in fields:
        yield "a pointer of its arguments has no value"


def _pointer_faults(
    pointer: Pointer, plan: Plan, extents: Mapping[str, int], results: Collection[str]
) -> Iterator[str]:
    slot, end = pointer.slot, pointer.offset + pointer.size
    if slot in plan.workspace:
        room = plan.workspace[slot].size
    elif slot in plan.pointers and slot in extents:
        room = extents[slot]
        end += sum((repeat.times - 1) * dict(repeat.byte_steps).get(slot, 0) for repeat in plan.repeats)
        if pointer.writes and slot not in results:
            yield f"it writes to the input {slot!r}"
    else:
        yield f"there is no slot {slot!r}"
        return
    if pointer.size and not 0 <= pointer.offset <= end <= room:
        yield f"it uses bytes {pointer.offset} to {end} of {slot!r}, which has {room}"


def _map_faults(spec: TensorMap) -> Iterator[str]:
    itemsize, name = _ELEMENT_BYTES[spec.element], f"the tensor map of {spec.start.slot!r}"
    if spec.start.offset % VECTOR_BYTES or any(x % VECTOR_BYTES or x >> 40 for x in spec.byte_strides):
        yield f"{name} has offset {spec.start.offset} and strides {spec.byte_strides}"
    if not all(0 < size <= 2**32 for size in spec.sizes):
        yield f"{name} has sizes {spec.sizes}"
    if spec.box[0] * itemsize != LINE_BYTES or not all(0 < size <= 256 for size in spec.box):
        yield f"{name} has the box {spec.box}"
    steps = zip(spec.sizes, (itemsize, *spec.byte_strides), strict=True)
    if (span := itemsize + sum((size - 1) * stride for size, stride in steps)) != spec.start.size:
        yield f"{name} spans {span} bytes, and its matrices {spec.start.size}"


def _memory_faults(plan: Plan, results: Collection[str]) -> Iterator[str]:
    written: set[str] = set()
    last_use = {x.slot: index for index, launch in enumerate(plan.launches) for x in _pointers(launch)}
    live: dict[str, range] = {}
    for index, launch in enumerate(plan.launches):
        written.update(x.slot for x in _pointers(launch) if x.writes)
        live = {slot: span for slot, span in live.items() if last_use[slot] >= index - launch.beside_previous}
        for slot in [x.slot for x in _pointers(launch) if x.size and x.slot in plan.workspace]:
            offset, size = plan.workspace[slot]
            if slot not in written:
                yield f"{slot!r} is read before it is written"
            if offset % BUFFER_ALIGNMENT:
                yield f"{slot!r} is not aligned"
            for other, span in live.items():
                if other != slot and offset < span.stop and span.start < offset + size:
                    yield f"{slot!r} overlaps {other!r} while both are in use"
            live[slot] = range(offset, offset + size)
    yield from (f"nothing writes the result {slot!r}" for slot in results if slot not in written)
