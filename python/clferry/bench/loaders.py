"""An epoch of a DataLoader under `prefetch`, against PyTorch's pinned set-ups."""

import functools
import importlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import clferry

from .timing import Case, run

# The shape of a batch of images, and the batches in an epoch.
_EPOCHS = {(64, 3, 224, 224): 48, (32, 3, 32, 32): 600}
_WORKERS = 6


def _in_the_stream(loader: Any) -> Iterator[list[Any]]:
    for batch in loader:
        yield [tensor.to("cuda", non_blocking=True) for tensor in batch]


def _in_a_side_stream(torch: Any, side: Any, loader: Any) -> Iterator[list[Any]]:
    """Each batch is uploaded while the one before it is in use."""
    current, earlier = torch.cuda.current_stream(), None
    for batch in loader:
        with torch.cuda.stream(side):
            uploaded = [tensor.to("cuda", non_blocking=True) for tensor in batch]
        if earlier is not None:
            yield earlier
        current.wait_stream(side)
        for tensor in uploaded:
            tensor.record_stream(current)
        earlier = uploaded
    if earlier is not None:
        yield earlier


def _epoch(batches: Iterable[list[Any]]) -> int:
    """Its step is so short that the loader sets the pace."""
    total: Any = 0
    for images, labels in batches:
        total = total + images.count_nonzero() + labels.sum()
    return int(total)


def _cases(shape: tuple[int, ...], batches: int) -> Iterator[Case]:
    torch = importlib.import_module("torch")
    side = torch.cuda.Stream()
    samples = [(torch.rand(shape[1:]).round(), label) for label in range(shape[0])]
    expected = batches * sum(int(image.sum()) + label for image, label in samples)
    make = functools.partial(
        torch.utils.data.DataLoader,
        samples * batches,
        batch_size=shape[0],
        num_workers=_WORKERS,
        persistent_workers=True,
    )
    pinned, plain = make(pin_memory=True), make()
    yield Case(
        f"a DataLoader's {batches} batches",
        {
            "pinned": lambda: _epoch(_in_the_stream(pinned)),
            "pinned, side stream": lambda: _epoch(_in_a_side_stream(torch, side, pinned)),
        },
        lambda: _epoch(clferry.prefetch(plain, "cuda")),
        lambda total: bool(total == expected),
    )


def main() -> None:
    for shape, batches in _EPOCHS.items():
        run("PyTorch", 4 * math.prod(shape), _cases(shape, batches))
