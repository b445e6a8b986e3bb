"""Single copies, blocking or not."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from . import _moves, _native, _own_copies, _stand_ins
from ._arrays import describe
from ._arrays.end import End
from ._running import (
    Report,
    Running,
    finish_earlier_work,
    outside_uses,
    runs_outside_on,
    wait_in_order,
    watch,
)

# From this many moves between two devices on, a detour through the host is quicker.
_MOVES_FOR_A_DETOUR = 64


class _Assignment:
    """Assigns a stand-in to the destination, once, on whichever thread sees the copy end first."""

    def __init__(self, received: End, dst: End) -> None:
        self._received: End | None = received
        self._dst, self._lock = dst, threading.RLock()

    def __call__(self) -> None:
        with self._lock:
            if self._received is not None:
                self._dst.check_memory()
                _stand_ins.assign(self._received, self._dst)
                self._received = None


def _prepare(src: End, dst: End) -> tuple[Running, End | None]:
    """The run for two ends from `fit`, and the end that a library uses outside the order, if any."""
    running, outside = Running(), None
    if _stand_ins.is_awkward(src, dst) and _is_worth_a_stand_in(src, dst):
        order = _stand_ins.order_for(src, dst)
        if _stand_ins.can_rearrange(src) and not _stand_ins.is_dense_in(src, order):
            finish_earlier_work(src)
            src.announce()
            outside = None if src.is_on_host else src
            src = _stand_ins.rearranged(src, order)
        elif dst.is_on_host and dst.has_nested_axes() and _stand_ins.has_many_moves(src, dst):
            sent = _stand_ins.without_repeats(src)
            like = sent if src.image is None else dst
            if (received := _stand_ins.on_host(like, _stand_ins.order_for(like, sent))) is not None:
                wait_in_order(dst)
                dst.announce()
                running.follows = runs_outside_on(dst)
                running.afterwards = _Assignment(_stand_ins.repeated(received, dst.shape), dst)
                src, dst, outside = sent, received, dst
    running.hold(src, dst)
    _moves.add(running.native, src, dst)
    return running, outside


def _is_worth_a_stand_in(src: End, dst: End) -> bool:
    """A stand-in makes even `copy_async` wait for earlier transfers. Mere gaps are not worth that."""
    if _own_copies.are_allowed() or src.image is not None or dst.image is not None:
        return True
    return _stand_ins.axis_order(src) != _stand_ins.axis_order(dst) or 0 in src.strides


def copy_ends(src: End, dst: End) -> Report:
    """A blocking copy."""
    src, dst = _moves.fit(src, dst)
    return _copy_awkward(src, dst) if _stand_ins.is_awkward(src, dst) else _run(src, dst)


def _run(src: End, dst: End) -> Report:
    return _prepare(src, dst)[0].run()


def _copy_awkward(src: End, dst: End) -> Report:
    if (report := _own_copies.copy(src.array, dst.array, is_awkward=True)) is not None:
        return report
    needs_detour = (
        not (src.is_on_host or dst.is_on_host or _stand_ins.can_rearrange(src))
        and dst.has_nested_axes()
        and _stand_ins.axis_order(src) != _stand_ins.axis_order(dst)
        and _stand_ins.has_many_moves(src, dst, _MOVES_FOR_A_DETOUR)
    )
    between = _stand_ins.on_host(src, _stand_ins.axis_order(dst)) if needs_detour else None
    if between is None:
        return _run(src, dst)
    first, second = _run(src, between), _run(between, dst)
    return second._replace(route="staged", seconds=first.seconds + second.seconds)


def copy_together(pairs: Iterable[tuple[End, End]], meanwhile: Callable[[], None]) -> None:
    """Copies into new arrays by one transfer, during which it calls `meanwhile`."""
    running = Running()
    for pair in pairs:
        src, dst = _moves.fit(*pair)
        if _stand_ins.is_awkward(src, dst):
            _copy_awkward(src, dst)
        else:
            running.hold(src, dst)
            _moves.add(running.native, src, dst)
    if running.ends:
        running.run(meanwhile)
    else:
        meanwhile()


def copy(src: Any, dst: Any, *, src_queue: Any = None, dst_queue: Any = None) -> Report:
    """Copies the elements of `src` to `dst`, and returns when they have arrived.

    Either end may be a PyOpenCL Array, Buffer, Image or SVM allocation; a NumPy array or any buffer;
    or an array of PyTorch, CuPy, Numba or any library with DLPack. Views of any strides work. The copy starts after each
    end's earlier work: a PyOpenCL array's queue and events, or the CUDA stream. A Buffer, Image or SVM
    allocation has no queue of its own, so pass `with_queue(memory, queue)`, for which `src_queue` and
    `dst_queue` are short.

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
    running, outside = _prepare(source, destination)
    running.start()
    if outside is not None:
        outside_uses[running] = outside
    # An assignment must not depend on a wait, since the transfer may be dropped.
    if outside is not None and _allows_threads(source) and _allows_threads(destination):
        watch(running)
    return Transfer(running)


def _allows_threads(end: End) -> bool:
    return end.queue is None or not _native.is_single_threaded(end.queue.device.platform.name)
