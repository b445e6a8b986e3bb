"""A model of 304 tensors and 2 GB: as a module, as a state dict, and in a safetensors file."""

import importlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import clferry

from .timing import Case, run

_WIDTH, _BLOCKS = 1152, 38
_BYTES = 4 * _BLOCKS * (10 * _WIDTH**2 + 9 * _WIDTH)


def _model(torch: Any) -> Any:
    """It has the shapes of a transformer, and no memory yet."""
    nn, width = torch.nn, _WIDTH
    with torch.device("meta"):
        blocks = [
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.Linear(width, 4 * width),
                nn.Linear(4 * width, width),
            )
            for _ in range(_BLOCKS)
        ]
    return nn.Sequential(*blocks)


def _cases() -> Iterator[Case]:
    torch = importlib.import_module("torch")
    model = _model(torch)
    on_gpu = {key: torch.rand(v.shape, device="cuda") for key, v in model.state_dict().items()}
    on_host = {key: value.cpu() for key, value in on_gpu.items()}

    def is_right(state: dict[str, Any]) -> bool:
        return all(torch.equal(state[key].cuda(), value) for key, value in on_gpu.items())

    def load(state: dict[str, Any]) -> None:
        """Gives the model memory that nothing else has, as a model that has just been made."""
        model.load_state_dict({key: value.clone() for key, value in state.items()}, assign=True)
        torch.cuda.synchronize()
        for thread in threading.enumerate():
            if thread.name == "clferry-free":
                thread.join()

    yield Case(
        "a module, up",
        {"Module.to": lambda: model.to("cuda")},
        lambda: clferry.to_device(model, "cuda"),
        lambda _: is_right(model.state_dict()) and next(model.parameters()).is_cuda,
        lambda: load(on_host),
    )
    yield Case(
        "a module, down",
        {"Module.cpu": model.cpu},
        lambda: clferry.to_host(model),
        lambda _: is_right(model.state_dict()) and next(model.parameters()).is_cpu,
        lambda: load(on_gpu),
    )

    def upload_each(state: dict[str, Any]) -> dict[str, Any]:
        return {key: value.to("cuda") for key, value in state.items()}

    yield Case(
        "a state dict, up",
        {"Tensor.to": lambda: upload_each(on_host)},
        lambda: clferry.to_device(on_host, "cuda"),
        is_right,
    )
    safetensors = importlib.import_module("safetensors.torch")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.safetensors")
        safetensors.save_file(on_host, file)
        yield Case(
            "a safetensors file, up",
            {
                "load_file to cuda": lambda: safetensors.load_file(file, device="cuda"),
                "load_file, then to": lambda: upload_each(safetensors.load_file(file)),
            },
            lambda: clferry.to_device(safetensors.load_file(file), "cuda"),
            is_right,
        )


def main() -> None:
    run("PyTorch", _BYTES, _cases())
