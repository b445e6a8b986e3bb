"""CuPy's devices."""

import contextlib
import functools
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import _own_copies
from .._arrays import cuda_driver
from .._arrays.end import End, Order, type_refusal
from .._memory import order_of, shape_and_dtype
from .._transfer import copy
from .base import ONLY_BY_ENGINE, Target, UploadStream
from .lead import Lead


class CupyTarget(Target):
    def __init__(self, device: Any) -> None:
        self.device, self._cupy = device, sys.modules["cupy"]

    def empty_like(self, end: End, order: Order | None = None) -> Any:
        shape, dtype = shape_and_dtype(end)
        if not dtype.isnative:
            raise type_refusal("CuPy", end)
        with self.device:
            return self._cupy.ndarray(shape, dtype, order=order or order_of(end))

    def weigh(self, array: Any) -> float:
        return array.nbytes if _own_copies.is_simple_numpy(array) else ONLY_BY_ENGINE

    def own_copies(self, arrays: Sequence[Any]) -> list[Any]:
        with self.device:
            return [self._own_copy(array) for array in arrays]

    def _own_copy(self, array: Any) -> Any:
        order = "C" if array.flags.c_contiguous else "F"
        made = self._cupy.ndarray(array.shape, array.dtype, order=order)
        copy(array, made)
        return made

    def alloc_pinned(self, size: int) -> tuple[int, Callable[[], None]]:
        return cuda_driver.alloc_pinned(self.device.id, size)

    def upload_stream(self) -> UploadStream:
        return _CupyUploads(self)


@functools.cache
def _side_stream(gpu: int) -> Any:
    """CuPy caches memory for each stream, so all loaders of a GPU share one."""
    cuda = sys.modules["cupy"].cuda
    with cuda.Device(gpu):
        return cuda.Stream(non_blocking=True)


@functools.cache
def _returns() -> queue.SimpleQueue[tuple[Any, list[Any]]]:
    """Takes an array and some events. A thread drops the array once those have happened."""
    returned: queue.SimpleQueue[tuple[Any, list[Any]]] = queue.SimpleQueue()

    def drop_next() -> None:
        _array, events = returned.get()
        for event in events:
            event.synchronize()

    def drop_all() -> None:
        with cuda_driver.ignoring_captures():
            while True:
                drop_next()

    threading.Thread(target=drop_all, name="clferry-returns", daemon=True).start()
    return returned


def _record(gpu: int, stream: Any) -> Any:
    cuda = sys.modules["cupy"].cuda
    with cuda.Device(gpu):
        return stream.record(cuda.Event(block=True, disable_timing=True))


class _Loan:
    """Owns a batch's array, and gives that back once the streams that use it have got this far."""

    def __init__(self, array: Any, stream: Any) -> None:
        self.streams = {stream.ptr: stream}
        weakref.finalize(self, self._give_back, _returns(), array, self.streams).atexit = False

    @staticmethod
    def _give_back(returns: Any, array: Any, streams: dict[int, Any]) -> None:
        returns.put((array, [_record(array.data.device_id, stream) for stream in streams.values()]))


class _CupyUploads(UploadStream):
    """CuPy gives a dropped array's memory to its stream's next one, whatever other streams still do.

    So the consumer's arrays only borrow their memory, which is kept until its kernels have ended.
    """

    def __init__(self, target: CupyTarget) -> None:
        super().__init__(target)
        self._cupy, self._gpu = sys.modules["cupy"], target.device.id
        self._first, self._side = self._current(), _side_stream(self._gpu)
        self._lead = Lead()
        self._loans = weakref.WeakValueDictionary[int, _Loan]()

    def _current(self) -> Any:
        return self._cupy.cuda.get_current_stream(self._gpu)

    @contextlib.contextmanager
    def as_consumer(self) -> Iterator[None]:
        with self._cupy.cuda.Device(self._gpu), self._first, cuda_driver.ignoring_captures():
            yield

    def upload(self, arrays: Sequence[Any], copy_all: Callable[[], list[Any]]) -> list[Any]:
        self._lead.limit()
        if any(isinstance(array, self._cupy.ndarray) for array in arrays):
            self._side.wait_event(_record(self._gpu, self._current()))
        with self._side:
            return [self._lend(array) for array in copy_all()]

    def _lend(self, array: Any) -> Any:
        if array.size == 0:
            return array
        cuda = self._cupy.cuda
        loan = self._loans[array.data.ptr] = _Loan(array, self._first)
        memory = cuda.UnownedMemory(array.data.ptr, array.nbytes, loan, self._gpu)
        pointer = cuda.MemoryPointer(memory, 0)
        return self._cupy.ndarray(array.shape, array.dtype, pointer, array.strides)

    def hand_over(self, copies: Sequence[Any]) -> None:
        current = self._current()
        for array in copies:
            if array.size > 0:
                self._loans[array.data.ptr].streams[current.ptr] = current
        self._lead.count(copies, functools.partial(_record, self._gpu, current))

    def close(self) -> None:
        self._lead.close()
