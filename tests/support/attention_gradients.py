"""Runs attention's backward kernels on poisoned memory, and compares every element with float64 PyTorch."""

import math

import torch

from tests.support.attention_harness import Setting, allocate, eager, launch, operands_of, run
from trimat_cutlass._attention.dispatch import BACKWARD
from trimat_cutlass._attention.problem import Kind, describe_backward

RESULTS = ("grad_q", "grad_k", "grad_v")


def eager_gradients(setting, operands, grad):
    """By PyTorch's autograd, in the dtype of the operands. What does not count is taken as zeros."""
    sees, is_seen = setting.visible.any(-1, keepdim=True), setting.visible.any(-2).unsqueeze(-1)
    leaves = [x.detach().requires_grad_() for x in operands]
    cleared = (torch.where(counts, x, 0) for x, counts in zip(leaves, (sees, is_seen, is_seen), strict=True))
    return torch.autograd.grad(setting.eager(*cleared), leaves, torch.where(sees, grad, 0))


def largest_terms(setting, operands, grad):
    """The gradient of a score is a difference, which for a row of one key is 0. These have its first term."""
    q, k, v, grad = (x.double().nan_to_num() for x in (*operands, grad))
    probs = eager(Kind.PROBS, q, k, v, setting.visible, setting.scale)
    slopes = setting.scale * probs * (grad @ v.mT)
    return (slopes @ k).abs().max(), (slopes.mT @ q).abs().max(), q.new_zeros(())


def run_backward(kernel, q, k, v, others, grad, *, forward=None, wide=False, output="tight", **options):
    """The gradients, after the kernel `forward`. The last dimension of the batch is the group."""
    out = torch.empty(grad.shape, dtype=torch.float32 if wide else q.dtype, device=q.device)
    statistics = q.new_full(
        (*grad.shape[:-1], 2), math.nan, dtype=torch.promote_types(q.dtype, torch.float32)
    )
    others = {**(others or {}), "statistics": statistics}
    run(forward, Kind.ATTENTION, q, k, v, others, out, **options)
    tensors = {"q": q, "k": k, "v": v, **others, "out": out, "grad_out": grad}
    tensors |= {f"grad_{name}": allocate(tensors[name].shape, q.dtype, output, q.device) for name in "qkv"}
    launch(BACKWARD, describe_backward, kernel, tensors, RESULTS, **options)
    return [tensors[slot] for slot in RESULTS]


def gradient_faults(kernel, case, device, forward=None):
    """What is wrong with each gradient. NaN lies in every query that sees nothing, and every key unseen."""
    assert case.grouped
    setting = Setting(case, device)
    blind, unseen = ~setting.visible.any(-1, keepdim=True), ~setting.visible.any(-2).unsqueeze(-1)
    operands = operands_of(case, setting.visible, device)
    grad = allocate((*case.batch, case.queries, case.value), case.dtype, case.inputs, device).normal_()
    if not case.sinks:
        operands[0].masked_fill_(blind, math.nan)
        grad.masked_fill_(blind, math.nan)
    options = {"forward": forward, "wide": case.wide, "output": case.output, **setting.options}
    found = run_backward(kernel, *operands, setting.tensors, grad, **options)

    exact = eager_gradients(setting, [x.double() for x in operands], grad.double())
    narrow = torch.float16 if case.tf32 else case.dtype  # which has the precision of TF32
    peers = eager_gradients(setting, [x.to(narrow) for x in operands], grad.to(narrow))
    faults = []
    expectations = zip(
        exact, peers, largest_terms(setting, operands, grad), (blind, unseen, unseen), strict=True
    )
    for name, ours, (wanted, peer, term, zeros) in zip(RESULTS, found, expectations, strict=True):
        # Twice PyTorch's own error, or a few roundings: in a small case it may have none by luck.
        largest = torch.maximum(wanted.abs().max(), term)
        rounding = torch.finfo(narrow).eps * (8 * largest.clamp(min=1) if narrow.itemsize > 2 else largest)
        rounding *= 32 if narrow == torch.float64 else 1  # where the reference is no better than the kernel
        allowed = torch.maximum(2 * (peer - wanted).abs().max(), rounding)
        error = (ours - wanted).abs()
        wrong = ~(error <= torch.where(zeros, 0, allowed))
        buffer = ours.as_strided((ours.untyped_storage().nbytes() // ours.itemsize,), (1,), 0)
        if wrong.any():
            where = wrong.nonzero()
            faults.append(
                f"{name} of {case}: {len(where)} of {ours.numel()} wrong, {int(ours.isnan().sum())} NaN, "
                f"between {where.amin(0).tolist()} and {where.amax(0).tolist()}; "
                f"error {error.nan_to_num().max():.3g}, allowed {allowed:.3g}"
            )
        elif (~buffer.isnan()).sum() != ours.numel():
            faults.append(f"{name} of {case}: elements written outside it")
    return faults
