"""Runs softmax and attention kernels on poisoned memory, and compares every element with float64 PyTorch."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from tests.support.attention_ops import is_kept, masked_softmax, same_document
from tests.support.host_card import execute
from tests.support.host_kernels import run_on_host
from tests.support.host_threads import run_threads
from trimat_cutlass._attention.dispatch import ATTENTION
from trimat_cutlass._attention.form import Weighing
from trimat_cutlass._attention.problem import Kind, describe_attention
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._plan.validator import validate
from trimat_cutlass._torch import call_cache
from trimat_cutlass._torch.overlap import extent

MARGIN = 64  # elements before and after every tensor


@dataclass(frozen=True)
class Case:
    kind: Kind
    dtype: torch.dtype
    queries: int
    keys: int
    head: int = 64
    value: int = 64
    diagonal: int | None = None
    scale: float | None = None
    batch: tuple[int, ...] = (2, 2)
    grouped: bool = False  # whether the last batch dimension shares its keys and values
    mask: str | None = None  # "random", "left" (padding) or "strided"
    inputs: str = "tight"
    output: str = "tight"
    wide: bool = False  # float32 out of 16 bits
    tf32: bool = False
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    document: int | None = None  # their mean length
    dropout_p: float = 0.0


def use_card(host_card, capability, sm_count):
    """Attention's own kernels run thread by thread. Products and copies keep their stand-ins."""

    def run(seen):
        if seen.program.entry.startswith(("trimat_attention", "trimat_probs", "trimat_softmax")):
            return run_threads(seen)
        return run_on_host(seen, host_card.driver.workspace)

    host_card.card = Card.typical(capability)._replace(sm_count=sm_count)
    host_card.driver.on_launch = run


def allocate(shape, dtype, placement, device):
    """A view into a larger buffer of NaN.

    "tight" is contiguous, "padded" has aligned rows with gaps, "packed" interleaves its last batch dimension
    with its rows, "odd" is misaligned, "strided" skips every other element, and "columns" is column-major.
    """
    *batch, rows, cols = shape
    if placement == "columns":
        return allocate((*batch, cols, rows), dtype, "tight", device).mT
    if placement == "packed":
        return allocate((*batch[:-1], rows, batch[-1], cols), dtype, "padded", device).transpose(-2, -3)
    pitch = {"tight": cols, "padded": cols // 8 * 8 + 8, "odd": (cols + 1) | 1, "strided": 2 * cols}[
        placement
    ]
    size = math.prod(batch) * rows * pitch
    buffer = torch.full((size + 2 * MARGIN,), math.nan, dtype=dtype, device=device)
    start = MARGIN + (placement == "odd")
    whole = buffer[start : start + size].view(*batch, rows, pitch)
    return whole[..., ::2] if placement == "strided" else whole[..., :cols]


def key_mask_of(case, device):
    shape = (case.batch[0], *[1] * len(case.batch), case.keys)
    if case.mask == "left":
        padding = torch.randint(case.keys + 1, (*shape[:-1], 1), device=device)
        return torch.arange(case.keys, device=device) >= padding
    if case.mask == "strided":
        return (torch.rand(*shape[:-1], 2 * case.keys, device=device) < 0.7)[..., ::2]
    return torch.rand(shape, device=device) < 0.7 if case.mask else None


def visible_of(queries, keys, diagonal, key_mask, device):
    visible = torch.arange(keys, device=device) <= torch.arange(queries, device=device)[:, None] + diagonal
    return visible if key_mask is None else visible & key_mask


class Setting:
    """All of a case but its operands: the other tensors by slot, and the numbers."""

    def __init__(self, case, device):
        self.diagonal = case.keys - case.queries if case.diagonal is None else case.diagonal
        self.scale = case.head**-0.5 if case.scale is None else case.scale
        self.tensors = {"key_mask": key_mask_of(case, device)}
        self.visible = visible_of(case.queries, case.keys, self.diagonal, self.tensors["key_mask"], device)
        if case.window is not None:
            self.visible = self.visible.triu(self.diagonal - case.window + 1)
        if case.document:  # ids that come back are other documents
            starts = (
                torch.rand(case.batch[0], *[1] * len(case.batch), case.keys, device=device) * case.document
                < 1
            )
            self.tensors["documents"] = starts.cumsum(-1) % 2
            self.visible = self.visible & same_document(self.tensors["documents"])
        if case.sinks:
            sinks = 3 * torch.randn(case.batch[-1], 1, 1, device=device)
            self.tensors["sinks"] = sinks.to(case.dtype).expand(-1, case.queries, 1)
        self.kept = None
        if case.dropout_p:
            seeds = torch.randint(-(2**31), 2**31, (*case.batch, case.queries, 1), device=device).int()
            self.tensors["seeds"], self.kept = (
                seeds,
                is_kept(seeds, case.keys, case.dropout_p).double() / (1 - case.dropout_p),
            )
        numbers = {name: getattr(case, name) for name in ("window", "softcap", "dropout_p", "tf32")}
        self.options = {"diagonal": self.diagonal, "scale": self.scale, **numbers}
        self.case = case

    def eager(self, *operands):
        case, sinks = self.case, self.tensors.get("sinks")
        return eager(case.kind, *operands, self.visible, self.scale, case.softcap, sinks, self.kept)


