"""Plots the attention maps of one layer of a pretrained GPT-2 for a sentence, a panel for each head."""

import math
import sys
from collections.abc import Sequence

import measure
import torch
from matplotlib.figure import Figure
from transformers import AutoModel, AutoTokenizer

from trimat_cutlass.integrations.transformers import register

TOLERANCE = 1e-4
COLUMNS = 4
MOST_LABELS = 48


def plot(maps: torch.Tensor, words: list[str], title: str) -> Figure:
    rows, side = math.ceil(len(maps) / COLUMNS), 1.8 + 0.12 * min(len(words), MOST_LABELS)
    figure = Figure(figsize=(COLUMNS * side + 1, rows * side + 0.5), layout="constrained")
    ticks = range(0, len(words), math.ceil(len(words) / MOST_LABELS))
    labels = [words[tick] for tick in ticks]
    hidden = torch.ones_like(maps[0], dtype=torch.bool).triu(1)
    for head, weights in enumerate(maps):
        axes = figure.add_subplot(rows, COLUMNS, head + 1, title=f"head {head}")
        image = axes.imshow(weights.masked_fill(hidden, math.nan).numpy(), vmin=0, vmax=1)
        axes.set_xticks(ticks, labels, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(ticks, labels, fontsize=8, parse_math=False)
    figure.colorbar(image, ax=figure.axes, shrink=0.5, label="attention weight")
    figure.suptitle(title)
    figure.supxlabel("key: the token that is looked at")
    figure.supylabel("query: the token that looks")
    return figure


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("sentence", help="the text to read, in quotes")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--layer", type=int, default=0, help="which layer to plot, from 0")
    parser.add_argument("--output", default="attention_maps.png", help="the picture to write")
    args = parser.parse_args(argv)
    measure.start(args.device)

    register()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModel.from_pretrained(args.model, attn_implementation="trimat", dtype=torch.float32)
    tokens = tokenizer(args.sentence).input_ids
    layers, longest = model.config.num_hidden_layers, model.config.max_position_embeddings
    if not 0 < len(tokens) <= longest:
        parser.error(f"the sentence has {len(tokens)} tokens; expected 1 to {longest}")
    if not 0 <= args.layer < layers:
        parser.error(f"--layer is {args.layer}; expected 0 to {layers - 1}")

    @torch.no_grad()
    def attention_maps() -> torch.Tensor:
        output = model(torch.tensor([tokens], device=args.device), output_attentions=True)
        return torch.cat(output.attentions).cpu()  # (layers, heads, tokens, tokens)

    model.to(args.device)
    maps = attention_maps()
    model.set_attn_implementation("eager")
    error = (maps - attention_maps()).abs().max().item()
    print(f"Largest difference from eager attention: {error:.1e}{'' if error <= TOLERANCE else ' FAILED'}")

    words = [tokenizer.decode([token]).strip() for token in tokens]
    plot(maps[args.layer], words, f"{args.model}, layer {args.layer}").savefig(args.output)
    print(f"Wrote {args.output}.")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
