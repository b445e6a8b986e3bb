"""NumPy's arrays, and whatever else has the buffer protocol."""

import struct
from typing import Any

from . import _native, _records
from ._ends import End, loaded_class, name_of, name_of_number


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
        fields=_records.on_host(array),
    )


def describe_buffer(array: Any) -> End:
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(
            f"{type(array).__name__} is no array of PyOpenCL, NumPy or PyTorch, and has neither "
            "__cuda_array_interface__ nor the buffer protocol"
        ) from None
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
        end.fields = _records.on_host(view.obj)
    return end
