"""Keeps uploads from running ever further ahead of a GPU."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

# The consumer's stream gets an event after this many bytes, and may have this many events pending.
_BYTES_PER_EVENT = 128 << 20
_MAX_EVENTS = 4


class Lead:
    """A consumer that never waits for its GPU drops each batch long before the kernels have read it.

    The memory of those batches cannot be used again meanwhile, so it would pile up.
    """

    def __init__(self) -> None:
        self._events: collections.deque[Any] = collections.deque()
        self._bytes, self._is_closed = 0, False

    def count(self, copies: Sequence[Any], record_event: Callable[[], Any]) -> None:
        """Comes on the consumer's thread, when that takes a batch."""
        self._bytes += sum(copy.nbytes for copy in copies)
        if self._bytes >= _BYTES_PER_EVENT:
            self._events.append(record_event())
            self._bytes = 0
        if self._is_closed:
            self._events.clear()

    def limit(self) -> None:
        """Comes before an upload."""
        while len(self._events) > _MAX_EVENTS:
            self._events.popleft().synchronize()

    def close(self) -> None:
        """A loader's forked worker would abort if its garbage collector found an event."""
        self._is_closed = True
        self._events.clear()
