"""Models that ask for maps, make masks or attend in ways of their own: each matches eager or is refused."""

import pytest
import torch

from tests.integrations.tiny_models import (
    COMMON,
    GROUPED,
    assert_close,
    assert_same_forward,
    assert_same_generation,
    build,
    eager_copy,
    left_padded,
    transformers,
)

# Its new name does not exist in transformers 5.17.
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")

TOKENS = torch.arange(1, 7)[None]
NO_DROPOUT = {"gpt2": {"attn_pdrop": 0.0}, "gpt_bigcode": {"attn_pdrop": 0.0}}
# In transformers 5.17 Falcon has attention code of its own, and is tested among the models that are refused.
FALCON_CALLS_US = hasattr(transformers.models.falcon.modeling_falcon, "ALL_ATTENTION_FUNCTIONS")
falcon = ["falcon"] if FALCON_CALLS_US else []


def refused(cause):
    return pytest.raises(ValueError, match=f"'trimat' cannot honour .*{cause}")


@pytest.fixture
def fused_only(monkeypatch):
    monkeypatch.delattr("trimat_cutlass.integrations.transformers._attention.causal_probs")


def checkpointed_gradients(model, inputs, reentrant, maps_in_each_pass):
    """Of several forward passes at once, so that each repeat must remember what its own pass was asked."""
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(0)  # the dropout outside attention
    real, loss = inputs["attention_mask"].bool(), 0
    for with_maps in maps_in_each_pass:
        output = model(**inputs, output_attentions=with_maps, use_cache=False)
        loss += output.logits[real].square().mean()
        if with_maps:
            loss += torch.stack(output.attentions).permute(1, 3, 0, 2, 4)[real].square().sum(-1).mean()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.sampled
@pytest.mark.parametrize("architecture", ["gpt2", "opt", "gpt_bigcode", "llama", *falcon])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_with_maps_under_checkpointing(architecture, reentrant, device):
    model, inputs = build(architecture, device, **NO_DROPOUT.get(architecture, {})), left_padded(device)
    expected = checkpointed_gradients(eager_copy(model), inputs, reentrant, [True, False])
    assert_close(checkpointed_gradients(model, inputs, reentrant, [True, False]), expected)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", *falcon])
def test_no_maps_are_computed_unless_asked_for(architecture, fused_only):
    model, inputs = build(architecture, **NO_DROPOUT.get(architecture, {})), left_padded()
    expected = checkpointed_gradients(eager_copy(model), inputs, False, [False])
    assert_close(checkpointed_gradients(model, inputs, False, [False]), expected)


@pytest.mark.parametrize("architecture", ["opt", "gpt_bigcode", "qwen2_moe", "bart", *falcon])
def test_logits_maps_and_generation(architecture, device):
    model, inputs = build(architecture, device), left_padded(device)
    eager = eager_copy(model)
    assert_same_forward(model, eager, inputs)
    for cache in ("dynamic", "static"):
        assert_same_generation(model, eager, inputs, cache)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ["gpt2", *falcon])
def test_maps_of_a_compiled_model(architecture):
    model = build(architecture)
    eager = eager_copy(model)
    model(TOKENS, output_attentions=True)  # transformers cannot install its hooks inside a graph
    model.compile(backend="eager", fullgraph=True)
    assert_same_forward(model, eager, left_padded())


@pytest.mark.parametrize(
    "architecture", ["bloom", "mpt", "xglm", "gpt_neo", "roformer", *([] if FALCON_CALLS_US else ["falcon"])]
)
def test_a_model_with_attention_code_of_its_own_is_refused_as_it_is_built(architecture):
    with refused(f"(?i:{architecture.replace('_', '')}).*attention code of its own"):
        build(architecture)
    config = transformers.AutoConfig.for_model(architecture)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    assert model.config._attn_implementation == "eager"


def test_a_model_that_looks_up_its_layers_by_our_name_is_refused():
    with refused("GitSelfAttention, which has attention code of its own"), torch.device("meta"):
        build("git")


@pytest.mark.parametrize(
    ("architecture", "options", "cause"),
    [
        ("doge", {}, "changes the attention mask"),
        *((name, {"alibi": True}, "changes the attention mask") for name in falcon),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused_where_it_is_used(architecture, options, cause):
    model = build(architecture, **options)
    with refused(cause):
        model(TOKENS)


@pytest.mark.parametrize(
    "read",
    [
        lambda mask: torch.zeros(6, 6) + mask,
        lambda mask: torch.zeros(6, 6).masked_fill(mask, 1),
        lambda mask: mask.to(torch.float32) * 2,
        lambda mask: mask[..., :3],
        lambda mask: mask == 0,
        lambda mask: ~mask,
        lambda mask: mask.bool(),
    ],
)
def test_the_mask_cannot_be_read(read):
    mask = transformers.AttentionMaskInterface()["trimat"](batch_size=1, q_length=6, kv_length=6)
    with refused("changes the attention mask"):
        read(mask)


def test_without_a_mask_only_a_users_own_layer_is_taken_as_causal():
    attention, (q, k, v) = transformers.AttentionInterface()["trimat"], torch.randn(3, 1, 4, 6, 64)
    with refused("LlamaAttention that gets no mask"):
        attention(build("llama").model.layers[0].self_attn, q, k, v, None)
    output, _ = attention(torch.nn.Module(), q, k, v, None, is_causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_close(output, expected.transpose(1, 2))


@torch.no_grad()
def test_the_language_model_beside_an_image_encoder():
    encoder = {"hidden_size": 16, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        text_config=COMMON | GROUPED, vision_config=encoder | {"num_hidden_layers": 2}, image_token_id=95
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    inputs = {"input_ids": torch.tensor([[1, 95, 95, 95, 95, 2]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    expected = model(**inputs).logits
    model.set_attn_implementation({"text_config": "trimat"})
    assert model.config.text_config._attn_implementation == "trimat"
    assert_close(model(**inputs).logits, expected)
    model.set_attn_implementation("trimat")
    with refused("bidirectional"):
        model(**inputs)


def test_an_image_encoder_with_attention_code_of_its_own_is_built_with_a_warning():
    with pytest.warns(UserWarning, match="no effect .* GotOcr2"), torch.device("meta"):
        transformers.AutoModel.from_config(transformers.GotOcr2Config(), attn_implementation="trimat")
