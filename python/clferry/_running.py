"""A native exchange while it runs, and the list of all that are in flight."""

import atexit
import contextlib
import dataclasses
import math
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from . import _moves, _native
from ._arrays.end import End
from ._engine import engine
from ._errors import FAILURES, Error, LayoutError
from ._outside import (
    OutsideUse,
    finish_earlier_work,
    finish_outside_uses,
    is_in_use,
    outside_uses,
    wait_in_order,
)
from ._stand_ins import AxisOrder, StandIn


class Report(NamedTuple):
    """What a transfer did. `seconds` leaves out the time that it waited for earlier work."""

    route: str
    bytes: int
    seconds: float
    link_bytes: int
    """What the route carried, which is less than `bytes` if they were compressed."""


class Running:
    """A native exchange, and the ends that it moves."""

    def __init__(self, is_reused: bool = False) -> None:
        self.native = _native.Exchange(engine(), is_reused)
        self.is_reused = is_reused
        self.ends: list[End] = []
        # The stand-ins for sources, which are filled before each run.
        self._stand_ins: list[StandIn] = []
        # The transfers that fill stand-ins for the latest run.
        self._fillers: list[Running] = []
        # The ends that a library uses outside the engine's order: a source that a kernel reads, or a
        # destination to which a stand-in is assigned afterwards.
        self.outside: list[OutsideUse] = []
        # What has to be done after a run has succeeded. Two threads may call it at once.
        self.afterwards: Callable[[], None] | None = None
        # The runs whose `afterwards` must come before this run's.
        self.follows: list[Running] = []
        # Why the latest run is wrong, although the engine has made it.
        self.failure: Exception | None = None
        # The only thread that may wait for it, if it has messages.
        self.thread: int | None = None
        # The communicator of the messages that were added last.
        self.comm: object = None
        # Whether nobody can wait for it any more.
        self.is_detached = False

    def use_comm(self, comm: object) -> None:
        """Notes that it has messages, and keeps their communicator alive."""
        if comm is not self.comm:
            self.native.keep([comm])
            self.comm, self.thread = comm, threading.get_ident()

    def hold(self, *ends: End) -> None:
        """Comes before their moves are added. The native exchange then keeps their memory alive."""
        if self.is_reused and any(end.is_snapshot for end in ends):
            raise TypeError(
                "an exchange needs an array's own memory, and this array's library gives only a copy"
            )
        self.native.keep([end.storage for end in ends])
        self.ends += ends

    def add(self, src: End, dst: End) -> None:
        """Adds the moves between two ends from `fit`."""
        self.hold(src, dst)
        _moves.add(self.native, src, dst)

    def stand_in_for(self, src: End, order: AxisOrder) -> End:
        """Dense memory that has the source's elements at each start."""
        self._stand_ins.append(stand_in := StandIn(src, order))
        if not src.is_on_host:
            self.use_outside(src)
        return stand_in.end

    def use_outside(self, end: End) -> None:
        self.outside.append(OutsideUse(end.addresses, end.is_written, end.place[0]))

    def _fill(self, stand_in: StandIn, may_wait: bool) -> None:
        written = dataclasses.replace(stand_in.end, is_written=True)
        if not may_wait and is_in_use(stand_in.own):
            # The engine's own moves are slower, but they take their place behind the earlier work.
            with contextlib.suppress(LayoutError):
                filler = Running()
                filler.add(stand_in.own, written)
                filler.start()
                self._fillers.append(filler)
                return
        finish_earlier_work(stand_in.own)
        wait_in_order(written)
        stand_in.own.announce()
        stand_in.fill()

    def start(self, may_wait: bool = False) -> None:
        if (
            self._stand_ins
            and self in _in_flight
            and not (self.may_be_swept() and self.has_ended())
        ):
            raise Error("the exchange has been started, and has been neither joined nor waited for")
        for stand_in in self._stand_ins:
            self._fill(stand_in, may_wait)
        if self.is_reused:
            for catch_up in {end.catch_up for end in self.ends if end.catch_up}:
                catch_up()
        for end in self.ends:
            finish_outside_uses(end)
            end.announce()
        _forget_ended()
        self.failure = None
        try:
            self.native.start()
            self._note_started()
        except FAILURES:
            raise
        except BaseException:
            # Ctrl-C is raised only once the native call has returned, so the run has started.
            self._note_started()
            raise

    def _note_started(self) -> None:
        _in_flight.add(self)
        if self.outside:
            outside_uses[self] = None

    def run(self, meanwhile: Callable[[], None] | None = None) -> Report:
        """For a blocking call, which must write nothing after Ctrl-C has ended it."""
        was_idle = self not in _in_flight
        try:
            self.start(may_wait=True)
            if meanwhile is not None:
                meanwhile()
            return self.wait(None)
        finally:
            if was_idle and self in _in_flight:
                self.cancel_and_wait()

    def join(self) -> None:
        """Writes that are still queued use only device memory, so the run is no longer in flight."""
        try:
            self.native.join()
        except FAILURES:
            if self.is_this_threads():
                self._forget()
            raise
        if self in _in_flight:
            self._conclude()
        if self.failure is not None:
            raise self.failure

    def wait(self, timeout: float | None) -> Report:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        for earlier in self.follows:
            with contextlib.suppress(*FAILURES):
                earlier.wait(deadline - time.monotonic())
        self.follows = []
        try:
            found = self.native.wait(deadline - time.monotonic())
        except FAILURES:
            if self.is_this_threads():
                self._forget()
            raise
        if found is None:
            raise TimeoutError(f"the transfer has not ended after {timeout} s, and goes on")
        if self in _in_flight:
            self._conclude()
        if self.failure is not None:
            raise self.failure
        return Report(*found)

    def _conclude(self) -> None:
        fillers, self._fillers = self._fillers, []
        try:
            for filler in fillers:
                filler.wait(None)
            for end in self.ends:
                end.check_memory()
            if self.afterwards is not None and self.failure is None:
                self.afterwards()
        except FAILURES as error:
            self.failure = error
        except Exception as error:  # noqa: BLE001 (any thread may come here, and only a wait may raise)
            self.failure = Error(f"a library could not assign the result: {error}")
        self._forget()

    def _forget(self) -> None:
        self._fillers = []
        outside_uses.pop(self, None)
        _in_flight.discard(self)

    def is_this_threads(self) -> bool:
        return self.thread in (None, threading.get_ident())

    def may_be_swept(self) -> bool:
        """With messages, its arrays are in use until the user's own wait, however early it ends."""
        return self.thread is None or self.is_detached and self.is_this_threads()

    def has_ended(self) -> bool:
        try:
            self.wait(0)
        except TimeoutError:
            return False
        except FAILURES:
            pass
        return True

    def cancel_and_wait(self) -> None:
        if self.follows:
            self.afterwards, self.follows = None, []
        with contextlib.suppress(*FAILURES):
            self.native.cancel()
            self.wait(None)


