"""Loads a safetensors checkpoint onto the GPU, with clferry and with the library's own call.

    python3 torch_checkpoint.py [FILE]

Without a file it saves a model of its own first, and then also builds that model from the checkpoint.
With no NVIDIA GPU it runs on the CPU, where there is nothing to gain.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import clferry
import torch
from safetensors.torch import load_file, save_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 2048 if DEVICE == "cuda" else 512
State = dict[str, torch.Tensor]


def load(file: Path) -> State:
    """`load_file` only maps the file, and `to_device` moves all its tensors as one transfer."""
    state: State = clferry.to_device(load_file(file), DEVICE)
    return state


def timed(call: Callable[[], State]) -> tuple[State, float]:
    call()  # The first call pays for starting CUDA, and for reading the file from its disk.
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def compare(file: Path) -> None:
    found, ours = timed(lambda: load(file))
    expected, usual = timed(lambda: load_file(file, device=DEVICE))
    for key, tensor in expected.items():
        # Bytes are compared, since a NaN differs from itself.
        if not torch.equal(*(one.flatten().view(torch.uint8) for one in (found[key], tensor))):
            sys.exit(f"{key} differs")
    print(f"the same {len(found)} tensors on {DEVICE}, in {ours:.3f} s against {usual:.3f} s")


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(24)))


def main() -> None:
    if len(sys.argv) > 1:
        compare(Path(sys.argv[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        file, saved = Path(folder, "model.safetensors"), make_model()
        save_file(saved.state_dict(), file)
        compare(file)
        # A model that is made on "meta" takes no memory, and then adopts the tensors as they are.
        with torch.device("meta"):
            model = make_model()
        model.load_state_dict(load(file), assign=True)
    samples = torch.randn(8, WIDTH, device=DEVICE)
    if not torch.equal(model(samples), clferry.to_device(saved, DEVICE)(samples)):
        sys.exit("the models differ")
    print("the loaded model computes what the saved one does")


if __name__ == "__main__":
    main()
