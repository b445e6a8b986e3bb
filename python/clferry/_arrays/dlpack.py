"""Arrays with DLPack, on the CPU and on CUDA: JAX's, TensorFlow's, and those of any other library."""

import contextlib
import functools
from typing import Any

from .. import _native
from . import cuda, cuda_driver
from .end import CUDA, End, UnreachableError, tight_strides

# DLPack's numbers for the CPU and for memory that CUDA or ROCm has pinned; and for CUDA's device and
# managed memory.
_ON_HOST, _ON_CUDA = (1, 3, 11), (2, 13)
_ROCM = 10
# DLPack's handle for CUDA's default stream. The engine's is 0, which DLPack forbids.
_DEFAULT_STREAM = 1

# NumPy's or ml_dtypes' names for DLPack's codes of types. These come with their bits.
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


def describe(array: Any) -> End:
    if not hasattr(array, "__dlpack__") or not hasattr(array, "__dlpack_device__"):
        raise UnreachableError
    try:
        kind = int(array.__dlpack_device__()[0])
        if kind not in _ON_HOST + _ON_CUDA:
            where = "ROCm's" if kind == _ROCM else f"of DLPack's device type {kind}"
            raise BufferError(f"its memory is {where}, which is neither the host's nor CUDA's")
        # DLPack does not tell an array's own stream, which a join has to order. CUDA's interface may.
        stream = (cuda.named_stream(array) or _DEFAULT_STREAM) if kind in _ON_CUDA else None
        capsule, tensor = _borrow(array, stream)
    except Exception as error:  # Each library has its own errors for what it cannot lend.
        raise UnreachableError(f"this {type(array).__name__} cannot be reached: {error}") from error
    shape, (dtype, size) = tuple(tensor.shape), _name_and_size(*tensor.dtype)
    steps = tensor.strides
    strides = tight_strides(shape, size) if steps is None else [size * step for step in steps]
    is_writable = tensor.is_writable
    is_read_only = not (_is_writable_otherwise(array) if is_writable is None else is_writable)
    handle = 0 if stream == _DEFAULT_STREAM else stream
    place = (0, 0, tensor.address, 0) if handle is None else (handle, CUDA, tensor.address, 0)
    # JAX frees or reuses the memory of an array that is deleted or donated, unless a capsule holds it.
    end = End(array, (array, capsule), place, shape, strides, size, dtype, is_read_only)
    if stream is not None:
        end.catch_up = functools.partial(_follow, array, stream, tensor.address)
        end.is_in_first_stream = functools.partial(cuda.names_stream, array, stream)
    return end


def _borrow(array: Any, stream: int | None) -> tuple[Any, _native.DLPackTensor]:
    """The array's capsule and its contents. The stream's later work follows the array's."""
    is_followed = True
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 1), copy=False)
        except TypeError:  # The library is from before DLPack 1.0.
            capsule = array.__dlpack__(stream=stream)
    except (TypeError, RuntimeError):  # TensorFlow takes no stream.
        capsule, is_followed = array.__dlpack__(), stream is None
    tensor = _native.DLPackTensor(capsule)
    if not is_followed:
        cuda_driver.wait_for_context(tensor.address)
    return capsule, tensor


def _follow(array: Any, stream: int, address: int) -> None:
    try:
        _borrow(array, stream)
    except Exception:  # noqa: BLE001 (the array has been deleted, and the capsule keeps its memory)
        cuda_driver.wait_for_context(address)


def _name_and_size(code: int, bits: int, lanes: int) -> tuple[str, int]:
    if lanes == 1 and bits == 8 and code in _BYTE_TYPES:
        return _BYTE_TYPES[code], 1
    if lanes == 1 and bits % 8 == 0 and code in _SIZED_TYPES:
        return f"{_SIZED_TYPES[code]}{bits}", bits // 8
    raise UnreachableError(f"DLPack's type {code} with {lanes} × {bits} bits is not supported")


def _is_writable_otherwise(array: Any) -> bool:
    """An old capsule does not say whether its array may be written, and JAX's and TensorFlow's may not."""
    if interface := getattr(array, "__cuda_array_interface__", None):
        return not interface["data"][1]
    with contextlib.suppress(Exception):
        return not memoryview(array).readonly
    return False
