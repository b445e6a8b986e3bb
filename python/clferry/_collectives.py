"""Collectives over contiguous arrays, one for each rank, which may be on any devices.

Each starts after the arrays' earlier work, and returns when it has ended. An array counts as the
row of its elements in C order. A destination may be the very source that it is filled from.
"""

from collections.abc import Sequence
from typing import Any

from . import _moves
from ._describe import describe
from ._ends import End
from ._engine import engine
from ._errors import LayoutError
from ._running import Running

# The C API's constants, which count from 1 and from 11.
_TYPES = ("int32", "uint32", "int64", "uint64", "float32", "float64", "float16", "bfloat16")
_OPERATIONS = ("sum", "product", "min", "max", "mean")


def ends_of(srcs: Sequence[Any], dsts: Sequence[Any]) -> tuple[list[End], list[End]]:
    sources, destinations = [describe(src) for src in srcs], [describe(dst) for dst in dsts]
    if not sources or not destinations:
        raise ValueError("a collective needs at least one rank")
    for end in sources + destinations:
        _moves.require_same_type(sources[0], end)
        if end.image is not None or not end.is_contiguous():
            raise LayoutError("a collective needs contiguous arrays in C order; copy to one first")
    for end in destinations:
        _moves.as_whole_destination(end)
    return sources, destinations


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
    wait_for_earlier_work(srcs + dsts)
    places = [[end.place if end.size else (0, 0, 0, 0) for end in ends] for ends in (srcs, dsts)]
    if any(sizes):
        engine().collective(name, places[0], places[1], sizes, codes)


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

    A device computes the result, so at least one array must be on one. Halves are combined in single
    precision, and rounded once.
    """
    _combine("reduce", srcs, [dst], operation)


def all_reduce(srcs: Sequence[Any], dsts: Sequence[Any], operation: str = "sum") -> None:
    """As `reduce`, with the same bits in each of `dsts`."""
    _combine("all_reduce", srcs, dsts, operation)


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
