"""Fits a table of coefficients to timings, through the cost model's own formula."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import scipy.optimize
import torch
from torch import Tensor

from .._jit.spec import Card
from .._products.cost_model import Coefficients, Features, microseconds
from .._products.dispatch import PRODUCTS
from .._products.problem import Traffic
from .._products.profiles import MOST_COEFFICIENT, MOST_OVERLAP, Table
from .timings import Timed
from .trials import candidates

_ITERATIONS = 250
_LEAST_COEFFICIENT = 1e-7
_FAVOR = 1.03
_OUTLIER = 0.05  # errors beyond this count in proportion, not squared
_FORGIVEN = 0.5  # of an error that all candidates of a product share, which changes no choice
# One bad choice counts for more than several near misses, up to where a wrong timing is as likely.
_BAD_REGRET, _WORST_REGRET = 0.15, 0.7
_PULL_TO_START = 0.02  # so that a coefficient that no timing tests keeps its value
# The weight of regret, and the temperature of the softmin that stands for dispatch. A cold one has no
# gradient where a choice is far off.
_STAGES = ((0.0, 1.0), (6.0, 0.12), (6.0, 0.03))


class Trial(NamedTuple):
    features: Sequence[Features]
    microseconds: float
    is_allowed: bool  # by the filters of dispatch


class Sample(NamedTuple):
    trials: list[Trial]
    weight: float

    @classmethod
    def of(cls, timed: Timed, card: Card) -> "Sample | None":
        """Timings of candidates that no longer exist are left out."""
        found, filtered = candidates(timed.product, card), PRODUCTS.filtered(timed.product, card)
        trials = [
            Trial(
                found[key][1].features,
                time / _FAVOR ** (key == timed.favorite),
                found[key][0] not in filtered,
            )
            for key, time in timed.microseconds.items()
            if key in found
        ]
        return cls(trials, timed.weight) if any(x.is_allowed for x in trials) else None

    @property
    def best(self) -> float:
        return min(x.microseconds for x in self.trials if x.is_allowed)

    def slowdown(self, table: Table) -> float:
        """The time of what dispatch would choose among these, over that of the best."""
        allowed = (x for x in self.trials if x.is_allowed)
        chosen = min(allowed, key=lambda x: sum(microseconds(own, table[own.row]) for own in x.features))
        return chosen.microseconds / self.best


def fit(start: Table, samples: Sequence[Sample], kept: Collection[str] = ()) -> Table:
    """First to the logarithms of the times. The least error does not choose best, so then also to regret.

    The `kept` rows stay as they are.
    """
    loss = _Loss(start, samples)
    most = Coefficients(*[MOST_COEFFICIENT] * len(Coefficients._fields))._replace(overlap=MOST_OVERLAP)
    logarithms = loss.start.flatten().numpy()
    bounds = [
        (own, own) if row in kept else (math.log(_LEAST_COEFFICIENT), math.log(highest))
        for own, (highest, row) in zip(logarithms, itertools.product(most, start), strict=True)
    ]
    for stage in _STAGES:
        logarithms = scipy.optimize.minimize(
            loss,
            logarithms,
            stage,
            "L-BFGS-B",
            True,
            bounds=bounds,
            options={"maxiter": _ITERATIONS},
        ).x
    rows = torch.tensor(logarithms).view_as(loss.start).exp().T.tolist()
    return {
        name: start[name] if name in kept else Coefficients(*(float(f"{x:.4g}") for x in row))
        for name, row in zip(start, rows, strict=True)
    }


class _Loss:
    """Of the logarithms of the coefficients, with its gradient."""

    def __init__(self, start: Table, samples: Sequence[Sample]) -> None:
        self.start = _tensor([*start.values()]).clamp(min=_LEAST_COEFFICIENT).log().T.contiguous()
        trials = [(index, sample.best, x) for index, sample in enumerate(samples) for x in sample.trials]
        launches = [(index, own) for index, (*_, x) in enumerate(trials) for own in x.features]
        numbers = {row: index for index, row in enumerate(start)}
        self._sample_of = torch.tensor([index for index, *_ in trials])
        self._trial_of, self._row_of = torch.tensor([(index, numbers[x.row]) for index, x in launches]).T
        traffic, others = _tensor([x.traffic for _, x in launches]), _tensor([x[2:] for _, x in launches])
        self._features = Features("", Traffic(*traffic.T.contiguous()), *others.T.contiguous())
        self._measured = _tensor([x.microseconds for *_, x in trials]).log()
        self._regret = (self._measured - _tensor([best for _, best, _ in trials]).log()).clamp(min=0)
        self._penalty = self._regret * (1 + self._regret.clamp(max=_WORST_REGRET) / _BAD_REGRET)
        self._is_allowed = torch.tensor([x.is_allowed for *_, x in trials])
        self._weights = _tensor([sample.weight for sample in samples])[self._sample_of]

    def __call__(self, values: Any, regret_weight: float, temperature: float) -> tuple[float, Any]:
        logarithms = torch.tensor(values).view_as(self.start).requires_grad_()
        of_launches = microseconds(
            self._features, Coefficients(*logarithms.exp().index_select(1, self._row_of))
        )
        estimates = torch.zeros_like(self._measured).index_add(0, self._trial_of, of_launches).log()
        nearness = (-1.5 * self._regret).exp().clamp(min=0.15)  # those that nearly win matter most
        errors = estimates - self._measured
        errors = errors - _FORGIVEN * self._total(nearness * errors) / self._total(nearness)
        loss = (nearness * self._weights.sqrt() * (errors**2 + _OUTLIER**2).sqrt()).sum()
        odds = ((self._measured - self._regret - estimates) / temperature).clamp(
            -300, 300
        ).exp() * self._is_allowed
        loss += regret_weight * (self._weights * self._penalty * odds / self._total(odds)).sum()
        loss += _PULL_TO_START * (logarithms - self.start).square().sum()
        return loss.item(), torch.autograd.grad(loss, logarithms)[0].flatten().numpy()

    def _total(self, values: Tensor) -> Tensor:
        """For each trial, over those of its sample."""
        return torch.zeros_like(values).index_add(0, self._sample_of, values).index_select(0, self._sample_of)


def _tensor(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
