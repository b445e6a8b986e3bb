"""Moves that are described once and made at every step."""

from collections.abc import Callable, Sequence
from typing import Any

from . import _moves, _stand_ins
from ._arrays import describe
from ._arrays.end import End
from ._blocks import ArrayBlock, Grid, Period, describe_blocks, describe_halos
from ._mpi import Communicator, rectangles
from ._running import Report, Running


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
        source, destination = _moves.fit(describe(src, src_queue), describe(dst, dst_queue))
        self._running.hold(source, destination)
        if source.image is None and destination.image is None and _stand_ins.can_stand_in(source):
            order = _stand_ins.axis_order(destination)
            has_many = _stand_ins.has_many_moves(source, destination, _stand_ins.MANY_MOVES)
            if has_many and not _stand_ins.is_dense_in(source, order):
                source = self._running.stand_in_for(source, order)
        _moves.add(self._running.native, source, destination)

    def add_blocks(
        self, blocks: Sequence[ArrayBlock], period: Period = None, corners: bool = False
    ) -> None:
        """Adds the copies that fill each wanted cell from the block that owns it, if one does.

        `period` is one value for all axes, or one for each. Along an axis with a period above 0,
        coordinates wrap around. Without `corners`, a block that owns cells gets only those that lie
        outside its own along exactly one axis. Blocks that only own, with blocks that only want,
        make a transpose.
        """
        ends, field, described = describe_blocks(blocks, period, corners)
        self._running.hold(*ends)
        self._running.native.add_blocks(field, described)

    def add_halos(self, grid: Grid, arrays: Sequence[Any]) -> None:
        """Adds the copies that fill the halos of one field, which has an array for each block."""
        if len(arrays) != len(grid):
            raise ValueError(f"{len(arrays)} arrays were given for a grid of {len(grid)} blocks")
        ends, cell, memories = describe_halos(grid, dict(enumerate(arrays)))
        self._running.hold(*ends)
        self._running.native.add_halos(grid._native(), cell, memories)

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

    def add_rank_blocks(
        self,
        comm: Communicator,
        blocks: Sequence[ArrayBlock],
        period: Period = None,
        corners: bool = False,
        tag: int = 0,
    ) -> None:
        """As `add_blocks`, among the blocks of all ranks.

        Every rank calls this with its own blocks, which may be none. If any rank fails, all raise
        an error, and nothing is added.
        """
        try:
            ends, field, described = describe_blocks(blocks, period, corners)
        except Exception:
            comm._native.refuse_collective()
            raise
        self._running.hold(*ends)
        self._running.native.add_rank_blocks(comm._native, (field, described, tag))
        self._running.use_comm(comm._native)

    def add_rank_halos(self, comm: Communicator, grid: Grid, array: Any, tag: int = 0) -> None:
        """Adds all that fills the halo of one field. `array` is this rank's block, `grid[comm.rank]`.

        The ranks' arrays are all in C order, or all in Fortran order.
        """
        if len(grid) != comm.size:
            raise ValueError(f"a grid of {len(grid)} blocks does not fit {comm.size} ranks")
        ends, cell, memories = describe_halos(grid, {comm.rank: array})
        self._running.hold(*ends)
        self._running.native.add_rank_halos(comm._native, grid._native(), cell, memories[0], tag)
        self._running.use_comm(comm._native)

    def start(self) -> None:
        """Starts the copies, and returns at once. Destinations that overlap raise ValueError."""
        self._running.start()

    def join(self) -> None:
        """Ends a run in the arrays' queues and streams, in place of `wait`.

        All later work there sees the result, and host arrays are free again. The last writes may
        still be queued, and the exchange can be started again at once. If those writes fail, its
        next `start`, `join` or `wait` raises.
        """
        # A join orders only the streams that were current when the arrays were added.
        checks = {end.is_in_first_stream for end in self._running.ends if end.is_in_first_stream}
        if all(is_in_first_stream() for is_in_first_stream in checks):
            self._running.join()
        else:
            self._running.wait(None)

    def wait(self, timeout: float | None = None) -> Report:
        """Waits for the latest run, as `Transfer.wait` does."""
        return self._running.wait(timeout)

    def run(self) -> Report:
        """Starts the copies and waits for them."""
        return self._running.run()

    def done(self) -> bool:
        """Whether the latest run has ended."""
        return self._running.has_ended()

    def cancel(self) -> None:
        """Asks the run to stop. It must still be waited for."""
        self._running.native.cancel()
