"""Where new arrays go: one kind of target for each library whose devices can be named."""

import functools
from typing import Any

from .._arrays.end import End, loaded_class
from .._arrays.torch import is_tensor
from .base import Target
from .cupy import CupyTarget
from .host import HOST
from .jax import JaxTarget
from .opencl import OpenClTarget
from .torch import torch_target

_KINDS = [
    ("torch", "device", torch_target),
    ("cupy.cuda", "Device", CupyTarget),
    ("pyopencl", "CommandQueue", OpenClTarget),
    ("jax", "Device", functools.cache(JaxTarget)),
    ("jax.sharding", "Sharding", JaxTarget),
]


def target_of(device: Any) -> Target:
    kind: Any = type(device)
    if (make := _maker_of(kind)) is None:
        raise TypeError(
            f"{device!r} is no torch.device or its name, jax.Device, cupy.cuda.Device or PyOpenCL "
            "CommandQueue"
        )
    target: Target = make(device)
    return target


@functools.cache
def _maker_of(kind: type) -> Any:
    if issubclass(kind, str):
        return torch_target
    makers = (make for module, name, make in _KINDS if issubclass(kind, loaded_class(module, name)))
    return next(makers, None)


def target_beside(end: End) -> Target:
    """The target on the end's own device, or the host if its library's arrays cannot be written."""
    if end.queue is not None:
        return OpenClTarget(end.queue)
    if is_tensor(end.array) or isinstance(end.array, loaded_class("cupy", "ndarray")):
        return target_of(end.array.device)
    return HOST
