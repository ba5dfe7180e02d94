"""The description of one benchmark row. It holds no tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from .._torch.sample import META, Sample, Variant, option_name
from .families import FLAGS, RECIPES

PRECISIONS = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "tf32": torch.float32,
    "float32": torch.float32,
    "float64": torch.float64,
    "complex64": torch.complex64,
    "complex128": torch.complex128,
}
OPERANDS = ("a", "b")


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    precision: str
    shape: tuple[int, ...]
    variant: Variant = field(default_factory=Variant)
    group: str = "custom"
    kernel: str | None = None
    peers: tuple[str, ...] = ()  # families; by default the strongest that the operation has
    baseline: Case | None = None  # another call of this project, which then is the only peer
    accelerated: bool = False  # whether PyTorch's own call is timed under `accelerate()`, in place of ours

    def sample(self, device: torch.device = META) -> Sample:
        return RECIPES[self.op].sample(self.shape, PRECISIONS[self.precision], self.variant, device)

    @property
    def call(self) -> str:
        words = [f"{self.op} {self.precision} {'x'.join(map(str, self.shape))}"]
        words += [FLAGS[flag].label for flag in self.variant.flags]
        for layout, roles in _layouts(self.variant):
            words.append(layout if roles == OPERANDS else f"{layout} {' '.join(roles)}")
        return ", ".join(words)

    @property
    def command(self) -> str:
        """What measures this call alone."""
        words = ["trimat bench --op", self.op, "--dtype", self.precision, *variant_words(self.variant)]
        words += ["--shape", ",".join(map(str, self.shape)), *(f"--peer {family}" for family in self.peers)]
        words += ["--accelerate"] * self.accelerated
        return " ".join(words + [f"--kernel {self.kernel}"] * bool(self.kernel))


def variant_words(variant: Variant) -> list[str]:
    """The command-line arguments that ask for it."""
    layouts = [word for layout, roles in _layouts(variant) for word in (f"--{layout}", *roles)]
    return [*map(option_name, variant.flags), *layouts]


def _layouts(variant: Variant) -> list[tuple[str, tuple[str, ...]]]:
    layouts = zip(("column-major", "unaligned", "conjugated"), variant[1:], strict=True)
    return [(layout, roles) for layout, roles in layouts if roles]


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Allows TF32, to the project and its peers alike, for "tf32" alone."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    settings.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before
