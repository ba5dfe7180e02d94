"""The operands of a rewritten product, made to look to a program as those of PyTorch's product do.

A program may change a tensor after its product, if PyTorch saves only a copy of it for the backward pass.
It may also rely on the strides of a gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._products.folding import column_major
from ..._torch import compat
from ..._torch.compat import example_value as value


def method(x: Node, name: str, *args: Any) -> Node:
    node = x.graph.call_method(name, (x, *args))
    compat.set_example_value(node, getattr(value(x), name)(*args))
    return node


def transposed(x: Node) -> Node:
    return method(x, "transpose", -2, -1)


def cast(product: Node, x: Any) -> Node:
    """As autocast would have."""
    dtype = value(product).dtype
    return x if value(x).dtype == dtype else method(x, "to", dtype)


def dense_operand(product: Node, index: int) -> Node:
    x = cast(product, product.args[index])
    if not value(product).requires_grad:
        return x
    saves_copy, gradient = _rehearse(product, index)
    if saves_copy:  # Inductor would drop a clone
        x = method(method(x, "neg"), "neg")
    return x if gradient is None or _is_like_ours(gradient, value(x)) else _with_gradient_like(x, gradient)


def _is_like_ours(gradient: Tensor, x: Tensor) -> bool:
    """Our gradient is by rows or by columns, as its operand is. That may also be neither."""
    if column_major(x):
        return gradient.mT.is_contiguous()
    return column_major(x.mT) and gradient.is_contiguous()


def _with_gradient_like(x: Node, like: Tensor) -> Node:
    """A view of all of `x`. The gradient of `select` is contiguous, so its axes are put in order first."""
    order = sorted(range(like.dim()), key=lambda axis: -compat.size_hint(like.stride(axis)))
    selected = method(method(method(x, "permute", order), "unsqueeze", 0), "select", 0, 0)
    return method(selected, "permute", [order.index(axis) for axis in range(like.dim())])


def _rehearse(product: Node, index: int) -> tuple[bool, Tensor | None]:
    """Whether matmul saves a copy of this operand, and its gradient. Its rules for batches are intricate."""
    dtype, saved = value(product).dtype, list[Tensor]()
    operands = [x.detach().to(dtype).requires_grad_(x.requires_grad) for x in map(value, product.args)]
    own, other = operands[index], operands[1 - index]

    def pack(x: Tensor) -> Tensor:
        saved.append(x)
        return x.detach()

    with torch.enable_grad(), torch.autocast(own.device.type, enabled=False), compat.as_in_aot_autograd():
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            result = torch.matmul(*operands)
        grads = torch.autograd.grad(result, own, torch.empty_like(result)) if own.requires_grad else [None]
    is_shared = any(x.untyped_storage() is own.untyped_storage() for x in saved)
    return other.requires_grad and not is_shared, grads[0]
