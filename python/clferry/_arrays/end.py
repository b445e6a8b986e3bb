"""One end of a copy, whichever library's array it is."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

# The C API's clferry_place: a queue or stream, a cl_mem or one of these two, a pointer, an offset.
Place = tuple[int, int, int, int]
SVM, CUDA = 1, 2
Order = Literal["C", "F"]
_FOREIGN_ORDER = ">" if sys.byteorder == "little" else "<"


class UnreachableError(TypeError):
    """A protocol cannot give an array's memory. It has no message if the array lacks that protocol."""


@dataclasses.dataclass(slots=True)
class End:
    """Where an array's elements lie, and what has to happen before they are moved."""

    array: Any
    storage: Any
    """Keeps the memory alive, even if the array is given other memory."""
    place: Place
    """That of the first element."""
    shape: tuple[int, ...]
    strides: Sequence[int]
    """In bytes."""
    item_size: int
    dtype: str | None
    """NumPy's name for it. None is for plain bytes, which take the other end's shape and type."""
    is_read_only: bool = False
    is_written: bool = False
    is_snapshot: bool = False
    """The memory is a copy that the array's library has made, and does not follow later changes."""
    queue: Any = None
    """A PyOpenCL end's queue."""
    image: Any = None
    fields: Sequence[range] | None = None
    """An element's own bytes, if the rest may belong to other fields of a record."""
    catch_up: Callable[[], None] | None = None
    """Makes the place's stream follow the array's work, which may be in another stream by now."""
    is_in_first_stream: Callable[[], bool] | None = None
    """Whether the array's next work is known to go into the place's stream."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.item_size

    @property
    def is_on_host(self) -> bool:
        return self.place[1] == 0

    def is_contiguous(self) -> bool:
        tight = tight_strides(self.shape, self.item_size)
        pairs = zip(self.shape, self.strides, tight, strict=True)
        return self.size == 0 or all(count == 1 or own == due for count, own, due in pairs)

    def has_nested_axes(self) -> bool:
        """Whether each axis steps over all the inner ones, which keeps the elements apart."""
        return span_and_nesting(self.shape, tuple(self.strides), self.item_size)[1]

    @property
    def span(self) -> int:
        """The distance from its lowest byte to the end of its highest."""
        return span_and_nesting(self.shape, tuple(self.strides), self.item_size)[0]

    @property
    def addresses(self) -> range:
        """The span of an end in host or CUDA memory."""
        axes = zip(self.shape, self.strides, strict=True)
        start = self.place[2] + self.place[3] + sum(min(0, (n - 1) * stride) for n, stride in axes)
        return range(start, start + self.span)

    def announce(self) -> None:
        """Does what the array's library expects just before a transfer starts."""

    def check_memory(self) -> None:
        """Raises ValueError if the memory has gone, which `storage` cannot always prevent."""


@functools.lru_cache(maxsize=1024)
def span_and_nesting(
    shape: tuple[int, ...], strides: tuple[int, ...], span: int
) -> tuple[int, bool]:
    """`End.span` and `End.has_nested_axes`. The argument `span` is that of one element."""
    if 0 in shape:
        return 0, True
    is_nested = True
    for stride, count in sorted(zip(map(abs, strides), shape, strict=True)):
        is_nested &= count == 1 or stride >= span
        span += stride * (count - 1)
    return span, is_nested


def loaded_class(module: str, name: str) -> Any:
    """A library's class for `isinstance`, or no class at all if that library has not been imported."""
    return getattr(sys.modules.get(module), name, ())


def tight_strides(shape: Sequence[int], item_size: int) -> list[int]:
    """The strides of a contiguous array in C order."""
    return [item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@functools.cache
def name_of(dtype: Any) -> str:
    if getattr(dtype, "hasobject", False):
        raise TypeError("an array of Python objects cannot be copied; give it a numeric dtype")
    return str(dtype).removeprefix("torch.")


def name_of_number(kind: str, size: int, is_native: bool) -> str:
    """NumPy's name for a number whose `kind` is a letter of the array interface."""
    names = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
    if kind in names and (is_native or size == 1):
        return f"{names[kind]}{8 * size}"
    return "bool" if kind == "b" else f"{_FOREIGN_ORDER}{kind}{size}"


def advice_on_byte_order(*ends: End) -> str | None:
    """What to do if an end has the other byte order, as data from FITS and netCDF files does."""
    if not any((end.dtype or "").startswith(_FOREIGN_ORDER) for end in ends):
        return None
    return 'swap the bytes first, with array.astype(array.dtype.newbyteorder("="))'


def type_refusal(library: str, end: End) -> TypeError:
    advice = advice_on_byte_order(end) or "view the array as integers"
    return TypeError(f"{library} has no type {end.dtype}; {advice}")
