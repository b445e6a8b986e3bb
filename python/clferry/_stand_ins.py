"""Dense arrays that stand in for the ends of a copy whose layouts are awkward.

The engine would move such arrays in very many short rows. A library rearranges its own array far sooner.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from . import _native
from ._arrays import cuda_driver, describe
from ._arrays.end import End, loaded_class
from ._arrays.host import numpy_view
from ._arrays.torch import is_tensor, own_stream, refuse_capture
from ._memory import recycled_bytes

# The axes from the outermost to the innermost, each with whether it runs backwards.
AxisOrder = list[tuple[int, bool]]

# The host spends more on finding a shorter row than on copying it.
_LONG_ROW = 64
# The same for a move, which takes at least one command.
_LONG_MOVE = 64 << 10
# From this many such moves on, a stand-in pays even if it takes a further transfer or a wait.
MANY_MOVES = 64


def _cut(src: End, dst: End) -> tuple[int, int]:
    return _native.cut(src.shape, src.item_size, (src.strides, dst.strides))


def is_awkward(src: End, dst: End) -> bool:
    """The ends are from `fit`."""
    if src.image is not None or dst.image is not None:
        array = dst if dst.image is None else src
        return array.image is None and array.is_on_host and not array.is_contiguous()
    moves, row = _cut(src, dst)
    size = src.nbytes
    return row < min(_LONG_ROW, size) or moves > max(1, size // _LONG_MOVE)


def has_many_moves(src: End, dst: End, least: int = 2) -> bool:
    if src.image is not None or dst.image is not None:
        return is_awkward(src, dst)
    moves, row = _cut(src, dst)
    return moves >= least and (row < _LONG_ROW or moves > src.nbytes // _LONG_MOVE)


def axis_order(end: End) -> AxisOrder:
    axes = [axis for axis, count in enumerate(end.shape) if count > 1]
    axes.sort(key=lambda axis: -abs(end.strides[axis]))
    return [(axis, end.strides[axis] < 0) for axis in axes]


def order_for(own: End, other: End) -> AxisOrder:
    """The order in which a stand-in for `own` suits the other end."""
    if other.image is not None:
        return [(axis, False) for axis, count in enumerate(own.shape) if count > 1]
    return axis_order(other)


def is_dense_in(end: End, order: AxisOrder) -> bool:
    return axis_order(end) == order and end.span == end.nbytes and end.has_nested_axes()


def without_repeats(end: End) -> End:
    """The end with only the first element along each axis that repeats it."""
    axes = zip(end.shape, end.strides, strict=True)
    return dataclasses.replace(end, shape=tuple(n if stride else 1 for n, stride in axes))


def _library_of(end: End) -> str | None:
    """The library that can rearrange the end where it lies."""
    if is_tensor(end.array):
        return "torch"
    if isinstance(end.array, loaded_class("cupy", "ndarray")):
        return "cupy" if end.array.dtype.kind in "biufc" else None
    return "numpy" if end.is_on_host and "numpy" in sys.modules else None


def can_stand_in(end: End) -> bool:
    return _library_of(end) is not None


def _laid_out(like: End, memory: End, order: AxisOrder) -> End:
    """Dense memory, as an array of the shape and type of `like`."""
    strides, step, offset = [0] * len(like.shape), like.item_size, 0
    for axis, is_reversed in reversed(order):
        strides[axis] = -step if is_reversed else step
        offset += step * (like.shape[axis] - 1) if is_reversed else 0
        step *= like.shape[axis]
    stream, kind, address, _ = memory.place
    place = (stream, kind, address + offset, 0)
    return End(None, memory.storage, place, like.shape, strides, like.item_size, like.dtype)


def on_host(like: End, order: AxisOrder) -> End:
    """New host memory for the end's elements."""
    return _laid_out(like, describe(recycled_bytes(like.nbytes)), order)


class StandIn:
    """Dense memory beside an end that `can_stand_in`. It may lack the axes along which `like` repeats."""

    def __init__(self, own: End, order: AxisOrder, like: End | None = None) -> None:
        like = own if like is None else like
        self.own, self._library = own, _library_of(own)
        self._backwards = tuple(axis for axis, is_reversed in order if is_reversed)
        axes = [axis for axis, n in enumerate(like.shape) if n == 1] + [axis for axis, _ in order]
        shape, inverse = (
            [like.shape[a] for a in axes],
            sorted(range(len(axes)), key=axes.__getitem__),
        )
        if self._library == "numpy":
            self.end = on_host(like, order)
            return
        if self._library == "torch":
            dense = _bits(own.storage).new_empty(shape)
            self._dense = dense.permute(inverse)
        else:
            with own.array.device:
                dense = sys.modules["cupy"].empty(shape, own.array.dtype)
            self._dense = sys.modules["cupy"].flip(dense.transpose(inverse), self._backwards)
        self.end = _laid_out(like, describe(dense), order)

    def fill(self) -> None:
        """Copies the end's elements here. On a GPU that is a kernel in the current stream."""
        if self._library == "numpy":
            _assign_on_host(self.own, self.end)
        elif self._library == "torch":
            if not self.own.is_on_host:
                refuse_capture()
            with sys.modules["torch"].inference_mode():
                self._dense.copy_(self._flipped(_bits(self.own.storage)))
        else:
            with self.own.array.device:
                self._dense[...] = self.own.array

    def assign(self) -> None:
        """Copies the elements to the end, whose earlier work has ended. Any thread may call it."""
        self.own.check_memory()
        if self._library == "numpy":
            # An axis of one element has no stride, so it repeats.
            _assign_on_host(dataclasses.replace(self.end, shape=self.own.shape), self.own)
        elif self._library == "torch":
            torch, tensor = sys.modules["torch"], self.own.storage
            with torch.inference_mode(), _in_own_stream(tensor):
                # `data` has a version of its own, and autograd has heard of the write at its start.
                _bits(tensor.data).copy_(self._flipped(self._dense))
        else:
            cupy = sys.modules["cupy"]
            with self.own.array.device, cuda_driver.ignoring_captures():
                with cupy.cuda.Stream(non_blocking=True) as stream:
                    self.own.array[...] = self._dense
                stream.synchronize()

    def _flipped(self, tensor: Any) -> Any:
        """PyTorch has no negative strides."""
        return tensor.flip(self._backwards) if self._backwards else tensor


def _bits(tensor: Any) -> Any:
    """PyTorch lacks some kernels for its rarer types, and a copy needs only their size."""
    torch = sys.modules["torch"]
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers.get(tensor.itemsize, tensor.dtype))


@contextlib.contextmanager
def _in_own_stream(tensor: Any) -> Iterator[None]:
    """A kernel in the current stream would wait for the work that has come since the transfer began."""
    if not tensor.is_cuda:
        yield
        return
    cuda = sys.modules["torch"].cuda
    stream = own_stream(tensor.get_device(), "assignments")
    with cuda_driver.ignoring_captures(), cuda.stream(stream):
        yield
        stream.synchronize()


def _assign_on_host(src: End, dst: End) -> None:
    """It leaves other fields of `dst` alone."""
    for field in [range(dst.item_size)] if dst.fields is None else dst.fields:
        # NumPy moves integers sooner than raw bytes.
        dtype = f"u{len(field)}" if len(field) in (1, 2, 4, 8) else f"V{len(field)}"
        numpy_view(dst, dtype, field.start)[...] = numpy_view(src, dtype, field.start)
