"""PyTorch's tensors, and what autograd has to know of their transfers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ._ends import CUDA, End, loaded_class, name_of
from ._errors import LayoutError

_MOVED = (
    "a tensor's storage has been freed, resized or moved to shared memory, so its values are no "
    "longer where the transfer has them"
)


class _TensorEnd(End):
    """Its `storage` is a detached tensor, which shares the memory and the version counter."""

    __slots__ = ()

    def check_memory(self) -> None:
        if self.storage.data_ptr() != self.place[2]:
            raise ValueError(_MOVED)

    def announce(self) -> None:
        torch, tensor, span = sys.modules["torch"], self.storage, self.span
        self.check_memory()
        if (
            span
            and tensor.storage_offset() * self.item_size + span > tensor.untyped_storage().nbytes()
        ):
            raise ValueError(_MOVED)
        if not self.is_written:
            return
        whole = self.array if self.array._base is None else self.array._base
        if whole.grad_fn is not None and torch.is_grad_enabled() or _has_tangent(self.array):
            raise ValueError(
                "the destination is the result of an operation that autograd follows, whose gradient "
                "would then be wrong; use to_device, or copy under torch.no_grad()"
            )
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def _has_tangent(tensor: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def describe(tensor: Any) -> End:
    torch = sys.modules["torch"]
    if (
        tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        raise LayoutError(
            "the tensor does not hold its plain values; call to_dense(), dequantize(), resolve_conj() or resolve_neg()"
        )
    catch_up, is_current = None, None
    if tensor.is_cuda and torch.version.hip:
        raise TypeError(
            "the tensor is in ROCm's memory, which CUDA cannot reach; move it to the CPU"
        )
    elif tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.get_device())
        place, catch_up = (stream.cuda_stream, CUDA, tensor.data_ptr(), 0), _follower(stream)
        is_current = _current_check(stream)
    elif tensor.is_cpu:
        place = (0, 0, tensor.data_ptr(), 0)
    else:
        raise TypeError(
            f"a tensor on {tensor.device} cannot be reached; move it to the CPU or to an NVIDIA GPU"
        )
    size, shape, dtype = tensor.element_size(), tuple(tensor.shape), name_of(tensor.dtype)
    strides = [size * stride for stride in tensor.stride()]
    return _TensorEnd(
        tensor,
        tensor.detach(),
        place,
        shape,
        strides,
        size,
        dtype,
        catch_up=catch_up,
        is_in_first_stream=is_current,
    )


@functools.lru_cache(maxsize=64)
def _follower(stream: Any) -> Callable[[], None]:
    """All tensors of a stream get the same function, so that an exchange calls it once."""

    def follow_current_stream() -> None:
        current = sys.modules["torch"].cuda.current_stream(stream.device_index)
        if current != stream:
            if sys.modules["torch"].cuda.is_current_stream_capturing():
                raise ValueError("the stream is being captured, and a graph cannot hold a transfer")
            stream.wait_stream(current)

    return follow_current_stream


@functools.lru_cache(maxsize=64)
def _current_check(stream: Any) -> Callable[[], bool]:
    return lambda: sys.modules["torch"].cuda.current_stream(stream.device_index) == stream


def is_tensor(array: Any) -> bool:
    return isinstance(array, loaded_class("torch", "Tensor"))


def move_in_graph(tensor: Any, device: Any, move: Callable[[Any, Any], Any]) -> Any:
    """Gives `move(tensor, device)`, through which gradients flow as they do through `Tensor.to`."""
    if tensor.requires_grad or _has_tangent(tensor):
        return _move_function().apply(tensor, device, move)
    return move(tensor, device)


@functools.cache
def _move_function() -> Any:
    class Move(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Any, device: Any, move: Any) -> Any:
            context.source, context.target, context.move = tensor.device, device, move
            # Autograd would forbid changing a view in place.
            return move(tensor, device).detach()

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return Move.move_derivative(gradient, context.source, context.move), None, None

        @staticmethod
        def jvp(context: Any, tangent: Any, *_: Any) -> Any:
            return Move.move_derivative(tangent, context.target, context.move)

        @staticmethod
        def move_derivative(tensor: Any, device: Any, move: Any) -> Any:
            """Autograd may hand over a tensor that is sparse, lazy or expanded."""
            tensor = tensor.clone() if tensor._is_zerotensor() else tensor
            plain = tensor.to_dense().resolve_conj().resolve_neg().contiguous()
            return move_in_graph(plain, device, move)

    return Move
