"""Finds out where the elements of each library's arrays lie.

It imports none of those libraries: an object of one can only exist once its library is loaded.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from . import _cuda, _host, _opencl, _torch
from ._ends import End, loaded_class


def describe(array: Any, queue: Any = None) -> End:
    """`queue` counts only for PyOpenCL's memory."""
    if isinstance(array, _opencl.WithQueue):
        array, queue = array.memory, queue or array.queue
    kind: Any = type(array)
    return _opencl.describe(array, queue) if _opencl.owns(kind) else _reader_of(kind)(array)


@functools.cache
def _reader_of(kind: type) -> Callable[[Any], End]:
    readers = [("numpy", "ndarray", _host.describe_numpy), ("torch", "Tensor", _torch.describe)]
    for module, name, reader in readers:
        if issubclass(kind, loaded_class(module, name)):
            return reader
    return _by_protocol


def _by_protocol(array: Any) -> End:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is not None:
        return _cuda.describe(array, interface)
    if isinstance(array, loaded_class("jax", "Array")):
        # This waits for the array and shares its memory. A buffer could not name all of JAX's types.
        return _host.describe_numpy(sys.modules["numpy"].asarray(array))
    return _host.describe_buffer(array)
