"""Every private name of PyTorch that this package uses.

A release that drops one cannot break the import. Where a public way round exists, calls only get slower.
Where none does, the feature that needs the name raises an error that says so.
"""

import contextlib
import functools
import operator
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _private(name: str, otherwise: Any = None) -> Any:
    def missing(*args: Any) -> Any:
        raise RuntimeError(
            f"this needs {name}, which PyTorch {torch.__version__} lacks; update trimat_cutlass"
        )

    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return otherwise or missing


def _maybe() -> bool:
    """The safe answer to whether something watches a call: the dispatcher then finds out."""
    return True


def _softmax_gradient(grad: Tensor, probs: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return probs * (grad - (grad * probs).sum(dim, keepdim=True))


def _raise_unless_factored(info: Tensor, name: str, is_matrix: bool) -> None:
    for index in info.flatten().nonzero()[:1, 0].tolist():
        place = info.flatten()[index]
        fault = f"the diagonal element {place} is zero, so the matrix is singular"
        if "cholesky" in name:
            fault = f"the leading minor of order {place} is not positive-definite"
        raise torch.linalg.LinAlgError(  # type: ignore[attr-defined]
            f"{name}: {'' if is_matrix else f'(Batch element {index}): '}{fault}"
        )


_dispatch_modes = _private("torch._C:_len_torch_dispatch_stack", _maybe)
_function_modes = _private("torch._C:_is_torch_function_mode_enabled", _maybe)
_transforms = _private("torch._C:_are_functorch_transforms_active", _maybe)
_is_tracing = _private("torch._C:_is_tracing", torch.jit.is_tracing)
_disable_dynamo = _private("torch:_disable_dynamo", torch.compiler.disable)
_below_autograd = _private("torch._C:_AutoDispatchBelowAutograd")
unrecorded = _private("torch._C:_AutoDispatchBelowADInplaceOrView")

any_autocast = _private("torch._C:_is_any_autocast_enabled", _maybe)
increment_versions = _private("torch._C:_increment_version", torch.autograd.graph.increment_version)
fp32_precision = _private(
    "torch._C:_get_fp32_precision_getter", lambda backend, op: torch.backends.cuda.matmul.fp32_precision
)
current_stream = _private(
    "torch._C:_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
_current_gpu = _private("torch._C:_cuda_getDevice", torch.cuda.current_device)
_empty_on_current_gpu = _private(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
softmax_gradient = _private("torch:_softmax_backward_data", _softmax_gradient)
raise_unless_factored = _private("torch:_linalg_check_errors", _raise_unless_factored)
slogdet_with_factors = _private("torch:_linalg_slogdet")
ORDERED_EFFECT = _private("torch._library.effects:EffectType.ORDERED")
is_functionalized = _private("torch:_is_functional_tensor", lambda x: False)
# Without these, gradients still work, but not under torch.func.
_SingleLevelFunction = _private("torch.autograd.function:_SingleLevelFunction", torch.autograd.Function)
single_level = _private(
    "torch._functorch.utils:enable_single_level_autograd_function", contextlib.nullcontext
)
forward_mode_is_on = _private("torch._C:_is_fwd_grad_enabled", _maybe)
set_forward_mode = _private("torch.autograd.forward_ad:_set_fwd_grad_enabled", contextlib.nullcontext)
_graph_task = _private("torch._C:_current_graph_task_id", lambda: 0)
has_names = _private("torch:Tensor.has_names", lambda x: False)  # named tensors are gone from newer releases
close_library = _private("torch.library:Library._destroy")
_running_node = _private("torch._C:_current_autograd_node", lambda: None)
_will_run = _private("torch._C:_will_engine_execute_node", lambda node: True)
saved_tensors_hooks = _private("torch._C:_autograd._top_saved_tensors_default_hooks", lambda _: True)
_kernel_for = _private("torch._C:_dispatch_get_computed_kernel_for_dispatch_key", torch.library.get_kernel)

_BUILT_IN = re.compile(r"[/\\](aten[/\\]src[/\\]ATen|torch[/\\]csrc)[/\\]")
_PYTORCHS_OVERRIDE = re.compile(r"[/\\]torch[/\\]_native[/\\]")


class SingleLevelFunction(_SingleLevelFunction):  # type: ignore[misc, valid-type]
    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        """PyTorch's private base class lacks it."""
        return (ctx._autograd_function_id,)


def has_tangents() -> bool:
    """Whether any tensor may."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_in_backward() -> bool:
    return _graph_task() != -1


def is_running(node: Any) -> bool:
    """Whether the engine has called this node itself."""
    return _running_node() is node


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass goes on to this node, or returns the gradient that reaches it."""
    try:
        return _will_run(node)
    except RuntimeError:  # its answer for a leaf whose gradient autograd.grad returns
        return True


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer must see the calls of this thread."""
    return (
        _dispatch_modes()
        or _function_modes()
        or _transforms()
        or _is_tracing()
        or getattr(forward_ad, "_current_level", 0) >= 0
    )


@functools.cache
def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """torch.empty_strided on a device, by Inductor's short cut where that applies."""
    index = device.index if device.type == "cuda" else None

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if index is not None and index == _current_gpu():
            return _empty_on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def watched_alias(x: Tensor) -> tuple[Tensor, Callable[[], bool]]:
    """An alias that autograd does not guard, and a test for changes in place that keeps no memory alive."""
    counter = x.detach()
    counter.data = torch.empty(0, dtype=x.dtype, device="cpu")
    version = getattr(counter, "_version", None)
    return x.data, lambda: version is None or counter._version != version


def _redispatch(guard: Any, keyset: str, overload: Any, keys: Any, *args: Any) -> Any:
    with guard():
        later = getattr(torch._C, keyset, None)
        return overload(*args) if later is None else overload.redispatch(keys & later, *args)


below_autograd = functools.partial(_redispatch, _below_autograd, "_after_autograd_keyset")
below_views = functools.partial(_redispatch, unrecorded, "_after_ADInplaceOrView_keyset")


_is_excluded = _private("torch._C:_dispatch_tls_is_dispatch_key_excluded", lambda key: False)
_set_excluded = _private("torch._C:_SetExcludeDispatchKeyGuard")
_CONJUGATE, _NEGATIVE = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative


def with_lazy_views(function: Callable[..., Any]) -> Callable[..., Any]:
    """Below a dispatch mode, PyTorch's operations would take a conjugated or negated view for its memory."""

    def call(*args: Any) -> Any:
        if not _is_excluded(_CONJUGATE):
            return function(*args)
        with _set_excluded(_CONJUGATE, False), _set_excluded(_NEGATIVE, False):
            return function(*args)

    return call


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break Dynamo would trace the launcher. Disabling it imports it, so only once it is in."""
    disabled = _disable_dynamo(function)
    return lambda *args: (disabled if "torch._dynamo" in sys.modules else function)(*args)


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out of a function and all that it calls, at no cost to a call and without importing it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


key_bits = _private("torch._C:DispatchKeySet.raw_repr", str)


def key_set(*names: str) -> Any:
    """The dispatch keys of these names, as a kernel gets them."""
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets)


def key_number(name: str) -> int:
    return int(getattr(torch._C.DispatchKey, name))


def backend_selector(backend: str) -> Callable[[Any], tuple[Any, bool]]:
    """From the keys of a BackendSelect kernel: those below it, and whether they lead to this backend."""
    own, wanted = torch._C.DispatchKey.BackendSelect, getattr(torch._C.DispatchKey, backend)
    return lambda keys: (below := keys.remove(own), below.highestPriorityTypeId() == wanted)


def _overload(name: str) -> Any:
    operation, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, operation), overload or "default")


def redispatcher(name: str) -> Callable[..., Any]:
    """Calls this operation of aten with the dispatch keys that come as its first argument."""
    return _overload(name).redispatch


@functools.cache
def _kernel_finder(name: str, key: str) -> Callable[[], Any]:
    return functools.partial(_kernel_for, f"aten::{name}", getattr(torch._C.DispatchKey, key))


def kernel_origin(name: str, key: str) -> str:
    """Tells where the kernel that serves this operation of aten was registered. Without one it is empty."""
    try:
        return repr(_kernel_finder(name, key)())
    except RuntimeError:
        return ""


def registrations_stamp(listed_as: str) -> tuple[int, ...]:
    """It changes when Python registers a kernel as "aten/NAME/KEY", or native code is loaded that may."""
    listed = torch.library._impls
    return listed_as in listed, len(listed), len(sys.modules), len(torch.ops.loaded_libraries)


def is_built_in(name: str, key: str) -> bool:
    return _BUILT_IN.search(kernel_origin(name, key)) is not None


def is_pytorchs(name: str, key: str) -> bool:
    """Built in, or one of the overrides that PyTorch makes itself, as for bmm from 2.13 on."""
    origin = kernel_origin(name, key)
    return bool(_PYTORCHS_OVERRIDE.search(origin) or _BUILT_IN.search(origin))


def implement_unlisted(library: Any, name: str, kernel: Callable[..., Any], with_keyset: bool) -> None:
    """Registers a kernel at the library's key, so that another library can still register its own there.

    Under a mode, PyTorch looks a Python kernel up by the key that `impl` was given, and would mix the two up.
    "Undefined" stands for the library's key and is nobody else's, but serves only one kernel of an operation.
    """
    key = library.dispatch_key if library.dispatch_key.startswith("Autograd") else "Undefined"
    library.impl(name, kernel, key, with_keyset=with_keyset, allow_override=True)
    torch.library._impls.difference_update(library._op_impls)  # 2.11 refuses a second kernel that is listed
    library._op_impls.clear()


def forget_kernels(name: str) -> None:
    """While tracing, PyTorch remembers which keys of an operation have kernels.

    For one that has gone it would call the key's fallback, and Autograd's records no gradient.
    """
    getattr(_overload(name), "_dispatch_cache", {}).clear()


def before_inductor(change: Callable[[Any], None]) -> None:
    """Has torch.compile's default backend show each of Dynamo's graphs to `change` first."""
    backend: Any = torch._TorchCompileInductorWrapper
    compile_graph = backend.__call__

    @functools.wraps(compile_graph)
    def changed_first(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self) is backend:  # a subclass compiles ahead of time, for a runtime without Python
            change(graph)
        return compile_graph(self, graph, *args, **kwargs)

    backend.__call__ = changed_first


@contextlib.contextmanager
def as_in_aot_autograd() -> Iterator[None]:
    """For both passes on fake tensors: by PyTorch's Python decompositions, in this thread, and uncompiled."""
    decomposing = _private("torch._dispatch.python:enable_python_dispatcher", contextlib.nullcontext)
    uncompiled = _private("torch._dynamo.compiled_autograd:_disable", contextlib.nullcontext)
    with decomposing(), uncompiled(), torch.autograd.set_multithreading_enabled(False):
        yield


def example_value(node: Any) -> Any:
    """The fake tensor that Dynamo has recorded for a node of its graph. Anything else has None."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None


def set_example_value(node: torch.fx.Node, value: Tensor) -> None:
    node.meta["example_value"] = value


def size_hint(size: Any) -> int:
    """The size that is being compiled for, with no guard on it. One that depends on data counts as 0."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def guard_compiled_code(module: str, name: str) -> None:
    """Has Dynamo use what it is compiling now only while this global keeps its value."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import tls

    if translator := getattr(tls, "current_tx", None):
        install_guard(
            AttrSource(translator.import_source(module), name).make_guard(GuardBuilder.CONSTANT_MATCH)
        )


def group_named(name: str) -> Any:
    """The process group with this `group_name`, which is how an op's schema can take one."""
    return _private("torch.distributed.distributed_c10d:_resolve_process_group")(name)


def is_plain_fake(x: Any) -> bool:
    """Whether this stands for an ordinary tensor in a graph that is being compiled."""
    return type(x) is torch._subclasses.FakeTensor
