"""Finds the bytes of a record that a copy may write.

NumPy's view of some fields has the whole record's size, with gaps where the other fields lie.
"""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any


def _spans(dtype: Any, start: int) -> Iterator[range]:
    if dtype.names is not None:
        for name in dtype.names:
            kind, offset = dtype.fields[name][:2]
            yield from _spans(kind, start + offset)
    elif dtype.base.names is not None:
        for offset in range(0, dtype.itemsize, dtype.base.itemsize or 1):
            yield from _spans(dtype.base, start + offset)
    else:
        yield range(start, start + dtype.itemsize)


@functools.cache
def _fields(dtype: Any) -> Sequence[range] | None:
    """The runs of bytes that a record's fields cover, or None if they leave no gap."""
    runs: list[range] = []
    for span in sorted(filter(None, _spans(dtype, 0)), key=lambda span: span.start):
        if runs and span.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, span.stop))
        else:
            runs.append(span)
    return None if sum(map(len, runs)) == dtype.itemsize else runs


def _is_c_struct(dtype: Any) -> bool:
    """Whether alignment explains each gap. OpenCL aligns a vector, a record here, to its size."""
    end, strictest = 0, 1
    members = [dtype.fields[name][:2] for name in dtype.names or ()]
    for kind, offset in sorted(members, key=lambda member: member[1]):
        alignment = max(kind.base.itemsize & -kind.base.itemsize, 1)
        if offset - end >= alignment or not _is_c_struct(kind.base):
            return False
        end, strictest = max(end, offset + kind.itemsize), max(strictest, alignment)
    return not members or bool(dtype.itemsize - end < strictest)


def on_host(array: Any) -> Sequence[range] | None:
    """`End.fields` of a NumPy array. Its gaps are padding if its memory was made for its dtype."""
    if array.dtype.names is None:
        return None
    first = base = array
    while (base := getattr(base, "base", None)) is not None:
        first = base if isinstance(base, sys.modules["numpy"].ndarray) else first
    if first.dtype != array.dtype:
        return _fields(array.dtype)
    return None if first.flags.owndata else by_layout(array.dtype)


@functools.cache
def by_layout(dtype: Any) -> Sequence[range] | None:
    """`End.fields` where nothing tells what the memory was made for, as on a device."""
    return None if getattr(dtype, "names", None) is None or _is_c_struct(dtype) else _fields(dtype)
