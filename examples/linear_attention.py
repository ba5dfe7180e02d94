"""Causal linear attention, tril(q @ k.mT) @ v, by chunks: triangles within one, a running state between."""

import sys
from collections.abc import Sequence
from functools import partial

import measure
import torch
from torch import Tensor

import trimat_cutlass as tc


def earlier(states: Tensor) -> Tensor:
    """For each chunk, the sum of k.mT @ v over the chunks before it."""
    return torch.nn.functional.pad(states[..., :-1, :, :].cumsum(-3), (0, 0, 0, 0, 1, 0))


def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The arguments are (heads, chunks, chunk length, head size)."""
    # trmm never reads the upper triangle, so gemmt need not write it.
    scores = tc.gemmt(q, k.mT, fill=None, out=q.new_empty(*q.shape[:-1], q.size(-2)))
    within = tc.trmm(scores, v)
    return tc.gemm(q, earlier(tc.gemm(k.mT, v)), within, out=within)


def plain_linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT).tril() @ v + q @ earlier(k.mT @ v)


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    parser.add_argument(
        "--heads", type=measure.size, default=64 if measure.HAS_GPU else 2, help="batch times heads"
    )
    parser.add_argument(
        "--chunks", type=measure.size, default=16 if measure.HAS_GPU else 4, help="in a sequence"
    )
    parser.add_argument("--chunk-length", type=measure.size, default=256, help="tokens in a chunk")
    parser.add_argument("--head-size", type=measure.size, default=64, help="of q, k and v")
    args = parser.parse_args(argv)
    measure.start(args.device)

    shape = (args.heads, args.chunks, args.chunk_length, args.head_size)
    qkv = torch.randn(3, *shape, dtype=torch.bfloat16, device=args.device)
    # The definition, without chunks, one head at a time.
    exact = torch.stack([(q @ k.mT).tril() @ v for q, k, v in qkv.double().flatten(2, 3).unbind(1)])
    error = measure.relative_error(linear_attention(*qkv).flatten(1, 2), exact)
    versions = (linear_attention, plain_linear_attention)
    times = [measure.microseconds(partial(version, *qkv), args.device) for version in versions]
    return 0 if measure.report(f"{args.chunks * args.chunk_length} tokens", error, 2e-2, *times) else 1


if __name__ == "__main__":
    sys.exit(main())
