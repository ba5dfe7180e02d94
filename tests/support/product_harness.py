"""Runs a Case on poisoned memory, and compares every element and the margins with float64 PyTorch."""

import itertools
import math

import torch

from tests.support.product_cases import MIRRORED, OPERAND, RESULT, SYMMETRIC
from trimat_cutlass._products.problem import describe_product, scalars_like

MARGIN = 256  # elements before and after every tensor
POISON = 0xFF  # in every byte of a result: a NaN that no arithmetic makes
FILL = -7.0


def allocate(shape, dtype, layout, placement, device):
    """An uninitialised view into a larger buffer.

    "tight" is contiguous, "padded" has gaps and 16-byte aligned lines, "odd" has an odd pitch and a
    misaligned start, and "strided" skips every other element.
    """
    *batch, lines, length = shape if layout == "r" else (*shape[:-2], shape[-1], shape[-2])
    step = 2 if placement == "strided" else 1
    pitch = {
        "tight": length,
        "padded": length // 8 * 8 + 8,
        "odd": (length + 1) | 1,
        "strided": 2 * length + 1,
    }
    strides = [pitch[placement], step]
    extent = strides[0] * (lines + (placement != "tight"))
    for size in reversed(batch):
        strides.insert(0, extent)
        extent *= size
    buffer = torch.empty(extent + 2 * MARGIN, dtype=dtype, device=device)
    view = buffer.as_strided((*batch, lines, length), strides, MARGIN + (placement == "odd"))
    return view if layout == "r" else view.mT


