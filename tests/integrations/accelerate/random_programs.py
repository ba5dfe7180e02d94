"""Small seeded programs: a few operations, the ways to run their two passes, and what they observe."""

import concurrent.futures
import contextlib
import random
import traceback
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import trimat_cutlass as tc
from tests.integrations.accelerate.program_operations import OPERATIONS, OUT_FORMS, Operand, Options
from tests.support.switch import compiled_autograd
from trimat_cutlass.integrations.accelerate import _graphs

DTYPES = (torch.float32, torch.float32, torch.float64)
BATCHES = {None: [(), (), (1,), (3,), (2, 1), (1, 3), (2, 3)], 2: [()], 3: [(3,)], 4: [(2, 4)]}
LAYOUTS = {
    "rows": lambda x: x.contiguous(),
    "columns": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: torch.stack((x, x), -1)[..., 0],
    "batch inside": lambda x: x.movedim(-2, 0).contiguous().movedim(0, -2),
}
# What is wrong with one operand. PyTorch refuses the first two, but in LU and QR, whose factors are defined
# only at full rank. The others may leave results undefined.
FLAWS = {
    "dtype": lambda x: x.half(),
    "shape": lambda x: torch.cat((x, (7 * x).sin()), -2),
    "negated": torch.neg,
    "zero": torch.zeros_like,
}


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def within(make_context):
    def run(function, *args):
        with make_context():
            return function(*args)

    return run


