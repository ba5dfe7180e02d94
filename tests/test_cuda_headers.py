"""The headers of custom_kernels/ are building blocks: they combine freely, and includes run one way."""

import re

import pytest

from trimat_cutlass._jit.source import KERNEL_ROOT
from trimat_cutlass._jit.spec import Program
from trimat_cutlass._jit.toolchain import compile_program

FILES = sorted(path.relative_to(KERNEL_ROOT).as_posix() for path in KERNEL_ROOT.rglob("*.cu*"))
# The prelude is there to include CUTLASS, and is compiled with the plans.
HEADERS = [name for name in FILES if name.endswith(".cuh") and name != "cutlass/prelude.cuh"]

# What each folder may include, besides itself.
BELOW = {
    "arch": set(),
    "tile": {"arch"},
    "products": {"arch", "tile"},
    "attention": {"arch", "tile"},
    "solves": {"arch", "tile"},
    "optim": {"arch", "tile", "products"},
    "distributed": {"arch", "tile", "products"},
    "jax": {"arch"},
    "cutlass": {"arch", "tile", "products"},
}

BOTH_PIPELINES = """
struct ProductConfig {
  using In = trimat::BFloat16;
  using Out = float;
  static constexpr bool kAKMajor = true, kBKMajor = true, k3xTF32 = false, kTrimsA = false;
  static constexpr bool kTriangularB = false, kSums = false;
  static constexpr bool kIsLone = false, kPacksDiagonal = false, kSplitsInCluster = false;
  static constexpr int kTileM = 64, kTileN = 64, kCluster = 1, kConsumers = 1, kStages = 2, kThreads = 256;
  static constexpr int kStagingBytes = 16384, kSharedBytes = 65536, kMostTrimmedBlocks = 8;
};

template <int kSize>
struct AttentionConfig {
  using In = trimat::Half;
  using Out = trimat::Half;
  static constexpr int kKind = trimat::kAttention, kPieces = 1, kHead = kSize, kValue = kSize;
  static constexpr int kQueryTile = 128, kKeyTile = 64, kStages = 2, kQueryStages = 1, kOptions = 0;
};

using namespace trimat;
using namespace trimat::sm90;
using Narrow = AttentionPipeline<AttentionConfig<64>>;
using Wide = AttentionPipeline<AttentionConfig<128>>;
static_assert(ProductPipeline<ProductConfig>::kStagingBytes == 16384 && Wide::Warp::kStagingBytes == 2048);

extern "C" __global__ void headers(const __grid_constant__ EngineArguments args,
                                   const __grid_constant__ TensorMap map) {
  const auto products = ProductPipeline<ProductConfig>::start_block(map, map);
  products.produce<false>(args, map, map);
  Narrow(products.shared).keys.fetch(map, 0, {});
  Wide(products.shared).keys.fetch(map, 0, {});
}
"""


def folder(name):
    return name.partition("/")[0]


def compiled(headers, text=""):
    includes = "".join(f'#include "{name}"\n' for name in headers)
    return compile_program(Program("headers", ", ".join(headers), includes + text), "sm_90a", "ptx").code


@pytest.mark.parametrize("name", FILES)
def test_includes_run_one_way(name):
    included = re.findall(r'#include "([\w/]+\.cuh?)"', (KERNEL_ROOT / name).read_text())
    allowed = BELOW[folder(name)] | {folder(name)}
    assert [other for other in included if folder(other) not in allowed or other not in HEADERS] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", HEADERS)
def test_a_header_compiles_alone_with_no_config(name):
    assert b".target sm_90a" in compiled([name])


@pytest.mark.parametrize("headers", [HEADERS, HEADERS[::-1]], ids=["forwards", "backwards"])
def test_all_headers_and_both_pipelines_fit_in_one_program(headers):
    assert b"cp.async.bulk.tensor" in compiled(headers, BOTH_PIPELINES)
