"""Finds out where the elements of each library's arrays lie.

It imports none of those libraries: an object of one can only exist once its library is loaded.
"""

import dataclasses
import functools
import math
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import _native
from ._errors import LayoutError

# The C API's clferry_place: a queue or stream, a cl_mem or one of these two, a pointer, an offset.
Place = tuple[int, int, int, int]
SVM, CUDA = 1, 2
# The place of an empty array, whose own address may be null, which the C API would refuse.
EMPTY: Place = (0, 0, 1, 0)


@dataclasses.dataclass(slots=True)
class End:
    """One end of a copy. It keeps the memory alive."""

    owner: Any
    place: Place
    """That of the first element."""
    shape: tuple[int, ...]
    strides: Sequence[int]
    """In bytes."""
    item_size: int
    dtype: str | None
    """NumPy's name for it. None is for plain bytes, which take the other end's shape and type."""
    is_read_only: bool = False
    queue: Any = None
    """A PyOpenCL end's queue."""
    image: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.item_size

    def is_contiguous(self) -> bool:
        tight = tight_strides(self.shape, self.item_size)
        pairs = zip(self.shape, self.strides, tight, strict=True)
        return self.size == 0 or all(count == 1 or own == due for count, own, due in pairs)

    def follow_events(self) -> None:
        """Makes the queue wait for a PyOpenCL array's events, which may be in other queues."""
        if self.queue is not None:
            for event in getattr(self.owner, "events", ()):
                # An array keeps its events long after they have completed, which is status 0.
                if event.command_execution_status != 0:
                    sys.modules["pyopencl"].enqueue_barrier(self.queue, wait_for=self.owner.events)
                    break


