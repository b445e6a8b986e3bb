"""Loads batches and uploads them ahead of the code that uses them."""

import atexit
import contextlib
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ._memory import to_device
from ._opencl import WithQueue

_END = object()
# How to stop each thread that is running.
_producers: dict[threading.Thread, Callable[[], None]] = {}


@atexit.register
def _stop_producers() -> None:
    """An array library may abort if the interpreter shuts down while a thread is inside it."""
    for thread, stop in list(_producers.items()):
        stop()
        thread.join(2)


def _upload(batch: Any, device: Any) -> Any:
    """Uploads the arrays in nested tuples, lists and mappings, and leaves anything else as it is."""
    if isinstance(batch, Mapping):
        return {key: _upload(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        items = [_upload(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    is_array = isinstance(batch, WithQueue) or hasattr(batch, "shape") and hasattr(batch, "__len__")
    return to_device(batch, device) if is_array else batch


def _current_stream(device: Any) -> Any:
    """A context that gives another thread this one's CUDA stream, for which new arrays are safe."""
    torch = sys.modules.get("torch")
    if (
        torch is not None
        and isinstance(device, str | torch.device)
        and torch.device(device).type == "cuda"
    ):
        return torch.cuda.stream(torch.cuda.current_stream(device))
    if type(device).__module__.startswith("cupy"):
        with device:
            return sys.modules["cupy"].cuda.get_current_stream()
    return contextlib.nullcontext()


def prefetch(batches: Iterable[Any], device: Any, ahead: int = 2) -> Iterator[Any]:
    """Iterates over `batches`, such as a data loader's, with their arrays on `device`.

    A thread takes up to `ahead` batches and uploads them, as `to_device` does, while the caller works
    on earlier ones. A batch may be nested tuples, lists and mappings. An exception of the loader's is
    raised after the batches that came before it.
    """
    if ahead < 1:
        raise ValueError(f"ahead is {ahead}, but must be at least 1")
    # A loader that forks its workers does so here, on the caller's thread.
    return _prefetch(iter(batches), device, ahead, _current_stream(device))


def _prefetch(source: Iterator[Any], device: Any, ahead: int, stream: Any) -> Iterator[Any]:
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(ahead), threading.Event()

    def produce() -> None:
        try:
            # The loader's own kernels go into the stream too, so that the uploads follow them.
            with stream:
                while (
                    room.acquire()
                    and not stopped.is_set()
                    and (batch := next(source, _END)) is not _END
                ):
                    ready.put((_upload(batch, device), None))
        except BaseException as error:  # noqa: BLE001 (the consumer raises it)
            ready.put((_END, error))
        else:
            ready.put((_END, None))
        finally:
            del _producers[thread]

    def stop() -> None:
        stopped.set()
        room.release()

    thread = threading.Thread(target=produce, name="clferry-prefetch", daemon=True)
    _producers[thread] = stop
    thread.start()
    try:
        while True:
            batch, error = ready.get()
            if error is not None:
                raise error
            if batch is _END:
                return
            room.release()
            yield batch
    finally:
        stop()
