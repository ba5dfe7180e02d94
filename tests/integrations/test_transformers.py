"""attn_implementation="trimat" against eager attention: models built from a config, and a pretrained one."""

import runpy
import subprocess
import sys
from pathlib import Path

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

CHECKOUT = Path(__file__).parents[2]
PRETRAINED = "distilbert/distilgpt2"

architectures = pytest.mark.parametrize("architecture", ["gpt2", "llama"])
caches = pytest.mark.parametrize("cache", ["dynamic", "static"])


@architectures
def test_logits_and_attention_maps_of_a_padded_batch(architecture, device):
    model = build(architecture, device)
    assert_same_forward(model, eager_copy(model), left_padded(device, 140))


@architectures
@caches
def test_generation_with_left_padding(architecture, cache, device):
    model, inputs = build(architecture, device), left_padded(device)
    eager = eager_copy(model)
    assert_same_generation(model, eager, inputs, cache)
    actual, expected = assert_same_generation(model, eager, inputs, cache, output_attentions=True)
    maps, wanted = actual.attentions[-1][-1], expected.attentions[-1][-1]
    assert_close(maps, torch.nn.functional.pad(wanted, (0, maps.shape[-1] - wanted.shape[-1])))


@architectures
@caches
@torch.no_grad()
def test_a_prompt_in_pieces_sees_no_empty_slot_of_the_cache(architecture, cache, device):
    model, tokens = build(architecture, device), left_padded(device)["input_ids"][:1]
    static = transformers.StaticCache(config=model.config, max_cache_len=40)
    state = static if cache == "static" else transformers.DynamicCache(config=model.config)
    name = "cache" if "cache" in model(tokens) else "past_key_values"  # it depends on the version
    pieces = [model(piece, **{name: state}).logits for piece in tokens.split([9, 1, 11], 1)]
    assert_close(torch.cat(pieces, 1), eager_copy(model)(tokens).logits)


@architectures
@pytest.mark.parametrize("output_attentions", [False, True])
def test_gradients_of_the_weights(architecture, output_attentions, device):
    model, inputs = build(architecture, device), left_padded(device)
    real, gradients = inputs["attention_mask"].bool(), []
    for each in (model, eager_copy(model)):
        loss = each(**inputs, output_attentions=output_attentions).logits[real].square().mean()
        gradients.append(torch.autograd.grad(loss, list(each.parameters())))
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected)


@architectures
@torch.no_grad()
def test_bfloat16_is_as_accurate_as_eager(architecture, device):
    model, tokens = build(architecture, device).bfloat16(), left_padded(device, 140)["input_ids"][:1]
    eager = eager_copy(model)
    exact = eager_copy(model).double()(tokens).logits
    for maps in (False, True):
        ours, theirs = (
            (each(tokens, output_attentions=maps).logits - exact).norm() for each in (model, eager)
        )
        assert ours <= 2 * theirs


@pytest.mark.exhaustive
@pytest.mark.parametrize(("architecture", "options"), [("llama", {}), ("mistral", {"sliding_window": 8})])
def test_decoding_with_a_static_cache_compiles_to_one_graph(architecture, options):
    torch.compiler.reset()
    model, inputs, graphs = build(architecture, **options), left_padded(), []
    config = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    config.to_dict = lambda: {name: getattr(config, name) for name in ("fullgraph", "backend")}
    expected = eager_copy(model).generate(**inputs, max_new_tokens=5)
    actual = model.generate(**inputs, max_new_tokens=5, cache_implementation="static", compile_config=config)
    assert actual.tolist() == expected.tolist()
    assert len(graphs) <= 1 + len(options) and "causal_attention" in graphs[0].code


TOKENS = torch.arange(1, 7)[None]


@pytest.mark.parametrize(
    ("architecture", "config", "inputs", "message"),
    [
        ("llama", {}, {"cu_seq_lens_q": torch.tensor([0, 3, 6])}, "packed sequences"),
        ("llama", {}, {"attention_mask": torch.ones(1, 1, 6, 6, dtype=torch.bool)}, "ready-made"),
        ("llama", {}, {"attention_mask": torch.ones(1, 6, 6)}, "attention_mask of shape"),
        ("llama", {}, {"is_causal": False}, "bidirectional"),
        ("llama", {}, {"position_bias": torch.ones(6, 6)}, "a bias on the scores"),
        ("llama4_text", {"attention_chunk_size": 3}, {}, "chunks of 3 keys"),
        ("llama", {}, {"head_mask": torch.ones(4)}, "the option head_mask"),
        ("gpt2", {"add_cross_attention": True}, {"encoder_hidden_states": torch.ones(1, 6, 256)}, "bidirect"),
    ],
)
def test_what_it_cannot_honour_raises(architecture, config, inputs, message):
    model = build(architecture, **config)
    with pytest.raises(ValueError, match=f"'trimat' cannot honour .*{message}"):
        model(TOKENS, **inputs)


@pytest.mark.exhaustive
def test_importing_the_package_does_not_import_transformers():
    script = "import sys, trimat_cutlass; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT).returncode == 0


@pytest.fixture(scope="module")
def pretrained():
    """Both models, and a batch padded on the left. The first run downloads them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = [load(PRETRAINED, attn_implementation=name) for name in ("trimat", "eager")]
    prompts = ["The lower triangle of the matrix holds all of the", "Once upon a", "Hello"]
    return *models, tokenizer(prompts, padding=True, return_tensors="pt")


@pytest.mark.exhaustive
def test_pretrained_logits_and_attention_maps(pretrained):
    assert_same_forward(*pretrained)


@pytest.mark.exhaustive
@caches
def test_pretrained_greedy_text(pretrained, cache):
    assert_same_generation(*pretrained, cache)


@pytest.mark.exhaustive
def test_the_example_plots_a_sentence(tmp_path, monkeypatch, capsys):
    image = pytest.importorskip("matplotlib.image")
    monkeypatch.syspath_prepend(CHECKOUT / "examples")
    main = runpy.run_path(CHECKOUT / "examples" / "gpt2_attention_maps.py")["main"]
    options = ["--device", "cpu", "--output", str(tmp_path / "maps.png")]
    assert main(["It costs $$ 5, she said", *options]) == 0
    assert "difference from eager" in capsys.readouterr().out
    assert image.imread(tmp_path / "maps.png")[..., :3].std() > 0.1
    for wrong in ([""], ["Hello", "--layer", "6"]):
        with pytest.raises(SystemExit):
            main([*wrong, *options])
        assert "expected" in capsys.readouterr().err