def tight_strides(shape: Sequence[int], item_size: int) -> list[int]:
    """The strides of a contiguous array in C order."""
    return [item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def describe(array: Any, queue: Any = None) -> End:
    kind: Any = type(array)
    return _reader_of(kind)(array, queue)


@functools.cache
def _reader_of(kind: type) -> Callable[[Any, Any], End]:
    readers = [
        ("numpy", "ndarray", _numpy),
        ("torch", "Tensor", _torch),
        ("pyopencl.array", "Array", _cl_array),
        ("pyopencl", "Image", _cl_image),
        ("pyopencl", "MemoryObjectHolder", _cl_bytes),
        ("pyopencl", "SVMPointer", _cl_bytes),
    ]
    for module, name, reader in readers:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return reader
    return _by_protocol


@functools.cache
def _name_of(dtype: Any) -> str:
    if getattr(dtype, "hasobject", False):
        raise TypeError("an array of Python objects cannot be copied; give it a numeric dtype")
    return str(dtype).removeprefix("torch.")


def _name_of_number(kind: str, size: int, is_native: bool) -> str:
    """NumPy's name for a number whose `kind` is a letter of the array interface."""
    names = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
    if kind in names and (is_native or size == 1):
        return f"{names[kind]}{8 * size}"
    return "bool" if kind == "b" else f"{'>' if sys.byteorder == 'little' else '<'}{kind}{size}"


def _numpy(array: Any, _queue: Any) -> End:
    if hasattr(array, "mask"):
        raise TypeError("a masked array would lose its mask; copy its `data` and `mask` apart")
    address, is_read_only = array.__array_interface__["data"]
    place = (0, 0, address, 0)
    return End(
        array,
        place,
        array.shape,
        array.strides,
        array.itemsize,
        _name_of(array.dtype),
        is_read_only,
    )


def _torch(tensor: Any, _queue: Any) -> End:
    torch = sys.modules["torch"]
    if (
        tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        raise LayoutError(
            "the tensor does not hold its plain values; call to_dense(), dequantize(), resolve_conj() or resolve_neg()"
        )
    if tensor.is_cuda and not torch.version.hip:
        place = (
            torch.cuda.current_stream(tensor.get_device()).cuda_stream,
            CUDA,
            tensor.data_ptr(),
            0,
        )
    elif tensor.is_cpu:
        place = (0, 0, tensor.data_ptr(), 0)
    else:
        raise TypeError(
            f"a tensor on {tensor.device} cannot be reached; move it to the CPU or to an NVIDIA GPU"
        )
    size = tensor.element_size()
    strides = [size * stride for stride in tensor.stride()]
    return End(tensor, place, tuple(tensor.shape), strides, size, _name_of(tensor.dtype))


@functools.lru_cache(maxsize=8)
def _spare_queue(context: Any) -> Any:
    return sys.modules["pyopencl"].CommandQueue(context)


def _cl_place(memory: Any, queue: Any, offset: int) -> Place:
    if memory is None:
        return (queue.int_ptr, 0, 1, 0)  # An empty array has no memory.
    if not hasattr(memory, "svm_ptr"):
        return (queue.int_ptr, memory.int_ptr, 0, offset)
    # The C API wants the start of the allocation, and an SVM object may wrap a view into one.
    start, inner = memory.svm_ptr, getattr(memory, "mem", None)
    while inner is not None:
        start = getattr(inner, "svm_ptr", start)
        inner = getattr(inner, "base", None)
    return (queue.int_ptr, SVM, start, memory.svm_ptr - start + offset)


def _cl_array(array: Any, queue: Any) -> End:
    queue = queue or array.queue or _spare_queue(array.context)
    place = _cl_place(array.base_data, queue, array.offset)
    dtype = array.dtype
    return End(
        array, place, array.shape, array.strides, dtype.itemsize, _name_of(dtype), False, queue
    )


def _cl_bytes(memory: Any, queue: Any) -> End:
    if queue is None and hasattr(memory, "svm_ptr"):
        raise TypeError("SVM does not tell its context; pass its queue as src_queue or dst_queue")
    queue = queue or _spare_queue(memory.get_info(sys.modules["pyopencl"].mem_info.CONTEXT))
    place, view = _cl_place(memory, queue, 0), getattr(memory, "mem", None)
    if hasattr(view, "strides"):
        return dataclasses.replace(_numpy(view, None), owner=memory, place=place, queue=queue)
    return End(memory, place, (memory.size,), (1,), 1, None, False, queue)


def _cl_image(image: Any, queue: Any) -> End:
    """Its shape is that of an array of its pixels: layers or slices, rows, and columns."""
    cl = sys.modules["pyopencl"]
    queue, info = queue or _spare_queue(image.context), cl.image_info
    axes = {
        cl.mem_object_type.IMAGE1D_ARRAY: [info.ARRAY_SIZE],
        cl.mem_object_type.IMAGE2D: [info.HEIGHT],
        cl.mem_object_type.IMAGE2D_ARRAY: [info.ARRAY_SIZE, info.HEIGHT],
        cl.mem_object_type.IMAGE3D: [info.DEPTH, info.HEIGHT],
    }.get(image.type, [])
    shape = tuple(image.get_image_info(axis) for axis in [*axes, info.WIDTH])
    size, channel = (
        image.get_image_info(info.ELEMENT_SIZE),
        cl.channel_type.to_string(image.format.channel_data_type),
    )
    if channel.endswith(("INT8", "INT16", "INT32")):
        dtype = ("uint" if channel.startswith("U") else "int") + channel.split("INT")[-1]
    else:
        dtype = {"FLOAT": "float32", "HALF_FLOAT": "float16"}.get(channel, f"uint{8 * size}")
    return End(
        image,
        (queue.int_ptr, image.int_ptr, 0, 0),
        shape,
        tight_strides(shape, size),
        size,
        dtype,
        False,
        queue,
        image,
    )


def _by_protocol(array: Any, _queue: Any) -> End:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is not None:
        return _cuda(array, interface)
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(
            f"{type(array).__name__} is no array of PyOpenCL, NumPy or PyTorch, and has neither "
            "__cuda_array_interface__ nor the buffer protocol"
        ) from None
    order, letter = view.format[:-1], view.format[-1]
    kinds = [
        kind
        for kind, letters in (("i", "bhilqn"), ("u", "BHILQN"), ("f", "efd"), ("b", "?"))
        if letter in letters
    ]
    if view.format in ("B", "c") and view.ndim == 1:
        dtype = None
    elif letter == "O":
        raise TypeError("an array of Python objects cannot be copied; give it a numeric type")
    elif kinds and order in ("", "@", "=", "<", ">", "!"):
        dtype = _name_of_number(
            kinds[0], view.itemsize, struct.pack(order + "H", 1) == struct.pack("H", 1)
        )
    else:
        dtype = view.format
    # The view also keeps a bytearray from being resized.
    place = (0, 0, _native.address_of(view), 0)
    return End(
        view, place, view.shape or (), view.strides or (), view.itemsize, dtype, view.readonly
    )


def _cuda(array: Any, interface: dict[str, Any]) -> End:
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask; copy its data and its mask apart")
    (address, is_read_only), shape, kind = (
        interface["data"],
        tuple(interface["shape"]),
        interface["typestr"],
    )
    dtype = getattr(array, "dtype", None)
    if dtype is not None and hasattr(dtype, "itemsize"):
        size, name = dtype.itemsize, _name_of(dtype)
    else:
        size = int(kind[2:])
        name = _name_of_number(
            kind[1], size, kind[0] != (">" if sys.byteorder == "little" else "<")
        )
    strides = interface.get("strides") or tight_strides(shape, size)
    return End(
        array,
        (interface.get("stream") or 0, CUDA, address, 0),
        shape,
        strides,
        size,
        name,
        is_read_only,
    )
