"""PyTorch's tensors with gaps, repeats or another order of axes, against `copy_`."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import clferry

from .timing import Case, run

# Each makes a view of n × 2**20 elements from `empty(*shape)`.
_VIEWS: dict[str, Callable[[Callable[..., Any], int], Any]] = {
    "x[::2]": lambda empty, n: empty(n << 21)[::2],
    "x.T": lambda empty, n: empty(1024, 1024 * n).T,
    "channels_last": lambda empty, n: empty(4 * n, 256, 256, 4).permute(0, 3, 1, 2),
    "x[:, :512]": lambda empty, n: empty(2048 * n, 1000)[:, :512],
    "x[::2, ::2, ::2, ::2]": lambda empty, n: empty(64 * n, 64, 64, 64)[::2, ::2, ::2, ::2],
}


def _case(torch: Any, work: str, src: Any, dst: Any, is_async: bool) -> Case:
    def theirs() -> None:
        dst.copy_(src)
        if src.is_cuda and dst.is_cuda:
            torch.cuda.current_stream().synchronize()

    def ours() -> Any:
        return clferry.copy_async(src, dst).wait() if is_async else clferry.copy(src, dst)

    dst.zero_()
    return Case(work, {"Tensor.copy_": theirs}, ours, lambda _: torch.equal(src.cpu(), dst.cpu()))


def _cases(scale: int) -> Iterator[Case]:
    torch = importlib.import_module("torch")
    for name, view in _VIEWS.items():
        on_gpu = view(lambda *shape: torch.rand(shape, device="cuda"), scale)
        on_host = view(lambda *shape: torch.rand(shape), scale)
        for work, src, dst in [
            (f"up from {name}", on_host, torch.empty(on_gpu.shape, device="cuda")),
            (f"up into {name}", torch.rand(on_gpu.shape), on_gpu),
            (f"down from {name}", on_gpu, torch.empty(on_gpu.shape)),
            (f"down into {name}", torch.rand(on_gpu.shape, device="cuda"), on_host),
            (f"within from {name}", on_gpu, torch.empty(on_gpu.shape, device="cuda")),
        ]:
            yield _case(torch, work, src, dst, is_async=False)
            if src.is_cuda != dst.is_cuda:
                yield _case(torch, f"{work}, async", src, dst, is_async=True)


def main() -> None:
    for scale in 1, 8:
        run("PyTorch", scale << 22, _cases(scale))
