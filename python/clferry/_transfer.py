"""Single copies, blocking or not."""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from . import _moves, _native, _own_copies, _stand_ins
from ._arrays import describe
from ._arrays.end import End
from ._outside import is_in_use, runs_outside_on, wait_in_order
from ._running import Report, Running, watch
from ._stand_ins import MANY_MOVES, StandIn

# The engine refuses so many rectangles, so even `copy_async` waits until a stand-in can be used.
_TOO_MANY_MOVES = 1 << 16


class _Assignment:
    """Assigns a stand-in to the destination, once, on whichever thread sees the copy end first."""

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in: StandIn | None = stand_in
        self._lock = threading.RLock()

    def __call__(self) -> None:
        with self._lock:
            if self._stand_in is not None:
                self._stand_in.assign()
                self._stand_in = None


def _prepare(src: End, dst: End, may_wait: bool) -> Running:
    """The run for two ends from `fit`, with the stand-ins that they need."""
    running = Running()
    if _stand_ins.has_many_moves(src, dst):
        order = _stand_ins.order_for(src, dst)
        can_receive = _can_receive_aside(src, dst, may_wait)
        if can_receive and src.is_on_host and not dst.is_on_host:
            # A GPU transposes far sooner than the host does.
            order = [(axis, False) for axis, _ in _stand_ins.axis_order(src)]
        if _stand_ins.can_stand_in(src) and not _stand_ins.is_dense_in(src, order):
            src = running.stand_in_for(src, order)
        if can_receive and _stand_ins.has_many_moves(src, dst):
            src, dst = _receive_aside(running, src, dst)
    running.add(src, dst)
    return running


def _can_receive_aside(src: End, dst: End, may_wait: bool) -> bool:
    if not _stand_ins.can_stand_in(dst) or not dst.has_nested_axes():
        return False
    if may_wait or src.image is not None or _stand_ins.has_many_moves(src, dst, _TOO_MANY_MOVES):
        return True
    # Later calls on the destination will wait for the assignment, which a few moves are not worth.
    is_reordered = _stand_ins.axis_order(src) != _stand_ins.axis_order(dst)
    return (is_reordered or _stand_ins.has_many_moves(src, dst, MANY_MOVES)) and not is_in_use(dst)


def _receive_aside(running: Running, src: End, dst: End) -> tuple[End, End]:
    """The ends of a transfer into a stand-in, which is assigned to `dst` afterwards."""
    sent = _stand_ins.without_repeats(src)
    like = sent if src.image is None else dst
    stand_in = StandIn(dst, _stand_ins.order_for(like, sent), like)
    wait_in_order(dst)
    dst.announce()
    running.follows = runs_outside_on(dst)
    running.afterwards = _Assignment(stand_in)
    running.use_outside(dst)
    return sent, stand_in.end


def copy_ends(src: End, dst: End) -> Report:
    """A blocking copy."""
    src, dst = _moves.fit(src, dst)
    if _stand_ins.is_awkward(src, dst):
        return _copy_awkward(src, dst)
    running = Running()
    running.add(src, dst)
    return running.run()


def _copy_awkward(src: End, dst: End) -> Report:
    if (report := _own_copies.copy(src.array, dst.array, is_awkward=True)) is not None:
        return report
    needs_detour = (
        "numpy" in sys.modules
        and not any(end.is_on_host or _stand_ins.can_stand_in(end) for end in (src, dst))
        and dst.has_nested_axes()
        and (_stand_ins.axis_order(src) != _stand_ins.axis_order(dst) or 0 in src.strides)
        and _stand_ins.has_many_moves(src, dst, MANY_MOVES)
    )
    if not needs_detour:
        return _prepare(src, dst, may_wait=True).run()
    between = _stand_ins.on_host(src, _stand_ins.axis_order(dst))
    first, second = copy_ends(src, between), copy_ends(between, dst)
    return second._replace(route="staged", seconds=first.seconds + second.seconds)


def copy_together(pairs: Iterable[tuple[End, End]], meanwhile: Callable[[], None]) -> None:
    """Copies into new arrays by one transfer, during which it calls `meanwhile`."""
    running = Running()
    for pair in pairs:
        src, dst = _moves.fit(*pair)
        if _stand_ins.is_awkward(src, dst):
            _copy_awkward(src, dst)
        else:
            running.add(src, dst)
    if running.ends:
        running.run(meanwhile)
    else:
        meanwhile()


def copy(src: Any, dst: Any, *, src_queue: Any = None, dst_queue: Any = None) -> Report:
    """Copies the elements of `src` to `dst`, and returns when they have arrived.

    Either end may be a PyOpenCL Array, Buffer, Image or SVM allocation; a NumPy array or any buffer;
    or an array of PyTorch, CuPy, Numba or any library with DLPack. Views of any strides work. The copy
    starts after each end's earlier work: a PyOpenCL array's queue and events, or the CUDA stream. A
    Buffer, Image or SVM allocation has no queue of its own, so pass `with_queue(memory, queue)`, for
    which `src_queue` and `dst_queue` are short.

    Raises ValueError for unequal shapes or a read-only destination, TypeError for unequal dtypes,
    LayoutError and DriverError. Only after a DriverError may the destination be partly written.
    """
    if src_queue is None and dst_queue is None and (report := _own_copies.copy(src, dst)):
        return report
    return copy_ends(describe(src, src_queue), describe(dst, dst_queue))


class Transfer:
    """A copy in the background, from `copy_async`. Both ends stay alive until it has ended."""

    def __init__(self, running: Running) -> None:
        self._running = running

    def wait(self, timeout: float | None = None) -> Report:
        """Waits until the copy has ended, or raises TimeoutError after `timeout` seconds.

        It raises what the copy failed with. After a timeout or Ctrl-C, the copy goes on.
        """
        return self._running.wait(timeout)

    def done(self) -> bool:
        """Whether the copy has ended, even if it failed or was cancelled."""
        return self._running.has_ended()

    def cancel(self) -> None:
        """Asks the copy to stop. Its wait then raises CancelledError, unless it was too late."""
        self._running.native.cancel()

    @property
    def report(self) -> Report | None:
        """What `wait` gives if the copy has ended, and otherwise None."""
        return self.wait() if self.done() else None


def copy_async(src: Any, dst: Any, *, src_queue: Any = None, dst_queue: Any = None) -> Transfer:
    """Starts a `copy`, and returns at once.

    Until `wait` has returned or `done` has said so, do not write the source or use the destination,
    in any queue or stream.
    """
    source, destination = _moves.fit(describe(src, src_queue), describe(dst, dst_queue))
    running = _prepare(source, destination, may_wait=False)
    running.start()
    # An assignment must not depend on a wait, since the transfer may be dropped.
    if running.outside and _allows_threads(source) and _allows_threads(destination):
        watch(running)
    return Transfer(running)


def _allows_threads(end: End) -> bool:
    return end.queue is None or not _native.is_single_threaded(end.queue.device.platform.name)
