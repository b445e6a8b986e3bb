"""The host, as `to_host` has it: tensors stay tensors, and other arrays become NumPy's."""

import sys
from typing import Any

from .. import _own_copies
from .._arrays.end import End, Order, loaded_class
from .._arrays.torch import is_tensor
from .._memory import array_over, order_of, recycled_bytes, shape_and_dtype
from .._transfer import copy
from .base import ONLY_BY_ENGINE, ONLY_BY_LIBRARY
from .torch import TorchTarget


class HostTarget(TorchTarget):
    def __init__(self) -> None:
        super().__init__("cpu", is_cuda=False, is_reachable=True)

    def empty_like(self, end: End, order: Order | None = None) -> Any:
        if not is_tensor(end.array):
            return empty_numpy(end, order)
        torch, tensor = sys.modules["torch"], end.array
        if end.size == 0 or order is not None or "numpy" not in sys.modules:
            return super().empty_like(end, order)
        flat = torch.from_numpy(recycled_bytes(end.nbytes)).view(tensor.dtype)
        return flat.as_strided(end.shape, torch.empty_like(tensor, device="meta").stride()).detach()

    def weigh(self, array: Any) -> float:
        if is_tensor(array):
            return super().weigh(array)
        if _own_copies.is_simple(array):
            return int(array.nbytes)
        return ONLY_BY_LIBRARY if _has_no_numpy_type(array) else ONLY_BY_ENGINE

    def _own_copy(self, array: Any, waits_later: bool) -> Any:
        if is_tensor(array):
            return super()._own_copy(array, waits_later)
        if _has_no_numpy_type(array):
            return sys.modules["jax"].device_get(array)
        order = "C" if array.flags.c_contiguous else "F"
        made = sys.modules["numpy"].empty(array.shape, array.dtype, order)
        if not hasattr(array, "queue") or not _own_copies.with_opencl(array, made, is_upload=False):
            copy(array, made)
        return made


def _has_no_numpy_type(array: Any) -> bool:
    """JAX's random keys are such arrays."""
    if not isinstance(array, loaded_class("jax", "Array")):
        return False
    return not isinstance(array.dtype, sys.modules["numpy"].dtype)


def empty_numpy(end: End, order: Order | None = None) -> Any:
    return array_over(recycled_bytes(end.nbytes), *shape_and_dtype(end), order or order_of(end))


HOST = HostTarget()
