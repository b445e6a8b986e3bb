"""Arrays with `__cuda_array_interface__`: CuPy's, and those without DLPack, such as Numba's."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from . import cuda_driver, records
from .end import CUDA, End, UnreachableError, loaded_class, name_of, name_of_number, tight_strides


def describe_cupy(array: Any) -> End:
    """CuPy names the current device's stream, and the array's kernels are in its own device's."""
    with array.device:
        return describe(array)


def describe(array: Any) -> End:
    if (interface := getattr(array, "__cuda_array_interface__", None)) is None:
        raise UnreachableError
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask; copy its data and its mask apart")
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    if not _is_cuda_memory(array, address):
        raise UnreachableError(
            f"this {type(array).__name__} has __cuda_array_interface__, but its memory is ROCm's or "
            "otherwise unknown to CUDA; copy it to the host with its own library"
        )
    dtype, kind, fields = getattr(array, "dtype", None), interface["typestr"], None
    if dtype is not None and hasattr(dtype, "itemsize"):
        size, name, fields = dtype.itemsize, name_of(dtype), records.by_layout(dtype)
    else:
        size = int(kind[2:])
        name = name_of_number(kind[1], size, kind[0] != (">" if sys.byteorder == "little" else "<"))
    strides = interface.get("strides") or tight_strides(shape, size)
    stream, kept = interface.get("stream"), None
    catch_up: Callable[[], None] = functools.partial(_follow_new_stream, array, stream)
    is_in_first_stream = functools.partial(names_stream, array, stream)
    if stream is None:
        _follow_unnamed_stream(array, address)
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
    if isinstance(array, loaded_class("cupy", "ndarray")):
        return not sys.modules["cupy"].cuda.runtime.is_hip
    return address == 0 or cuda_driver.knows(address)


def named_stream(array: Any) -> int | None:
    stream: int | None = getattr(array, "__cuda_array_interface__", {}).get("stream")
    return stream


def names_stream(array: Any, first: int | None) -> bool:
    return first is not None and named_stream(array) == first


def _is_cupys_current_stream(first: Any) -> bool:
    return bool(sys.modules["cupy"].cuda.get_current_stream(first.device_id).ptr == first.ptr)


def _follow_cupy_stream(first: Any) -> None:
    current = sys.modules["cupy"].cuda.get_current_stream(first.device_id)
    if current.ptr != first.ptr:
        first.wait_event(current.record())


def _follow_new_stream(array: Any, first: int | None) -> None:
    interface = array.__cuda_array_interface__
    if interface.get("stream") != first:
        cuda_driver.wait_for_context(interface["data"][0])
    elif first is None:
        _follow_unnamed_stream(array, interface["data"][0])


def _follow_unnamed_stream(array: Any, address: int) -> None:
    # Numba names no stream for an array of the default one.
    if not type(array).__module__.startswith("numba"):
        cuda_driver.wait_for_context(address)
