"""Collectives over arrays, one for each rank, which may be on any devices.

Each starts after the arrays' earlier work, and returns when it has ended. An array counts as the
row of its elements in C order. A destination may be the very source that it is filled from.
"""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

from . import _moves, _stand_ins
from ._arrays import describe
from ._arrays.end import End, tight_strides
from ._arrays.host import numpy_view
from ._engine import engine
from ._errors import LayoutError
from ._running import Running
from ._targets import target_beside
from ._transfer import copy_ends

# The C API's constants, which count from 1 and from 11.
_TYPES = ("int32", "uint32", "int64", "uint64", "float32", "float64", "float16", "bfloat16")
_OPERATIONS = ("sum", "product", "min", "max", "mean")


# These treat all elements alike, so their order does not matter.
_ELEMENTWISE = ("broadcast", "reduce", "all_reduce")


def ends_of(srcs: Sequence[Any], dsts: Sequence[Any]) -> tuple[list[End], list[End]]:
    sources, destinations = [describe(src) for src in srcs], [describe(dst) for dst in dsts]
    if not sources or not destinations:
        raise ValueError("a collective needs at least one rank")
    for end in sources + destinations:
        _moves.require_same_type(sources[0], end)
        refuse_image(end)
    for end in destinations:
        _moves.as_whole_destination(end)
    return sources, destinations


def refuse_image(end: End) -> None:
    if end.image is not None:
        raise LayoutError("a collective takes no image; copy it to an array first")


class InCOrder:
    """The ends of a collective, with a contiguous copy on its own device for each that needs one."""

    def __init__(self, srcs: Sequence[End], dsts: Sequence[End]) -> None:
        _refuse_overlaps(dsts)
        self._stand_ins: dict[Any, End] = {}
        self.srcs, self.dsts = [self._of(end) for end in srcs], [self._of(end) for end in dsts]
        for own, stand_in in zip(srcs, self.srcs, strict=True):
            if stand_in is not own:
                copy_ends(own, stand_in)
        self._results = [
            pair for pair in zip(self.dsts, dsts, strict=True) if pair[0] is not pair[1]
        ]
        for _, own in self._results:
            own.announce()

    def _of(self, end: End) -> End:
        if end.is_contiguous():
            return end
        key = end.place, end.shape, tuple(end.strides)
        if key not in self._stand_ins:
            target = target_beside(end)
            self._stand_ins[key] = target.describe_new(target.empty_like(end, "C"))
        return self._stand_ins[key]

    def write_back(self) -> None:
        for stand_in, own in self._results:
            copy_ends(stand_in, own)


def _refuse_overlaps(dsts: Sequence[End]) -> None:
    """The engine checks contiguous destinations, but never sees those that have a stand-in."""
    for view in (end for end in dsts if not end.is_contiguous()):
        if not view.has_nested_axes():
            raise LayoutError("the destination's axes interleave; receive into a contiguous array")
        if any(other is not view and _share_memory(view, other) for other in dsts):
            raise ValueError("two of the collective's destinations overlap")


def _share_memory(*ends: End) -> bool:
    """NumPy compares two views by their addresses alone, so they may be a device's."""
    if ends[0].place[1] != ends[1].place[1]:
        return False
    # An OpenCL buffer has no address, and NumPy takes no null one.
    moved = [dataclasses.replace(end, place=(0, 0, end.place[2] + 1, end.place[3])) for end in ends]
    views = [numpy_view(end, f"V{end.item_size}") for end in moved]
    return bool(importlib.import_module("numpy").shares_memory(*views))


def _in_memory_order(ends: list[End]) -> list[End]:
    """The ends as plain rows of elements, if all are dense in the same way, and otherwise as they are."""
    first, order = ends[0], _stand_ins.axis_order(ends[0])
    is_alike = all(end.shape == first.shape and _stand_ins.is_dense_in(end, order) for end in ends)
    if not is_alike or any(is_reversed for _, is_reversed in order):
        return ends
    return [
        dataclasses.replace(end, strides=tight_strides(end.shape, end.item_size)) for end in ends
    ]


def require_bytes(ends: Sequence[End], expected: int) -> None:
    for end in ends:
        if end.nbytes != expected:
            raise ValueError(
                f"an array has {end.nbytes} bytes, but the collective needs {expected}"
            )


def arithmetic(end: End, operation: str) -> tuple[int, int]:
    if end.dtype not in _TYPES:
        raise TypeError(
            f"{end.dtype or 'plain bytes'} cannot be reduced; the types are {', '.join(_TYPES)}"
        )
    if operation not in _OPERATIONS:
        raise ValueError(f"{operation!r} is no operation; they are {', '.join(_OPERATIONS)}")
    return 1 + _TYPES.index(end.dtype), 11 + _OPERATIONS.index(operation)


