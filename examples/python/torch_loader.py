"""Trains a small model on batches that are uploaded ahead, and again with PyTorch's own `.to`.

    python3 torch_loader.py

With no NVIDIA GPU it runs on the CPU, where there is nothing to gain.
"""

import sys
import time
from collections.abc import Iterable

import clferry
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(batches: Iterable[list[torch.Tensor]]) -> tuple[torch.Tensor, float]:
    """Returns the weights, and the seconds that it took."""
    weights, began = torch.zeros(4096, device=DEVICE, requires_grad=True), time.perf_counter()
    optimiser = torch.optim.SGD([weights], lr=0.1)
    for samples, targets in batches:
        optimiser.zero_grad()
        (samples @ weights - targets).square().mean().backward()
        optimiser.step()
    return weights.detach().cpu(), time.perf_counter() - began


def main() -> None:
    chunks = [torch.randn(2048, 4096) for _ in range(4)]
    dataset = [(chunk, chunk.sum(1)) for chunk in chunks] * 4
    loader = torch.utils.data.DataLoader(dataset, batch_size=None)
    for _ in range(2):  # The first round pays for starting CUDA and for pinning memory.
        expected, usual = train([part.to(DEVICE) for part in batch] for batch in loader)
        found, ours = train(clferry.prefetch(loader, DEVICE))
    if not torch.allclose(found, expected):
        sys.exit("the weights differ")
    print(f"the same weights on {DEVICE}, in {ours:.3f} s with prefetch and {usual:.3f} s without")


if __name__ == "__main__":
    main()
