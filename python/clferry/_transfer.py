"""Single copies, blocking or not."""

import sys
import threading
from typing import Any

from . import _moves, _native
from ._describe import describe
from ._ends import End
from ._engine import engine
from ._running import Report, Running, assigning, assignments_to, finish_assignments, watch


def _axis_order(end: End) -> list[tuple[int, bool]]:
    """The axes from the outermost to the innermost, each with whether it runs backwards."""
    axes = [axis for axis, count in enumerate(end.shape) if count > 1]
    return [
        (axis, end.strides[axis] < 0)
        for axis in sorted(axes, key=lambda axis: -abs(end.strides[axis]))
    ]


def _stand_in(own: End, other: End) -> Any:
    """A new NumPy array in the other end's order, if `own` is one in another order, or else None.

    NumPy transposes or reverses an array far sooner than many short moves would.
    """
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(own.array, numpy.ndarray) or other.place[1] == 0:
        return None
    if other.image is not None:
        return None if own.is_contiguous() else numpy.empty(own.shape, own.array.dtype)
    order = _axis_order(other)
    if _axis_order(own) == order and 0 not in own.strides:
        return None
    strides, step, offset = [0] * len(own.shape), own.item_size, 0
    for axis, is_reversed in reversed(order):
        strides[axis] = -step if is_reversed else step
        offset += step * (own.shape[axis] - 1) if is_reversed else 0
        step *= own.shape[axis]
    return numpy.ndarray(own.shape, own.array.dtype, numpy.empty(step, "u1"), offset, strides)


class _Assignment:
    """Assigns a stand-in to the destination, once, on whichever thread sees the copy end first."""

    def __init__(self, dst: Any, received: Any) -> None:
        self._dst, self._received, self._lock = dst, received, threading.RLock()

    def __call__(self) -> None:
        with self._lock:
            if self._received is not None:
                self._dst[...], self._received = self._received, None


def _prepare(src: End, dst: End) -> Running:
    src, dst = _moves.fit(src, dst)
    running = Running()
    if src.strides != dst.strides and src.size > 0:
        if (sent := _stand_in(src, dst)) is not None:
            # NumPy reads and writes outside the engine's order, so earlier work has to end first.
            finish_assignments(src)
            engine().wait_for_host(src.addresses.start, src.span, is_written=False)
            sent[...] = src.array
            src = describe(sent)
        elif dst.has_nested_axes() and (received := _stand_in(dst, src)) is not None:
            engine().wait_for_host(dst.addresses.start, dst.span, is_written=True)
            running.follows = assignments_to(dst)
            running.afterwards = _Assignment(dst.array, received)
            dst = describe(received)
            dst.fields = None
    running.hold(src, dst)
    _moves.add(running.native, src, dst)
    return running


def fill_new(src: End, made: Any) -> Any:
    """Copies into an array that has just been made, and gives that. Its gaps hold nothing yet."""
    dst = describe(made)
    dst.fields = None
    _prepare(src, dst).run()
    return made


def copy(src: Any, dst: Any, *, src_queue: Any = None, dst_queue: Any = None) -> Report:
    """Copies the elements of `src` to `dst`, and returns when they have arrived.

    Either end may be a PyOpenCL Array, Buffer, Image or SVM allocation; a NumPy array or any buffer;
    or an array of CuPy, PyTorch, JAX or Numba. Views of any strides work. The copy starts after each
    end's earlier work: a PyOpenCL array's queue and events, or the CUDA stream. A Buffer, Image or SVM
    allocation has no queue of its own, so pass `with_queue(memory, queue)`, for which `src_queue` and
    `dst_queue` are short.

    Raises ValueError for unequal shapes or a read-only destination, TypeError for unequal dtypes,
    LayoutError and DriverError. Only after a DriverError may the destination be partly written.
    """
    return _prepare(describe(src, src_queue), describe(dst, dst_queue)).run()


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
    source, destination = describe(src, src_queue), describe(dst, dst_queue)
    running = _prepare(source, destination)
    running.start()
    if running.afterwards is not None:
        assigning[running] = destination.addresses
        # The assignment must not depend on a wait, since the transfer may be dropped.
        if _allows_threads(source):
            watch(running)
    return Transfer(running)


def _allows_threads(end: End) -> bool:
    return end.queue is None or not _native.is_single_threaded(end.queue.device.platform.name)
