"""The one form in which kernels see causal softmax, probabilities and attention."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from .._jit.spec import Repeat
from .._plan.kernel import HALF_TYPES, dtype_name, dtype_traits
from .._plan.matrix import BATCH_RANK, Matrix, fit_batch, merge_batch, without_axis
from .._plan.raw_layout import RawTensor
from .form import Weighing


class Kind(enum.IntEnum):
    """What is computed. The values are those of attention/attention.cuh."""

    SOFTMAX = 0  # out = softmax(q), where q holds the scores
    PROBS = 1  # out = softmax(scale * q @ k.mT)
    ATTENTION = 2  # out = softmax(scale * q @ k.mT) @ v


KIND_TRAITS = {
    Kind.SOFTMAX: "stored scores",
    Kind.PROBS: "probabilities of queries and keys",
    Kind.ATTENTION: "queries, keys and values",
}
KEY_MASK = "a key mask"
OPTION_TRAITS = ("a window", "documents", "a soft cap", "sinks", "dropout")
ENDLESS_WINDOW = 2**62
# With more keys, 16-bit decoding carries its sums in runs. That would slow the shortest calls by a tenth.
LONG_KV_CACHE = 2**16
SHORT_KV_CACHE = 128  # splitting so few keys would gain less than the launch that merges them takes
TINY_KV_CACHE = 32  # half a tile of keys, which a single warp on CUDA cores keeps up with
INPUTS = ("q", "k", "v", "key_mask", "documents", "sinks", "seeds")
RESULTS = ("statistics", "out")
_PER_KEY = ("k", "v", "key_mask", "documents")


def served(*kinds: Kind, float64: bool = True) -> frozenset[str]:
    """The traits of a kernel that takes these kinds with all their options."""
    dtypes = dtype_traits(*HALF_TYPES, torch.float32, *[torch.float64] * float64)
    options = OPTION_TRAITS if Kind.ATTENTION in kinds else ()
    return dtypes | {KEY_MASK, *options, *(KIND_TRAITS[kind] for kind in kinds)}


class RawAttention(NamedTuple):
    """The call that an `Attention` was made from, for the reference kernel."""

    tensors: dict[str, RawTensor]  # by slot, without those that are absent
    diagonal: int
    window: int | None


@dataclass(frozen=True)
class Attention:
    """One call, without its addresses and its scalars. Make it with `describe_attention`.

    The address of an absent tensor is 0. `out` may overlap no input. See attention/attention.cuh.
    """

    POINTERS: ClassVar[tuple[str, ...]] = (*INPUTS, *RESULTS)
    SCALARS: ClassVar[tuple[str, ...]] = Weighing._fields

    kind: Kind
    q: Matrix
    k: Matrix | None
    v: Matrix | None
    key_mask: Matrix | None
    documents: Matrix | None  # the segment ids, until a plan replaces them with ranges
    sinks: Matrix | None
    seeds: Matrix | None
    statistics: Matrix | None  # a second result of ATTENTION
    out: Matrix
    batch: tuple[int, ...]
    diagonal: int  # query i sees key j where j <= i + diagonal
    window: int | None = None  # and j > i + diagonal - window
    is_capped: bool = False
    one_position: bool = False  # the queries are heads, and all have the window of the first
    tf32: bool = False  # whether the user allows plain TF32
    repeats: tuple[Repeat, ...] = ()
    has_kv_cache: bool = False  # whether the call has more keys than queries, as in decoding
    raw: RawAttention | None = field(default=None, compare=False, repr=False)

    @property
    def traits(self) -> frozenset[str]:
        options = self.window is not None, self.documents, self.is_capped, self.sinks, self.seeds
        named = itertools.compress((KEY_MASK, *OPTION_TRAITS), (self.key_mask, *options))
        return frozenset([KIND_TRAITS[self.kind], dtype_name(self.dtype), *named])

    @property
    def queries(self) -> int:
        return self.out.rows

    @property
    def keys(self) -> int:
        return self.k.rows if self.k else self.out.cols

    @property
    def seen_keys(self) -> int:
        """How many keys lie on or before the last query's diagonal."""
        return min(self.keys, self.queries + self.diagonal)

    @property
    def head_size(self) -> int:
        return self.k.cols if self.k else 0

    @property
    def value_size(self) -> int:
        return self.v.cols if self.v else 0

    @property
    def dtype(self) -> torch.dtype:
        return self.q.dtype

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)


