"""New NumPy arrays: their shapes and types, and the memory that they lie in."""

import collections
import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

from ._arrays.end import End, Order, type_refusal

# A download into new memory spends most of its time on page faults. So the memory of the last few
# results that were dropped is kept for the next ones, if they were within these sizes.
_spare: collections.deque[Any] = collections.deque(maxlen=2)
_SPARE_SIZES = range(1 << 20, (1 << 30) + 1)


class _Lease:
    """Memory that NumPy can make an array over, and that is given back when the last view goes."""

    def __init__(self, address: int, size: int, give_back: Callable[[], None]) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }
        self._give_back = give_back

    def __del__(self) -> None:
        self._give_back()


@functools.cache
def _numpy() -> Any:
    return importlib.import_module("numpy")


def leased_bytes(address: int, size: int, give_back: Callable[[], None]) -> Any:
    return _numpy().asarray(_Lease(address, size, give_back))


def recycled_bytes(size: int) -> Any:
    numpy = _numpy()
    if size not in _SPARE_SIZES:
        return numpy.empty(size, "u1")
    block = None
    try:
        for _ in range(len(_spare)):
            block = _spare.popleft()
            if size <= block.size <= 2 * size:
                break
            _spare.append(block)
            block = None
    except IndexError:
        pass  # Another thread has taken the last one.
    block = numpy.empty(size, "u1") if block is None else block
    return leased_bytes(block.ctypes.data, size, functools.partial(_spare.append, block))


def shape_and_dtype(end: End) -> tuple[tuple[int, ...], Any]:
    """For a new NumPy array. The channels of an image's pixels become its last axis."""
    dtype, numpy = getattr(end.array, "dtype", None), _numpy()
    if (end.dtype or "").startswith(("bfloat", "float8")):
        # Importing this package, which JAX and TensorFlow bring, gives NumPy those types.
        with contextlib.suppress(ImportError):
            importlib.import_module("ml_dtypes")
    try:
        dtype = dtype if isinstance(dtype, numpy.dtype) else numpy.dtype(end.dtype or "u1")
    except TypeError:
        raise type_refusal("NumPy", end) from None
    channels = end.item_size // max(dtype.itemsize, 1)
    return end.shape + ((channels,) if channels > 1 else ()), dtype


def order_of(end: End) -> Order:
    """An array in Fortran order keeps that order, which spares a transposition."""
    steps = [abs(stride) for count, stride in zip(end.shape, end.strides, strict=True) if count > 1]
    return "F" if len(steps) > 1 and steps == sorted(steps) and steps[0] > 0 else "C"


def array_over(memory: Any, shape: tuple[int, ...], dtype: Any, order: Order) -> Any:
    """An array over bytes. Records get a base of their own dtype, which says that they own their gaps."""
    numpy = _numpy()
    if dtype.names is not None and dtype.itemsize > 0:
        memory = numpy.frombuffer(memoryview(memory), dtype)
    return numpy.ndarray(shape, dtype, memory, order=order)
