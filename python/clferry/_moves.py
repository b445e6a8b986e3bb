"""Checks that two ends fit each other, and adds their moves to an exchange."""

import dataclasses
import math
from collections.abc import Sequence

from . import _native
from ._arrays.end import CUDA, End, Place, advice_on_byte_order, tight_strides
from ._errors import LayoutError


def as_destination(end: End) -> End:
    """Checks that an end may be written, and notes that it is."""
    if end.is_read_only:
        raise ValueError("the destination is read-only")
    if not end.has_nested_axes():
        # Axes can also interleave without overlapping. The engine tells those apart when it starts.
        axes = zip(end.shape, end.strides, strict=True)
        if end.span < end.nbytes or any(count > 1 and stride == 0 for count, stride in axes):
            raise ValueError("the destination's elements overlap each other in memory")
    end.is_written = True
    return end


def as_whole_destination(end: End) -> End:
    """As `as_destination`, for a call that writes all bytes of each element."""
    if end.fields is not None:
        raise LayoutError(
            "the gaps in the destination's records may hold other fields; receive into a new array, "
            "and assign that"
        )
    return as_destination(end)


def require_same_type(src: End, dst: End) -> None:
    if src.dtype != dst.dtype and src.dtype is not None and dst.dtype is not None:
        advice = advice_on_byte_order(src, dst) or "a copy converts nothing"
        raise TypeError(f"the source holds {src.dtype} but the destination {dst.dtype}; {advice}")


def _shaped_like(plain: End, other: End) -> End:
    """Plain bytes, as a contiguous array of the other end's shape."""
    if plain.nbytes != other.nbytes:
        raise ValueError(f"one end has {plain.nbytes} bytes, but the other has {other.nbytes}")
    if not plain.is_contiguous():
        if other.item_size != 1 or len(other.shape) != 1:
            raise LayoutError(
                "bytes with gaps between them cannot hold elements; make them contiguous"
            )
        return plain
    strides = tight_strides(other.shape, other.item_size)
    return dataclasses.replace(plain, shape=other.shape, strides=strides, item_size=other.item_size)


def fit(src: End, dst: End) -> tuple[End, End]:
    """The two ends with the same shape, unless one is an image. It raises if they do not fit."""
    as_destination(dst)
    require_same_type(src, dst)
    if dst.fields is None and dst.dtype is not None:
        # A device's array may not show that it is a view of some fields, where the source does.
        dst.fields = src.fields
    if src.dtype is None:
        src = _shaped_like(src, dst)
    if dst.dtype is None and (dst.shape, dst.item_size) != (src.shape, src.item_size):
        dst = _shaped_like(dst, src)
    # An array has the channels of an image's pixels on further axes.
    axes = (
        min(len(src.shape), len(dst.shape)) if (src.image is None) != (dst.image is None) else None
    )
    if src.shape[:axes] != dst.shape[:axes] or axes is not None and src.nbytes != dst.nbytes:
        raise ValueError(f"the source has the shape {src.shape} but the destination {dst.shape}")
    return src, dst


def add(exchange: _native.Exchange, src: End, dst: End) -> None:
    """The ends are from `fit`."""
    if src.image is None and dst.image is None:
        places = _facing(src.place, dst.place), _facing(dst.place, src.place)
        # The last field goes first, since only that one can be out of bounds.
        for field in reversed([range(src.item_size)] if dst.fields is None else dst.fields):
            source, target = ((*place[:3], place[3] + field.start) for place in places)
            exchange.add((source, src.strides), (target, dst.strides), src.shape, len(field))
    else:
        image = src if src.image is not None else dst
        region = (*reversed(image.shape), 1, 1)[:3]
        exchange.add_image(_pixels(src, image), _pixels(dst, image), region)


def _facing(own: Place, other: Place) -> Place:
    """Host memory that faces a CUDA pointer is given as one too, so that CUDA says if it is pinned."""
    return (other[0], CUDA, own[2], own[3]) if own[1] == 0 and other[1] == CUDA else own


def _pixels(end: End, image: End) -> tuple[Place, Sequence[int], int, int]:
    if end.image is not None:
        return end.place, (0, 0, 0), 0, 0
    rows = len(image.shape) - 1
    row = dataclasses.replace(end, shape=end.shape[rows:], strides=end.strides[rows:])
    least = math.prod(row.shape) * end.item_size
    pitches = [
        stride if count > 1 else 0
        for count, stride in zip(end.shape[:rows], end.strides, strict=False)
    ][::-1]
    if not row.is_contiguous() or any(
        pitch < least
        for pitch, count in zip(pitches, end.shape[:rows][::-1], strict=True)
        if count > 1
    ):
        raise LayoutError(
            "an image needs an array in C order whose rows have no gaps; make it contiguous"
        )
    row_pitch, slice_pitch = (*pitches, 0, 0)[:2]
    return end.place, (0, 0, 0), row_pitch, slice_pitch
