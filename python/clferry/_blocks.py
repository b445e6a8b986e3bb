"""The blocks of a decomposed grid: any blocks, and those of a grid that is cut evenly."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from . import _moves, _native
from ._arrays import describe
from ._arrays.end import End, Place
from ._errors import LayoutError

Box: TypeAlias = Sequence[slice | range | tuple[int, int]]
Period: TypeAlias = int | Sequence[int | None] | None

# The native calls number the grid's axes from the last to the first, and then have the components.
_C_ORDER, _FORTRAN_ORDER = [3, 0, 1, 2], [2, 1, 0, 3]

# A place, its axes from the fastest to the slowest, and their strides.
_Memory: TypeAlias = tuple[Place, list[int], list[int]]
# The size of an item, and the items of a cell.
_Cell: TypeAlias = tuple[int, int]
# An origin and a size.
_NativeBox: TypeAlias = tuple[list[int], list[int]]


class ArrayBlock(NamedTuple):
    """An array that holds a box of a grid's cells, for `Exchange.add_blocks`.

    A box has a `slice`, a `range` or a pair (start, stop) for each of the grid's one to three axes,
    in the array's own order of axes. It counts global cells, so -1 is the cell before cell 0.
    Further axes of the array are a cell's components.
    """

    array: Any
    stored: Box
    """The cells in the array, with ghost cells and padding."""
    owned: Box | None = None
    """The cells of which this block is the source."""
    wanted: Box | None = None
    """The cells to fill, apart from its own."""


class Block(NamedTuple):
    """One block of a `Grid`."""

    cells: tuple[slice, ...]
    """Where its own cells lie in the whole grid."""
    interior: tuple[slice, ...]
    """Where they lie in the block's array."""
    shape: tuple[int, ...]
    """The shape of the block's array, with its halo."""


@dataclasses.dataclass(frozen=True)
class Grid:
    """A grid of one to three dimensions that is cut into blocks, usually one for each device.

    Each block's array has `halo` ghost cells on both sides of each axis. `halo`
    and `periodic` are one value for all axes, or one for each. Where an axis does not divide evenly,
    its first blocks get one cell more. With `corners`, the halo's edges and corners are filled too.
    """

    shape: Sequence[int]
    blocks: Sequence[int]
    halo: int | Sequence[int] = 1
    periodic: bool | Sequence[bool] = False
    corners: bool = False

    @classmethod
    def over(
        cls, comm: Any, shape: Sequence[int], halo: int | Sequence[int] = 1, corners: bool = False
    ) -> "Grid":
        """A grid with a block for each rank of mpi4py's Cartesian `comm`. A rank's is `grid[rank]`."""
        return cls(shape, comm.dims, halo, [bool(wraps) for wraps in comm.periods], corners)

    def __post_init__(self) -> None:
        if not 1 <= len(self.shape) <= 3:
            raise ValueError(f"a grid has one to three dimensions, not {len(self.shape)}")
        if min(*self.shape, *self._per_axis(self.blocks)) < 1 or min(self._per_axis(self.halo)) < 0:
            raise ValueError(f"sizes must be positive, and the halo not negative, in {self}")
        axes = zip(self.shape, self._per_axis(self.blocks), self._per_axis(self.halo), strict=True)
        for axis, (size, count, halo) in enumerate(axes):
            if size // count < max(halo, 1):
                raise ValueError(
                    f"along axis {axis}, {size} cells cannot be cut into {count} blocks of at least "
                    f"{max(halo, 1)} each, as a halo of {halo} needs"
                )
        self[0]

    def _per_axis(self, value: int | Sequence[int]) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value] * len(self.shape)
        if len(values) != len(self.shape):
            raise ValueError(f"{value} does not have a value for each axis of {self.shape}")
        return [int(value) for value in values]

    def _native(self) -> tuple[list[int], list[int], list[int], list[int], int]:
        """The C API has the fastest axis first."""
        size, blocks, halo, periodic = (
            [*self._per_axis(value)[::-1], absent, absent][:3]
            for value, absent in (
                (self.shape, 1),
                (self.blocks, 1),
                (self.halo, 0),
                (self.periodic, 0),
            )
        )
        return size, blocks, halo, periodic, int(self.corners)

    def __len__(self) -> int:
        return math.prod(self.blocks)

    def __getitem__(self, number: int) -> Block:
        """Blocks are numbered in C order, as the ranks of a Cartesian communicator are."""
        found = _native.grid_block(self._native(), range(len(self))[number])
        origin, size = (values[: len(self.shape)][::-1] for values in found)
        axes = list(zip(origin, size, self._per_axis(self.halo), strict=True))
        return Block(
            tuple(slice(start, start + count) for start, count, _ in axes),
            tuple(slice(halo, halo + count) for _, count, halo in axes),
            tuple(count + 2 * halo for _, count, halo in axes),
        )


def _cell_of(ends: Sequence[End], dimensions: int) -> _Cell:
    for end in ends:
        _moves.require_same_type(ends[0], end)
    cells = {(end.item_size, math.prod(end.shape[dimensions:])) for end in ends}
    if len(cells) > 1:
        raise ValueError("the blocks' cells differ in their components")
    return cells.pop() if cells else (1, 1)


