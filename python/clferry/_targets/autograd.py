"""Keeps the engine's copy of a tensor in autograd's graph, as `Tensor.to` does."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def attach(tensor: Any, copy: Any, move: Callable[[Any, Any], Any]) -> Any:
    """`move(derivative, device)` carries gradients back to the tensor, and tangents on to the copy."""
    # In a list, autograd does not take the copy for an input.
    return _function().apply(tensor, [copy], move)


@functools.cache
def _function() -> Any:
    class Move(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Any, copies: list[Any], move: Any) -> Any:
            context.source, context.target, context.move = tensor.device, copies[0].device, move
            # Autograd would forbid changing a view in place.
            return copies[0].detach()

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return context.move(gradient, context.source), None, None

        @staticmethod
        def jvp(context: Any, tangent: Any, *_: Any) -> Any:
            return context.move(tangent, context.target)

    return Move
