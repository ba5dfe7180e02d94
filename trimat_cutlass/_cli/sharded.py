"""`trimat sharded`: Cholesky across ranks, measured under torchrun or counted without a GPU."""

import argparse
import os
import statistics

import torch
import torch.distributed as dist

from . import options

_MOST_RESIDUAL = 16  # epsilons, unless PyTorch's own is over a quarter of that


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "time a Cholesky factorization across the ranks of torchrun, or predict how it scales"
    parser = subparsers.add_parser("sharded", help=summary, description=summary)
    add = parser.add_argument
    add("order", type=options.positive, help="of the matrix")
    add("--dtype", choices=("float32", "float64"), default="float32", help="(default: %(default)s)")
    add("--repeats", type=options.positive, default=5, help="timed calls (default: %(default)s)")
    add = parser.add_argument_group("a prediction, which needs no GPU and no torchrun").add_argument
    add("--predict", nargs="+", type=options.positive, metavar="RANKS", help="count for so many ranks")
    add("--tflops", type=options.positive, default=120, help="of one GPU (default: %(default)s)")
    add(
        "--gbps",
        nargs="+",
        type=options.positive,
        default=[350, 50],
        help="GB/s that each rank receives in a collective (default: 350 50)",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    return (_predict if arguments.predict else _measure)(arguments, options.DTYPES[arguments.dtype])


def _predict(arguments: argparse.Namespace, dtype: torch.dtype) -> int:
    from tqdm import trange

    from .._bench import scaling

    n, rate = arguments.order, arguments.tflops * 1e12
    for size in arguments.predict:
        traces = [
            scaling.trace(n, x, size, dtype) for x in trange(size, unit="rank", leave=False, disable=None)
        ]
        print(f"Order {n:,} in {arguments.dtype} on {size} rank(s), each:")
        for name, unit, counts in (
            ("computes", "TFLOP", [x.operations / 1e12 for x in traces]),
            ("receives", "GB", [x.received / 1e9 for x in traces]),
            ("sends", "GB", [x.sent / 1e9 for x in traces]),
        ):
            mean = statistics.fmean(counts)
            excess = max(counts) / mean - 1 if mean else 0
            spread = f"{min(counts):.4g} to {max(counts):.4g} {unit}"
            print(f"  {name} {spread}; the busiest {excess:.1%} above the mean")
        for gbps in arguments.gbps:
            best, worst = (scaling.predicted_seconds(traces, rate, gbps * 1e9, x) for x in (True, False))
            ideal, rates = n**3 / 3 / rate / size, f"{arguments.tflops} TFLOP/s and {gbps} GB/s"
            efficiency = f"{ideal / best:.0%}, or {ideal / worst:.0%} with no overlap"
            print(f"  at {rates}: {best:.3g} s, efficiency {efficiency}")
    return 0


def _measure(arguments: argparse.Namespace, dtype: torch.dtype) -> int:
    from .._bench.sharded import measure

    if "LOCAL_RANK" not in os.environ:
        raise ValueError(
            "no ranks were started; expected torchrun --standalone --nproc-per-node RANKS -m trimat_cutlass "
            "sharded ORDER, or --predict"
        )
    cards = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards) if cards else torch.device("cpu")
    # NCCL refuses two ranks on one card.
    backend = "nccl" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    if cards:
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    try:
        rank, size, found = (
            dist.get_rank(),
            dist.get_world_size(),
            measure(arguments.order, dtype, device, arguments.repeats),
        )
    finally:
        dist.destroy_process_group()
    if rank == 0:
        where = torch.cuda.get_device_name(device) if cards else "the CPU"
        rate = arguments.order**3 / 3e12 / found.seconds
        print(f"Order {arguments.order:,} in {arguments.dtype} on {size} rank(s), over {backend} on {where}")
        print(f"  time {found.seconds * 1e3:,.1f} ms, {rate:.3g} TFLOP/s")
        if found.plain_seconds:
            ratio = found.seconds / found.plain_seconds
            print(f"  {ratio:.3f} times that of a plain tensor, {found.plain_seconds * 1e3:,.1f} ms")
        peer = "" if found.peer_residual is None else f"; PyTorch's {found.peer_residual:.1f}"
        print(f"  residual {found.residual:.1f} epsilons{peer}")
        for index, peak in enumerate(found.peaks):
            print(f"  peak of rank {index}: {peak / 2**20:,.0f} MiB, {peak / found.shard_bytes:.2f} shards")
    return 0 if found.residual <= max(_MOST_RESIDUAL, 4 * (found.peer_residual or 0)) else 1
