"""The forward and backward pass of a model the size of Llama 3.2 1B, against the same with `sdpa`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .report import Figure, Row
from .timing import WallTimer

_SIZES: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_BATCHES = ((4, 2048), (1, 8192))
_ATTENTIONS = ("trimat", "sdpa")
_TARGET, _ROUNDS = 0.98, 3
_TOLERANCE = 2**-4  # between two passes in bfloat16, after all the layers


def rows(
    device: torch.device, batches: Sequence[tuple[int, int]] = _BATCHES, **sizes: Any
) -> Iterator[tuple[Row, list[Figure]]]:
    """Whole eager steps by the host's clock, with random weights. `sizes` go to LlamaConfig."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    from ..integrations.transformers import register

    register()
    with torch.device(device):
        model: Any = AutoModelForCausalLM.from_config(LlamaConfig(**_SIZES | sizes), dtype=torch.bfloat16)
    config, first = model.config, model.model.layers[0].self_attn

    def step(attention: str, tokens: Tensor) -> tuple[Tensor, ...]:
        model.set_attn_implementation(attention)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        gradients = tuple(x.weight.grad for x in (first.q_proj, first.k_proj, first.v_proj))
        model.zero_grad()
        return gradients

    for batch, length in batches:
        tokens = torch.randint(config.vocab_size, (batch, length), device=device)
        shape = (batch, length, config.num_attention_heads, config.head_dim)
        call = f"Llama bfloat16 {'x'.join(map(str, shape))}, forward and backward"
        row = Row(f"llama/{batch}x{length}", "llama", call, "llama", "bfloat16", shape, "trimat", _TARGET)
        steps = {name: functools.partial(step, name, tokens) for name in _ATTENTIONS}
        ours, theirs = (_peak_mib(steps[name], device) for name in _ATTENTIONS)
        timings = WallTimer(device).race(steps, 0, _ROUNDS)
        row.kernels["trimat"], row.peers["sdpa"] = (timings[name].microseconds for name in _ATTENTIONS)
        pairs = zip(timings["trimat"].results, timings["sdpa"].results, strict=True)
        error = torch.stack([(x.float() - y).norm() / y.float().norm() for x, y in pairs]).max().item()
        if error <= _TOLERANCE:
            row.errors["trimat"] = error
        else:
            row.failures["trimat"] = f"wrong result: the gradients differ from those of sdpa by {error:.2e}"
        detail = f"with sdpa, {theirs:,.0f} MiB"
        yield row, [Figure(f"peak memory of {row.name}", ours, "MiB", None, detail)] * (device.type == "cuda")


def _peak_mib(step: functools.partial[Any], device: torch.device) -> float:
    """Of the second step: the first may meet its peak before cuBLAS has taken its workspace."""
    step()
    if device.type != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return torch.cuda.max_memory_allocated(device) / 2**20
