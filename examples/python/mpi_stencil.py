"""A five-point stencil on a torus that is cut among the ranks, with PyOpenCL and mpi4py.

    mpiexec -n 4 python3 mpi_stencil.py

Each rank checks its block against a run of the whole grid on the host.
"""

import sys

import clferry
import numpy as np
import pyopencl as cl
import pyopencl.array
from mpi4py import MPI

SOURCE = """
kernel void step_cells(global const uint *now, global uint *next) {
    size_t pitch = get_global_size(0) + 2, i = (get_global_id(1) + 1) * pitch + get_global_id(0) + 1;
    next[i] = now[i - 1] + 2 * now[i + 1] + 3 * now[i - pitch] + 4 * now[i + pitch];
}"""


def main() -> None:
    torus = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, 2), [True, True])
    devices = cl.get_platforms()[0].get_devices()
    queue = cl.CommandQueue(cl.Context([devices[torus.rank % len(devices)]]))
    kernel = cl.Program(queue.context, SOURCE).build().step_cells

    world = np.arange(101 * 203, dtype=np.uint32).reshape(101, 203) ** 2
    grid = clferry.Grid.over(torus, world.shape, halo=1)
    block = grid[torus.rank]
    now, later = (pyopencl.array.empty(queue, block.shape, np.uint32) for _ in range(2))
    clferry.copy(world[block.cells], now[block.interior])

    with clferry.Communicator(torus) as comm:
        # The two generations take turns, so each has an exchange that is described once.
        halos = [clferry.Exchange(), clferry.Exchange()]
        for exchange, cells in zip(halos, (now, later), strict=True):
            exchange.add_rank_halos(comm, grid, cells)
        for step in range(20):
            halos[step % 2].start()
            halos[step % 2].join()
            kernel(queue, world[block.cells].shape[::-1], None, now.data, later.data)
            now, later = later, now
            sides = [np.roll(world, shift, axis) for axis in (1, 0) for shift in (1, -1)]
            world = sides[0] + 2 * sides[1] + 3 * sides[2] + 4 * sides[3]
        reports = [exchange.wait() for exchange in halos]
        wrong = np.array([(clferry.to_host(now[block.interior]) != world[block.cells]).sum()])
        comm.all_reduce(wrong, wrong)

    if torus.rank == 0:
        route = reports[0].route
        print(f"{wrong[0]} cells are wrong on {torus.size} ranks; the halos went by {route}")
    sys.exit(int(wrong[0] > 0))


if __name__ == "__main__":
    main()
