"""What the docstrings of the public operations share."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_KEYWORDS = {
    "alpha": "the factor: a Python number, not a tensor.",
    "beta": "the factor of `c`, which is not read if this is 0.",
    "scale": "the factor of `q @ k.mT`; `D ** -0.5` by default.",
    "diagonal": "query `i` sees key `j` if `j <= i + diagonal`. Default `Tk - Tq`; 0 is `is_causal=True`.",
    "fill": "the value outside the triangle. None needs `out`, and leaves that part of it as it was.",
    "key_mask": "bool `(..., Tk)`, with no head dimension; true for the keys that count.",
    "window": "a query sees only this many keys, up to its diagonal.",
    "softcap": "a scaled score `s` becomes `softcap * tanh(s / softcap)`.",
    "sinks": "`(H,)`: one more score in each row's softmax, which has no column.",
    "segment_ids": "integer `(..., Tk)`, for `Tq == Tk`. A query sees only its own run of equal ids.",
    "out": "a tensor of the result's shape to write and return. It may overlap an input.",
    "out_dtype": "`torch.float32` for a float32 result from 16-bit operands.",
    "kernel": "the name of a kernel to force; `explain(...).candidates` lists them.",
}
_ERRORS = """Raises:
    TypeError: a wrong type or dtype. Operands share one: float16, bfloat16, float32 or float64.
    ValueError: a wrong shape, device or value, or a `kernel` that cannot serve the call.
    RuntimeError: `out` with arguments that need gradients, or a GPU older than sm_80.
"""


def documented(function: Function) -> Function:
    """Adds the common errors, and the keywords that the function's own docstring does not describe."""
    head, returns, rest = inspect.cleandoc(function.__doc__ or "").partition("Returns:")
    for name in function.__kwdefaults__ or ():
        if name in _KEYWORDS and f" {name}:" not in head:
            head += f"    {name}: {_KEYWORDS[name]}\n"
    place = "Raises:\n" if "Raises:\n" in rest else "Example:\n"
    function.__doc__ = head + returns + rest.replace(place, _ERRORS + place.removeprefix("Raises:\n"))
    return function
