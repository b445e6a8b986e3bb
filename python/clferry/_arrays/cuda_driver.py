"""The few calls of CUDA's driver that the package makes itself."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import DriverError

# CUDA's attributes of a pointer.
_CONTEXT, _MEMORY_TYPE, _ORDINAL = 1, 2, 9
# The memory is pinned for every context.
_PORTABLE = 1
_OUT_OF_MEMORY = 2
_RELAXED_CAPTURE = 2
_NON_BLOCKING = 1


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _call(name: str, *arguments: Any) -> None:
    code = getattr(_driver(), name)(*arguments)
    if code == _OUT_OF_MEMORY:
        raise MemoryError(f"{name} has found too little memory")
    if code:
        raise DriverError(f"{name} failed with CUDA's code {code}", code)


def _attribute(address: int, attribute: int) -> int:
    """It is 0 for memory that CUDA does not know."""
    value, asked = ctypes.c_uint64(), ctypes.c_int(attribute)
    if _driver() is not None:
        places = ctypes.byref(asked), ctypes.byref(ctypes.pointer(value))
        _call("cuPointerGetAttributes", 1, *places, ctypes.c_uint64(address))
    return value.value


def knows(address: int) -> bool:
    return _attribute(address, _MEMORY_TYPE) != 0


@contextlib.contextmanager
def _primary_context(gpu: int) -> Iterator[ctypes.c_void_p]:
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    try:
        yield context
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", gpu)


def _call_in(context: ctypes.c_void_p, name: str, *arguments: Any) -> None:
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call(name, *arguments)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def wait_for_context(address: int) -> None:
    """Waits for all streams of the context that owns the memory."""
    if not knows(address):
        return
    if owner := _attribute(address, _CONTEXT):
        _call_in(ctypes.c_void_p(owner), "cuCtxSynchronize")
    else:  # Memory from a pool has no context.
        with _primary_context(_attribute(address, _ORDINAL)) as context:
            _call_in(context, "cuCtxSynchronize")


@contextlib.contextmanager
def ignoring_captures() -> Iterator[None]:
    """Lets this thread wait for a stream while a graph is being captured in another."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def create_stream(gpu: int) -> int:
    """A stream that lasts for good, and does not follow the default stream."""
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    _call_in(context, "cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    return stream.value or 0


def alloc_pinned(gpu: int, size: int) -> tuple[int, Callable[[], None]]:
    """The address of zeroed, pinned memory, and the call that frees it."""
    if _driver() is None or not 0 <= gpu < _gpu_count():
        raise ValueError(f"CUDA has no GPU {gpu}")
    address, owner = ctypes.c_void_p(), os.getpid()
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(_primary_context(gpu))
        length = ctypes.c_size_t(max(size, 1))
        _call_in(context, "cuMemHostAlloc", ctypes.byref(address), length, _PORTABLE)
        stack.callback(_call_in, context, "cuMemFreeHost", address)
        ctypes.memset(address, 0, size)
        kept = stack.pop_all()

    def free() -> None:
        # A forked child leaves its parent's memory alone.
        if os.getpid() == owner:
            kept.close()

    return address.value or 0, free


def _gpu_count() -> int:
    count = ctypes.c_int()
    _call("cuDeviceGetCount", ctypes.byref(count))
    return count.value