def wait_for_earlier_work(ends: Sequence[End]) -> None:
    """The collective would wait for the queues too, but could not hear Ctrl-C meanwhile."""
    running = Running()
    running.hold(*ends)
    for end in ends:
        if end.queue is not None:
            running.native.follow(end.place)
    running.run()


def _run(
    name: str, srcs: list[End], dsts: list[End], sizes: list[int], operation: str | None = None
) -> None:
    codes = (0, 0) if operation is None else arithmetic(srcs[0], operation)
    if name in _ELEMENTWISE and not srcs[0].is_contiguous():
        rows = _in_memory_order(srcs + dsts)
        srcs, dsts = rows[: len(srcs)], rows[len(srcs) :]
    ends = InCOrder(srcs, dsts)
    wait_for_earlier_work(ends.srcs + ends.dsts)
    places = [
        [end.place if end.size else (0, 0, 0, 0) for end in side] for side in (ends.srcs, ends.dsts)
    ]
    if any(sizes):
        engine().collective(name, places[0], places[1], sizes, codes)
    ends.write_back()


def broadcast(src: Any, dsts: Sequence[Any]) -> None:
    """Copies `src` to each of `dsts`."""
    sources, destinations = ends_of([src], dsts)
    require_bytes(destinations, sources[0].nbytes)
    _run("broadcast", sources, destinations, [end.nbytes for end in destinations])


def scatter(src: Any, dsts: Sequence[Any]) -> None:
    """Cuts `src` into consecutive parts, as long as each of `dsts`, and copies them there."""
    sources, destinations = ends_of([src], dsts)
    sizes = [end.nbytes for end in destinations]
    require_bytes(sources, sum(sizes))
    _run("scatter", sources, destinations, sizes)


def _join(name: str, srcs: Sequence[Any], dsts: Sequence[Any]) -> None:
    sources, destinations = ends_of(srcs, dsts)
    sizes = [end.nbytes for end in sources]
    require_bytes(destinations, sum(sizes))
    _run(name, sources, destinations, sizes)


def gather(srcs: Sequence[Any], dst: Any) -> None:
    """Joins `srcs`, one after the other, in `dst`."""
    _join("gather", srcs, [dst])


def all_gather(srcs: Sequence[Any], dsts: Sequence[Any]) -> None:
    """Joins `srcs`, one after the other, in each of `dsts`."""
    _join("all_gather", srcs, dsts)


def all_to_all(srcs: Sequence[Any], dsts: Sequence[Any]) -> None:
    """Cuts each array into equal parts. Part j of source i becomes part i of destination j."""
    sources, destinations = ends_of(srcs, dsts)
    require_bytes(sources + destinations, sources[0].nbytes)
    if sources[0].size % len(sources):
        raise ValueError(
            f"{sources[0].size} elements cannot be cut into {len(sources)} equal parts"
        )
    _run("all_to_all", sources, destinations, [end.nbytes // len(sources) for end in sources])


def _combine(name: str, srcs: Sequence[Any], dsts: Sequence[Any], operation: str) -> None:
    sources, destinations = ends_of(srcs, dsts)
    require_bytes(sources + destinations, sources[0].nbytes)
    _run(name, sources, destinations, [end.size for end in sources], operation)


def reduce(srcs: Sequence[Any], dst: Any, operation: str = "sum") -> None:
    """Combines `srcs` into `dst`, element by element, by "sum", "product", "min", "max" or "mean".

    A device computes the result, or the host if no array is on one. Halves are combined in single
    precision, and rounded once.
    """
    _combine("reduce", srcs, [dst], operation)


def all_reduce(
    srcs: Sequence[Any], dsts: Sequence[Any] | None = None, operation: str = "sum"
) -> None:
    """As `reduce`, with the same bits in each of `dsts`, or without those in each of `srcs`."""
    _combine("all_reduce", srcs, srcs if dsts is None else dsts, operation)


def reduce_scatter(srcs: Sequence[Any], dsts: Sequence[Any], operation: str = "sum") -> None:
    """As `reduce`, with the result cut into consecutive parts that are as long as each of `dsts`."""
    sources, destinations = ends_of(srcs, dsts)
    require_bytes(sources, sum(end.nbytes for end in destinations))
    _run(
        "reduce_scatter",
        sources,
        destinations,
        [end.nbytes // sources[0].item_size for end in destinations],
        operation,
    )
