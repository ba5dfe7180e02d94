"""Arrays of other libraries, such as CuPy and JAX, taken without a copy."""

from typing import Any

import torch


def is_foreign(x: Any) -> bool:
    return x is not None and not isinstance(x, torch.Tensor) and hasattr(x, "__dlpack__")


def as_tensor(name: str, x: Any) -> Any:
    """A tensor on a foreign array's memory, for which the current stream waits; anything else as it is."""
    if not is_foreign(x):
        return x
    if not hasattr(x, "__dlpack_device__"):
        raise TypeError(
            f"{name} has type {type(x).__name__}, which holds no memory; expected a torch.Tensor or a DLPack "
            "array. Call this function outside of jax.jit, jax.vmap and jax.grad, or use trimat_cutlass.jax"
        )
    if any(stride < 0 for stride in getattr(x, "strides", ())):
        raise ValueError(f"{name} has strides {x.strides}; expected none negative, so pass a copy")
    if name == "out" and not _is_writable(x):
        raise ValueError(f"out is a read-only {type(x).__name__}; expected an array that can be written")
    return torch.from_dlpack(x)


def _is_writable(array: Any) -> bool:
    # JAX marks its immutable arrays by offering `at` for functional updates.
    return getattr(getattr(array, "flags", None), "writeable", not hasattr(array, "at"))


def release(array: Any, device: torch.device) -> None:
    """Makes the array's stream, if it names one, wait for our work: its owner may read or free it next."""
    if device.type != "cuda":
        return
    try:
        handle = array.__cuda_array_interface__.get("stream")
    except (AttributeError, KeyError, RuntimeError, TypeError):  # that protocol lacks some dtypes
        return
    if handle is None:
        return
    # In that protocol 1 is the legacy default stream, which is PyTorch's default.
    theirs = torch.cuda.default_stream(device) if handle == 1 else torch.cuda.ExternalStream(handle, device)
    ours = torch.cuda.current_stream(device)
    if theirs.cuda_stream != ours.cuda_stream:
        theirs.wait_stream(ours)
