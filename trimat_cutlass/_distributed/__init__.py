"""One matrix across many ranks. docs/internals/distributed.md has the method."""

from typing import Any

from .._products.ops import _HERK, _SYRK, _TRMM
from .._solves.cholesky import _CHOLESKY
from .._solves.factored import _INVERSE, _SOLVE
from .._solves.triangular import _TRSM
from .._torch.operation import Call, Operation


def _across_ranks(op: Operation, call: Call) -> Any:
    from .dtensors import apply_across_ranks  # DTensor takes longer to import than all of this package

    return apply_across_ranks(op, call)


for _op in (_CHOLESKY, _TRSM, _SOLVE, _INVERSE, _TRMM, _SYRK, _HERK):
    _op.across_ranks = _across_ranks
