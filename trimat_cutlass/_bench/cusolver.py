"""cuSOLVER's Cholesky without PyTorch's passes around it. It is a peer in the benchmark and nothing else."""

import ctypes
import functools
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from .._torch.sample import Contender, Peers, Sample, Variant
from .cublas import TYPES

_LOWER = 0


@functools.cache
def _library() -> Any:
    # PyTorch loads its copy on first use. The soname is one behind CUDA's version.
    torch.linalg.cholesky_ex(torch.ones(1, 1, device="cuda"))
    return ctypes.CDLL(f"libcusolver.so.{int(str(torch.version.cuda).split('.')[0]) - 1}")


def _call(routine: str, *arguments: Any) -> None:
    converted = (ctypes.c_void_p(x.data_ptr()) if isinstance(x, Tensor) else x for x in arguments)
    if status := getattr(_library(), f"cusolverDn{routine}")(*converted):
        raise RuntimeError(f"cusolverDn{routine} failed with status {status}")


def _stream() -> int:
    return torch.cuda.current_stream().cuda_stream


class _Potrf:
    """It works in place, so each call copies the matrices first. All else is made ahead."""

    def __init__(self, a: Tensor) -> None:
        self._a, self._copy, self._handle = a, torch.empty_like(a), ctypes.c_void_p()
        _call("Create", ctypes.byref(self._handle))
        weakref.finalize(self, _library().cusolverDnDestroy, self._handle)
        letter, n, count = TYPES[a.dtype][0], a.size(-1), math.prod(a.shape[:-2])
        start, info = (self._handle, _LOWER, n), a.new_empty(count, dtype=torch.int32)
        if count > 1:
            pointers = self._copy.data_ptr() + n * n * a.itemsize * torch.arange(count, device=a.device)
            self._factor = functools.partial(_call, f"{letter}potrfBatched", *start, pointers, n, info, count)
        else:
            size = ctypes.c_int()
            _call(f"{letter}potrf_bufferSize", *start, self._copy, n, ctypes.byref(size))
            work = a.new_empty(size.value)
            self._factor = functools.partial(_call, f"{letter}potrf", *start, self._copy, n, work, size, info)

    def __call__(self) -> Tensor:
        """The factor is in the lower triangle."""
        self._copy.copy_(self._a)
        _call("SetStream", self._handle, ctypes.c_void_p(_stream()))
        self._factor()
        return self._copy.mT


def _serves(a: Tensor) -> bool:
    return a.is_cuda and a.dtype in TYPES


def peers(op: str, sample: Sample) -> Peers:
    if op != "cholesky_ex" or sample.make.variant != Variant() or not _serves(sample.args[0]):
        return {}
    return {"cusolver potrf": Contender(_Potrf(sample.args[0]), sample.references, lambda x: (x.tril(),))}
