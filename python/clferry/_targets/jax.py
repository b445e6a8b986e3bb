"""JAX's devices and shardings.

JAX has no call that only allocates. So a compiled function makes each array, and the engine fills it
before anything else has seen it.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .. import _own_copies
from .._arrays import cuda_driver, describe
from .._arrays.end import End, Order, type_refusal
from .._arrays.host import numpy_view
from .._memory import shape_and_dtype
from .._outside import finish_earlier_work
from .._transfer import copy_ends
from .base import ONLY_BY_ENGINE, ONLY_BY_LIBRARY, Target, UploadStream
from .host import HOST, empty_numpy

# Compiling takes about as long as the engine saves on this many bytes. Arrays of one shape go by
# `device_put` until they add up to that, so that shapes which never recur cost nothing.
_WORTH_COMPILING = 128 << 20
# The engine cannot make up for the call of that function on a shorter array.
_SHORT = 1 << 20


class _Allocator:
    def __init__(self, device: Any, shape: tuple[int, ...], dtype: Any) -> None:
        jax = sys.modules["jax"]
        sharding = jax.sharding.SingleDeviceSharding(device)
        self._function = jax.jit(lambda: jax.numpy.empty(shape, dtype), out_shardings=sharding)
        self._bytes_seen = 0
        # Unlike the function, this runs at once and on its device, even within a trace.
        self.compiled: Any = None

    def is_ready_after(self, size: int) -> bool:
        self._bytes_seen += size
        if self.compiled is None and self._bytes_seen >= _WORTH_COMPILING:
            try:
                self.compiled = self._function.lower().compile()
            except ValueError:  # The caller has set a mesh of other devices.
                self._bytes_seen = 0
        return self.compiled is not None


_allocator = functools.lru_cache(maxsize=1024)(_Allocator)


class JaxTarget(Target):
    def __init__(self, device: Any) -> None:
        self.device, self._jax = device, sys.modules["jax"]
        platform = device.platform if isinstance(device, self._jax.Device) else None
        self._is_cpu = platform == "cpu"
        self._is_cuda = platform == "gpu" and "cuda" in device.client.platform_version.lower()

    def _shape_and_dtype(self, end: End) -> tuple[tuple[int, ...], Any]:
        shape, dtype = shape_and_dtype(end)
        if not dtype.isnative or dtype.names is not None:
            raise type_refusal("JAX", end)
        return shape, dtype

    def empty_like(self, end: End, order: Order | None = None) -> Any:
        allocator = _allocator(self.device, *self._shape_and_dtype(end))
        # The cache may have dropped it since the array was weighed.
        allocator.is_ready_after(_WORTH_COMPILING)
        return allocator.compiled()

    def weigh(self, array: Any) -> float:
        if _own_copies.is_simple_numpy(array) and array.nbytes <= _SHORT:
            return ONLY_BY_LIBRARY
        if isinstance(array, self._jax.Array) or not (self._is_cpu or self._is_cuda):
            return ONLY_BY_LIBRARY
        end = describe(array)
        shape, dtype = self._shape_and_dtype(end)
        if end.size == 0 or not self._keeps(dtype) or self._jax.config.jax_disable_jit:
            return ONLY_BY_LIBRARY
        if not _allocator(self.device, shape, dtype).is_ready_after(end.nbytes):
            return ONLY_BY_LIBRARY
        return end.nbytes if end.is_on_host else ONLY_BY_ENGINE

    def _keeps(self, dtype: Any) -> bool:
        """Unless it is told otherwise, JAX narrows 64 bits to 32. It packs types of less than a byte."""
        is_packed = dtype.kind not in "biufc" and not dtype.name.startswith(("bfloat16", "float8"))
        return not is_packed and bool(self._jax.dtypes.canonicalize_dtype(dtype) == dtype)

    def own_copies(self, arrays: Sequence[Any]) -> list[Any]:
        copies = [self._put(array) for array in arrays]
        for copy in copies:
            if not isinstance(copy, self._jax.core.Tracer):
                copy.block_until_ready()
        return copies

    def _put(self, array: Any) -> Any:
        if self._is_cuda and _own_copies.is_simple_numpy(array) and _own_copies.are_allowed():
            return self._jax.device_put(array, self.device)
        if isinstance(array, self._jax.Array):
            return self._jax.device_put(array, self.device, may_alias=False)
        end = describe(array)
        dtype = self._shape_and_dtype(end)[1]
        # On the CPU, JAX would take the memory of the view for its own array.
        if end.is_on_host and self._is_cuda:
            finish_earlier_work(end)
            return self._jax.device_put(numpy_view(end, dtype), self.device)
        on_host = empty_numpy(end, "C")
        copy_ends(end, HOST.describe_new(on_host))
        return self._jax.device_put(on_host, self.device)

    def alloc_pinned(self, size: int) -> tuple[int, Callable[[], None]] | None:
        if not self._is_cuda:
            return None
        return cuda_driver.alloc_pinned(self.device.local_hardware_id, size)

    def upload_stream(self) -> UploadStream:
        return _JaxUploads(self)


class _JaxUploads(UploadStream):
    """JAX has no streams to choose, but whether it keeps 64 bits can differ between threads."""

    def __init__(self, target: JaxTarget) -> None:
        super().__init__(target)
        self._keeps_64_bits = sys.modules["jax"].config.jax_enable_x64

    def as_consumer(self) -> contextlib.AbstractContextManager[Any]:
        jax = sys.modules["jax"]
        if jax.config.jax_enable_x64 == self._keeps_64_bits:
            return contextlib.nullcontext()
        context: contextlib.AbstractContextManager[Any] = jax.enable_x64(self._keeps_64_bits)
        return context
