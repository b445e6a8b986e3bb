"""Arrays with `__cuda_array_interface__`, such as CuPy's, Numba's and JAX's."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from . import _records
from ._ends import CUDA, End, loaded_class, name_of, name_of_number, tight_strides
from ._errors import DriverError

# DLPack's numbers for ROCm's device and host memory.
_ROCM = (10, 11)
# CUDA's handle for the default stream, which DLPack uses too.
_LEGACY_STREAM = 1
# CUDA's attributes of a pointer.
_CONTEXT, _MEMORY_TYPE, _ORDINAL = 1, 2, 9


def describe(array: Any, interface: dict[str, Any]) -> End:
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask; copy its data and its mask apart")
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    if not _is_cuda_memory(array, address):
        raise TypeError(
            f"this {type(array).__name__} has __cuda_array_interface__, but its memory is ROCm's or "
            "otherwise unknown to CUDA; copy it to the host with its own library"
        )
    dtype, kind, fields = getattr(array, "dtype", None), interface["typestr"], None
    if dtype is not None and hasattr(dtype, "itemsize"):
        size, name, fields = dtype.itemsize, name_of(dtype), _records.by_layout(dtype)
    else:
        size = int(kind[2:])
        name = name_of_number(kind[1], size, kind[0] != (">" if sys.byteorder == "little" else "<"))
    strides = interface.get("strides") or tight_strides(shape, size)
    stream, kept = interface.get("stream"), None
    catch_up: Callable[[], None] = functools.partial(_follow_new_stream, array, stream)
    is_in_first_stream = functools.partial(_names_stream, array, stream)
    if stream is None:
        kept = _follow_unnamed_stream(array, address)
    elif isinstance(array, loaded_class("cupy", "ndarray")):
        # CuPy's arrays name the current stream, and do not keep it alive.
        kept = sys.modules["cupy"].cuda.get_current_stream()
        catch_up = functools.partial(_follow_cupy_stream, kept)
        is_in_first_stream = functools.partial(_is_cupys_current_stream, kept)
    return End(
        array,
        (array, kept),
        (stream or 0, CUDA, address, 0),
        shape,
        strides,
        size,
        name,
        is_read_only,
        fields=fields,
        catch_up=catch_up,
        is_in_first_stream=is_in_first_stream,
    )


def _is_cuda_memory(array: Any, address: int) -> bool:
    """The ROCm builds of CuPy and JAX offer CUDA's interface for HIP's pointers."""
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] not in _ROCM
    return address == 0 or _attribute(address, _MEMORY_TYPE) != 0


def _names_stream(array: Any, first: int | None) -> bool:
    return first is not None and array.__cuda_array_interface__.get("stream") == first


def _is_cupys_current_stream(first: Any) -> bool:
    return bool(sys.modules["cupy"].cuda.get_current_stream(first.device_id).ptr == first.ptr)


def _follow_cupy_stream(first: Any) -> None:
    current = sys.modules["cupy"].cuda.get_current_stream(first.device_id)
    if current.ptr != first.ptr:
        first.wait_event(current.record())


def _follow_new_stream(array: Any, first: int | None) -> None:
    interface = array.__cuda_array_interface__
    if interface.get("stream") != first:
        _wait_for_context(interface["data"][0])
    elif first is None:
        _follow_unnamed_stream(array, interface["data"][0])


def _follow_unnamed_stream(array: Any, address: int) -> Any:
    """Makes the default stream follow the array's work. It may return what keeps the memory alive.

    JAX frees or reuses an array's memory when that is deleted or donated, unless DLPack has lent it.
    """
    if hasattr(array, "__dlpack__"):
        with contextlib.suppress(BufferError):
            return array.__dlpack__(stream=_LEGACY_STREAM)
    # Numba names no stream for an array of the default one.
    if not type(array).__module__.startswith("numba"):
        _wait_for_context(address)
    return None


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_driver(), name)(*arguments):
        raise DriverError(f"{name} failed with CUDA's code {code}", code)


def _attribute(address: int, attribute: int) -> int:
    """It is 0 for memory that CUDA does not know."""
    value, asked = ctypes.c_uint64(), ctypes.c_int(attribute)
    if _driver() is not None:
        places = ctypes.byref(asked), ctypes.byref(ctypes.pointer(value))
        _call("cuPointerGetAttributes", 1, *places, ctypes.c_uint64(address))
    return value.value


def _wait_for_context(address: int) -> None:
    """Waits for all streams of the context that owns the memory."""
    if _attribute(address, _MEMORY_TYPE) == 0:
        return
    context, gpu = ctypes.c_void_p(_attribute(address, _CONTEXT)), _attribute(address, _ORDINAL)
    with contextlib.ExitStack() as stack:
        if not context:  # Memory from a pool has none.
            _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
            stack.callback(_call, "cuDevicePrimaryCtxRelease_v2", gpu)
        _call("cuCtxPushCurrent_v2", context)
        stack.callback(_call, "cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
        _call("cuCtxSynchronize")
