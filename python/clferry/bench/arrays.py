"""Single, contiguous arrays in pageable memory."""

import ctypes
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import clferry

from .. import _native
from .timing import Call, Case, run


def cl_queue() -> Any:
    """A queue in a new context, on a GPU if there is one."""
    cl = importlib.import_module("pyopencl")
    found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    return cl.CommandQueue(
        cl.Context([max(found, key=lambda device: device.type == cl.device_type.GPU)])
    )


def host_cases(
    data: Any,
    there: Any,
    device: Any,
    own: dict[str, tuple[str, Callable[..., Any]]],
    read: Callable[[Any], Any],
) -> Iterator[Case]:
    """`own` has the library's call for each work, with its name, and `read` downloads for a check."""

    def baseline(work: str, *arguments: Any) -> dict[str, Call]:
        return {own[work][0]: functools.partial(own[work][1], *arguments)}

    def is_right(array: Any) -> bool:
        return bool((array == data).all())

    found = data * 0
    upload, download = (
        functools.partial(clferry.copy, *p) for p in [(data, there), (there, found)]
    )
    yield Case("up", baseline("up"), upload, lambda _: is_right(read(there)))
    yield Case("down", baseline("down", found), download, lambda _: is_right(found))
    yield Case(
        "up, into new memory",
        baseline("new"),
        functools.partial(clferry.to_device, data, device),
        lambda made: is_right(read(made)),
    )
    to_host = functools.partial(clferry.to_host, there)
    yield Case("down, into new memory", baseline("fresh"), to_host, is_right)


def pyopencl_cases(data: Any) -> Iterator[Case]:
    arrays = importlib.import_module("pyopencl.array")
    x, y, z = (arrays.zeros(cl_queue(), data.shape, data.dtype) for _ in range(3))
    own = {
        "up": ("Array.set", lambda: x.set(data)),
        "down": ("Array.get", lambda to: x.get(ary=to)),
        "new": ("array.to_device", lambda: arrays.to_device(x.queue, data)),
        "fresh": ("Array.get", x.get),
    }
    yield from host_cases(data, x, x.queue, own, lambda array: array.get())
    yield Case(
        "to another context",
        {"get, then set": lambda: z.set(x.get())},
        lambda: clferry.copy(x, y),
        lambda _: bool((y.get() == data).all()),
    )


def torch_cases(data: Any) -> Iterator[Case]:
    torch = importlib.import_module("torch")
    host = torch.from_numpy(data)
    x = torch.zeros_like(host, device="cuda")
    own: dict[str, tuple[str, Callable[..., Any]]] = {
        "up": ("Tensor.copy_", lambda: x.copy_(host)),
        "down": ("Tensor.copy_", lambda to: to.copy_(x)),
        "new": ("Tensor.to", lambda: host.to("cuda")),
        "fresh": ("Tensor.cpu", x.cpu),
    }
    yield from host_cases(host, x, "cuda", own, lambda tensor: tensor.cpu())
    there = importlib.import_module("pyopencl.array").to_device(cl_queue(), data + 1)
    yield Case(
        "from PyOpenCL",
        {"get, then copy_": lambda: x.copy_(torch.from_numpy(there.get()))},
        lambda: clferry.copy(there, x),
        lambda _: bool((x.cpu() == host + 1).all()),
    )


def cupy_cases(data: Any) -> Iterator[Case]:
    cupy = importlib.import_module("cupy")
    x, stream = cupy.zeros(data.shape, data.dtype), cupy.cuda.get_current_stream()
    own: dict[str, tuple[str, Callable[..., Any]]] = {
        "up": ("ndarray.set", lambda: (x.set(data), stream.synchronize())),
        "down": ("ndarray.get", lambda to: x.get(out=to)),
        "new": ("cupy.asarray", lambda: cupy.asarray(data, blocking=True)),
        "fresh": ("ndarray.get", x.get),
    }
    yield from host_cases(data, x, x.device, own, lambda array: array.get())


def jax_cases(data: Any) -> Iterator[Case]:
    jax, numpy = importlib.import_module("jax"), importlib.import_module("numpy")
    gpu = jax.devices("gpu")[0]
    yield Case(
        "up, into new memory",
        {"jax.device_put": lambda: jax.device_put(data, gpu).block_until_ready()},
        lambda: clferry.to_device(data, gpu),
        lambda made: bool((numpy.asarray(made) == data).all()),
    )
    # JAX keeps an array's download, so each call gets a new array.
    first, latest = jax.device_put(data, gpu), list[Any]()

    def renew() -> None:
        latest[:] = [first.copy().block_until_ready()]

    yield Case(
        "down, into new memory",
        {"numpy.asarray": lambda: numpy.asarray(latest[0])},
        lambda: clferry.to_host(latest[0]),
        lambda made: bool((made == data).all()),
        renew,
    )


def call_overhead(data: Any) -> Iterator[Case]:
    """The same short copy by the C call, through ctypes."""
    arrays = importlib.import_module("pyopencl.array")
    x, y = arrays.to_device(cl_queue(), data), arrays.zeros(cl_queue(), data.shape, data.dtype)
    x.finish(), y.finish()
    library, handle = ctypes.CDLL(_native.__file__), ctypes.c_size_t()
    if library.clferry_create(ctypes.byref(handle)) != 0:
        raise RuntimeError("the C API cannot make an engine")
    ends = [value for end in (x, y) for value in (end.queue.int_ptr, end.data.int_ptr, 0)]
    arguments = [ctypes.c_size_t(value) for value in (handle.value, *ends, data.nbytes)]
    yield Case(
        "to another context",
        {"clferry_copy in C": functools.partial(library.clferry_copy, *arguments)},
        lambda: clferry.copy(x, y),
        lambda _: bool((y.get() == data).all()),
    )


def main(sizes: list[int]) -> None:
    numpy = importlib.import_module("numpy")
    libraries = {
        "PyOpenCL": pyopencl_cases,
        "PyTorch": torch_cases,
        "CuPy": cupy_cases,
        "JAX": jax_cases,
    }
    for library, cases in libraries.items():
        for size in sizes:
            run(library, size, cases(numpy.arange(size // 4, dtype="int32")))
    run("PyOpenCL", 4096, call_overhead(numpy.arange(1024, dtype="int32")))
