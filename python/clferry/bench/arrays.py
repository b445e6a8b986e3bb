"""Times clferry beside each array library's own copies: `python -m clferry.bench [--sizes 1,16,256]`.

Libraries that are not installed, or that find no device, are skipped. Every result is compared.
"""

import argparse
import ctypes
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import clferry

from . import _native

Call = Callable[[], Any]
# The work, the baseline's name, the baseline, clferry's call, and a check of clferry's result.
Case = tuple[str, str, Call, Call, Callable[[Any], bool]]


def seconds(calls: list[Call]) -> list[float]:
    """The median time of each call. They alternate, for half a second and at least seven rounds."""
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + 0.5
    while len(times[0]) < 7 or time.perf_counter() < deadline:
        for call, own in zip(calls, times, strict=True):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return [statistics.median(own) for own in times]


def cl_queue() -> Any:
    """A queue in a new context, on a GPU if there is one."""
    cl = importlib.import_module("pyopencl")
    found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    return cl.CommandQueue(
        cl.Context([max(found, key=lambda device: device.type == cl.device_type.GPU)])
    )


def host_cases(
    data: Any, there: Any, names: tuple[str, str], up: Call, down: Callable[[Any], Any], fresh: Call
) -> Iterator[Case]:
    """`up` is the library's upload of `data`, and `down` and `fresh` are its downloads of `there`."""
    theirs, ours = data * 0, data * 0
    yield (
        "up",
        names[0],
        up,
        lambda: clferry.copy(data, there),
        lambda _: bool((fresh() == data).all()),
    )
    yield (
        "down",
        names[1],
        lambda: down(theirs),
        lambda: clferry.copy(there, ours),
        lambda _: bool((ours == data).all()),
    )
    yield (
        "down, into new memory",
        names[1],
        fresh,
        lambda: clferry.to_host(there),
        lambda made: bool((made == data).all()),
    )


def pyopencl_cases(data: Any) -> Iterator[Case]:
    arrays = importlib.import_module("pyopencl.array")
    x, y, z = (arrays.zeros(cl_queue(), data.shape, data.dtype) for _ in range(3))
    yield from host_cases(
        data, x, ("Array.set", "Array.get"), lambda: z.set(data), lambda to: x.get(ary=to), x.get
    )
    yield (
        "to another context",
        "get, then set",
        lambda: z.set(x.get()),
        lambda: clferry.copy(x, y),
        lambda _: bool((y.get() == data).all()),
    )


def torch_cases(data: Any) -> Iterator[Case]:
    torch = importlib.import_module("torch")
    host = torch.from_numpy(data)
    x = torch.zeros_like(host, device="cuda")

    def upload(tensor: Any) -> None:
        tensor.to("cuda")
        torch.cuda.synchronize()

    yield from host_cases(
        host,
        x,
        ("tensor.to", "tensor.copy_, .cpu"),
        lambda: upload(host),
        lambda to: to.copy_(x),
        x.cpu,
    )
    there = importlib.import_module("pyopencl.array").to_device(cl_queue(), data + 1)
    yield (
        "from PyOpenCL",
        "get, then to",
        lambda: upload(torch.from_numpy(there.get())),
        lambda: clferry.copy(there, x),
        lambda _: bool((x.cpu() == host + 1).all()),
    )


def cupy_cases(data: Any) -> Iterator[Case]:
    cupy = importlib.import_module("cupy")
    x = cupy.zeros(data.shape, data.dtype)
    yield from host_cases(
        data,
        x,
        ("cupy.asarray", "ndarray.get"),
        lambda: cupy.asarray(data).device.synchronize(),
        lambda to: x.get(out=to),
        x.get,
    )


def call_overhead(data: Any) -> Iterator[Case]:
    """The same short copy by the C call, through ctypes."""
    arrays = importlib.import_module("pyopencl.array")
    x, y = arrays.to_device(cl_queue(), data), arrays.zeros(cl_queue(), data.shape, data.dtype)
    x.finish(), y.finish()
    library, handle = ctypes.CDLL(_native.__file__), ctypes.c_size_t()
    if library.clferry_create(ctypes.byref(handle)) != 0:
        raise RuntimeError("the C API cannot make an engine")
    values = [
        handle.value,
        x.queue.int_ptr,
        x.data.int_ptr,
        0,
        y.queue.int_ptr,
        y.data.int_ptr,
        0,
        data.nbytes,
    ]
    function, arguments = (
        library.clferry_copy,
        [ctypes.c_size_t(value) for value in values],
    )
    yield (
        "to another context",
        "clferry_copy in C",
        lambda: function(*arguments),
        lambda: clferry.copy(x, y),
        lambda _: bool((y.get() == data).all()),
    )


def run(library: str, cases: Iterator[Case], size: str) -> None:
    while True:
        try:
            work, name, baseline, own, check = next(cases)
        except StopIteration:
            return
        except Exception as error:  # noqa: BLE001 (each library has its own error for no device)
            print(f"{library:9}{size:>8}  skipped: {str(error).splitlines()[0]}")
            return
        if not check(own()):
            raise SystemExit(f"{library}, {work}, {size}: the result is wrong")
        theirs, ours = seconds([baseline, own])
        route = getattr(own(), "route", "")
        print(
            f"{library:9}{size:>8}  {work:23}{name:19}{theirs * 1e6:10.1f}{ours * 1e6:10.1f}{theirs / ours:8.2f}x  {route}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", default="1,4,16,64,256", help="whole MiB, with commas between them"
    )
    sizes = parser.parse_args().sizes.split(",")
    if not all(size.strip().isdecimal() and int(size) > 0 for size in sizes):
        parser.error("--sizes takes whole numbers of MiB, such as 1,16,256")
    try:
        numpy = importlib.import_module("numpy")
    except ImportError:
        raise SystemExit("the benchmark needs NumPy") from None
    print(
        f"{'library':9}{'size':>8}  {'work':23}{'baseline':19}{'its µs':>10}{'clferry':>10} speed-up  route"
    )
    for size in map(int, sizes):
        data = numpy.arange(size << 18, dtype="int32")
        for library, cases in (
            ("PyOpenCL", pyopencl_cases),
            ("PyTorch", torch_cases),
            ("CuPy", cupy_cases),
        ):
            run(library, cases(data), f"{size} MiB")
    run("PyOpenCL", call_overhead(numpy.arange(1024, dtype="int32")), "4 KiB")


if __name__ == "__main__":
    main()
