"""The containers that PyTorch moves in ways of its own."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._arrays import torch as tensors
from .._containers import Branch

# Freeing host memory takes a second for 30 GB. From this size on, a module's is freed by another thread.
_SLOW_TO_FREE = 64 << 20


def split_module(module: Any, device: Any, must_move: Callable[[Any], bool]) -> Branch:
    parameters = list(module.parameters())
    gradients = [tensor.grad for tensor in parameters if tensor.grad is not None]
    # A buffer that autograd follows, and all that is no plain tensor, is left to `Tensor.to`.
    buffers = [tensor for tensor in module.buffers() if not tensor.requires_grad]
    moving = [
        tensor
        for tensor in parameters + gradients + buffers
        if tensors.is_plain(tensor) and must_move(tensor)
    ]
    sources = [tensor.detach() for tensor in moving]

    def assign(copies: list[Any]) -> Any:
        new = {id(tensor): copy for tensor, copy in zip(moving, copies, strict=True)}

        def convert(tensor: Any) -> Any:
            # A tied parameter comes once for each of its modules.
            is_due = id(tensor) in new and must_move(tensor)
            return new[id(tensor)] if is_due else tensor.to(device)

        # `Module.to` is this call, which recurrent layers and others extend.
        module._apply(convert)
        _free_in_background(sources)
        if type(module).to is not sys.modules["torch"].nn.Module.to:
            module.to(device)
        return module

    return Branch(sources, assign, is_always_remade=True, moved_in_place=parameters)


def split_packed_sequence(packed: Any) -> Branch:
    """Its batch sizes have to stay on the CPU."""
    parts = [packed.data, packed.sorted_indices, packed.unsorted_indices]
    return Branch(parts, lambda new: type(packed)(new[0], packed.batch_sizes, *new[1:]))


@functools.cache
def has_to(kind: type) -> bool:
    """Whether the class has a `to` for devices. Those of physical quantities convert units."""
    if not callable(to := getattr(kind, "to", None)):
        return False
    with contextlib.suppress(TypeError, ValueError):
        for first in list(inspect.signature(to).parameters.values())[1:2]:
            if first.kind is first.KEYWORD_ONLY:
                return False
            if first.name.startswith("dev") or first.kind is first.VAR_POSITIONAL:
                return True
    return hasattr(kind, "cpu")


def _free_in_background(tensors: list[Any]) -> None:
    """Empties the list. PyTorch releases the GIL while it frees a tensor's memory."""
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    tensors.clear()
    if sum(tensor.nbytes for tensor in on_host) >= _SLOW_TO_FREE:
        threading.Thread(target=on_host.clear, name="clferry-free").start()
