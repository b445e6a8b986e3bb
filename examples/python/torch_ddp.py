"""Trains with DistributedDataParallel, whose gradients go by clferry, and again by gloo.

    mpiexec -n 2 python3 -m mpi4py torch_ddp.py

Ranks on several machines need MASTER_ADDR and MASTER_PORT for gloo. With no NVIDIA GPU it runs on the CPU.
"""

import os
import sys
import tempfile
import time

import clferry
import torch
from mpi4py import MPI
from torch.distributed import GradBucket
from torch.futures import Future

WORLD = MPI.COMM_WORLD
DEVICE = f"cuda:{WORLD.rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu"
WIDTH = 256 if DEVICE == "cpu" else 2048


def average(comm: clferry.Communicator, bucket: GradBucket) -> Future[torch.Tensor]:
    """The hook, which DistributedDataParallel calls with each bucket of gradients."""
    comm.all_reduce(bucket.buffer(), operation="mean")
    done: Future[torch.Tensor] = Future()
    done.set_result(bucket.buffer())
    return done


def train(comm: clferry.Communicator | None) -> tuple[torch.Tensor, float]:
    """Returns all weights, and the seconds that a step took."""
    torch.manual_seed(0)
    layers = [part for _ in range(4) for part in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    model = clferry.to_device(torch.nn.Sequential(*layers), DEVICE)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    if comm is not None:
        parallel.register_comm_hook(comm, average)
    optimiser = torch.optim.SGD(parallel.parameters(), lr=0.5)
    torch.manual_seed(1 + WORLD.rank)
    times = []
    for samples in clferry.prefetch(torch.randn(20, 64, WIDTH), DEVICE):
        began = time.perf_counter()
        optimiser.zero_grad()
        loss = (parallel(samples) - samples.sin()).square().mean()
        loss.backward()
        optimiser.step()
        loss.item()
        times.append(time.perf_counter() - began)
    return torch.nn.utils.parameters_to_vector(model.parameters()), sorted(times)[len(times) // 2]


def main() -> None:
    # DistributedDataParallel needs a process group to set itself up, whoever carries the gradients.
    with tempfile.TemporaryDirectory() as folder:
        store = "env://" if "MASTER_ADDR" in os.environ else WORLD.bcast(f"file://{folder}/store")
        torch.distributed.init_process_group("gloo", store, rank=WORLD.rank, world_size=WORLD.size)
        expected, usual = train(None)
        with clferry.Communicator(WORLD) as comm:
            found, ours = train(comm)
        torch.distributed.destroy_process_group()
        WORLD.Barrier()
    # More than two ranks are summed in another order, which rounds differently.
    if not torch.allclose(found, expected, rtol=0, atol=0 if WORLD.size <= 2 else 1e-6):
        sys.exit("the weights differ")
    if WORLD.rank == 0:
        steps = f"{ours * 1e3:.1f} ms a step against {usual * 1e3:.1f} ms by gloo"
        print(f"the same weights on {WORLD.size} ranks, with {steps}")


if __name__ == "__main__":
    main()
