"""The validator passes a real plan, and names each kind of fault that is put into it."""

import pytest
import torch

from tests.support.product_cases import DENSE, Case
from tests.support.product_harness import problem_of, tensors_of
from trimat_cutlass._jit.spec import Buffer, Card, Repeat
from trimat_cutlass._plan.validator import InvalidPlan, validate
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._torch.overlap import extent

HOPPER = Card.typical(90)
# It packs both operands, reads them by tensor maps, and adds up partial sums.
CASE = Case(torch.bfloat16, DENSE, 65, 65, 40999, placements=("odd",) * 3)
TENSORS = tensors_of(CASE, "meta")
EXTENTS = {slot: extent(x) for slot, x in TENSORS.items() if x is not None}
WORK = PRODUCTS.choose(problem_of(CASE, TENSORS), HOPPER, "sm90").plan


def buffers(change):
    return WORK._replace(workspace={slot: change(slot, x) for slot, x in WORK.workspace.items()})


def main(**fields):
    return WORK._replace(launches=tuple(x._replace(**fields) if x is WORK.main else x for x in WORK.launches))


def value(index, new):
    values = list(WORK.main.values)
    values[index] = values[index]._replace(**new) if isinstance(new, dict) else new
    return main(values=tuple(values))


def first_map(**fields):
    return main(tensor_maps=(WORK.main.tensor_maps[0]._replace(**fields), *WORK.main.tensor_maps[1:]))


FAULTS = {
    "overlaps 'packed 0' while both are in use": buffers(lambda slot, x: x._replace(offset=0)),
    "of 'partial sums 2', which has 16": buffers(
        lambda slot, x: Buffer(x.offset, 16) if "part" in slot else x
    ),
    "is not aligned": buffers(lambda slot, x: x._replace(offset=x.offset + 8)),
    "there is no slot 'e'": value(4, {"slot": "e"}),
    "there is no slot 'c'": value(3, WORK.main.values[4]._replace(slot="c", writes=False)),
    "there is no scalar 'gamma'": value(5, "gamma"),
    "1.0 fills a field of another type": value(1, 1.0),
    "a pointer of its arguments has no value": main(values=WORK.main.values[:4]),
    "uses bytes 2 to .* of 'd'": value(4, {"offset": 2}),
    "uses bytes 0 to .* of 'a'": WORK._replace(repeats=(Repeat(2, (("a", 16),)),)),
    "writes to the input 'a'": value(4, {"slot": "a"}),
    "'packed 0' is read before it is written": WORK._replace(launches=WORK.launches[1:]),
    "nothing writes the result 'd'": WORK._replace(launches=WORK.launches[:1]),
    "spans .* bytes, and its matrices": first_map(
        byte_strides=(WORK.main.tensor_maps[0].byte_strides[0] // 2, 16, 16, 16)
    ),
    "has offset 0 and strides": first_map(byte_strides=(8, 16, 16, 16)),
    "has sizes": first_map(sizes=(0, 1, 1, 1, 1)),
    "has the box": first_map(box=(64, 512, 1, 1, 1)),
    "0 blocks": main(blocks=0),
    "3 blocks in clusters of 2": main(blocks=3, cluster_blocks=2),
    "2048 threads": main(threads=2048),
    "bytes of shared memory": main(shared_bytes=HOPPER.shared_bytes + 1),
}


def test_a_real_plan_passes_on_its_own_card_only():
    validate(WORK, HOPPER, EXTENTS, ["d"])
    with pytest.raises(InvalidPlan, match="do not exist on sm_80"):
        validate(WORK, Card.typical(80), EXTENTS, ["d"])


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(InvalidPlan, match=message):
        validate(FAULTS[message], HOPPER, EXTENTS, ["d"])
