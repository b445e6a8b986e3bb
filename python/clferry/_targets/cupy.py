"""CuPy's devices."""

import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import _own_copies
from .._arrays import cuda_driver, describe
from .._arrays.end import End, Order, type_refusal
from .._memory import order_of, shape_and_dtype
from .._transfer import copy
from .base import CopyAll, Target, UploadStream
from .lead import Lead


class CupyTarget(Target):
    def __init__(self, device: Any) -> None:
        self.device, self._cupy = device, sys.modules["cupy"]

    def _empty(self, shape: Sequence[int], dtype: Any, order: Order) -> Any:
        with self.device:
            return self._cupy.ndarray(shape, dtype, order=order)

    def empty_like(self, end: End, order: Order | None = None) -> Any:
        shape, dtype = shape_and_dtype(end)
        if not dtype.isnative:
            raise type_refusal("CuPy", end)
        return self._empty(shape, dtype, order or order_of(end))

    def describe_new(self, array: Any) -> End:
        # CuPy names the current device's stream.
        with self.device:
            end = describe(array)
        end.fields = None
        return end

    def weigh(self, array: Any) -> int | None:
        return int(array.nbytes) if _own_copies.is_simple_numpy(array) else None

    def own_copy(self, array: Any) -> Any:
        made = self._empty(array.shape, array.dtype, "C" if array.flags.c_contiguous else "F")
        with self.device:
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


class _Loan:
    """The owner of a batch's memory, as the consumer's arrays see it."""

    def __init__(self, stream: Any) -> None:
        self.streams = {stream.ptr: stream}


class _CupyUploads(UploadStream):
    """CuPy gives a dropped array's memory to its stream's next one, whatever other streams still do.

    So the consumer's arrays only borrow their memory, which is kept until its kernels have ended.
    """

    def __init__(self, target: CupyTarget) -> None:
        super().__init__(target)
        self._cupy, self._gpu = sys.modules["cupy"], target.device.id
        self._first, self._side = self._current(), _side_stream(self._gpu)
        self._lead = Lead(lambda: self._record(self._current()))
        self._loans = weakref.WeakValueDictionary[int, _Loan]()
        # The arrays whose loans have ended, each with the events after its last use.
        self._returned: collections.deque[tuple[Any, list[Any]]] = collections.deque()
        self._is_closed = False

    def _current(self) -> Any:
        return self._cupy.cuda.get_current_stream(self._gpu)

    def _record(self, stream: Any) -> Any:
        with self._cupy.cuda.Device(self._gpu):
            return stream.record()

    @contextlib.contextmanager
    def as_consumer(self) -> Iterator[None]:
        with self._cupy.cuda.Device(self._gpu), self._first:
            yield

    def upload(self, arrays: Sequence[Any], copy_all: CopyAll) -> list[Any]:
        self._lead.limit()
        while self._returned and all(event.done for event in self._returned[0][1]):
            self._returned.popleft()
        if any(isinstance(array, self._cupy.ndarray) for array in arrays):
            self._side.wait_event(self._record(self._current()))
        with self._side:
            return [self._lend(array) for array in copy_all(arrays, self.target)]

    def _lend(self, array: Any) -> Any:
        if array.size == 0:
            return array
        cuda = self._cupy.cuda
        loan = self._loans[array.data.ptr] = _Loan(self._first)
        weakref.finalize(loan, self._take_back, array, loan.streams).atexit = False
        memory = cuda.UnownedMemory(array.data.ptr, array.nbytes, loan, self._gpu)
        pointer = cuda.MemoryPointer(memory, 0)
        return self._cupy.ndarray(array.shape, array.dtype, pointer, array.strides)

    def hand_over(self, copies: Sequence[Any]) -> None:
        current = self._current()
        for array in copies:
            if array.size > 0:
                self._loans[array.data.ptr].streams[current.ptr] = current
        self._lead.count(copies)

    def _take_back(self, array: Any, streams: dict[int, Any]) -> None:
        self._returned.append((array, [self._record(stream) for stream in streams.values()]))
        if self._is_closed:
            self.close()

    def close(self) -> None:
        """No upload of this loader is left to free the memory, so the next loader's follow the events."""
        self._is_closed = True
        with contextlib.suppress(IndexError):
            while True:
                _array, events = self._returned.popleft()
                for event in events:
                    self._side.wait_event(event)
