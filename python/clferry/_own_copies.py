"""Blocking copies that an array library makes sooner than the engine would.

These run before the ends have been described, which would cost a short copy too much. Each gives None
for ends that it is not sure of, and the engine's path then copies them or says what is wrong.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from ._arrays import opencl
from ._arrays import torch as tensors
from ._arrays.end import loaded_class, span_and_nesting
from ._engine import engine
from ._running import Report, is_nothing_in_flight

# Up to this length, a driver moves pageable memory about as quickly as the engine's threads do.
SHORT = 4 << 20

# It takes the source, the destination, and whether their layouts are awkward. It gives the route.
_Copier = Callable[[Any, Any, bool], str | None]


def are_allowed() -> bool:
    """A library knows nothing of the engine's order, so there must be no transfer to overtake."""
    return is_nothing_in_flight() and engine().is_quiet()


def copy(src: Any, dst: Any, is_awkward: bool = False) -> Report | None:
    """A copy between awkward layouts is taken however long it is."""
    kinds: tuple[Any, Any] = type(src), type(dst)
    if (copier := _copier_of(*kinds)) is None or src.shape != dst.shape or not are_allowed():
        return None
    began = time.perf_counter()
    if (route := copier(src, dst, is_awkward)) is None:
        return None
    size = dst.nbytes
    return Report(route, size, time.perf_counter() - began, size)


@functools.cache
def _library_of(kind: type) -> str | None:
    """A subclass may hold more than its elements, so only a library's own classes count."""
    classes = [
        ("numpy", "ndarray"),
        ("torch", "Tensor"),
        ("torch.nn", "Parameter"),
        ("cupy", "ndarray"),
        ("pyopencl.array", "Array"),
    ]
    found = (module for module, name in classes if kind is loaded_class(module, name))
    return next(found, "").partition(".")[0] or None


@functools.cache
def _copier_of(src: type, dst: type) -> _Copier | None:
    kinds: tuple[Any, Any] = src, dst
    libraries = frozenset(map(_library_of, kinds))
    if libraries == {"numpy", "pyopencl"}:
        return _by_opencl
    if libraries == {"numpy"}:
        return _by_numpy
    copiers = {"torch": _by_torch, "cupy": _by_cupy}
    others = list(libraries - {"numpy"})
    return copiers.get(others[0] or "") if len(others) == 1 else None


def _holds_plain_numbers(array: Any) -> bool:
    return bool(array.dtype.kind in "biufc" and array.dtype.isnative)


def is_simple(array: Any) -> bool:
    """Whether it is a contiguous array of numbers, of NumPy, CuPy or PyOpenCL, and is not empty."""
    kind: Any = type(array)
    if _library_of(kind) in (None, "torch") or not array.size:
        return False
    flags = array.flags
    return (flags.c_contiguous or flags.f_contiguous) and _holds_plain_numbers(array)


def is_simple_numpy(array: Any) -> bool:
    return type(array) is loaded_class("numpy", "ndarray") and is_simple(array)


def _is_short_and_alike(src: Any, dst: Any) -> bool:
    """Whether one command can copy them, and is the quickest way."""
    if not 0 < src.nbytes <= SHORT or src.dtype != dst.dtype or not _holds_plain_numbers(src):
        return False
    if src.ndim == 1:
        return bool(src.strides == dst.strides == (src.dtype.itemsize,))
    ours, theirs = src.flags, dst.flags
    return bool(
        ours.c_contiguous and theirs.c_contiguous or ours.f_contiguous and theirs.f_contiguous
    )


def _has_separate_elements(array: Any) -> bool:
    return span_and_nesting(array.shape, array.strides, array.itemsize)[1]


def _by_numpy(src: Any, dst: Any, is_awkward: bool) -> str | None:
    if src.nbytes > SHORT and not is_awkward:
        return None
    if src.dtype != dst.dtype or not _holds_plain_numbers(src) or not dst.flags.writeable:
        return None
    numpy = sys.modules["numpy"]
    # NumPy overwrites some overlapping sources before it has read them.
    if not _has_separate_elements(dst) or numpy.may_share_memory(src, dst):
        return None
    numpy.copyto(dst, src)
    return "library"


def _by_torch(src: Any, dst: Any, is_awkward: bool) -> str | None:
    if src.dtype is not dst.dtype:
        if tensors.can_wrap(src):
            src = sys.modules["torch"].from_numpy(src)
        elif tensors.can_wrap(dst):
            dst = sys.modules["torch"].from_numpy(dst)
        if src.dtype is not dst.dtype:
            return None
    read, written = tensors.plain_span(src), tensors.plain_span(dst)
    if read is None or written is None or not tensors.has_separate_elements(dst):
        return None
    gpu, other_gpu = src.get_device(), dst.get_device()
    if gpu == other_gpu:
        if -written < dst.data_ptr() - src.data_ptr() < read:
            return None
    elif gpu >= 0 and other_gpu >= 0 or not is_awkward and src.nbytes > SHORT:
        return None
    if dst.is_inference() and not sys.modules["torch"].is_inference_mode_enabled():
        return None
    if src.requires_grad or dst.requires_grad or tensors.may_have_tangents():
        tensors.check_writable(dst)
        src, dst = src.detach(), dst.detach()
    if gpu >= 0 or other_gpu >= 0:
        tensors.refuse_capture()
    try:
        dst.copy_(src)
    except RuntimeError:  # PyTorch lacks a kernel for the type, or memory for a temporary tensor.
        return None
    if gpu == other_gpu >= 0:
        sys.modules["torch"].cuda.current_stream(gpu).synchronize()
    return "library"


def _by_cupy(src: Any, dst: Any, is_awkward: bool) -> str | None:
    cupy = sys.modules["cupy"]
    is_download, is_upload = not isinstance(dst, cupy.ndarray), not isinstance(src, cupy.ndarray)
    gpu, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
    if (dst if is_upload else src).data.device_id != gpu or stream.is_capturing():
        return None
    if is_upload or is_download:
        if not _is_short_and_alike(src, dst) or is_download and not dst.flags.writeable:
            return None
        if is_upload:
            dst.data.copy_from_host_async(src.ctypes.data, src.nbytes, stream)
        else:
            src.data.copy_to_host_async(dst.ctypes.data, src.nbytes, stream)
    elif (
        src.dtype != dst.dtype
        or not _holds_plain_numbers(src)
        or dst.data.device_id != gpu
        or not _has_separate_elements(dst)
        or cupy.may_share_memory(src, dst)
    ):
        return None
    else:
        cupy.copyto(dst, src)
    stream.synchronize()
    return "library"


def _by_opencl(src: Any, dst: Any, is_awkward: bool) -> str | None:
    is_upload = hasattr(dst, "queue")
    array, host = (dst, src) if is_upload else (src, dst)
    if not _is_short_and_alike(src, dst) or not is_upload and not host.flags.writeable:
        return None
    return with_opencl(array, host, is_upload)


def with_opencl(array: Any, host: Any, is_upload: bool, is_new: bool = False) -> str | None:
    """Copies between a PyOpenCL array and a NumPy array that are contiguous and alike.

    PyOpenCL's own wait would not hear Ctrl-C, so the engine gives the driver the same command.
    """
    if array.queue is None or array.events and opencl.has_pending_events(array):
        return None
    place = opencl.place_of(array.base_data, array.queue, array.offset)
    return engine().copy_if_idle(place, host if host.ndim else host.reshape(1), is_upload, is_new)