def _memory(end: End, dimensions: int) -> _Memory:
    """The cells travel in the order in which they lie, so that no order of axes costs more."""
    if end.image is not None:
        raise LayoutError("an image cannot be a block; copy it to an array first")
    axes = [(n, stride if n > 1 else 0) for n, stride in zip(end.shape, end.strides, strict=True)]
    if any(stride < 0 for _, stride in axes):
        raise LayoutError("a block's array cannot run backwards; copy to a contiguous array first")
    components = [axis for axis in axes[dimensions:] if axis[0] > 1]
    if any(outer[1] != n * stride for outer, (n, stride) in itertools.pairwise(components)):
        raise LayoutError("the axes of a cell's components must merge into one; reshape the array")
    strides = [*(stride for _, stride in reversed(axes[:dimensions])), 0, 0][:3]
    strides.append(components[-1][1] if components else 0)
    return end.place, sorted(_C_ORDER, key=strides.__getitem__), strides


def _cells(box: Box, name: str, whole: Sequence[range] | None = None) -> list[range]:
    """`whole` is the stored box, whose bounds fill in those that a slice leaves out."""
    if not isinstance(box, Sequence) or not all(isinstance(a, slice | Sequence) for a in box):
        raise TypeError(f"{name} must have a slice, a range or a pair for each axis, not {box!r}")
    if whole is not None and len(box) != len(whole):
        raise ValueError(f"{name} has {len(box)} axes, but its stored box has {len(whole)}")
    found = []
    for axis, given in enumerate(box):
        if not isinstance(given, slice | range):
            if len(given) != 2:
                raise ValueError(
                    f"along axis {axis}, {name} has {given!r}, which is no (start, stop)"
                )
            given = slice(*given)
        start = given.start if given.start is not None or whole is None else whole[axis].start
        stop = given.stop if given.stop is not None or whole is None else whole[axis].stop
        if start is None or stop is None or given.step not in (None, 1) or stop < start:
            raise ValueError(
                f"along axis {axis}, {name} must run from a start up to a stop in steps of 1, "
                f"but is {given!r}. Its numbers are global cells, and none counts from the end"
            )
        found.append(range(operator.index(start), operator.index(stop)))
    return found


def _native_box(cells: Sequence[range] | None) -> _NativeBox:
    axes = [range(0)] * 3 if cells is None else [*reversed(cells), range(1), range(1)][:3]
    return [axis.start for axis in axes], [axis.stop - axis.start for axis in axes]


def _native_period(period: Period, dimensions: int | None) -> list[int]:
    values = list(period) if isinstance(period, Iterable) else [period] * (dimensions or 0)
    if dimensions not in (None, len(values)) or len(values) > 3:
        raise ValueError(f"the period {period} does not have a value for each axis of the blocks")
    if any(value is True or value is not None and value < 0 for value in values):
        raise ValueError(
            f"a period counts the cells of an axis, or is 0 or None, but it is {period}"
        )
    return [*(operator.index(value or 0) for value in reversed(values)), 0, 0, 0][:3]


def describe_blocks(
    blocks: Sequence[ArrayBlock], period: Period, corners: bool
) -> tuple[list[End], Any, list[Any]]:
    """Their ends, and the field and the blocks as the native calls take them."""
    ends, described = list[End](), list[Any]()
    dimensions = None
    for number, (array, stored_box, *boxes) in enumerate(ArrayBlock(*block) for block in blocks):
        stored, end = _cells(stored_box, f"the stored box of block {number}"), describe(array)
        if not 1 <= len(stored) <= 3 or dimensions not in (None, len(stored)):
            raise ValueError(
                f"all blocks need the same one to three axes, but block {number} has {len(stored)}"
            )
        dimensions, shape = len(stored), tuple(axis.stop - axis.start for axis in stored)
        if end.shape[:dimensions] != shape:
            raise ValueError(
                f"block {number} stores {shape} cells, but its array has the shape {end.shape}"
            )
        owned, wanted = (
            None if box is None else _cells(box, f"the {name} box of block {number}", stored)
            for name, box in zip(("owned", "wanted"), boxes, strict=True)
        )
        ends.append(end if wanted is None else _moves.as_whole_destination(end))
        described.append(
            (_memory(end, dimensions), [_native_box(c) for c in (stored, owned, wanted)])
        )
    cell = _cell_of(ends, dimensions or 0)
    return ends, (cell, _native_period(period, dimensions), bool(corners), dimensions), described


def describe_halos(grid: Grid, arrays: dict[int, Any]) -> tuple[list[End], _Cell, list[_Memory]]:
    """`arrays` has the arrays of some of the grid's blocks, by their numbers."""
    ends, dimensions = [describe(array) for array in arrays.values()], len(grid.shape)
    memories = list[_Memory]()
    for number, end in zip(arrays, ends, strict=True):
        _moves.as_whole_destination(end)
        if end.shape[:dimensions] != grid[number].shape:
            raise ValueError(
                f"an array of the shape {end.shape} was given for a block of {grid[number].shape}"
            )
        # Ranks do not tell each other of a grid's arrays, so there are only two orders.
        place, _, strides = _memory(end, dimensions)
        steps = [stride for n, stride in zip(end.shape, end.strides, strict=True) if n > 1] or [0]
        memories.append((place, _FORTRAN_ORDER if steps[0] < steps[-1] else _C_ORDER, strides))
    return ends, _cell_of(ends, dimensions), memories
