"""Moves arrays between compute devices of any vendor at the speed of the link.

    import clferry
    model = clferry.to_device(model, "cuda")
    clferry.copy(src, dst)

Arrays may be those of PyTorch, JAX, NumPy, CuPy, PyOpenCL, Numba or any library with DLPack.
"""

from . import _native
from ._arrays.opencl import with_queue
from ._blocks import ArrayBlock, Block, Grid
from ._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    scatter,
)
from ._engine import Device, Settings, configure, devices, settings
from ._errors import CancelledError, DriverError, Error, LayoutError
from ._exchange import Exchange
from ._mpi import Communicator, Probed, Request, Status
from ._placement import pinned_empty, to_device, to_host
from ._prefetch import prefetch
from ._running import Report
from ._transfer import Transfer, copy, copy_async

__version__: str = _native.VERSION

__all__ = [
    "ArrayBlock",
    "Block",
    "CancelledError",
    "Communicator",
    "Device",
    "DriverError",
    "Error",
    "Exchange",
    "Grid",
    "LayoutError",
    "Probed",
    "Report",
    "Request",
    "Settings",
    "Status",
    "Transfer",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "configure",
    "copy",
    "copy_async",
    "devices",
    "gather",
    "pinned_empty",
    "prefetch",
    "reduce",
    "reduce_scatter",
    "scatter",
    "settings",
    "to_device",
    "to_host",
    "with_queue",
]