def describe_attention(
    kind: Kind,
    tensors: Mapping[str, torch.Tensor],
    diagonal: int,
    window: int | None = None,
    is_capped: bool = False,
    tf32: bool = False,
) -> Attention:
    """The canonical form of a checked call. It reads only sizes, strides, dtypes and alignment.

    `tensors` are by slot. Each has two or more dimensions and broadcasts to the batch of `out`, which is not
    empty. Grouped heads are a batch dimension along which `k` and `v` broadcast.
    """
    *batch, queries, cols = tensors["out"].shape
    keys = tensors["k"].shape[-2] if "k" in tensors else cols
    expanded = {slot: x.expand(*batch, -1, -1) for slot, x in tensors.items()}
    raw = RawAttention({slot: RawTensor.of(slot, x) for slot, x in expanded.items()}, diagonal, window)
    diagonal, window = _clamped(diagonal, window, queries, keys)

    sizes, matrices = merge_batch(batch, [Matrix.of(slot, x) for slot, x in expanded.items()])
    one_position = queries == 1 and diagonal == keys - 1 and "k" in tensors and "documents" not in tensors
    if one_position:
        sizes, matrices = _fold_group_into_rows(sizes, matrices)
    fitted, matrices, repeats = fit_batch(sizes, matrices)
    by_slot: dict[str, Any] = dict.fromkeys(Attention.POINTERS) | {x.slot: x for x in matrices}
    return Attention(
        kind,
        **by_slot,
        batch=fitted,
        diagonal=diagonal,
        window=window,
        is_capped=is_capped,
        one_position=one_position,
        tf32=tf32 and tensors["q"].dtype == torch.float32 and kind is not Kind.SOFTMAX,
        repeats=repeats,
        has_kv_cache=queries < keys,
        raw=raw,
    )


def _clamped(diagonal: int, window: int | None, queries: int, keys: int) -> tuple[int, int | None]:
    """The same band, with its diagonal inside the matrix."""
    inside = max(-queries, min(diagonal, keys - 1))
    # A KV cache keeps a window that hides nothing yet, since all its lengths share a plan.
    if window is None or (window >= queries + diagonal and queries >= keys):
        return inside, None
    return inside, max(0, window - max(0, diagonal - inside))


def _fold_group_into_rows(sizes: list[int], matrices: list[Matrix]) -> tuple[list[int], list[Matrix]]:
    """GQA packing: in decoding, the single queries that share their keys become the rows of one matrix."""
    for axis in reversed(range(len(sizes))):
        if not any(x.batch_strides[axis] for x in matrices if x.slot in _PER_KEY):
            folded = [
                x if x.slot in _PER_KEY else x._replace(rows=sizes[axis], row_stride=x.batch_strides[axis])
                for x in matrices
            ]
            return without_axis(axis, sizes, folded)
    return sizes, matrices


@dataclass(frozen=True)
class Backward:
    """The gradients of an `Attention`, whose results are now inputs. Make it with `describe_backward`.

    The last dimension of the batch is the query heads of one key head, which `grad_k` and `grad_v` sum over.
    """

    OWN_POINTERS: ClassVar[tuple[str, ...]] = ("grad_out", "grad_statistics", "grad_q", "grad_k", "grad_v")
    POINTERS: ClassVar[tuple[str, ...]] = Attention.POINTERS + OWN_POINTERS
    SCALARS: ClassVar[tuple[str, ...]] = Attention.SCALARS

    forward: Attention
    grad_out: Matrix
    grad_statistics: Matrix | None
    grad_q: Matrix
    grad_k: Matrix
    grad_v: Matrix
    parts: int = 1  # a plan may give each part of a group its own `grad_k` and `grad_v`

    @property
    def repeats(self) -> tuple[Repeat, ...]:
        return self.forward.repeats

    @property
    def traits(self) -> frozenset[str]:
        return self.forward.traits


def describe_backward(
    tensors: Mapping[str, torch.Tensor],
    diagonal: int,
    window: int | None = None,
    is_capped: bool = False,
    tf32: bool = False,
) -> Backward:
    """`tensors` are by slot, and broadcast to the batch of `grad_q`, whose last dimension is the group."""
    *leading, group, queries, _ = tensors["grad_q"].shape
    matrices = [Matrix.of(slot, x.expand(*leading, group, -1, -1)) for slot, x in tensors.items()]
    # The group must stay apart, so only the dimensions before it are merged.
    outer = [x.with_batch_strides(x.batch_strides[:-1]) for x in matrices]
    fitted, outer, repeats = fit_batch(leading, outer, BATCH_RANK - 1)
    by_slot: dict[str, Any] = dict.fromkeys(Backward.POINTERS) | {
        x.slot: x.with_batch_strides(x.batch_strides + whole.batch_strides[-1:])
        for x, whole in zip(outer, matrices, strict=True)
    }
    diagonal, window = _clamped(diagonal, window, queries, tensors["k"].shape[-2])
    forward = Attention(
        Kind.ATTENTION,
        **{slot: by_slot[slot] for slot in Attention.POINTERS},
        batch=(*fitted, group),
        diagonal=diagonal,
        window=window,
        is_capped=is_capped,
        tf32=tf32,
        repeats=repeats,
    )
    return Backward(forward, *(by_slot[slot] for slot in Backward.OWN_POINTERS))
