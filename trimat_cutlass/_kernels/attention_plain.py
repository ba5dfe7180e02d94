"""`reference`: the kernel that serves every softmax and attention."""

from .._attention_problem import Attention
from .._jit.spec import Card, Launch, Work
from .attention_base import AttentionArguments, attention_program, attention_slots
from .base import MAX_BLOCKS, Kernel


def _reference(p: Attention, card: Card) -> Work:
    program = attention_program(p, "attention_reference", "reference/attention.cu")
    blocks = min(p.batch_count * p.queries, MAX_BLOCKS)
    return Work((Launch(program, blocks, 128, AttentionArguments.of(p), attention_slots(p)),))


KERNELS = (Kernel[Attention]("reference", lambda p, card: None, _reference),)
