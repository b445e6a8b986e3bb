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


def on_host(array: Any) -> Sequence[range] | None:
    """`End.fields` of a NumPy array. Its gaps are padding if its memory was made for its dtype."""
    if array.dtype.names is None:
        return None
    first = base = array
    while (base := getattr(base, "base", None)) is not None:
        first = base if isinstance(base, sys.modules["numpy"].ndarray) else first
    return None if first.dtype == array.dtype else _fields(array.dtype)


@functools.cache
def on_device(dtype: Any) -> Sequence[range] | None:
    """`End.fields` of a device's array. Its gaps are padding if a C struct would have them too."""
    if getattr(dtype, "names", None) is None:
        return None
    members = [(name, dtype.fields[name][0]) for name in dtype.names]
    return None if sys.modules["numpy"].dtype(members, align=True) == dtype else _fields(dtype)
