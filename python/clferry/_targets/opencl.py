"""PyOpenCL's queues."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .. import _own_copies
from .._arrays.end import End, Order
from .._engine import engine
from .._memory import order_of, shape_and_dtype
from .._transfer import copy
from .base import ONLY_BY_ENGINE, Target, UploadStream


@functools.cache
def _array_class() -> Any:
    return importlib.import_module("pyopencl.array").Array


class OpenClTarget(Target):
    def __init__(self, queue: Any) -> None:
        self.queue = queue

    def empty_like(self, end: End, order: Order | None = None) -> Any:
        return _array_class()(self.queue, *shape_and_dtype(end), order or order_of(end))

    def weigh(self, array: Any) -> float:
        return array.nbytes if _own_copies.is_simple_numpy(array) else ONLY_BY_ENGINE

    def own_copies(self, arrays: Sequence[Any]) -> list[Any]:
        return [self._own_copy(array) for array in arrays]

    def _own_copy(self, array: Any) -> Any:
        order = "C" if array.flags.c_contiguous else "F"
        made = _array_class()(self.queue, array.shape, array.dtype, order)
        if _own_copies.with_opencl(made, array, is_upload=True, is_new=True) is None:
            copy(array, made)
        return made

    def alloc_pinned(self, size: int) -> tuple[int, Callable[[], None]]:
        own = engine()
        address = own.alloc_host(self.queue.int_ptr, size)
        return address, lambda: own.free_host(address)

    def upload_stream(self) -> UploadStream:
        return _SideQueue(self.queue)


class _SideQueue(UploadStream):
    def __init__(self, queue: Any) -> None:
        side = sys.modules["pyopencl"].CommandQueue(queue.context, queue.device)
        super().__init__(OpenClTarget(side))
        self._queue = queue

    def upload(self, arrays: Sequence[Any], copy_all: Callable[[], list[Any]]) -> list[Any]:
        return [copy.with_queue(self._queue) for copy in copy_all()]