def eager(kind, q, k, v, visible, scale, softcap=None, sinks=None, kept=None):
    """PyTorch's own attention, in the dtype of the operands."""
    scores = q if kind is Kind.SOFTMAX else q @ k.mT * scale
    probs = masked_softmax(
        scores if softcap is None else softcap * (scores / softcap).tanh(), visible, sinks
    )[0]
    if kind is not Kind.ATTENTION:
        return probs
    probs = probs if kept is None else probs * (kept != 0) * kept.max().item()
    return probs @ torch.where(visible.any(-2).unsqueeze(-1), v, 0)


def launch(
    family,
    describe,
    kernel,
    tensors,
    results,
    *,
    diagonal,
    scale=1.0,
    window=None,
    softcap=None,
    dropout_p=0.0,
    tf32=False,
):
    """Plans, validates and runs a kernel on tensors by slot, which may be None."""
    tensors = {slot: x for slot, x in tensors.items() if x is not None}
    problem = describe(tensors, diagonal, window, softcap is not None, tf32)
    card = call_cache.card_of(tensors["out"].device)
    work = family.choose(problem, card, kernel).plan
    validate(work, card, {slot: extent(x) for slot, x in tensors.items()}, tensors.keys() & results)
    execute(work, tensors, *Weighing.of(0, tensors["q"].dtype, scale, softcap, dropout_p))


def run(kernel, kind, q, k, v, others, out, **options):
    tensors = {"q": q, "k": k, "v": v, **(others or {}), "out": out}
    launch(ATTENTION, partial(describe_attention, kind), kernel, tensors, ("statistics", "out"), **options)
    return out


def operands_of(case, visible, device):
    """Random q, k and v, with NaN wherever no query looks."""

    def operand(batch, rows, cols, hidden=None, spread=1):
        x = allocate((*batch, rows, cols), case.dtype, case.inputs, device)
        x.copy_(spread * torch.randn(x.shape, dtype=torch.float64, device=device))
        return x if hidden is None else x.masked_fill_(hidden, math.nan)

    if case.kind is Kind.SOFTMAX:
        return operand(case.batch, case.queries, case.keys, ~visible, spread=3), None, None
    shared = (*case.batch[:-1], 1) if case.grouped else case.batch
    unseen = ~visible.any(-2).unsqueeze(-1)
    v = operand(shared, case.keys, case.value, unseen) if case.kind is Kind.ATTENTION else None
    return operand(case.batch, case.queries, case.head), operand(shared, case.keys, case.head, unseen), v


def allowed_error(case, operands, setting, expected):
    """Twice PyTorch's own error, or a few roundings: in a small case it may have none by luck."""
    largest = expected.abs().max()
    if case.dtype == torch.float64:
        return 2**-44 * largest
    if case.wide and case.kind is not Kind.ATTENTION:
        return 2**-16 * largest
    if case.tf32:  # float16 has the precision of TF32
        operands = [x if x is None else x.half().float() for x in operands]
    peer = (setting.eager(*operands) - expected).abs().max()
    rounding = torch.finfo(case.dtype).eps * (4 if case.dtype == torch.float32 else 0.5)
    return torch.maximum(2 * peer, rounding * largest)


def fault_of(kernel, case, device):
    """What is wrong with the kernel's result, or None."""
    setting = Setting(case, device)
    visible = setting.visible
    operands = operands_of(case, visible, device)
    shape = (*case.batch, case.queries, case.value if case.kind is Kind.ATTENTION else case.keys)
    out = allocate(shape, torch.float32 if case.wide else case.dtype, case.output, device)
    run(kernel, case.kind, *operands, setting.tensors, out, **setting.options)

    expected = setting.eager(*(x if x is None else x.double() for x in operands))
    allowed = allowed_error(case, operands, setting, expected)
    exact = ~visible.any(-1, keepdim=True) if case.kind is Kind.ATTENTION else ~visible
    error = (out - expected).abs()
    wrong = ~(error <= torch.where(exact, 0, allowed))
    buffer = out.as_strided((out.untyped_storage().nbytes() // out.itemsize,), (1,), 0)
    wrong_count, written = torch.stack([wrong.sum(), (~buffer.isnan()).sum()]).tolist()
    if wrong_count:
        where = wrong.nonzero()
        return (
            f"{case}: {wrong_count} of {out.numel()} wrong, {int(out.isnan().sum())} NaN, between "
            f"{where.amin(0).tolist()} and {where.amax(0).tolist()}; "
            f"error {error.nan_to_num().max():.3g}, allowed {allowed:.3g}"
        )
    return f"{case}: {written - out.numel()} elements written outside out" if written != out.numel() else None
