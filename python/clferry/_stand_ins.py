"""Dense arrays that stand in for the ends of a copy whose layouts are awkward.

The engine would move such arrays in very many short rows. A library rearranges its own array far sooner.
"""

import dataclasses
import sys

from . import _native
from ._arrays import describe
from ._arrays.end import End, loaded_class
from ._arrays.host import numpy_view
from ._arrays.torch import is_tensor

# The axes from the outermost to the innermost, each with whether it runs backwards.
AxisOrder = list[tuple[int, bool]]

# The host spends more on finding a shorter row than on copying it.
_LONG_ROW = 64
# The same for a move, which takes at least one command.
_LONG_MOVE = 64 << 10


def _cut(src: End, dst: End) -> tuple[int, int]:
    return _native.cut(src.shape, src.item_size, (src.strides, dst.strides))


def is_awkward(src: End, dst: End) -> bool:
    """The ends are from `fit`."""
    if src.image is not None or dst.image is not None:
        array = dst if dst.image is None else src
        return array.image is None and array.is_on_host and not array.is_contiguous()
    moves, row = _cut(src, dst)
    return row < min(_LONG_ROW, src.nbytes) or moves > max(1, src.nbytes // _LONG_MOVE)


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


def on_host(like: End, order: AxisOrder) -> End | None:
    """New host memory for the end's elements, unless NumPy is missing."""
    if (numpy := sys.modules.get("numpy")) is None:
        return None
    return _laid_out(like, describe(numpy.empty(like.nbytes, "u1")), order)


def assign(src: End, dst: End) -> None:
    """Copies between two ends on the host, on this thread. It leaves other fields of `dst` alone."""
    for field in [range(dst.item_size)] if dst.fields is None else dst.fields:
        # NumPy moves integers sooner than raw bytes.
        dtype = f"u{len(field)}" if len(field) in (1, 2, 4, 8) else f"V{len(field)}"
        numpy_view(dst, dtype, field.start)[...] = numpy_view(src, dtype, field.start)


def can_rearrange(src: End) -> bool:
    if is_tensor(src.array) or isinstance(src.array, loaded_class("cupy", "ndarray")):
        return src.item_size in (1, 2, 4, 8, 16) and src.fields is None
    return src.is_on_host and "numpy" in sys.modules


def rearranged(src: End, order: AxisOrder) -> End:
    """A dense copy of a source that `can_rearrange`. On a GPU, it is made in the source's stream."""
    backwards = [axis for axis, is_reversed in order if is_reversed]
    axes = [axis for axis, count in enumerate(src.shape) if count == 1] + [a for a, _ in order]
    if is_tensor(src.array):
        torch, tensor = sys.modules["torch"], src.storage
        # Some types have too few kernels.
        tensor = tensor.view(torch.uint8) if src.item_size == 1 else tensor
        tensor = tensor.flip(backwards) if backwards else tensor
        dense = tensor.permute(axes).clone(memory_format=torch.contiguous_format)
    elif not src.is_on_host:
        with src.array.device:
            dense = sys.modules["cupy"].flip(src.array, tuple(backwards)).transpose(axes).copy("C")
    else:
        stand_in = on_host(src, order)
        assert stand_in is not None
        assign(src, stand_in)
        return stand_in
    return _laid_out(src, describe(dense), order)


def is_dense_in(end: End, order: AxisOrder) -> bool:
    return axis_order(end) == order and end.span == end.nbytes and end.has_nested_axes()


def without_repeats(end: End) -> End:
    """The end with only the first element along each axis that repeats it."""
    axes = zip(end.shape, end.strides, strict=True)
    return dataclasses.replace(end, shape=tuple(n if stride else 1 for n, stride in axes))


def repeated(end: End, shape: tuple[int, ...]) -> End:
    """Undoes `without_repeats`, for a stand-in, whose axes of one element have no stride."""
    return dataclasses.replace(end, shape=shape)
