"""Finds out where the elements of any library's arrays lie.

Arrays come in by DLPack. Four libraries have readers of their own, because they say more than DLPack
can: NumPy has records, PyTorch has autograd, and CuPy and PyOpenCL name their streams and queues.
Nothing here imports those libraries: an object of one can only exist once its library is loaded.
"""

import functools
from collections.abc import Callable
from typing import Any

from . import cuda, dlpack, host, opencl, torch
from .end import End, UnreachableError, loaded_class

# NumPy's letters for objects, text and times.
_NO_NUMBERS = frozenset("OUSTMm")
# TensorFlow aborts the process if DLPack is asked for one of these.
_TENSORFLOWS_NO_NUMBERS = ("string", "resource", "variant")
_CUDA = "__cuda_array_interface__"


def describe(array: Any, queue: Any = None) -> End:
    """`queue` counts only for PyOpenCL's memory."""
    if isinstance(array, opencl.WithQueue):
        array, queue = array.memory, queue or array.queue
    kind: Any = type(array)
    return opencl.describe(array, queue) if opencl.owns(kind) else _reader_of(kind)(array)


@functools.cache
def _reader_of(kind: type) -> Callable[[Any], End]:
    readers = [
        ("numpy", "ndarray", host.describe_numpy),
        ("numpy", "generic", host.describe_scalar),
        ("torch", "Tensor", torch.describe),
        ("cupy", "ndarray", cuda.describe_cupy),
    ]
    for module, name, reader in readers:
        if issubclass(kind, loaded_class(module, name)):
            return reader
    return _by_protocol


def _by_protocol(array: Any) -> End:
    """Tries DLPack, CUDA's array interface, the buffer protocol, and last the library's own download."""
    if (name := getattr(getattr(array, "dtype", None), "name", None)) in _TENSORFLOWS_NO_NUMBERS:
        raise TypeError(f"an array of the type {name} cannot be copied; it holds no numbers")
    refusal = None
    for reader in dlpack.describe, cuda.describe, host.describe_buffer:
        try:
            return reader(array)
        except UnreachableError as error:
            refusal = refusal or (error if error.args else None)
    if hasattr(array, "__array__"):
        return host.describe_snapshot(array)
    raise refusal or TypeError(
        f"{type(array).__name__} is no array: it has neither DLPack, __cuda_array_interface__ nor "
        "the buffer protocol"
    )


def holds_numbers(leaf: Any) -> bool:
    """Whether a leaf of a tree is an array of numbers or records. A scalar and `bytes` are not."""
    kind: Any = type(leaf)
    if _reader_of(kind) is torch.describe:
        return True
    # Some mappings answer for any attribute, so neither of these asks the leaf for one.
    if not _is_array_class(kind) and (
        isinstance(leaf, type) or _CUDA not in getattr(leaf, "__dict__", ())
    ):
        return False
    return _is_numeric(getattr(leaf, "dtype", None))


def _is_numeric(dtype: Any) -> bool:
    if letter := getattr(dtype, "kind", None):
        return letter not in _NO_NUMBERS and not getattr(dtype, "hasobject", False)
    return getattr(dtype, "name", None) not in _TENSORFLOWS_NO_NUMBERS


@functools.cache
def _is_array_class(kind: type) -> bool:
    if issubclass(kind, (opencl.WithQueue, memoryview, loaded_class("pyopencl.array", "Array"))):
        return True
    # The columns of pandas, Arrow and their kin would lose their labels and their missing values.
    if issubclass(kind, loaded_class("numpy", "generic")) or hasattr(kind, "to_numpy"):
        return False
    converts = hasattr(kind, "__array__") and hasattr(kind, "dtype")
    return converts or hasattr(kind, "__dlpack__") or hasattr(kind, _CUDA)
