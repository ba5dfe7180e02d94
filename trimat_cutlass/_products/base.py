"""What all products share: their lowering, their `torch` kernel and what `verify` expects of them."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._plan.family import Family
from .._torch.call_cache import tf32_allowed
from .._torch.operation import Call, Expectation, KernelOperation, Lowering, Operation
from .bounds import error_bound, exact_and_magnitude
from .form import Form
from .problem import Product, Structure, describe_product, scalars_like

WITH_COMPLEX = (*Operation.dtypes, torch.complex64, torch.complex128)


@functools.cache
def _kernels() -> Family[Any]:
    from .dispatch import PRODUCTS

    return PRODUCTS


class ProductOperation(KernelOperation):
    sources: tuple[int, ...] = (0, 1, 2)  # the tensors of the call that a, b and c are views of
    reads_conjugates = True
    may_cancel = False  # see Product

    @abc.abstractmethod
    def form(self, call: Call, result: Tensor) -> Form: ...

    @abc.abstractmethod
    def coefficients(self, call: Call) -> Callable[..., tuple[Any, Any, Any]]:
        """A function from the scalars of any call with these shapes to alpha, beta and fill."""

    @abc.abstractmethod
    def own_gradients(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
        """It may round `grad` to the operands' dtype."""

    def gradients(
        self, call: Call, result: Tensor | None, grad: Tensor, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        if call.tensors[0].dtype != torch.float16 or grad.dtype != torch.float32:
            return self.own_gradients(call, grad, needed)
        # float16 lacks the range of such a gradient, which only its product may bring back.
        wide = tuple(x if x is None else x.float() for x in call.tensors)
        found = self.own_gradients(call._replace(tensors=wide, out_dtype=None), grad, needed)
        return [x if x is None else x.to(like.dtype) for x, like in zip(found, call.tensors, strict=True)]

    def lower(self, call: Call, *results: Tensor) -> Lowering:
        form, coefficients = self.form(call, *results), self.coefficients(call)
        alpha, beta, fill = coefficients(*call.scalars)
        problem = describe_product(
            *form[:5],
            left=form.left,
            upper=form.upper,
            diagonal=form.diagonal,
            unit=form.unit,
            fills=fill is not None,
            b_upper=form.b_upper,
            summed=form.summed,
            may_cancel=self.may_cancel,
            tf32=tf32_allowed(form.a.dtype),
            hermitian=form.hermitian,
            scalars=scalars_like(alpha, beta, fill) if form.a.is_complex() else Product.SCALARS,
        )

        def scalars(*given: Any) -> tuple[float, ...]:
            alpha, beta, fill = coefficients(*given)
            return alpha.real, alpha.imag, beta.real, beta.imag, 0.0 if fill is None else fill

        a, b = (self.sources[0], form.a), (self.sources[1], form.b)
        c = None if form.c is None else (self.sources[2], form.c)
        return Lowering(problem, (a, b, c, (len(call.tensors), form.d)), scalars)

    def family(self) -> Family[Any]:
        return _kernels()

    def compute(self, call: Call, *results: Tensor) -> None:
        form = self.form(call, *results)
        alpha, beta, fill = self.coefficients(call)(*call.scalars)
        dtype = torch.promote_types(form.d.dtype, torch.float32)
        value, d = form.product(dtype), form.d
        if form.summed is not None:
            value = value.sum(-3)
        if alpha != 1:
            value = form.with_real_diagonal(value).mul_(alpha)
        if form.c is not None:
            value = value + beta * form.with_real_diagonal(form.c.to(dtype).expand(d.shape))
        if form.structure >= Structure.SYMMETRIC:
            value = form.with_real_diagonal(value)
            value = torch.where(form.triangle(d), value, value.mH if form.hermitian else value.mT)
        elif form.structure is Structure.RESULT:
            rest = d if fill is None else d.new_full((), fill, dtype=torch.float64).to(d.dtype)
            value = torch.where(form.triangle(d), value.to(d.dtype), rest)
        d.copy_(value)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        exact, magnitude = exact_and_magnitude(call, self.operands, reference)
        form = self.form(call, exact)
        alpha, beta, _ = self.coefficients(call)(*call.scalars)
        bound = error_bound(form, exact, magnitude, alpha, beta, call.dtype)
        return [Expectation(exact, bound)]

    def kept(self, call: Call) -> Tensor:
        form = self.form(call, call.out)
        return ~form.triangle(form.d) & (form.structure is Structure.RESULT)
