"""PyOpenCL's arrays, buffers, images and SVM allocations."""

import dataclasses
import functools
import sys
from typing import Any

from . import records
from .end import SVM, End, Place, loaded_class, name_of, tight_strides
from .host import describe_numpy


@dataclasses.dataclass(frozen=True)
class WithQueue:
    memory: Any
    queue: Any


def with_queue(memory: Any, queue: Any) -> Any:
    """PyOpenCL memory together with the queue that it is used in. Any call takes it as an array.

    A Buffer, an Image or an SVM allocation has no queue of its own, and a transfer has to know whose
    earlier work it follows.
    """
    kind: Any = type(memory)
    if not owns(kind):
        raise TypeError(f"{kind.__name__} is no Array, Buffer, Image or SVM allocation of PyOpenCL")
    if not isinstance(queue, sys.modules["pyopencl"].CommandQueue):
        raise TypeError(f"{queue!r} is no PyOpenCL CommandQueue")
    return WithQueue(memory, queue)


def in_queue(array: Any, queue: Any) -> Any:
    """Gives PyOpenCL's memory the queue, if there is one, and leaves other arrays as they are."""
    memory = array.memory if isinstance(array, WithQueue) else array
    kind: Any = type(memory)
    return WithQueue(memory, queue) if queue is not None and owns(kind) else array


@functools.cache
def owns(kind: type) -> bool:
    memories = (
        loaded_class("pyopencl", "MemoryObjectHolder"),
        loaded_class("pyopencl", "SVMPointer"),
    )
    return issubclass(kind, (*memories, loaded_class("pyopencl.array", "Array")))


def describe(memory: Any, queue: Any) -> End:
    is_array = hasattr(memory, "base_data")
    queue = queue or (memory.queue if is_array else None)
    if queue is None:
        raise TypeError(
            f"this {type(memory).__name__} names no queue, so a transfer could not follow its "
            "kernels; pass clferry.with_queue(memory, queue)"
        )
    if is_array:
        return _array(memory, queue)
    is_image = isinstance(memory, sys.modules["pyopencl"].Image)
    return _image(memory, queue) if is_image else _bytes(memory, queue)


class _ArrayEnd(End):
    __slots__ = ()

    def announce(self) -> None:
        """Makes the queue wait for the array's events, which may be in other queues."""
        if has_pending_events(self.array):
            sys.modules["pyopencl"].enqueue_barrier(self.queue, wait_for=self.array.events)


def has_pending_events(array: Any) -> bool:
    """An array keeps its events long after they have completed, which is status 0. This drops those."""
    for event in list(array.events):
        if event.command_execution_status != 0:
            return True
        try:
            array.events.remove(event)
        except ValueError:
            pass  # Another thread has dropped it.
    return False


def place_of(memory: Any, queue: Any, offset: int) -> Place:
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


def _array(array: Any, queue: Any) -> End:
    memory, dtype = array.base_data, array.dtype
    return _ArrayEnd(
        array,
        memory,
        place_of(memory, queue, array.offset),
        array.shape,
        array.strides,
        dtype.itemsize,
        name_of(dtype),
        queue=queue,
        fields=records.by_layout(dtype),
    )


def _bytes(memory: Any, queue: Any) -> End:
    place, view = place_of(memory, queue, 0), getattr(memory, "mem", None)
    if hasattr(view, "strides"):
        end = describe_numpy(view)
        return dataclasses.replace(end, array=memory, storage=memory, place=place, queue=queue)
    return End(memory, memory, place, (memory.size,), (1,), 1, None, queue=queue)


def _image(image: Any, queue: Any) -> End:
    """Its shape is that of an array of its pixels: layers or slices, rows, and columns."""
    cl = sys.modules["pyopencl"]
    info = cl.image_info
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
    place, strides = (queue.int_ptr, image.int_ptr, 0, 0), tight_strides(shape, size)
    return End(image, image, place, shape, strides, size, dtype, queue=queue, image=image)
