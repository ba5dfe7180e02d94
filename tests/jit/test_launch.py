"""What the launcher hands to the driver."""

import ctypes

import pytest
from cuda.bindings import driver

from tests.support.fake_driver import FakeDriver, FakeMap
from trimat_cutlass._jit.driver import LaunchAttribute, LaunchConfig
from trimat_cutlass._jit.launch import Executable
from trimat_cutlass._jit.spec import Buffer, Launch, Plan, Pointer, Program, Repeat, TensorMap

DEVICE = 1


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("x", "absent", "first", "second")),
        *((name, ctypes.c_double) for name in ("scale", "constant")),
        ("fixed", ctypes.c_int32),
    )


LAUNCH = Launch(
    Program("probe", "", ""),
    blocks=6,
    threads=128,
    arguments=Arguments(fixed=7),
    values=(Pointer("x", 32, 64), None, Pointer("first", 0, 8), Pointer("second", 16, 8), "scale", -0.5),
    shared_bytes=4096,
    tensor_maps=(
        TensorMap(Pointer("y", 48, 0), "BFLOAT16", (64, 9, 1, 1, 2), (128, 16, 16, 2048), (64, 8, 1, 1, 1)),
    ),
    dependent_launch=True,
    cluster_blocks=2,
)
WORK = Plan((LAUNCH,), ("y", "x"), ("other", "scale"), {"first": Buffer(0, 100), "second": Buffer(128, 50)})


@pytest.fixture
def fake(monkeypatch):
    def record(seen):
        fake.seen.append(
            (seen.parameter(0, Arguments), seen.parameter(1, FakeMap), int(seen.config.hStream), seen)
        )

    fake = FakeDriver(monkeypatch, record)
    fake.seen, fake.contexts = [], [("primary", DEVICE)]
    return fake


def test_every_value_reaches_its_field(fake):
    execute = Executable(WORK, fake.device(DEVICE))
    execute(0x1000, 0x2000, 9.0, 3)
    ((arguments, tensor_map, _, seen),) = fake.seen
    base = fake.workspace.data_ptr()
    assert bytes(arguments) == bytes(Arguments(0x2020, 0, base, base + 144, 3.0, -0.5, 7))
    assert fake.workspace.numel() == 178
    element = int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16)
    assert bytes(tensor_map) == bytes(FakeMap(0x1030, *LAUNCH.tensor_maps[0][2:], element))
    config = seen.config
    assert (config.gridDimX, config.blockDimX, config.sharedMemBytes) == (6, 128, 4096)
    early, cluster = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = 2, 1, 1
    wanted = driver.CUlaunchConfig()
    wanted.attrs, wanted.numAttrs = [early, cluster], 2
    ours, theirs = (LaunchConfig.from_address(x.getPtr()) for x in (config, wanted))
    size = 2 * ctypes.sizeof(LaunchAttribute)
    assert config.numAttrs == 2
    assert ctypes.string_at(ours.attributes, size) == ctypes.string_at(theirs.attributes, size)


def test_addresses_and_the_stream_follow_each_call(fake):
    streams = iter([5, 5, 0])
    execute = Executable(WORK, fake.device(DEVICE, lambda number: next(streams)))
    for y, x in ((0x1000, 0x2000), (0x1000, 0x3000), (0x4000, 0x2000)):
        execute(y, x, 0.0, 0.0)
    found = [(tensor_map.address, arguments.x, stream) for arguments, tensor_map, stream, _ in fake.seen]
    assert found == [(0x1030, 0x2020, 5), (0x1030, 0x3020, 5), (0x4030, 0x2020, 0)]
    assert fake.encodings == 2


def test_repeats_move_each_pointer_by_its_own_step(fake):
    repeats = Repeat(2, (("x", 0x100), ("y", 0))), Repeat(3, (("x", 0x10), ("y", 0x1000)))
    Executable(WORK._replace(repeats=repeats), fake.device(DEVICE))(0x1000, 0, 0.0, 0.0)
    found = [(arguments.x - 32, tensor_map.address - 48) for arguments, tensor_map, *_ in fake.seen]
    assert found == [(0x100 * i + 0x10 * j, 0x1000 * (j + 1)) for i in range(2) for j in range(3)]


@pytest.mark.parametrize(
    ("current", "used"),
    [([("green", DEVICE)], "green"), ([("green", 0)], "primary"), ([], "primary")],
    ids=["a context of the device", "another device", "a new thread"],
)
def test_work_stays_in_the_callers_context_if_that_is_on_the_device(fake, current, used):
    fake.contexts = list(current)
    Executable(WORK, fake.device(DEVICE))(0x1000, 0x2000, 0.0, 0.0)
    assert [seen.context for *_, seen in fake.seen] == [(used, DEVICE)]
    assert fake.contexts == current


def test_a_failure_is_named_and_the_next_call_works(fake):
    execute = Executable(WORK, fake.device(DEVICE))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"could not encode TensorMap.*CUDA_ERROR_INVALID_VALUE"):
            execute(0x1001, 0x2000, 0.0, 0.0)
    fake.status = driver.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(RuntimeError, match="could not launch probe: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        execute(0x1000, 0x2000, 0.0, 0.0)
    fake.status = driver.CUresult.CUDA_SUCCESS
    execute(0x1000, 0x2000, 0.0, 0.0)
    assert len(fake.seen) == 1
