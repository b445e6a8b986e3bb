"""What the calls that make new arrays ask of a library."""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._arrays import describe
from .._arrays import torch as tensors
from .._arrays.end import End, Order, loaded_class
from .._containers import Branch

# The weights of arrays that only their library can copy, and that only the engine can.
ONLY_BY_LIBRARY, ONLY_BY_ENGINE = -math.inf, math.inf


class Target:
    """A device, with the library whose arrays are made there."""

    def empty_like(self, end: End, order: Order | None = None) -> Any:
        """A new array for the end's elements. Without an `order`, it keeps the end's if it can."""
        raise NotImplementedError

    def describe_new(self, array: Any) -> End:
        """An array from `empty_like`, whose gaps hold nothing yet."""
        end = describe(array)
        end.is_read_only, end.fields = False, None
        return end

    def weigh(self, array: Any) -> float:
        """The bytes on which the engine would gain over `own_copies`, or one of the two constants."""
        return ONLY_BY_ENGINE

    def own_copies(self, arrays: Sequence[Any]) -> list[Any]:
        """Copies by the library's own calls, which have ended when this returns."""
        raise NotImplementedError

    def attach(self, array: Any, copy: Any, move: Callable[[Any, Any], Any]) -> Any:
        """The engine's copy of the array, with what else the library's own would have carried over."""
        return copy

    def identity(self, array: Any) -> Hashable:
        """A value that is equal for tied arrays, which share one copy."""
        if type(array) is loaded_class("numpy", "ndarray"):
            return array.ctypes.data, array.shape, array.strides, array.dtype
        if tensors.is_tensor(array) and tensors.plain_span(array):
            return array.data_ptr(), array.shape, array.stride(), array.dtype
        return id(array)

    def tie(self, array: Any, copy: Any) -> Any:
        """The result for an array that is tied to an earlier one, of which `copy` is the result."""
        return copy

    def split(self, node: Any) -> Branch | None:
        """The parts of a container that this library moves in a way of its own."""
        return None

    def moves_itself(self, leaf: Any) -> bool:
        """Whether `move_opaque` would call the object."""
        return False

    def move_opaque(self, leaf: Any) -> Any:
        """The result for a leaf that is neither an array nor a known container."""
        return leaf

    def alloc_pinned(self, size: int) -> tuple[int, Callable[[], None]] | None:
        """Zeroed host memory that is pinned for the device, and the call that frees it."""
        return None

    def upload_stream(self) -> "UploadStream":
        """Comes on the consumer's thread."""
        return UploadStream(self)


class UploadStream:
    """Where copies are made. This is the caller's stream, and `prefetch` gets a subclass's own."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def as_consumer(self) -> contextlib.AbstractContextManager[Any]:
        """Gives the loader's thread the consumer's stream, for the loader's own kernels."""
        return contextlib.nullcontext()

    def upload(self, arrays: Sequence[Any], copy_all: Callable[[], list[Any]]) -> list[Any]:
        """Calls `copy_all` in the stream, and gives the copies of `arrays` as the consumer gets them."""
        return copy_all()

    def hand_over(self, copies: Sequence[Any]) -> None:
        """Comes on the consumer's thread, before that uses the results of `upload`."""

    def close(self) -> None:
        """Comes after the last upload."""
