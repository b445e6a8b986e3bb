"""`to_device`, `to_host` and `pinned_empty`: the calls that make new arrays."""

import contextlib
import importlib
import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from . import _own_copies
from ._arrays import describe, holds_numbers, opencl
from ._arrays.end import End, Order, loaded_class
from ._arrays.torch import is_tensor
from ._errors import LayoutError
from ._memory import array_over, leased_bytes
from ._outside import finish_earlier_work
from ._targets import target_of
from ._targets.base import ONLY_BY_LIBRARY, Target, UploadStream
from ._targets.host import HOST
from ._transfer import copy_together
from ._trees import Tree

# Below this length, one more array costs the engine's transfer more than its library's copy would.
_WORTH_A_MOVE = 128 << 10


def to_device(array: Any, device: Any, *, queue: Any = None) -> Any:
    """A copy of an array, or of a whole tree of them, on `device`, in the arrays of its library.

    `device` is a torch.device or its name, such as "cuda:0"; a jax.Device or a sharding; a
    cupy.cuda.Device; or a PyOpenCL CommandQueue.

    A tree is nested mappings, lists, tuples and dataclasses, and moves as one transfer. Containers
    keep their types, tied arrays stay tied, and all that is no array of numbers passes through. A
    torch.nn.Module moves in place, as with its `to`. Tensors stay in autograd's graph. `queue` is as
    `src_queue` for `copy`.
    """
    return _move(array, target_of(device), queue)


def to_host(array: Any, *, queue: Any = None) -> Any:
    """As `to_device`, for host memory. A PyTorch tensor gives a tensor, and others a NumPy array."""
    return _move(array, HOST, queue)


def _move(root: Any, target: Target, queue: Any) -> Any:
    if holds_numbers(root):
        return _copy_one(root if queue is None else opencl.in_queue(root, queue), target)
    tree = tree_of(root, target, queue)
    if tree.has_only_a_root():
        # By itself, even a scalar or a buffer is an array, and what cannot be one is a mistake.
        is_scalar = isinstance(root, loaded_class("numpy", "generic")) and not isinstance(root, str)
        if (root is None or isinstance(root, str | numbers.Number)) and not is_scalar:
            return root
        if target.moves_itself(root):
            return target.move_opaque(root)
        return _copy_one(opencl.in_queue(root, queue), target)
    arrays = [opencl.in_queue(array, queue) for array in tree.arrays] if queue else tree.arrays
    return tree.remake(copy_arrays(arrays, UploadStream(target))[0], target.move_opaque)


def tree_of(root: Any, target: Target, queue: Any = None) -> Tree:
    def is_array(leaf: Any) -> bool:
        return holds_numbers(leaf) or opencl.in_queue(leaf, queue) is not leaf

    def split(node: Any) -> Any:
        branch = target.split(node)
        if branch is None and isinstance(node, loaded_class("torch.nn", "Module")):
            raise TypeError(
                "a torch.nn.Module can only move to a torch.device; move its state_dict"
            )
        return branch

    return Tree(root, holds_numbers if queue is None else is_array, split)


def _copy_one(array: Any, target: Target) -> Any:
    weight = target.weigh(array)
    if weight == ONLY_BY_LIBRARY:
        _finish_transfers_to([array])
    elif weight > _own_copies.SHORT or not _own_copies.are_allowed():
        return _copy_by_engine([array], target, lambda: None)[0]
    return target.own_copies([array])[0]


def _finish_transfers_to(arrays: list[Any]) -> None:
    """Comes before a library reads arrays that only it can copy, and that a transfer may be writing."""
    if not arrays or _own_copies.are_allowed():
        return
    for array in arrays:
        if (end := _writable_memory_of(array)) is not None:
            finish_earlier_work(end)


