"""`trimat emit`: the CUDA source or the PTX of a plan."""

import argparse

from .._bench.case import matmul_precision
from .._bench.families import RECIPES
from .._jit.spec import Card
from .._jit.toolchain import compile_program
from . import options


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "print the CUDA source or the PTX of a plan; no GPU is needed"
    parser = subparsers.add_parser("emit", help=summary, description=summary)
    parser.add_argument(
        "operation", nargs="?", choices=RECIPES, default="trmm", metavar="OPERATION", help="%(choices)s"
    )
    parser.add_argument(
        "--shape", type=options.shape, help=f"sizes with commas between them: {options.SHAPES}"
    )
    parser.add_argument("--dtype", choices=options.DTYPES, default="bfloat16", help="(default: bfloat16)")
    parser.add_argument("--out-dtype", choices=["float32"], help="a wider result from 16-bit operands")
    parser.add_argument("--tf32", action="store_true", help="as if PyTorch allowed TF32")
    parser.add_argument("--kernel", help="force a kernel by name (default: the one that dispatch chooses)")
    parser.add_argument("--arch", type=options.card, help="(default: this machine's GPU, or else sm_90)")
    parser.add_argument("--ptx", action="store_true", help="compile the source, and print its PTX")
    options.add_variant(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    card = arguments.arch or options.present_card() or Card.typical(90)
    arch, recipe = card.arch, RECIPES[arguments.operation]
    sample = recipe.sample(
        arguments.shape or recipe.typical_sizes,
        options.DTYPES[arguments.dtype],
        options.variant(arguments),
        out_dtype=options.DTYPES.get(arguments.out_dtype),
    )
    with matmul_precision("tf32" if arguments.tf32 else "float32"):
        explained = sample.explain(card, arguments.kernel)[0]
    if explained._choice is None or explained._choice.in_torch:
        raise ValueError(f"the kernel {explained.kernel} is plain PyTorch, and has no CUDA source")
    plan, text = explained._choice.plan, explained.source
    if arguments.ptx:
        text = compile_program(plan.main.program, arch, "ptx").code.decode()

    print(f"// Kernel {explained.kernel} for {arch}: {explained.reason}")
    for launch in plan.launches:
        print(
            f"// {'Below' if launch is plan.main else 'Not shown'}: {launch.program.entry} "
            f"({launch.program.label}), {launch.blocks} blocks of {launch.threads} threads, "
            f"{launch.shared_bytes} bytes of dynamic shared memory"
        )
    print(text, end="")
    return 0
