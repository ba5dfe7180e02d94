"""The optimizer, which sorts its parameters into stacks of equal matrices."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim.optimizer import ParamsT
from torch.overrides import handle_torch_function, has_torch_function

from .._torch.compat import hidden_from_dynamo, is_watched
from .._torch.entry import is_distributed
from . import _composed, _fused
from ._newton_schulz import COEFFICIENTS, Coefficients, even_share, most_matrices
from ._rule import Group, Rule, Weight

_MOMENTUM = "momentum_buffer"
_fused_layout, _fused_step = hidden_from_dynamo(_fused.layout_of), hidden_from_dynamo(_fused.step)


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, with the same arguments and `state_dict`.

    Args:
        params: `(M, N)` matrices, or groups. A group may hold more dimensions if it says `matrices="stacked"`
            (the last two are the matrices) or `"flattened"` (the first against the rest).
        lr, weight_decay, momentum, nesterov: as in SGD, with decoupled decay. `lr` may be a tensor.
        ns_coefficients, eps, ns_steps: those of `orthogonalize`, which each update goes through.
        adjust_lr_fn: how `lr` follows the shape: "original" or None, "match_rms_adamw", "spectral_unclamped".
    Raises: `ValueError` for a bad option or shape; in `step`, `RuntimeError` for sparse or complex gradients.
    Example:
        >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
        >>> optimizer = tc.optim.Muon([weight], lr=0.02)
        >>> weight.trace().backward()
        >>> optimizer.step()
        >>> weight.diagonal().sign().tolist()
        [-1.0, -1.0]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # A refused group must not stay.
        Rule.of(group)
        _check_signs(group)
        self.param_groups.append(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would round the momentum to its parameter's dtype, though the gradient's may be wider."""
        averages: dict[Tensor, Tensor] = {}

        def set_aside(_: Any, stored: dict[str, Any]) -> dict[str, Any]:
            keys, params = (
                chain.from_iterable(group["params"] for group in groups)
                for groups in (stored["param_groups"], self.param_groups)
            )
            states = dict(stored["state"])
            for key, param in zip(keys, params, strict=False):  # PyTorch reports a difference
                if isinstance(states.get(key, {}).get(_MOMENTUM), Tensor):
                    states[key] = dict(states[key])
                    averages[param] = states[key].pop(_MOMENTUM)
            return {**stored, "state": states}

        def put_back(_: Any) -> None:
            for param, average in averages.items():
                self.state[param][_MOMENTUM] = average.to(param.device)

        # As the innermost hooks, so that those of the caller see the whole state.
        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not is_compiling() and has_torch_function((self,)):
            # A function mode, such as that of torch.set_default_device, sees one call and then steps aside.
            handle_torch_function(Muon._step_groups, (self,), self)
        else:
            self._step_groups()
        return loss

    def _step_groups(self) -> None:
        # Groups can be edited or loaded. All are checked first, so that an error leaves no half-made step.
        checked = [(Rule.of(group), _by_shape(group)) for group in self.param_groups]
        # The rest is done shape by shape, so that the card starts early.
        for rule, shapes in checked:
            for params in shapes:
                _step([self._weight(param) for param in params], rule)

    def _weight(self, param: Any) -> Weight:
        state, grad = self.state[param], param.grad
        if _MOMENTUM not in state:
            state[_MOMENTUM] = torch.zeros_like(param if is_distributed(param) else grad, dtype=grad.dtype)
        elif state[_MOMENTUM].dtype != grad.dtype:  # as loaded
            state[_MOMENTUM] = state[_MOMENTUM].to(grad.dtype)
        return Weight(param, grad, state[_MOMENTUM])


def _step(weights: list[Weight], rule: Rule) -> None:
    may_fuse = rule.schedule.in_float16 and not (is_compiling() or is_watched())
    for alike in _alike(weights):
        layout = _fused_layout(alike[0], rule.flattened) if may_fuse else None
        # One launch would write a parameter that is listed twice from two places.
        if layout and len({weight.param.data_ptr() for weight in alike}) < len(alike):
            layout = None
        param = alike[0].param
        matrices, rows, cols = rule.as_matrices(param)
        most = most_matrices(rows, cols, rule.schedule, 0 if layout else _composed.OWN_BYTES) // matrices
        if is_distributed(param):
            most = max(most, param.device_mesh.size())
        if not most:
            for weight in alike:
                _step(_halves(weight), rule)
            continue
        share = even_share(len(alike), most)
        for start in range(0, len(alike), share):
            if layout:
                _fused_step(alike[start : start + share], layout, rule, rule.lr_factor(rows, cols))
            else:
                _composed.step(alike[start : start + share], rule, rule.lr_factor(rows, cols))


def _alike(weights: list[Weight]) -> Iterable[list[Weight]]:
    """In lists that can be stacked. Every rank finds the same lists."""
    lists: dict[Hashable, list[Weight]] = defaultdict(list)
    for weight in weights:
        param = weight.param
        if is_distributed(param):
            lists[param.shape, param.device_mesh, param.placements].append(weight)
        else:
            lists[tuple(map(_fused.likeness, weight))].append(weight)
    return lists.values()


def _halves(weight: Weight) -> list[Weight]:
    """Of more matrices than one stack holds."""
    axis = next(axis for axis, size in enumerate(weight.param.shape) if size > 1)
    return [Weight(*half) for half in zip(*(x.chunk(2, axis) for x in weight), strict=True)]


def _check_signs(group: Group) -> None:
    """Only of a new group: a schedule may end a rounding error below zero."""
    for name in ("lr", "weight_decay", "momentum"):
        if not group[name] >= 0:
            raise ValueError(f"{name} is {group[name]}; expected 0 or more")


def _by_shape(group: Group) -> list[list[Tensor]]:
    """The parameters that have a gradient."""
    lists = defaultdict(list)
    for param in group["params"]:
        if (grad := param.grad) is None:
            continue
        # RuntimeError, as from torch.optim.Muon.
        if grad.is_complex() or grad.layout != torch.strided:
            raise RuntimeError(
                f"a gradient is a {grad.layout} tensor of {grad.dtype}; expected a dense, real one"
            )
        if not (grad.is_cuda or grad.is_cpu or grad.is_meta):
            raise RuntimeError(f"a gradient is on {grad.device}; expected a CUDA or CPU tensor")
        lists[param.shape].append(param)
    return [params for shape, params in lists.items() if 0 not in shape]