def in_a_thread(function, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def compile_backend(graph, inputs):
    """The default backend up to Inductor's code generation, which would take seconds."""
    _graphs.rewrite(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def checkpointed(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


# Each runs a function on arguments.
BACKWARD_WAYS = {
    "plain": within(contextlib.nullcontext),
    "dispatch mode": within(Passing),
    "thread": in_a_thread,
    "compiled autograd": within(compiled_autograd),
}
FORWARD_WAYS = {
    "plain": within(contextlib.nullcontext),
    "dispatch mode": within(Passing),
    "thread": in_a_thread,
    "function mode": within(lambda: torch.device("cpu")),
    "no_grad": within(torch.no_grad),
    "saved copies": within(lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)),
    "checkpoint": checkpointed,
    "checkpoint in a mode": lambda *x: within(Passing)(checkpointed, *x),
    "compiled": lambda function, *args: torch.compile(function, backend=compile_backend)(*args),
}
SLOW_WAYS = ("compiled", "compiled autograd")


class Leaf(NamedTuple):
    operand: Operand
    options: Options
    shape: tuple[int, ...]
    layout: str
    requires_grad: bool
    flaw: str | None = None


class Step(NamedTuple):
    name: str
    options: Options
    leaves: tuple[int, ...]
    chained: bool  # whether the previous step's result is worked into the operands


class Program(NamedTuple):
    seed: str
    dtype: torch.dtype
    leaves: list[Leaf]
    steps: list[Step]
    forward: str
    backward: str
    switched: tuple[bool, bool]  # in each pass
    changed: int | None  # among the leaves and the results, the one that is changed between the passes
    wanted: list[int]  # the leaves whose gradients are asked for
    orders: int


def draw(first, index, forward=None, backward=None):
    """A program that begins with the operation `first`."""
    seed = f"{first} {index} {forward} {backward}"
    r = random.Random(seed)
    is_compiled = forward or backward
    sizes = {"n": r.choice((1, 4, 7, 7)), "k": r.choice((1, 2, 2, 9)), "1": 1}
    names = [name for name in OPERATIONS if not (is_compiled and name in OUT_FORMS)]
    leaves, steps = [], []
    for name in (first, *r.choices(names, k=r.randrange(2 if is_compiled else 3))):
        flags = (r.random() < 0.5 for _ in range(2))
        options = Options(*flags, r.choice((0, 0, -1, 1)), r.choice((1, -0.5)), r.choice((1, 0, 2.0)))
        start = len(leaves)
        for operand in OPERATIONS[name].operands:
            shape = (*r.choice(BATCHES[operand.rank]), *(sizes[side] for side in operand.sides))
            leaves.append(Leaf(operand, options, shape, r.choice([*LAYOUTS]), r.random() < 0.8))
        steps.append(Step(name, options, tuple(range(start, len(leaves))), bool(steps) and r.random() < 0.7))
    if not is_compiled and r.random() < 0.15:
        spoiled = r.randrange(len(leaves))
        # Only on the CPU, for which the switch is not made, does PyTorch refuse to invert a singular factor.
        inverts = any("cholesky_inverse" in step.name for step in steps)
        leaves[spoiled] = leaves[spoiled]._replace(
            flaw=r.choice([x for x in FLAWS if not (inverts and x == "zero")])
        )
    forward, backward = (
        given or r.choice(["plain"] * 3 + [way for way in ways if way not in SLOW_WAYS] * (not is_compiled))
        for given, ways in ((forward, FORWARD_WAYS), (backward, BACKWARD_WAYS))
    )
    switched = r.choice([(True, True), (True, True), (True, False), (False, True)][: 3 if is_compiled else 4])
    changed = r.randrange(len(leaves) + len(steps)) if r.random() < (0.6 if is_compiled else 0.25) else None
    wanted = [i for i, leaf in enumerate(leaves) if leaf.requires_grad and r.random() < 0.8]
    orders = 1 if is_compiled else r.choice((1, 2))
    return Program(
        seed, r.choice(DTYPES), leaves, steps, forward, backward, switched, changed, wanted, orders
    )


def _make_leaves(program, device):
    generator = torch.Generator().manual_seed(random.Random(program.seed).getrandbits(32))
    for leaf in program.leaves:
        x = leaf.operand.make(torch.randn(leaf.shape, dtype=program.dtype, generator=generator), leaf.options)
        x = FLAWS[leaf.flaw](x) if leaf.flaw else x
        yield LAYOUTS[leaf.layout](x.to(device)).requires_grad_(leaf.requires_grad)


def _forward_pass(program):
    steps = [(OPERATIONS[step.name].call, step.options, step.leaves, step.chained) for step in program.steps]

    def forward(*leaves):
        results, others = [], []
        for call, options, indices, chained in steps:
            operands = [leaves[i] for i in indices]
            if chained:  # a positive scale keeps each kind of operand, also after an undefined result
                scale = 1 + results[-1].abs().square().mean().tanh().nan_to_num()
                operands = [x * scale.to(x.dtype) for x in operands]
            result = call(options, *operands)
            results.append(result[0] if isinstance(result, tuple) else result)
            others += result[1:] if isinstance(result, tuple) else ()
        return (*results, *others)

    return forward


def _gradients(outputs, inputs, create_graph):
    """Of a sum with uneven weights, which have the layouts of the outputs."""
    outputs = [x for x in outputs if x is not None and x.requires_grad]
    weights = [
        torch.empty_like(x).copy_(torch.arange(x.numel(), dtype=torch.float64).add(1).sin().view(x.shape))
        for x in outputs
    ]
    if not (outputs and inputs):
        return lambda: ()
    return lambda: torch.autograd.grad(outputs, inputs, weights, create_graph=create_graph, allow_unused=True)


def observe(program, device, with_switch):
    """By stage, the tensors that it gave. The last stage may have an exception instead."""

    def switch(is_on):
        return tc.accelerate() if with_switch and is_on else contextlib.nullcontext()

    def kept(tensors):
        return [x if x is None else (x.detach().clone(), x.stride(), x.requires_grad) for x in tensors]

    if {program.forward, program.backward} & {*SLOW_WAYS}:
        torch.compiler.reset()
    leaves, seen, stage = list(_make_leaves(program, device)), {}, "results"
    inputs = [leaves[i] for i in program.wanted]
    try:
        with switch(program.switched[0]):
            outputs = FORWARD_WAYS[program.forward](_forward_pass(program), *leaves)
        seen[stage], stage = kept(outputs), "change"
        if program.changed is not None:
            (*leaves, *outputs)[program.changed].detach().mul_(1.5)
        with switch(program.switched[1]):
            for order in range(1, program.orders + 1):
                stage = f"gradients of order {order}"
                outputs = BACKWARD_WAYS[program.backward](_gradients(outputs, inputs, order < program.orders))
                seen[stage] = kept(outputs)
    except Exception as error:
        # In PyTorch 2.11, the hooks of a checkpoint that raised stay on for as long as its frame lives.
        traceback.clear_frames(error.__traceback__)
        seen[stage] = error
    return seen
