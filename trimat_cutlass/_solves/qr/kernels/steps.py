"""The two steps that the plans are made of, by the naive kernel."""

from ...._plan.builder import Builder
from ...._plan.matrix import Matrix
from ...._plan.raw_layout import RawTensor
from ..problem import Factorization, Formation, Kind
from . import reference


def factor(step: Factorization, builder: Builder) -> None:
    _launch(builder, Kind.GEQRF, step.batch, ("x", "tau"), a=step.a, x=step.x, tau=step.tau)


def form_q(step: Formation, builder: Builder) -> None:
    _launch(builder, Kind.HOUSEHOLDER_PRODUCT, step.batch, ("q",), a=step.reflectors, tau=step.tau, q=step.q)


def _launch(
    builder: Builder, kind: Kind, batch: tuple[int, ...], results: tuple[str, ...], **matrices: Matrix
) -> None:
    raw = {
        name: RawTensor(
            name, x.dtype, (*batch, x.rows, x.cols), (*x.batch_strides, x.row_stride, x.col_stride)
        )
        for name, x in matrices.items()
    }
    with builder:
        at = {name: x.pointer(batch, name in results) for name, x in matrices.items()}
        reference.launch(builder, kind, raw, at)
