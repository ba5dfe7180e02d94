"""Small random models with attn_implementation="trimat", and their comparison with eager attention."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

from trimat_cutlass.integrations.transformers import register  # noqa: E402

SIZES = {"vocab_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 256}
# Larger weights than the default, under which all attention is nearly uniform.
COMMON = SIZES | {"initializer_range": 0.08, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
OPTIONS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED,
    "mistral": GROUPED,
    "phi3": GROUPED,
    "gemma2": GROUPED | {"head_dim": 64, "attn_logit_softcapping": 1.5},
    "gemma3_text": GROUPED | {"head_dim": 64, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": GROUPED | {"num_local_experts": 2, "intermediate_size_mlp": 64},
    "doge": GROUPED,
    "qwen2_moe": GROUPED | EXPERTS | {"shared_expert_intermediate_size": 16},
    "opt": {"ffn_dim": 64, "init_std": 0.08},
    "bart": {"decoder_layers": 2, "encoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.08},
    "gpt_neo": {"attention_types": [[["global"], 2]]},
    "roformer": {"is_decoder": True},
}

register()


def build(architecture, device="cpu", **options):
    config = transformers.AutoConfig.for_model(
        architecture, **COMMON | OPTIONS.get(architecture, {}) | options
    )
    return (
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="trimat").to(device).eval()
    )


def eager_copy(model):
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    return eager


def left_padded(device="cpu", length=21):
    mask = torch.arange(length) >= torch.tensor([[0], [5], [length - 1]])
    tokens = torch.randint(1, SIZES["vocab_size"], mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def assert_close(actual, expected):
    """Two float32 runs of a few layers, which round differently."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5 * expected.abs().max().item())


@torch.no_grad()
def assert_same_forward(model, eager, inputs):
    real = inputs["attention_mask"].bool()
    expected = eager(**inputs, output_attentions=True)
    fused, with_maps = model(**inputs), model(**inputs, output_attentions=True)
    assert fused.attentions is None and len(with_maps.attentions) == model.config.num_hidden_layers
    for output in (fused, with_maps):
        assert output.logits.isfinite().all()
        assert_close(output.logits[real], expected.logits[real])
    for maps, wanted in zip(with_maps.attentions, expected.attentions, strict=True):
        assert_close(maps, wanted * real[:, None, :, None])  # a padding token on the left sees no key
        assert not maps.triu(1).any()


def assert_same_generation(model, eager, inputs, cache, **options):
    options |= {
        "max_new_tokens": 6,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    expected = eager.generate(**inputs, **options)
    actual = model.generate(**inputs, **options, cache_implementation=cache, disable_compile=True)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    return actual, expected
