"""Messages and collectives between the ranks of an mpi4py communicator."""

import atexit
import importlib
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from . import _collectives, _moves, _native
from ._arrays import describe
from ._arrays.end import SVM, End, Place
from ._engine import engine
from ._errors import FAILURES, LayoutError
from ._outside import finish_outside_uses
from ._running import finish_in_flight

_MAX_RECTANGLES = 1 << 20

# A place, its bytes, the rank and the tag at the other end, and what keeps the memory alive.
_MessageEnd = tuple[Place, int, int, int, Any]


class Status(NamedTuple):
    """The other end of a message, the path that it took, and the bytes that this carried."""

    rank: int
    tag: int
    route: str
    link_bytes: int


class Probed(NamedTuple):
    """A message that waits for its receive."""

    rank: int
    tag: int
    bytes: int


class Request:
    """A send or a receive in the background.

    Until `wait` has returned or `done` has said so, other work that conflicts with it raises an error.
    """

    def __init__(self, native: "_native.Request") -> None:
        self._native = native
        self._outcome: Status | Exception | None = None

    def _poll(self, timeout: float) -> None:
        if self._outcome is None:
            try:
                found = self._native.wait(timeout)
                self._outcome = found and Status(*found)
            except FAILURES as error:
                self._outcome = error

    def wait(self, timeout: float | None = None) -> Status:
        """Waits until the message has arrived. After TimeoutError or Ctrl-C, it goes on."""
        self._poll(math.inf if timeout is None else timeout)
        if self._outcome is None:
            raise TimeoutError(f"the message has not ended after {timeout} s, and goes on")
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def done(self) -> bool:
        """Whether the message has ended, even if it failed."""
        self._poll(0)
        return self._outcome is not None

    @staticmethod
    def wait_all(requests: Iterable["Request"]) -> list[Status]:
        """Waits for all of the requests, even if some fail, and then raises the first error."""
        requests = list(requests)
        for request in requests:
            request._poll(math.inf)
        return [request.wait() for request in requests]

    @staticmethod
    def wait_any(requests: Sequence["Request"]) -> int:
        """Gives the position of the first request to end, whose `wait` then returns at once."""
        if not requests:
            raise ValueError("there is no request to wait for")
        return _native.Request.first_to_end([request._native for request in requests])


def rectangles(
    end: End,
) -> Iterator[tuple[tuple[Place, Sequence[int], int, int], Sequence[int], bool]]:
    """Cuts an array into rectangles of the C API, which hold its elements in C order.

    Each comes with whether it is transposed, so that the first row of every slice travels first.
    """
    if end.image is not None:
        raise TypeError("an image cannot be sent; copy it to an array first")
    axes = [pair for pair in zip(end.shape, end.strides, strict=True) if pair[0] != 1]
    region, pitches, extent = [end.item_size], list[int](), end.item_size
    while axes and axes[-1][1] == extent:
        extent = region[0] = extent * axes.pop()[0]
    while axes and len(pitches) < 2 and axes[-1][1] >= extent:
        count, pitch = axes.pop()
        region.append(count)
        pitches.append(pitch)
        extent += (count - 1) * pitch
    is_transposed = False
    if axes and len(pitches) == 1:
        count, pitch = axes[-1]
        is_transposed = region[0] <= pitch and (count - 1) * pitch + region[0] <= pitches[0]
        if is_transposed:
            axes.pop()
            region.insert(1, count)
            pitches.insert(0, pitch)
    if math.prod(count for count, _ in axes) > _MAX_RECTANGLES:
        raise LayoutError("these strides need too many moves; copy to a contiguous array first")
    (queue, mem, start, offset), (row, layer) = end.place, (*pitches, 0, 0)[:2]
    for steps in itertools.product(*([n * stride for n in range(count)] for count, stride in axes)):
        # A plain or a CUDA pointer may have elements before it, so it moves itself.
        is_pointer = start != 0 and mem != SVM
        moved = (start + sum(steps), offset) if is_pointer else (start, offset + sum(steps))
        if end.size > 0:
            yield ((queue, mem, *moved), (0, 0, 0), row, layer), (*region, 1, 1)[:3], is_transposed


def _describe(array: Any, is_written: bool) -> End:
    return _moves.as_whole_destination(describe(array)) if is_written else describe(array)


def _contiguous(end: End) -> End:
    if end.image is not None or not end.is_contiguous():
        raise LayoutError("this needs a contiguous array in C order; an Exchange takes any view")
    finish_outside_uses(end)
    end.announce()
    if end.size == 0:
        end.place = (0, 0, 0, 0)
    return end