def _writable_memory_of(array: Any) -> End | None:
    """Only a tensor's or a NumPy array's can have a transfer that its library's own copy would overtake."""
    if not is_tensor(array):
        return describe(array) if isinstance(array, loaded_class("numpy", "ndarray")) else None
    # A conjugated tensor has no description, but the tensor that it views has.
    for tensor in array, array._base:
        with contextlib.suppress(TypeError, LayoutError, RuntimeError):
            return describe(tensor)
    return None


def copy_arrays(arrays: list[Any], stream: UploadStream) -> tuple[list[Any], list[Any]]:
    """A result for each array, and those copies that were made in the stream. Tied arrays share a copy."""
    target = stream.target
    firsts: dict[Hashable, int] = {}
    first_of = [firsts.setdefault(target.identity(array), i) for i, array in enumerate(arrays)]
    weights = {i: target.weigh(arrays[i]) for i in firsts.values()}
    # Nothing says how another stream could use a sparse tensor, for example.
    special = [i for i, weight in weights.items() if weight == ONLY_BY_LIBRARY]
    _finish_transfers_to([arrays[i] for i in special])
    copies = _own_copies_of(arrays, special, target)
    weights = {i: weight for i, weight in weights.items() if i not in copies}
    in_stream = stream.upload(
        [arrays[i] for i in weights], lambda: _copy_by_weight(arrays, weights, target)
    )
    copies.update(zip(weights, in_stream, strict=True))
    results = [
        copies[i] if first == i else target.tie(arrays[i], copies[first])
        for i, first in enumerate(first_of)
    ]
    return results, in_stream


def _own_copies_of(arrays: list[Any], indices: list[int], target: Target) -> dict[int, Any]:
    copies = target.own_copies([arrays[i] for i in indices]) if indices else []
    return dict(zip(indices, copies, strict=True))


def _copy_by_weight(arrays: list[Any], weights: dict[int, float], target: Target) -> list[Any]:
    """Gives the long arrays to the engine, and meanwhile has the library copy the short ones."""
    longs = [i for i, weight in weights.items() if weight >= _WORTH_A_MOVE]
    if not _own_copies.are_allowed():
        longs = list(weights)
    elif sum(weights[i] for i in longs) <= _own_copies.SHORT:
        return list(_own_copies_of(arrays, list(weights), target).values())
    shorts, copies = sorted(weights.keys() - set(longs)), dict[int, Any]()

    def copy_shorts() -> None:
        copies.update(_own_copies_of(arrays, shorts, target))

    by_engine = _copy_by_engine([arrays[i] for i in longs], target, copy_shorts)
    copies.update(zip(longs, by_engine, strict=True))
    return [copies[i] for i in weights]


def _copy_by_engine(arrays: list[Any], target: Target, meanwhile: Callable[[], None]) -> list[Any]:
    sources = [describe(array) for array in arrays]
    made = [target.empty_like(source) for source in sources]
    copy_together(zip(sources, map(target.describe_new, made), strict=True), meanwhile)
    return [target.attach(array, copy, to_device) for array, copy in zip(arrays, made, strict=True)]


def pinned_empty(shape: int | Sequence[int], dtype: Any, queue: Any, order: Order = "C") -> Any:
    """A zeroed NumPy array in pinned memory, which copies reach in one hop at the link's speed.

    `queue` is any device that `to_device` takes. A PyOpenCL queue's array is also pinned for the other
    devices that clferry has used, and a CUDA device's for all of CUDA's. The CPU needs no pinning.
    """
    numpy, target = importlib.import_module("numpy"), target_of(queue)
    shape, dtype = tuple(shape) if isinstance(shape, Sequence) else (shape,), numpy.dtype(dtype)
    if dtype.hasobject:
        raise TypeError("Python objects cannot lie in pinned memory")
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} is negative")
    size = math.prod(shape) * dtype.itemsize
    if (pinned := target.alloc_pinned(size)) is None:
        return numpy.zeros(shape, dtype, order)
    return array_over(leased_bytes(pinned[0], size, pinned[1]), shape, dtype, order)
