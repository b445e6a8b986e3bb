"""Loads batches and uploads them ahead of the code that uses them."""

import atexit
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from ._placement import copies_for, copy_all, tree_of
from ._targets import target_of
from ._targets.base import UploadStream

_END = object()
# How to stop each thread that is running.
_producers: dict[threading.Thread, Callable[[], None]] = {}


@atexit.register
def _stop_producers() -> None:
    """An array library may abort if the interpreter shuts down while a thread is inside it."""
    for thread, stop in list(_producers.items()):
        stop()
        thread.join(2)


class Batches(Iterator[Any]):
    """One pass over a loader. It has the loader's `len`, if the loader has one."""

    def __init__(self, loader: Any, batches: Generator[Any, None, None]) -> None:
        self._loader, self._batches = loader, batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Stops loading, as dropping the iterator does."""
        self._batches.close()


def prefetch(batches: Iterable[Any], device: Any, ahead: int = 2) -> Batches:
    """Iterates once over `batches`, such as a data loader's, with their arrays on `device`.

    A thread takes up to `ahead` batches and uploads them, as `to_device` does, while the caller works
    on earlier ones. It has a stream or queue of its own, so it does not wait for the caller's kernels.
    An exception of the loader's is raised after the batches that came before it.

    Leave a DataLoader's `pin_memory` off: its one thread would copy each batch first, and more slowly.
    """
    if ahead < 1:
        raise ValueError(f"ahead is {ahead}, but must be at least 1")
    stream = target_of(device).upload_stream()
    # A loader that forks its workers does so here, on the caller's thread.
    return Batches(batches, _prefetch(iter(batches), stream, ahead))


class _Uploaded(NamedTuple):
    batch: Any
    arrays: list[Any]
    """Those of its arrays that were made in the upload stream."""


def _upload(batch: Any, stream: UploadStream) -> _Uploaded:
    uploaded: list[Any] = []

    def upload(arrays: list[Any]) -> list[Any]:
        uploaded.extend(stream.upload(arrays, copy_all))
        return uploaded

    tree = tree_of(batch, stream.target)
    copies = copies_for(tree.arrays, stream.target, upload)
    return _Uploaded(tree.remake(copies, stream.target.move_opaque), uploaded)


def _prefetch(
    source: Iterator[Any], stream: UploadStream, ahead: int
) -> Generator[Any, None, None]:
    ready: queue.SimpleQueue[_Uploaded | BaseException | None] = queue.SimpleQueue()
    # It has a token for each batch that may be loaded.
    room: queue.SimpleQueue[None] = queue.SimpleQueue()
    stopped = threading.Event()

    def produce() -> None:
        try:
            with stream.as_consumer():
                while room.get() is None and not stopped.is_set():
                    if (batch := next(source, _END)) is _END:
                        break
                    ready.put(_upload(batch, stream))
                    del batch
        except BaseException as error:  # noqa: BLE001 (the consumer raises it)
            ready.put(error)
        else:
            ready.put(None)
        finally:
            del _producers[thread]
            stream.close()

    def stop() -> None:
        stopped.set()
        room.put(None)

    for _ in range(ahead):
        room.put(None)
    thread = threading.Thread(target=produce, name="clferry-prefetch", daemon=True)
    _producers[thread] = stop
    thread.start()
    try:
        while (found := ready.get()) is not None:
            if isinstance(found, BaseException):
                raise found
            stream.hand_over(found.arrays)
            room.put(None)
            yield found.batch
    finally:
        stop()
