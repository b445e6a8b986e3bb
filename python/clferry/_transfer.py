"""Single copies, blocking or not."""

import atexit
import contextlib
import math
import os
import sys
import time
from typing import Any, NamedTuple

from . import _moves, _native
from ._ends import End, describe
from ._engine import engine
from ._errors import FAILURES


class Report(NamedTuple):
    """What a transfer did. `seconds` leaves out the time that it waited for earlier work."""

    route: str
    bytes: int
    seconds: float
    link_bytes: int
    """What the route carried, which is less than `bytes` if they were compressed."""


class Running:
    """A native exchange, and the memory that it uses."""

    __slots__ = ("ends", "native")

    def __init__(self) -> None:
        self.native = _native.Exchange(engine())
        self.ends: list[End] = []

    def start(self) -> None:
        for end in self.ends:
            end.follow_events()
        _forget_ended()
        self.native.start()
        _in_flight.add(self)

    def wait(self, timeout: float | None) -> Report:
        try:
            found = self.native.wait(math.inf if timeout is None else timeout)
        except FAILURES:
            _in_flight.discard(self)
            raise
        if found is None:
            raise TimeoutError(f"the transfer has not ended after {timeout} s, and goes on")
        _in_flight.discard(self)
        return Report(*found)

    def has_ended(self) -> bool:
        try:
            self.wait(0)
        except TimeoutError:
            return False
        except FAILURES:
            pass
        return True

    def wait_or_cancel(self) -> Report:
        """For a blocking call, which must write nothing after Ctrl-C has ended it."""
        try:
            return self.wait(None)
        finally:
            if self in _in_flight:
                self.cancel_and_wait()

    def cancel_and_wait(self) -> None:
        with contextlib.suppress(*FAILURES):
            self.native.cancel()
            self.wait(None)


# Work stays here until it is seen to have ended, so that its memory outlives a dropped handle.
_in_flight: set[Running] = set()
_sweep_at = 1


def _forget_ended() -> None:
    """Looks through the work in flight each time that it has doubled."""
    global _sweep_at
    if len(_in_flight) >= _sweep_at:
        _sweep_at = 2 * sum(not running.has_ended() for running in list(_in_flight)) or 1


@atexit.register
def _finish_at_exit() -> None:
    """Python is about to free the arrays. Work in flight gets two seconds, and is then cancelled."""
    deadline = time.monotonic() + 2
    for running in list(_in_flight):
        with contextlib.suppress(Exception):
            running.wait(deadline - time.monotonic())
        running.cancel_and_wait()
    _native.prepare_for_exit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.forget_threads)
    os.register_at_fork(after_in_child=_in_flight.clear)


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
    if numpy is None or not isinstance(own.owner, numpy.ndarray) or other.place[1] == 0:
        return None
    if other.image is not None:
        return None if own.is_contiguous() else numpy.empty(own.shape, own.owner.dtype)
    order = _axis_order(other)
    if _axis_order(own) == order and 0 not in own.strides:
        return None
    strides, step, offset = [0] * len(own.shape), own.item_size, 0
    for axis, is_reversed in reversed(order):
        strides[axis] = -step if is_reversed else step
        offset += step * (own.shape[axis] - 1) if is_reversed else 0
        step *= own.shape[axis]
    return numpy.ndarray(own.shape, own.owner.dtype, numpy.empty(step, "u1"), offset, strides)


def _prepare(src: End, dst: End) -> tuple[Running, Any]:
    """Also returns the array that has to be assigned to the destination afterwards, if any."""
    src, dst = _moves.fit(src, dst)
    received = None
    if src.strides != dst.strides and src.size > 0:
        if (sent := _stand_in(src, dst)) is not None:
            sent[...] = src.owner
            src = describe(sent)
        elif (received := _stand_in(dst, src)) is not None:
            dst = describe(received)
    running = Running()
    running.ends += src, dst
    _moves.add(running.native, src, dst)
    return running, received


def copy(src: Any, dst: Any, *, src_queue: Any = None, dst_queue: Any = None) -> Report:
    """Copies the elements of `src` to `dst`, and returns when they have arrived.

    Either end may be a PyOpenCL Array, Buffer, Image or SVM allocation; a NumPy array or any buffer;
    or an array of CuPy, PyTorch or Numba. Views of any strides work. The copy starts after each end's
    earlier work: a PyOpenCL array's queue and events, or the CUDA stream. A Buffer, Image or SVM
    allocation has no queue of its own, so name the one that it is used in as `src_queue` or
    `dst_queue`.

    Raises ValueError for unequal shapes or a read-only destination, TypeError for unequal dtypes,
    LayoutError and DriverError. Only after a DriverError may the destination be partly written.
    """
    running, received = _prepare(describe(src, src_queue), describe(dst, dst_queue))
    running.start()
    report = running.wait_or_cancel()
    if received is not None:
        dst[...] = received
    return report


class Transfer:
    """A copy in the background, from `copy_async`. Both ends stay alive until it has ended."""

    def __init__(self, running: Running, dst: Any, received: Any) -> None:
        self._running, self._dst, self._received = running, dst, received

    def wait(self, timeout: float | None = None) -> Report:
        """Waits until the copy has ended, or raises TimeoutError after `timeout` seconds.

        It raises what the copy failed with. After a timeout or Ctrl-C, the copy goes on.
        """
        report = self._running.wait(timeout)
        if self._received is not None:
            self._dst[...], self._received = self._received, None
        return report

    def done(self) -> bool:
        """Whether the copy has ended, even if it failed or was cancelled."""
        ended = self._running.has_ended()
        if ended:
            with contextlib.suppress(*FAILURES):
                self.wait()
        return ended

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
    running, received = _prepare(describe(src, src_queue), describe(dst, dst_queue))
    running.start()
    return Transfer(running, dst, received)
