"""PyTorch's tensors, and what autograd has to know of their transfers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .._errors import LayoutError
from . import cuda_driver
from .end import CUDA, End, loaded_class, name_of, span_and_nesting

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
        tensor = self.storage
        self.check_memory()
        span_in_storage(tensor)
        if self.is_written:
            check_writable(self.array)
            if not tensor.is_inference():
                sys.modules["torch"].autograd.graph.increment_version(tensor)


def is_tensor(array: Any) -> bool:
    return isinstance(array, loaded_class("torch", "Tensor"))


def _holds_plain_values(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not (
        tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )


def plain_span(tensor: Any) -> int | None:
    """As `span_in_storage`, or None for a tensor that is more than memory which the engine can reach.

    Each short copy pays for this, so it asks PyTorch as little as it can.
    """
    torch, kind = sys.modules["torch"], type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        return None
    if not (tensor.is_cpu or tensor.is_cuda and not torch.version.hip):
        return None
    if not _holds_plain_values(tensor):
        return None
    try:
        # Autograd's zeros have no memory. The tensors of `torch.func` raise.
        if not tensor.data_ptr() and tensor._is_zerotensor():
            return None
        return span_in_storage(tensor)
    except RuntimeError:
        return None


def is_plain(tensor: Any) -> bool:
    return plain_span(tensor) is not None


def has_separate_elements(tensor: Any) -> bool:
    return tensor.is_contiguous() or span_and_nesting(tensor.shape, tensor.stride(), 1)[1]


def is_dense(tensor: Any) -> bool:
    """Whether its elements fill a range of memory, in any order of axes."""
    return span_and_nesting(tensor.shape, tensor.stride(), 1) == (tensor.numel(), True)


def can_wrap(array: Any) -> bool:
    """Whether it is a NumPy array that `torch.from_numpy` takes without a warning."""
    return (
        type(array) is loaded_class("numpy", "ndarray")
        and array.dtype.char in "?bBhilefdFD"
        and array.dtype.isnative
        and array.flags.behaved
        and (
            array.flags.c_contiguous or all(s > 0 and not s % array.itemsize for s in array.strides)
        )
        and min(array.strides, default=0) >= 0
    )


def span_in_storage(tensor: Any) -> int:
    """`End.span`. It raises if the storage has become too short for the tensor."""
    size = tensor.itemsize
    if tensor.is_contiguous():
        span = tensor.nbytes
    else:
        span = size * span_and_nesting(tensor.shape, tensor.stride(), 1)[0]
    if span and tensor.storage_offset() * size + span > tensor.untyped_storage().nbytes():
        raise ValueError(_MOVED)
    return int(span)


def may_have_tangents() -> bool:
    """Whether autograd's forward mode is on. This is far quicker than asking a tensor."""
    return getattr(sys.modules["torch.autograd.forward_ad"], "_current_level", 0) >= 0


def _has_tangent(tensor: Any) -> bool:
    forward_ad = sys.modules["torch.autograd.forward_ad"]
    return may_have_tangents() and forward_ad.unpack_dual(tensor).tangent is not None


def is_followed(tensor: Any) -> bool:
    """Whether autograd would record an operation on the tensor."""
    return tensor.requires_grad and sys.modules["torch"].is_grad_enabled() or _has_tangent(tensor)


def check_writable(tensor: Any) -> None:
    whole = tensor if tensor._base is None else tensor._base
    if whole.grad_fn is not None and sys.modules["torch"].is_grad_enabled() or _has_tangent(tensor):
        raise ValueError(
            "the destination is the result of an operation that autograd follows, whose gradient "
            "would then be wrong; use to_device, or copy under torch.no_grad()"
        )


def refuse_capture() -> None:
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        raise ValueError("the stream is being captured, and a graph cannot hold a transfer")


@functools.cache
def own_stream(gpu: int, purpose: str) -> Any:
    """PyTorch's own streams come from a pool, so the caller's kernels might be in the same one."""
    return sys.modules["torch"].cuda.ExternalStream(cuda_driver.create_stream(gpu), gpu)


def describe(tensor: Any) -> End:
    torch = sys.modules["torch"]
    if not _holds_plain_values(tensor):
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
            refuse_capture()
            stream.wait_stream(current)

    return follow_current_stream


@functools.lru_cache(maxsize=64)
def _current_check(stream: Any) -> Callable[[], bool]:
    return lambda: sys.modules["torch"].cuda.current_stream(stream.device_index) == stream
