"""Moves that are described once and made at every step, and the grids whose halos they fill."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _moves, _native
from ._describe import describe
from ._ends import End
from ._errors import LayoutError
from ._mpi import Communicator, rectangles
from ._running import Report, Running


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

    Each block's array is in C order, and has `halo` ghost cells on both sides of each axis. `halo`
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


def cell_size(end: End, block: Block) -> int:
    """The bytes of a cell of a block's array, whose further axes are a cell's components."""
    _moves.as_whole_destination(end)
    if end.shape[: len(block.shape)] != block.shape:
        raise ValueError(
            f"an array of the shape {end.shape} was given for a block of {block.shape}"
        )
    if end.image is not None or not end.is_contiguous():
        raise LayoutError("a block's array must be contiguous, in C order")
    return end.item_size * math.prod(end.shape[len(block.shape) :])


class Exchange:
    """Copies that are described once and made at every step, such as the halos of a stencil code.

    Every source is read before it is overwritten, so two arrays can swap their contents. Each run
    starts after the earlier work in the arrays' queues and streams. The exchange keeps the memory
    that the arrays had when they were added. Between `start` and `join` or `wait`, kernels may
    use the other elements of the same arrays.
    """

    def __init__(self) -> None:
        self._running = Running(is_reused=True)

    def __del__(self) -> None:
        self._running.is_detached = True

    def add(self, src: Any, dst: Any, *, src_queue: Any = None, dst_queue: Any = None) -> None:
        """Adds a copy, with the arguments and errors of `clferry.copy`."""
        ends = _moves.fit(describe(src, src_queue), describe(dst, dst_queue))
        self._running.hold(*ends)
        _moves.add(self._running.native, *ends)

    def add_halos(self, grid: Grid, arrays: Sequence[Any]) -> None:
        """Adds the copies that fill the halos of one field, which has an array for each block."""
        if len(arrays) != len(grid):
            raise ValueError(f"{len(arrays)} arrays were given for a grid of {len(grid)} blocks")
        ends = [describe(array) for array in arrays]
        sizes = {cell_size(end, grid[number]) for number, end in enumerate(ends)}
        for end in ends:
            _moves.require_same_type(ends[0], end)
        if len(sizes) > 1:
            raise ValueError("the blocks' cells differ in their components")
        self._running.hold(*ends)
        self._running.native.add_halos(grid._native(), sizes.pop(), [end.place for end in ends])

    def add_send(self, comm: Communicator, src: Any, dest: int, tag: int = 0) -> None:
        """Adds an array or a view that is sent to the rank `dest`, with its elements in C order.

        All that goes to one neighbour travels together. The arrays of one tag are joined in the
        order added, and must have as many bytes as the receiver's. Two ranks pair their exchanges in
        the order in which they first start them.
        """
        self._add_message(comm, self._running.native.add_send, describe(src), dest, tag)

    def add_recv(self, comm: Communicator, dst: Any, source: int, tag: int = 0) -> None:
        """Adds an array or a view that is received from the rank `source`; see `add_send`."""
        end = _moves.as_whole_destination(describe(dst))
        self._add_message(comm, self._running.native.add_recv, end, source, tag)

    def _add_message(
        self, comm: Communicator, add: Callable[..., None], end: End, rank: int, tag: int
    ) -> None:
        self._running.hold(end)
        for rectangle in rectangles(end):
            add(comm._native, rectangle, rank, tag)
            self._running.use_comm(comm._native)

    def add_rank_halos(self, comm: Communicator, grid: Grid, array: Any, tag: int = 0) -> None:
        """Adds all that fills the halo of one field. `array` is this rank's block, `grid[comm.rank]`."""
        if len(grid) != comm.size:
            raise ValueError(f"a grid of {len(grid)} blocks does not fit {comm.size} ranks")
        end = describe(array)
        size = cell_size(end, grid[comm.rank])
        self._running.hold(end)
        self._running.native.add_rank_halos(comm._native, grid._native(), size, end.place, tag)
        self._running.use_comm(comm._native)

    def _catch_up(self) -> None:
        for catch_up in {end.catch_up for end in self._running.ends if end.catch_up}:
            catch_up()

    def start(self) -> None:
        """Starts the copies, and returns at once. Destinations that overlap raise ValueError."""
        self._catch_up()
        self._running.start()

    def join(self) -> None:
        """Ends a run in the arrays' queues and streams, in place of `wait`.

        All later work there sees the result, and host arrays are free again. The last writes may
        still be queued, and the exchange can be started again at once. If those writes fail, its
        next `start`, `join` or `wait` raises.
        """
        self._running.join()

    def wait(self, timeout: float | None = None) -> Report:
        """Waits for the latest run, as `Transfer.wait` does."""
        return self._running.wait(timeout)

    def run(self) -> Report:
        """Starts the copies and waits for them."""
        self._catch_up()
        return self._running.run()

    def done(self) -> bool:
        """Whether the latest run has ended."""
        return self._running.has_ended()

    def cancel(self) -> None:
        """Asks the run to stop. It must still be waited for."""
        self._running.native.cancel()