def _buffer(view):
    return view.as_strided((view.untyped_storage().nbytes() // view.itemsize,), (1,), 0)


def _bytes(view):
    return _buffer(view).view(torch.uint8).view(-1, view.itemsize)


def _result(case, device):
    shape = (*torch.broadcast_shapes(*case.batches), case.m, case.n)
    dtype = torch.float32 if case.wide else case.dtype
    return allocate(shape, dtype, case.layouts[2], case.placements[2], device)


def _addend(case, d):
    if case.c in (None, "d"):
        return d if case.c else None
    shape, dtype, layout, placement = {
        "row-major": (d.shape, d.dtype, "r", "padded"),
        "column-major": (d.shape, case.dtype, "c", "tight"),
        "odd": (d.shape[-2:], case.dtype, "r", "odd"),
        "row": ((1, case.n), d.dtype, "r", "tight"),
        "column": ((case.m, 1), case.dtype, "r", "tight"),
    }[case.c]
    c = allocate(shape, dtype, layout, placement, d.device)
    return c.conj() if "c" in case.conj else c


def tensors_of(case, device):
    shapes = [(case.m, case.k), (case.k, case.n)][:: 1 if case.left else -1]
    a, b = (
        allocate((*case.batches[i], *shapes[i]), case.dtype, case.layouts[i], case.placements[i], device)
        for i in range(2)
    )
    d = _result(case, device)
    a, b = (x.conj() if name in case.conj else x for name, x in (("a", a), ("b", b)))
    return {"a": a, "b": _image(case, a) if case.structure is SYMMETRIC else b, "c": _addend(case, d), "d": d}


def _image(case, x):
    return x.mH if case.hermitian else x.mT


def _with_real_diagonal(case, x, d):
    on_diagonal = _triangle(d, True, 0) & _triangle(d, False, 0)
    return x.where(~on_diagonal, x.real) if case.hermitian else x


def _scalars(case):
    return 0.5 - 1j if case.imaginary[0] else 0.5, -3 + 2j if case.imaginary[1] else -3.0


def problem_of(case, tensors):
    flags = {
        name: getattr(case, name)
        for name in ("left", "upper", "diagonal", "unit", "fills", "tf32", "b_upper", "hermitian")
    }
    if case.dtype.is_complex:
        flags["scalars"] = scalars_like(*_scalars(case))
    return describe_product(
        case.structure,
        *tensors.values(),
        **flags,
        may_cancel=case.structure is not OPERAND and case.n % 16 != 8,
    )


def _triangle(x, upper, diagonal):
    ones = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device)
    return ones.triu(diagonal) if upper else ones.tril(diagonal)


def _make_extreme(values, case, is_a):
    """Small integers stay exact at any scale, but their TF32 pieces may be subnormal, or overflow."""
    if case.extreme == "non-finite":
        for value in (math.nan, math.inf, -math.inf)[: values.numel()]:
            values.view(-1)[torch.randint(values.numel(), (2,), device=values.device)] = value
    elif case.structure is SYMMETRIC:
        values *= {"tiny": 2.0**-70, "huge": 2.0**50}[case.extreme]
    else:
        values *= {"tiny": (2.0**80, 2.0**-147), "huge": (2.0**-100, 2.0**100)}[case.extreme][is_a]


def _masked_product(x, y, of_x, of_y):
    return x.where(of_x, 0) @ y.where(of_y, 0)


def sum_of_terms(x, y, of_x, of_y):
    """x @ y over the entries that count, so that no other meets NaN or Inf."""
    x, y = x.where(of_x, 0), y.where(of_y, 0)
    in_x, in_y = ((~z.isfinite()).nonzero() for z in (x, y))
    apart = torch.cat([in_x[:, -1], in_y[:, -2]]).unique()
    total = x.index_fill(-1, apart, 0) @ y.index_fill(-2, apart, 0)
    of_x, of_y = of_x.expand(x.shape[-2:]), of_y.expand(y.shape[-2:])
    for k in apart.tolist():
        total += torch.where(of_x[:, [k]] & of_y[[k]], x[..., [k]] * y[..., [k], :], 0)
    # The other elements keep the bits that they have without NaN and Inf.
    return (
        torch.where(total.isfinite(), x.nan_to_num(0, 0, 0) @ y.nan_to_num(0, 0, 0), total)
        if len(apart)
        else total
    )


def _populate(view, case, counts=None, is_a=None):
    """Random values where `counts`, NaN elsewhere and around. Returns the values in double precision."""
    wide = torch.promote_types(view.dtype, torch.float64)
    values = torch.randn(view.shape, dtype=wide, device=view.device)
    if case.integers:
        (torch.view_as_real(values) if wide.is_complex else values).mul_(2).round_()
    if case.extreme and is_a is not None:
        _make_extreme(values, case, is_a)
    values = values.to(view.dtype)
    _buffer(view).fill_(math.nan)
    view.copy_(values if counts is None else values.where(counts, math.nan))
    return values.to(wide)


def _populate_factors(case, a, b):
    """Returns the factors in their order, and which of their entries count."""
    whole = a.new_ones((), dtype=torch.bool)
    if case.structure is not OPERAND:
        x = _populate(a, case, is_a=True)
        return (
            x,
            _image(case, x) if case.structure is SYMMETRIC else _populate(b, case, is_a=False),
            whole,
            whole,
        )
    read = _triangle(a, case.upper, case.diagonal + case.unit * (1 if case.upper else -1))
    of_a = _triangle(a, case.upper, case.diagonal)
    of_b = whole if case.b_upper is None else _triangle(b, case.b_upper, 0)
    x, y = _populate(a, case, read, is_a=True), _populate(b, case, of_b, is_a=False)
    if case.unit:
        x.diagonal(dim1=-2, dim2=-1).fill_(1)
    return (x, y, of_a, of_b) if case.left else (y, x, of_b, of_a)


def _populate_addend(case, c, d):
    if case.structure < RESULT:
        return _populate(c, case)
    inside = _triangle(d, case.upper, case.diagonal)
    return _populate(c, case, inside if c.shape[-2:] == inside.shape else None)


def _sum_tolerance(case):
    """Relative to |a| @ |b|: some units in the last place of the type that multiplies or adds."""
    if case.tf32:
        return 2**-9
    if case.dtype.itemsize == 2:
        return 2**-19 + case.k * 2**-26  # tensor cores truncate their running sum
    return 2**-43 if case.dtype.to_real() == torch.float64 else 2**-18


def _expectation(case, tensors, alpha, beta):
    """Fills the inputs. Returns the right result, the error allowed, and which elements are written."""
    a, b, c, d = tensors.values()
    x, y, *masks = _populate_factors(case, a, b)
    z = _populate_addend(case, c, d) if case.c else torch.zeros((), device=d.device)
    # The search for NaN and Inf waits for the GPU, which is slow where many workers share it.
    product = sum_of_terms if case.extreme == "non-finite" else _masked_product
    exact = _with_real_diagonal(case, alpha * product(x, y, *masks) + beta * z, d)
    if case.integers:  # every sum is exact, so only the last rounding is left
        exact, allowed = exact.to(d.dtype).to(exact.dtype), torch.zeros_like(exact.real)
    else:
        limits = torch.finfo(d.dtype)
        magnitude = abs(alpha) * product(x.abs(), y.abs(), *masks) + abs(beta) * z.abs()
        allowed = _sum_tolerance(case) * magnitude + limits.eps / 2 * (exact.abs() + limits.tiny)
    if case.structure in (SYMMETRIC, MIRRORED):
        inside = _triangle(d, case.upper, 0)
        exact, allowed = exact.where(inside, _image(case, exact)), allowed.where(inside, allowed.mT)
    written = torch.ones(d.shape[-2:], dtype=torch.bool, device=d.device)
    if case.structure is RESULT:
        inside = _triangle(d, case.upper, case.diagonal)
        exact, allowed = exact.where(inside, FILL), allowed.where(inside, 0)
        written = written if case.fills else inside
    return exact, allowed, written


def _where(mask):
    indices = mask.nonzero()
    box = ", ".join(
        f"{low}..{high}" for low, high in zip(*(x.tolist() for x in indices.aminmax(dim=0)), strict=True)
    )
    return f"{len(indices)} of {mask.numel()} in [{box}]"


def find_fault(case, tensors, run):
    """Calls `run(tensors, alpha, beta, fill)` twice, into two results. Returns what is wrong, or None."""
    alpha, beta = _scalars(case)
    if case.dtype == torch.float64 and (case.m + case.n + case.k) % 3:  # sm90 then stores in another way
        alpha = 1.0
    exact, allowed, written = _expectation(case, tensors, alpha, beta)
    first, second = (_result(case, exact.device) for _ in range(2))
    for d in (first, second):
        _bytes(d).fill_(POISON)
        if case.c == "d":
            d.copy_(tensors["c"])
            if not written.all():  # the part that must stay as it is stays poison
                poison = _result(case, exact.device)
                _bytes(poison).fill_(POISON)
                d.copy_(d.where(written, poison))
        run(tensors | {"d": d, "c": d if case.c == "d" else tensors["c"]}, alpha, beta, FILL)

    stray = (_bytes(first) != POISON).any(dim=1)
    touched = stray.as_strided(first.shape, first.stride(), first.storage_offset())
    right = (first - exact).abs() <= allowed
    if case.extreme == "non-finite":
        is_nan, was_nan = (~x.isfinite() if x.is_complex() else x.isnan() for x in (first, exact))
        right |= (first == exact) | (is_nan & was_nan)
    faults = {
        "wrong": written & ~right,
        "hidden but written": touched & ~written,
    }
    touched.fill_(False)
    faults["written outside the result, by offset"] = stray
    faults["different in a second run, by offset"] = (_bytes(first) != _bytes(second)).any(dim=1)
    if case.structure in (SYMMETRIC, MIRRORED):
        faults["not symmetric"] = (first != _image(case, first)) & ~(first.isnan() & first.mT.isnan())
    found = torch.stack([mask.any() for mask in faults.values()]).tolist()
    for name, mask in itertools.compress(faults.items(), found):
        if name != "wrong":
            return f"{name}: {_where(mask)}"
        at = tuple(mask.nonzero()[0].tolist())
        values = f"{first[at].item():.9g} for {exact[at].item():.9g} at {at}"
        return f"{name}: {_where(mask)}, {(mask & first.isnan()).sum()} NaN, first {values}"
    return None
