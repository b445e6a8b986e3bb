"""PyTorch's devices."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from .._arrays import cuda_driver, describe
from .._arrays import torch as tensors
from .._arrays.end import End, Order, loaded_class, type_refusal
from .._containers import Branch
from .._memory import order_of, shape_and_dtype
from .._transfer import copy_ends
from . import autograd
from .base import ONLY_BY_ENGINE, ONLY_BY_LIBRARY, Target, UploadStream
from .lead import Lead
from .torch_containers import has_to, split_module, split_packed_sequence


@functools.lru_cache(maxsize=64)
def torch_target(device: Any) -> "TorchTarget":
    torch = importlib.import_module("torch")
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} names no torch.device: {error}") from None
    is_cuda = device.type == "cuda" and torch.version.cuda is not None
    return TorchTarget(device, is_cuda, is_reachable=is_cuda or device.type == "cpu")


class TorchTarget(Target):
    def __init__(self, device: Any, is_cuda: bool, is_reachable: bool) -> None:
        self.device, self.is_cuda, self.is_reachable = device, is_cuda, is_reachable

    def _gpu(self) -> int:
        index = self.device.index
        return int(sys.modules["torch"].cuda.current_device() if index is None else index)

    def _holds(self, tensor: Any) -> bool:
        if self.is_cuda:
            return bool(tensor.is_cuda and tensor.get_device() == self._gpu())
        return bool(self.is_reachable and tensor.is_cpu)

    def empty_like(self, end: End, order: Order | None = None) -> Any:
        torch = sys.modules["torch"]
        if order is None and tensors.is_tensor(end.array):
            return torch.empty_like(end.array, device=self.device)
        dtype = getattr(torch, end.dtype or "uint8", None)
        if not isinstance(dtype, torch.dtype):
            raise type_refusal("PyTorch", end)
        shape = end.shape if end.image is None else shape_and_dtype(end)[0]
        if (order or order_of(end)) == "C":
            return torch.empty(shape, dtype=dtype, device=self.device)
        made = torch.empty(shape[::-1], dtype=dtype, device=self.device)
        return made.permute(*range(len(shape))[::-1])

    def weigh(self, array: Any) -> float:
        if not self.is_reachable:
            return ONLY_BY_LIBRARY
        if not tensors.is_tensor(array):
            return array.nbytes if tensors.can_wrap(array) else ONLY_BY_ENGINE
        if tensors.plain_span(array) is None:
            return ONLY_BY_LIBRARY
        if self.is_cuda and array.is_cuda:
            # Another GPU's tensor takes the engine's routes between devices.
            return 0 if self._holds(array) else ONLY_BY_ENGINE
        return int(array.nbytes)

    def own_copies(self, arrays: Sequence[Any]) -> list[Any]:
        if self.is_cuda:
            tensors.refuse_capture()
        # One wait serves all uploads. A single one's own wait is quicker, but a copy on the GPU has none.
        waits_later = self.is_cuda and (len(arrays) > 1 or getattr(arrays[0], "is_cuda", False))
        copies = [self._own_copy(array, waits_later) for array in arrays]
        if waits_later:
            sys.modules["torch"].cuda.current_stream(self._gpu()).synchronize()
        return copies

    def _own_copy(self, array: Any, waits_later: bool) -> Any:
        torch = sys.modules["torch"]
        if type(array) is not torch.Tensor and type(array) is not torch.nn.Parameter:
            if isinstance(array, torch.Tensor):
                # A subclass's `to` may take nothing else.
                moved = array.to(self.device)
                return array.clone() if moved is array else moved
            array = torch.from_numpy(array) if tensors.can_wrap(array) else _on_cpu(array)
        if not self.is_cuda and array.is_cuda:
            tensors.refuse_capture()
        return array.to(self.device, non_blocking=waits_later, copy=True)

    def attach(self, array: Any, copy: Any, move: Callable[[Any, Any], Any]) -> Any:
        is_followed = tensors.is_tensor(array) and tensors.is_followed(array)
        return autograd.attach(array, copy, move) if is_followed else copy

    def identity(self, array: Any) -> Hashable:
        if not tensors.is_tensor(array):
            return super().identity(array)
        if not tensors.plain_span(array) or tensors.is_followed(array):
            return id(array)
        # A transposed or reshaped weight is tied to the weight too.
        is_dense = array.is_contiguous() or tensors.is_dense(array)
        layout = array.numel() if is_dense else (array.shape, array.stride())
        return array.data_ptr(), array.dtype, layout

    def tie(self, array: Any, copy: Any) -> Any:
        if not (tensors.is_tensor(array) and tensors.is_plain(array) and tensors.is_dense(array)):
            return copy
        if (array.shape, array.stride()) == (copy.shape, copy.stride()):
            return copy
        return copy.as_strided(array.shape, array.stride()).detach()

    def split(self, node: Any) -> Branch | None:
        if isinstance(node, loaded_class("torch.nn", "Module")):
            return split_module(node, self.device, self._must_move)
        if isinstance(node, loaded_class("torch.nn.utils.rnn", "PackedSequence")):
            return split_packed_sequence(node)
        if hasattr(type(node), "device") and self.moves_itself(node):
            # A container that knows its device, as a TensorDict does, has to move itself.
            return Branch([], lambda _: self.move_opaque(node), is_always_remade=True)
        return None

    def _must_move(self, tensor: Any) -> bool:
        return self.is_reachable and not self._holds(tensor)

    def moves_itself(self, leaf: Any) -> bool:
        kind: Any = type(leaf)
        return "torch" in sys.modules and has_to(kind)

    def move_opaque(self, leaf: Any) -> Any:
        moved = leaf.to(self.device) if self.moves_itself(leaf) else None
        # Some classes move in place, and return nothing.
        return leaf if moved is None else moved

    def alloc_pinned(self, size: int) -> tuple[int, Callable[[], None]] | None:
        return cuda_driver.alloc_pinned(self._gpu(), size) if self.is_cuda else None

    def upload_stream(self) -> UploadStream:
        return _CudaUploads(self._gpu()) if self.is_cuda else UploadStream(self)


def _on_cpu(array: Any) -> Any:
    source, host = describe(array), torch_target("cpu")
    tensor = host.empty_like(source)
    copy_ends(source, host.describe_new(tensor))
    return tensor


class _CudaUploads(UploadStream):
    def __init__(self, gpu: int) -> None:
        super().__init__(torch_target(f"cuda:{gpu}"))
        self._cuda, self._gpu = sys.modules["torch"].cuda, gpu
        # PyTorch caches memory for each stream, so all loaders of a GPU share one.
        self._first, self._side = self._cuda.current_stream(gpu), tensors.own_stream(gpu, "uploads")
        self._lead = Lead()

    @contextlib.contextmanager
    def as_consumer(self) -> Iterator[None]:
        with self._cuda.stream(self._first), cuda_driver.ignoring_captures():
            yield

    def upload(self, arrays: Sequence[Any], copy_all: Callable[[], list[Any]]) -> list[Any]:
        self._lead.limit()
        loaders = self._cuda.current_stream(self._gpu)
        if any(tensors.is_tensor(array) and array.is_cuda for array in arrays):
            self._side.wait_stream(loaders)
        self._cuda.set_stream(self._side)
        try:
            return copy_all()
        finally:
            self._cuda.set_stream(loaders)

    def hand_over(self, copies: Sequence[Any]) -> None:
        # PyTorch would give a dropped batch's memory to the next upload while kernels still read it.
        current = self._cuda.current_stream(self._gpu)
        for copy in copies:
            copy.record_stream(current)
            if current != self._first:
                copy.record_stream(self._first)
        self._lead.count(copies, current.record_event)

    def close(self) -> None:
        self._lead.close()
