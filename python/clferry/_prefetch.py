"""Loads batches and uploads them ahead of the code that uses them."""

import atexit
import contextlib
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, NamedTuple, Protocol, overload

from ._arrays.end import loaded_class
from ._placement import copy_arrays, tree_of
from ._targets import target_of
from ._targets.base import UploadStream

# How to stop each thread that is running.
_producers: dict[threading.Thread, Callable[[], None]] = {}
# By the ID of their loader, which they keep alive.
_latest_passes = weakref.WeakValueDictionary[int, "Batches"]()


@atexit.register
def _stop_producers() -> None:
    """An array library may abort if the interpreter shuts down while a thread is inside it."""
    for thread, stop in list(_producers.items()):
        stop()
        thread.join(2)


class _Loader(Sized, Iterable[Any], Protocol):
    pass


class Batches(Iterator[Any]):
    """One pass over a loader. It has the loader's `len`."""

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


@overload
def prefetch(batches: _Loader, device: Any, ahead: int = 2) -> Batches: ...
@overload
def prefetch(batches: Iterable[Any], device: Any, ahead: int = 2) -> Iterator[Any]: ...
def prefetch(batches: Iterable[Any], device: Any, ahead: int = 2) -> Iterator[Any]:
    """Iterates once over `batches`, such as a data loader's, with their arrays on `device`.

    The result has a `len` if `batches` has one, and is otherwise a generator.

    A thread takes up to `ahead` batches and uploads them, as `to_device` does, while the caller works
    on earlier ones. It has a stream or queue of its own, so it does not wait for the caller's kernels.
    An exception of the loader's is raised after the batches that came before it.

    Leave a DataLoader's `pin_memory` off: its one thread would copy each batch first, and more slowly.
    """
    if ahead < 1:
        raise ValueError(f"ahead is {ahead}, but must be at least 1")
    stream = target_of(device).upload_stream()
    # All passes over such a loader share one iterator, which a thread of an earlier pass must have left.
    is_shared = getattr(batches, "persistent_workers", False) is True
    if is_shared and (earlier := _latest_passes.get(id(batches))) is not None:
        earlier.close()
    # A loader that forks its workers does so here, on the caller's thread.
    source = iter(batches)
    # Receiving a worker's batch can overlap the last upload. Other loaders may overwrite their batch.
    if _loads_in_workers(batches):
        source = _run_ahead(source, 1, is_shared)
    uploaded = _hand_over(_run_ahead(_uploads(source, stream), ahead, is_shared), stream)
    if not isinstance(batches, Sized):
        return uploaded
    latest = _latest_passes[id(batches)] = Batches(batches, uploaded)
    return latest


def _loads_in_workers(loader: Any) -> bool:
    """A subclass, such as Accelerate's, may launch kernels or reuse memory."""
    return type(loader) is loaded_class("torch.utils.data", "DataLoader") and loader.num_workers > 0


class _Uploaded(NamedTuple):
    batch: Any
    arrays: list[Any]
    """Those of its arrays that were made in the upload stream."""


def _upload(batch: Any, stream: UploadStream) -> _Uploaded:
    tree = tree_of(batch, stream.target)
    copies, in_stream = copy_arrays(tree.arrays, stream)
    return _Uploaded(tree.remake(copies, stream.target.move_opaque), in_stream)


def _uploads(source: Iterator[Any], stream: UploadStream) -> Iterator[_Uploaded]:
    with stream.as_consumer(), contextlib.closing(stream):
        for batch in source:
            yield _upload(batch, stream)


def _hand_over(
    uploads: Generator[_Uploaded, None, None], stream: UploadStream
) -> Generator[Any, None, None]:
    with contextlib.closing(uploads):
        for batch, arrays in uploads:
            stream.hand_over(arrays)
            yield batch


def _run_ahead(items: Iterator[Any], ahead: int, is_joined: bool) -> Generator[Any, None, None]:
    """Has a thread take up to `ahead` items before they are asked for, until the result is dropped.

    If the thread `is_joined`, the drop waits for the item that it is taking.
    """
    # An item comes in a list, and the end as None or an exception.
    ready: queue.SimpleQueue[list[Any] | BaseException | None] = queue.SimpleQueue()
    # It has a token for each item that may be taken.
    room: queue.SimpleQueue[None] = queue.SimpleQueue()
    stopped = threading.Event()

    def produce(items: Iterator[Any]) -> None:
        try:
            while room.get() is None and not stopped.is_set():
                ready.put([next(items)])
        except StopIteration:
            pass
        except BaseException as error:  # noqa: BLE001 (the consumer raises it)
            ready.put(error)
        finally:
            ready.put(None)
            del _producers[threading.current_thread()]

    def stop() -> None:
        stopped.set()
        room.put(None)

    for _ in range(ahead):
        room.put(None)
    thread = threading.Thread(target=produce, args=[items], name="clferry-prefetch", daemon=True)
    # The thread then holds the only reference, so a generator's `finally` runs on that thread too.
    del items
    _producers[thread] = stop
    thread.start()
    try:
        while (found := ready.get()) is not None:
            if isinstance(found, BaseException):
                raise found
            room.put(None)
            yield found.pop()
    finally:
        stop()
        if is_joined and thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join()