class Communicator:
    """Carries arrays between the ranks of mpi4py's `comm`, through the MPI that mpi4py uses.

    Making and closing one are collective. Only the thread that made it may use it, its requests and
    its exchanges; at mpi4py's default level of threading, any one thread at a time may make a
    collective. Arrays are as for `clferry.copy`, and are sent as plain bytes in C order. Those of a
    single message must be contiguous. A send ends when its receive has, so a failure or unequal
    sizes raise an error at both ends.

    A communicator that is dropped without `close` fails the other ranks' messages with this rank,
    and gives a ResourceWarning.
    """

    def __init__(self, comm: Any) -> None:
        mpi = self._mpi = importlib.import_module("mpi4py.MPI")
        if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
            raise TypeError(f"{comm!r} is no intracommunicator of mpi4py")
        if not mpi.Is_initialized() or mpi.Is_finalized():
            raise ValueError("MPI has not been initialised, or has been finalised")
        if not mpi.Is_thread_main() and mpi.Query_thread() < mpi.THREAD_SERIALIZED:
            raise ValueError(
                "at this level of threading, only the thread that initialised MPI may use it"
            )
        self._native = _native.Comm(engine(), mpi, comm)
        _communicators.add(self)
        self.rank: int = comm.rank
        self.size: int = comm.size

    def close(self) -> None:
        """Finishes the messages that have met their receive, and fails all others."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an exception it does not wait for the other ranks, which may never come to close."""
        if kind is None:
            self.close()
        else:
            self._native.give_up()

    def _outgoing(self, src: Any, dest: int, tag: int) -> _MessageEnd:
        end = _contiguous(_describe(src, False))
        return end.place, end.nbytes, dest, tag, end.storage

    def _incoming(self, dst: Any, source: int | None, tag: int | None) -> _MessageEnd:
        end = _contiguous(_describe(dst, True))
        return end.place, end.nbytes, *self._pattern(source, tag), end.storage

    def _pattern(self, source: int | None, tag: int | None) -> tuple[int, int]:
        source = self._mpi.ANY_SOURCE if source is None else source
        return source, self._mpi.ANY_TAG if tag is None else tag

    def probe(self, source: int | None = None, tag: int | None = None) -> Probed:
        """Waits for a message that no receive has met. The next with its rank and tag gets it."""
        found = self._native.probe(*self._pattern(source, tag), math.inf)
        assert found is not None
        return Probed(*found)

    def iprobe(self, source: int | None = None, tag: int | None = None) -> Probed | None:
        """As `probe`, without waiting."""
        found = self._native.probe(*self._pattern(source, tag), 0)
        return found and Probed(*found)

    def isend(self, src: Any, dest: int, tag: int = 0) -> Request:
        """Starts to send. `dest` may be MPI.PROC_NULL."""
        return Request(*self._native.start(self._outgoing(src, dest, tag), None))

    def irecv(self, dst: Any, source: int | None = None, tag: int | None = None) -> Request:
        """Starts to receive. None takes any rank, or any tag."""
        return Request(*self._native.start(None, self._incoming(dst, source, tag)))

    def send(self, src: Any, dest: int, tag: int = 0) -> Status:
        """Sends, and returns when the bytes have arrived."""
        return self.isend(src, dest, tag).wait()

    def recv(self, dst: Any, source: int | None = None, tag: int | None = None) -> Status:
        """Receives, and returns when the bytes have arrived."""
        return self.irecv(dst, source, tag).wait()

    def sendrecv(self, src: Any, dest: int, dst: Any, source: int, tag: int = 0) -> Status:
        """Sends and receives at once, and gives the receive's status."""
        ends = self._outgoing(src, dest, tag), self._incoming(dst, source, tag)
        sent, received = map(Request, self._native.start(*ends))
        received._poll(math.inf)
        sent.wait()
        return received.wait()

    def _collective(self, name: str, src: Any, dst: Any, argument: int | str = 0) -> None:
        try:
            is_root = name == "broadcast" and argument == self.rank
            source, destination = _describe(src, False), _describe(dst, not is_root)
            _collectives.refuse_image(source)
            _collectives.refuse_image(destination)
            _moves.require_same_type(source, destination)
            parts = self.size if name == "all_gather" else 1
            _collectives.require_bytes([destination], source.nbytes * parts)
            size, arguments = source.nbytes, (0, 0)
            if isinstance(argument, str):
                arguments = _collectives.arithmetic(source, argument)
            elif name == "all_to_all":
                if source.size % self.size:
                    raise ValueError(f"{source.size} elements are not {self.size} equal parts")
                size //= self.size
            else:
                arguments = (argument, 0)
            # The ranks' layouts may differ, so only C order is safe.
            srcs = [source] if is_root or name != "broadcast" else []
            ends = _collectives.InCOrder(srcs, [] if is_root else [destination])
            places = [_contiguous(end).place for end in ends.srcs + ends.dsts]
        except Exception:
            self._native.refuse_collective()
            raise
        self._native.collective(name, places[0], places[-1], size, arguments)
        ends.write_back()

    def broadcast(self, array: Any, root: int = 0) -> None:
        """Copies the root's array to every other rank's. If one rank fails, all raise an error."""
        self._collective("broadcast", array, array, root)

    def all_gather(self, src: Any, dst: Any) -> None:
        """Joins all ranks' sources, one after the other, in each destination."""
        self._collective("all_gather", src, dst)

    def all_to_all(self, src: Any, dst: Any) -> None:
        """Part j of rank i's source becomes part i of rank j's destination."""
        self._collective("all_to_all", src, dst)

    def all_reduce(self, src: Any, dst: Any = None, operation: str = "sum") -> None:
        """Combines all ranks' sources by "sum", "product", "min", "max" or "mean", in each `dst`.

        Without `dst` it works in place. Halves are combined in single precision, and rounded once.
        """
        self._collective("all_reduce", src, src if dst is None else dst, operation)


_communicators = weakref.WeakSet[Communicator]()


@atexit.register
def _give_up_at_exit() -> None:
    """Tells the other ranks of each open communicator, while MPI can still be called."""
    finish_in_flight()
    for communicator in list(_communicators):
        communicator._native.give_up()
