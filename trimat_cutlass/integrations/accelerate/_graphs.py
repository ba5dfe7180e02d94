"""Rewrites products with `tril` and `triu` in the graphs that torch.compile hands to Inductor.

That happens before any of its caches makes a key, so a rewritten graph and a plain one never share an entry.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._products.ops import _GEMMT, _TRMM
from ..._torch import compat
from ..._torch.compat import example_value as value
from ..._torch.compile_cache import add_version_to_keys
from . import _speed
from ._operands import cast, dense_operand, transposed
from ._registry import is_foreign
from ._report import COUNTS, OVERRIDDEN, TAKEN

_PRODUCTS = (operator.matmul, torch.matmul, torch.linalg.matmul, torch.mm, torch.bmm, "matmul", "mm", "bmm")
_IS_UPPER = {torch.tril: False, "tril": False, torch.triu: True, "triu": True}
_REPLACED_KERNELS = ("mm", "mm.out", "bmm", "bmm.out")

device_type: str | None = None  # where products are rewritten. Compiled code is guarded by it.


class _Mask(NamedTuple):
    source: Node
    upper: bool
    diagonal: int


class _Match(NamedTuple):
    name: str  # in the report
    nodes: Sequence[Node]  # what is replaced, in order
    reason: str | None
    replace: Callable[[], Node]


def install(backend: str) -> Callable[[], None]:
    global device_type
    _hook()
    device_type = backend.lower()
    return _uninstall


def _uninstall() -> None:
    global device_type
    device_type = None


@functools.cache
def _hook() -> None:
    """It stays, so that what is compiled while the switch is off is compiled again once it is on."""
    compat.before_inductor(rewrite)


def rewrite(whole: GraphModule) -> None:
    for module in whole.modules():
        if isinstance(module, GraphModule):
            changed = [_rewrite_product(node) for node in list(module.graph.nodes) if _is_product(node)]
            if any(changed):
                module.recompile()


def _rewrite_product(product: Node) -> bool:
    for match in _matches(product):
        if not _is_undisturbed(match.nodes):
            continue
        if match.reason is None:
            compat.guard_compiled_code(__name__, "device_type")
        if device_type is None or value(product).device.type != device_type:
            continue
        is_theirs = any(is_foreign(name, device_type.upper()) for name in _REPLACED_KERNELS)
        outcome = match.reason or (OVERRIDDEN if is_theirs else TAKEN)
        COUNTS[match.name][outcome] += 1
        if outcome == TAKEN:
            add_version_to_keys()
            last = match.nodes[-1]
            with product.graph.inserting_before(last):
                last.replace_all_uses_with(match.replace(), propagate_meta=True)
            for node in reversed(match.nodes):
                if not node.users:
                    product.graph.erase_node(node)
            return True
    return False


def _matches(product: Node) -> Iterator[_Match]:
    result, (a, b) = value(product), product.args
    *batch, rows, columns = map(compat.size_hint, result.shape)
    terms, matrices = compat.size_hint(value(a).shape[-1]), math.prod(batch)

    for left, factor in ((True, a), (False, b)):
        masked = factor.args[0] if _is_transpose(factor) else factor  # type: ignore[union-attr]
        if mask := _mask(masked):
            own, other = (rows, columns) if left else (columns, rows)
            yield _Match(
                "compiled triangle @ dense",
                [*dict.fromkeys((masked, factor, product))],  # type: ignore[list-item]
                _speed.of_masked_product(result, matrices * own * terms, (own, terms), other),
                functools.partial(_trmm, product, mask, masked is not factor, left),
            )
    if len(product.users) == 1 and (mask := _mask(user := next(iter(product.users)))):
        yield _Match(
            "compiled triangle of a product",
            [product, user],
            _speed.of_masked_product(result, matrices * rows * columns, (rows, columns), terms),
            functools.partial(_gemmt, product, mask),
        )


def _trmm(product: Node, mask: _Mask, is_transposed: bool, left: bool) -> Node:
    source, upper, diagonal = mask
    factor, dense = product.args if left else product.args[::-1]
    # Autograd saves the masked copy, and the mask makes the source's gradient contiguous.
    keeps_mask = value(product).requires_grad and (
        value(dense).requires_grad or not value(source).is_contiguous()
    )
    triangle = factor if keeps_mask else transposed(source) if is_transposed else source
    upper, diagonal = (not upper, -diagonal) if is_transposed else (upper, diagonal)
    operands = cast(product, triangle), dense_operand(product, int(left))
    call = _TRMM.call(operands, (upper, left, False, diagonal), (1.0,))
    return product.graph.call_function(_TRMM.functional, tuple(_TRMM.flatten(call)))


def _gemmt(product: Node, mask: _Mask) -> Node:
    operands = dense_operand(product, 0), dense_operand(product, 1), None
    call = _GEMMT.call(operands, (mask.upper, mask.diagonal, False), (1.0, 0.0, 1.0))
    return product.graph.call_function(_GEMMT.functional, tuple(_GEMMT.flatten(call)))


def _is_call(node: Any) -> bool:
    return isinstance(node, Node) and node.op in ("call_function", "call_method")


def _is_matrix(node: Any) -> bool:
    x = value(node)
    return compat.is_plain_fake(x) and x.layout == torch.strided and x.dim() >= 2


def _is_product(node: Node) -> bool:
    return (
        _is_call(node)
        and node.target in _PRODUCTS
        and len(node.args) == 2
        and not node.kwargs
        and all(map(_is_matrix, (node, *node.args)))
    )


def _is_transpose(node: Any) -> bool:
    if not (_is_call(node) and node.args and _is_matrix(node.args[0])) or node.kwargs:
        return False
    rank, rest = value(node.args[0]).dim(), node.args[1:]
    if node.target in (torch.transpose, "transpose"):
        return {axis % rank for axis in rest if isinstance(axis, int)} == {rank - 2, rank - 1}
    name = rest[0] if node.target is getattr else node.target
    return name in ("mT", torch.ops.aten.mT) or (
        rank == 2 and name in ("T", "t", torch.t, torch.ops.aten.numpy_T)
    )


def _mask(node: Any) -> _Mask | None:
    if not (_is_call(node) and node.target in _IS_UPPER and node.args and set(node.kwargs) <= {"diagonal"}):
        return None
    source, diagonal = node.args[0], node.args[1] if node.args[1:] else node.kwargs.get("diagonal", 0)
    if type(diagonal) is not int or not _is_matrix(source):
        return None
    return _Mask(source, _IS_UPPER[node.target], diagonal)


def _is_undisturbed(nodes: Sequence[Node]) -> bool:
    """Whether all may run at the last one: nothing between can write to their tensors or change a mode."""
    used = {value(x).untyped_storage() for node in nodes for x in (node, *node.all_input_nodes)}
    node = nodes[0]
    while (node := node.next) is not nodes[-1]:
        if node.op in ("placeholder", "get_attr") or _mask(node) or _is_transpose(node) or _is_product(node):
            continue
        inputs = [x for x in map(value, node.all_input_nodes) if isinstance(x, Tensor)]
        if value(node) is None or not all(
            compat.is_plain_fake(x) and x.layout == torch.strided and x.untyped_storage() not in used
            for x in inputs
        ):
            return False
    return True