# Work stays here until it is seen to have ended, since dropping a native exchange waits for it.
_in_flight: set[Running] = set()
_starts_until_sweep = 0


def is_nothing_in_flight() -> bool:
    return not _in_flight


def _forget_ended() -> None:
    """Looks through the work in flight, after as many starts as it found the last time."""
    global _starts_until_sweep
    _starts_until_sweep -= 1
    if _starts_until_sweep <= 0:
        ended = [running.may_be_swept() and running.has_ended() for running in list(_in_flight)]
        _starts_until_sweep = ended.count(False)


# The runs that a thread looks after, because they have work `afterwards` and may never be waited for.
_watched: list[Running] = []
_watching = threading.Lock()


def watch(running: Running) -> None:
    with _watching:
        if not _watched:
            threading.Thread(target=_finish_watched, name="clferry-finish", daemon=True).start()
        _watched.append(running)


def _finish_watched() -> None:
    while True:
        time.sleep(0.002 + 1e-4 * len(_watched))
        ended = {running for running in list(_watched) if running.has_ended()}
        with _watching:
            _watched[:] = [running for running in _watched if running not in ended]
            if not _watched:
                return


def finish_in_flight() -> None:
    """Python is about to free the arrays. Work in flight gets two seconds, and is then cancelled."""
    deadline = time.monotonic() + 2
    for running in list(_in_flight):
        with contextlib.suppress(Exception):
            running.wait(deadline - time.monotonic())
        running.cancel_and_wait()


@atexit.register
def _finish_at_exit() -> None:
    finish_in_flight()
    _native.prepare_for_exit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.forget_threads)
    os.register_at_fork(after_in_child=_in_flight.clear)
    os.register_at_fork(after_in_child=outside_uses.clear)
