"""Windows, soft caps, sinks, packed sequences and dropout, against eager attention."""

import pytest
import torch

from tests.integrations.tiny_models import (
    assert_close,
    assert_same_forward,
    assert_same_generation,
    build,
    eager_copy,
    left_padded,
    transformers,
)

WINDOW = {"sliding_window": 8}
WINDOWED = {
    "mistral": WINDOW,
    "phi3": WINDOW,
    "gemma2": WINDOW,
    "gemma3_text": WINDOW,
    "gpt_oss": WINDOW,
    "qwen2_moe": WINDOW | {"use_sliding_window": True},
}


def assert_same_gradients(model, eager, loss_of):
    ours, theirs = (torch.autograd.grad(loss_of(x), list(x.parameters())) for x in (model, eager))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("architecture", WINDOWED)
def test_logits_maps_gradients_and_generation_past_the_window(architecture, device):
    model, inputs = build(architecture, device, **WINDOWED[architecture]), left_padded(device)
    eager, real = eager_copy(model), inputs["attention_mask"].bool()
    assert_same_forward(model, eager, inputs)
    for maps in (False, True):
        assert_same_gradients(
            model,
            eager,
            lambda x, maps=maps: x(**inputs, output_attentions=maps).logits[real].square().mean(),
        )
    for cache in ("dynamic", "static"):
        for length in (6, 21):  # the window fills while decoding, and in the prompt
            assert_same_generation(model, eager, left_padded(device, length), cache)


@pytest.mark.parametrize("window", [6, 18, 40], ids=["full", "filling", "not full"])
@pytest.mark.parametrize(
    ("draft", "architecture"), [("lookup", "mistral"), ("lookup", "gemma3_text"), ("assistant", "mistral")]
)
def test_assisted_generation_crops_a_sliding_cache(draft, architecture, window, device):
    # transformers 5.17 itself fails with an assistant that has a window.
    model, assistant = build(architecture, device, sliding_window=window), build("llama", device)
    prompt, outputs = torch.tensor([[1, 2, 3] * 5], device=device), []
    for main, other in ((model, assistant), (eager_copy(model), eager_copy(assistant))):
        options = {"assistant_model": other} if draft == "assistant" else {"prompt_lookup_num_tokens": 4}
        options |= {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
        outputs.append(main.generate(prompt, **options))
    assert outputs[0].sequences.tolist() == outputs[1].sequences.tolist()
    assert_close(*(torch.stack(output.logits) for output in outputs))


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("name", ["kv_length", "kv_offset"])
def test_the_sizes_of_a_cache_may_be_tensors(name, queries):
    sizes = {"q_length": queries, "kv_length": 5 + queries, "q_offset": torch.tensor(9), "kv_offset": 4}
    mask = transformers.AttentionMaskInterface()["trimat"](1, **sizes | {name: torch.tensor(sizes[name])})
    assert [(x, type(x)) for x in (mask.diagonal, mask.shape[-1])] == [(5, int), (5 + queries, int)]


@pytest.mark.parametrize("maps", [False, True])
@torch.no_grad()
def test_padding_tokens_get_the_logits_of_sdpa(maps):
    model, inputs = build("llama"), left_padded()
    found = model(**inputs, output_attentions=maps).logits
    model.set_attn_implementation("sdpa")
    assert_close(found, model(**inputs).logits)


def packed(device):
    positions = torch.stack([torch.cat([*map(torch.arange, x)]) for x in ((11, 1, 9), (2, 19, 0))])
    return {
        "input_ids": left_padded(device)["input_ids"][[0, 0]],
        "position_ids": positions.to(device),
        "use_cache": False,
    }


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mistral"])
def test_packed_sequences(architecture, device):
    model, inputs = build(architecture, device, **WINDOWED.get(architecture, {})), packed(device)
    eager = eager_copy(model)
    ours, theirs = (x(**inputs, output_attentions=True) for x in (model, eager))
    assert_close(model(**inputs).logits, theirs.logits)
    assert_close(torch.stack(ours.attentions), torch.stack(theirs.attentions))
    assert not ours.attentions[0][0, :, 11:, :11].any()
    assert_same_gradients(model, eager, lambda x: x(**inputs).logits.square().mean())


def test_lengths_of_packed_sequences_may_repeat_what_the_positions_say():
    model, inputs = build("llama"), packed("cpu")
    ends = torch.tensor([0, 11, 12, 21, 23, 42])
    assert torch.equal(model(**inputs, cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits, model(**inputs).logits)


def test_a_mask_of_ones_hides_packing_as_in_eager_attention():
    model, inputs = build("llama"), packed("cpu") | {"attention_mask": torch.ones(2, 21)}
    assert_close(model(**inputs).logits, eager_copy(model)(**inputs).logits)


@pytest.mark.exhaustive
def test_a_compiled_model_with_a_window_and_packed_sequences():
    model, inputs = build("mistral", **WINDOW), packed("cpu")
    expected = eager_copy(model)(**inputs).logits
    model.compile(backend="eager")
    assert_close(model(**inputs).logits, expected)


def test_dropout_in_training(device):
    model = build("gpt2", device, attn_pdrop=0.3, resid_pdrop=0.0, embd_pdrop=0.0, n_layer=1).train()
    eager, tokens = eager_copy(model), left_padded(device)["input_ids"][:1]
    # With maps, it draws what eager attention draws.
    outputs = [torch.manual_seed(1) and x(tokens, output_attentions=True) for x in (model, eager)]
    assert_close(outputs[0].attentions[0], outputs[1].attentions[0])
    assert_close(outputs[0].logits, outputs[1].logits)
    ours, theirs = (x(tokens.expand(200, -1)).logits for x in (model, eager))
    assert (ours.mean(0) - theirs.mean(0)).norm() < 0.2 * theirs.std(0).norm()
    assert 0.95 < ours.std(0).norm() / theirs.std(0).norm() < 1.05
