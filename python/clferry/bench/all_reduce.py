"""An all-reduce of bfloat16 between two ranks on this machine, against gloo. `mpiexec` runs this module."""

import importlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import clferry

from .timing import Case, run

_BYTES = 64 << 20


def _cases(world: Any, store: str) -> Iterator[Case]:
    torch = importlib.import_module("torch")
    torch.cuda.set_device(world.rank % max(torch.cuda.device_count(), 1))
    gradients = torch.empty(_BYTES // 2, dtype=torch.bfloat16, device="cuda")
    torch.distributed.init_process_group("gloo", store, rank=world.rank, world_size=world.size)

    def prepare() -> None:
        gradients.fill_(world.rank + 1)
        torch.cuda.synchronize()
        world.Barrier()

    with clferry.Communicator(world) as comm:
        yield Case(
            f"all-reduce of bfloat16, {world.size} ranks",
            {"gloo": lambda: (torch.distributed.all_reduce(gradients), torch.cuda.synchronize())},
            lambda: comm.all_reduce(gradients),
            lambda _: bool((gradients == sum(range(world.size + 1))).all()),
            prepare,
            rounds=15,
        )
    torch.distributed.destroy_process_group()


def _launch() -> Iterator[Case]:
    """The ranks print their row themselves. This raises why they cannot."""
    if not importlib.import_module("torch").cuda.is_available():
        raise RuntimeError("PyTorch finds no GPU")
    if not (shutil.which("mpiexec") and importlib.util.find_spec("mpi4py")):
        raise RuntimeError("it needs mpiexec and mpi4py")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [sys.executable, "-m", "mpi4py", "-m", __name__, Path(folder, "store").as_uri()]
        if subprocess.call(["mpiexec", "--bind-to", "none", "-n", "2", *ranks]) != 0:
            raise SystemExit("the all-reduce has failed")
    yield from ()


def main() -> None:
    run("PyTorch", _BYTES, _launch())


if __name__ == "__main__":
    world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    run("PyTorch", _BYTES, _cases(world, sys.argv[1]), is_printed=world.rank == 0)
