"""NumPy's arrays, and whatever else has the buffer protocol."""

import importlib
import struct
import sys
import types
from typing import Any

from .. import _native
from . import records
from .end import End, UnreachableError, loaded_class, name_of, name_of_number


def describe_numpy(array: Any) -> End:
    # A record array has its fields as attributes too, so the class is asked.
    if hasattr(type(array), "mask"):
        raise TypeError("a masked array would lose its mask; copy its `data` and `mask` apart")
    address, is_read_only = array.__array_interface__["data"]
    return End(
        array,
        array,
        (0, 0, address, 0),
        array.shape,
        array.strides,
        array.itemsize,
        name_of(array.dtype),
        is_read_only,
        fields=records.on_host(array),
    )


def describe_scalar(scalar: Any) -> End:
    end = describe_numpy(sys.modules["numpy"].asarray(scalar))
    end.is_read_only = True
    return end


def describe_snapshot(array: Any) -> End:
    """For an array that only its own library can read, such as one that JAX has sharded."""
    end = describe_numpy(importlib.import_module("numpy").asarray(array))
    end.is_read_only = end.is_snapshot = True
    return end


def numpy_view(end: End, dtype: Any, offset: int = 0) -> Any:
    """An end on the host as a NumPy array of `dtype`, which starts `offset` bytes into each element."""
    numpy = importlib.import_module("numpy")
    interface = {
        "version": 3,
        # An empty array may have no address.
        "data": ((end.place[2] + end.place[3] + offset) or 1, False),
        "shape": end.shape,
        "strides": tuple(end.strides),
        "typestr": f"|V{numpy.dtype(dtype).itemsize}",
    }
    owner = types.SimpleNamespace(__array_interface__=interface, storage=end.storage)
    return numpy.asarray(owner).view(dtype)


def describe_buffer(array: Any) -> End:
    try:
        view = memoryview(array)
    except TypeError:
        raise UnreachableError from None
    except (BufferError, ValueError) as error:
        raise UnreachableError(f"this {type(array).__name__} cannot be reached: {error}") from error
    order, letter = view.format[:-1], view.format[-1]
    kinds = [
        kind
        for kind, letters in (("i", "bhilqn"), ("u", "BHILQN"), ("f", "efd"), ("b", "?"))
        if letter in letters
    ]
    if view.format in ("B", "c") and view.ndim == 1:
        dtype = None
    elif letter == "O":
        raise TypeError("an array of Python objects cannot be copied; give it a numeric type")
    elif kinds and order in ("", "@", "=", "<", ">", "!"):
        dtype = name_of_number(
            kinds[0], view.itemsize, struct.pack(order + "H", 1) == struct.pack("H", 1)
        )
    else:
        dtype = view.format
    # The view also keeps a bytearray from being resized.
    address = _native.address_of(view if view.ndim else view.cast("B"))
    place, shape, strides = (0, 0, address, 0), view.shape, view.strides
    end = End(view, view, place, shape or (), strides or (), view.itemsize, dtype, view.readonly)
    if letter == "}" and isinstance(view.obj, loaded_class("numpy", "ndarray")):
        end.fields = records.on_host(view.obj)
    return end
