"""Calls that allocate: copies to new arrays, and pinned arrays."""

import collections
import functools
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import _torch
from ._describe import describe
from ._ends import End
from ._engine import engine
from ._transfer import fill_new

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


def _recycled_bytes(size: int) -> Any:
    numpy = importlib.import_module("numpy")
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
    return numpy.asarray(_Lease(block.ctypes.data, size, functools.partial(_spare.append, block)))


def _shape_and_dtype(end: End) -> tuple[tuple[int, ...], Any]:
    """For a new NumPy array. The channels of an image's pixels become its last axis."""
    dtype = getattr(end.array, "dtype", None)
    numpy = importlib.import_module("numpy")
    try:
        dtype = dtype if isinstance(dtype, numpy.dtype) else numpy.dtype(end.dtype or "u1")
    except TypeError:
        raise TypeError(f"NumPy has no type {end.dtype}; view the array as integers") from None
    channels = end.item_size // max(dtype.itemsize, 1)
    return end.shape + ((channels,) if channels > 1 else ()), dtype


def _order(end: End) -> str:
    """An array in Fortran order keeps that order, which spares a transposition."""
    steps = [abs(stride) for count, stride in zip(end.shape, end.strides, strict=True) if count > 1]
    return "F" if len(steps) > 1 and steps == sorted(steps) and steps[0] > 0 else "C"


def _over(memory: Any, shape: tuple[int, ...], dtype: Any, order: str) -> Any:
    """An array over bytes. Records get a base of their own dtype, which says that they own their gaps."""
    numpy = importlib.import_module("numpy")
    if dtype.names is not None and dtype.itemsize > 0:
        memory = numpy.frombuffer(memoryview(memory), dtype)
    return numpy.ndarray(shape, dtype, memory, order=order)


def _move_tensor(tensor: Any, device: Any) -> Any:
    """A `device` of None asks for host memory that an earlier result has left."""
    torch, end = sys.modules["torch"], describe(tensor)
    if device is not None or end.size == 0:
        return fill_new(end, torch.empty_like(tensor, device=device or "cpu"))
    flat = torch.from_numpy(_recycled_bytes(end.nbytes)).view(tensor.dtype)
    strides = torch.empty_like(tensor, device="meta").stride()
    return fill_new(end, flat.as_strided(end.shape, strides))


def to_host(array: Any, *, queue: Any = None) -> Any:
    """A copy of `array` in host memory: a tensor for a PyTorch tensor, and otherwise a NumPy array.

    A tensor stays in autograd's graph. `queue` is as `src_queue` for `copy`.
    """
    if _torch.is_tensor(array):
        return _torch.move_in_graph(array, None, _move_tensor)
    end = describe(array, queue)
    shape, dtype = _shape_and_dtype(end)
    return fill_new(end, _over(_recycled_bytes(end.nbytes), shape, dtype, _order(end)))


def to_device(array: Any, device: Any, *, queue: Any = None) -> Any:
    """A copy of `array` in a new array of the library that `device` belongs to.

    `device` is a PyOpenCL CommandQueue, a cupy.cuda.Device, or a torch.device or its name, such as
    "cuda:0". A tensor that goes to a torch.device stays in autograd's graph. `queue` is as `src_queue`
    for `copy`.
    """
    library = "torch" if isinstance(device, str) else type(device).__module__.partition(".")[0]
    if library == "torch" and _torch.is_tensor(array):
        return _torch.move_in_graph(array, device, _move_tensor)
    end = describe(array, queue)
    if library == "torch":
        torch = importlib.import_module("torch")
        dtype = getattr(torch, end.dtype or "uint8", None)
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"PyTorch has no type {end.dtype}; view the array as integers")
        if _order(end) == "F":
            made = torch.empty(end.shape[::-1], dtype=dtype, device=device)
            return fill_new(end, made.permute(*range(len(end.shape))[::-1]))
        return fill_new(end, torch.empty(_shape_and_dtype(end)[0], dtype=dtype, device=device))
    if library == "cupy" and hasattr(device, "id"):
        with device:
            made = sys.modules["cupy"].empty(*_shape_and_dtype(end), order=_order(end))
            return fill_new(end, made)
    if library == "pyopencl" and hasattr(device, "finish"):
        arrays = importlib.import_module("pyopencl.array")
        return fill_new(end, arrays.empty(device, *_shape_and_dtype(end), order=_order(end)))
    raise TypeError(f"{device!r} is no PyOpenCL CommandQueue, cupy.cuda.Device or torch.device")


def pinned_empty(shape: int | Sequence[int], dtype: Any, queue: Any, order: str = "C") -> Any:
    """A zeroed NumPy array in pinned memory, which copies reach in one hop at the link's speed.

    It is pinned for the device of the PyOpenCL `queue`, and for the others that clferry has used.
    For CUDA arrays, the pinned arrays of PyTorch, CuPy and Numba are recognised as they are.
    """
    numpy, own = importlib.import_module("numpy"), engine()
    shape, dtype = tuple(shape) if isinstance(shape, Sequence) else (shape,), numpy.dtype(dtype)
    if dtype.hasobject:
        raise TypeError("Python objects cannot lie in pinned memory")
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} is negative")
    size = math.prod(shape) * dtype.itemsize
    address = own.alloc_host(queue.int_ptr, size)
    memory = numpy.asarray(_Lease(address, size, lambda: own.free_host(address)))
    return _over(memory, shape, dtype, order)
