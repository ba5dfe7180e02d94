"""The derivatives of `a = Q @ R`, from its factors. Q has as many columns as R has rows, at most N."""

import torch
from torch import Tensor

from ..._products.folding import total
from ..base import mirrored
from ..exact import LOWER, UPPER, product
from ..triangular import trsm


def over_upper(x: Tensor, upper: Tensor) -> Tensor:
    """x @ inv(triu(upper))"""
    return trsm(upper, x, upper=True, left=False)


def over_transpose(x: Tensor, upper: Tensor) -> Tensor:
    """x @ inv(triu(upper)).mT"""
    return trsm(upper.mT, x, left=False)


def with_zero_columns(x: Tensor, cols: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, cols - x.shape[-1]))


def qr_gradient(q: Tensor, r: Tensor, of_q: Tensor | None, of_r: Tensor | None) -> Tensor:
    k, n = r.shape[-2:]
    if k == n:
        half = total(
            of_r is not None and product(of_r, r.mT, UPPER, LOWER),
            of_q is not None and product(q.mT, of_q, of_result=UPPER, alpha=-1.0),
        )
        return over_transpose(total(product(q, mirrored(half, upper=True)), of_q is not None and of_q), r)
    # Only the first K columns of a wide matrix move Q.
    of_r = None if of_r is None else of_r.triu()
    turn = total(
        of_q is not None and product(q.mT, of_q), of_r is not None and product(of_r, r.mT, alpha=-1.0)
    )
    square = over_transpose((turn - turn.mT).tril(-1), r[..., :k])
    return product(q, total(with_zero_columns(square, n), of_r is not None and of_r))


def qr_tangents(q: Tensor, r: Tensor, moved: Tensor) -> tuple[Tensor, Tensor]:
    k, n = r.shape[-2:]
    solved = over_upper(moved[..., :k], r[..., :k])
    inner = product(q.mT, solved)
    upper = inner.triu() + inner.tril(-1).mT
    of_q, of_square = solved - product(q, upper, of_b=UPPER), product(upper, r[..., :k], UPPER, UPPER)
    if k == n:
        return of_q, of_square
    of_rest = product(q.mT, moved[..., k:]) + product(upper - inner, r[..., k:])
    return of_q, torch.cat((of_square, of_rest), -1)
