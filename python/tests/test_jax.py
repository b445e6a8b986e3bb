"""JAX, whose arrays are handed over before they have been computed."""

import os

import clferry
import numpy as np
import pyopencl.array as cla
import pytest
from conftest import held_fill

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")


@jax.jit
def slowly_filled(value):
    side = 300 if jax.default_backend() == "cpu" else 3000
    square = jax.lax.fori_loop(
        0, 50, lambda _, m: jax.numpy.tanh(m @ m), jax.numpy.full((side, side), value)
    )
    return jax.numpy.full(1 << 18, value) + (square[0, 0] > 2)


def test_an_array_is_read_once_it_has_been_computed(queues):
    host, exchange = np.zeros(1 << 18, "f4"), clferry.Exchange()
    for value in 1.0, 2.0, 3.0:
        clferry.copy(slowly_filled(value), host)
        assert (host == value).all()
        assert (clferry.to_device(slowly_filled(-value), queues[0]).get() == -value).all()
    exchange.add(slowly_filled(4.0), host)
    exchange.run()
    assert (host == 4).all()
    with pytest.raises(ValueError, match="read-only"):
        clferry.copy(host, slowly_filled(5.0))


@pytest.mark.parametrize("dtype", ["float32", "complex64", "float16"])
def test_a_scalar_or_an_array_of_any_type_is_a_source(dtype):
    for shape in (), (2, 3):
        found = clferry.to_host(jax.numpy.full(shape, 3, dtype))
        assert (found.shape, found.dtype) == (shape, dtype) and (found == 3).all()


def test_a_transfer_keeps_the_memory_of_a_deleted_array(queues):
    dst, src = cla.zeros(queues[0], 1 << 18, "f4"), slowly_filled(1.0)
    with held_fill(dst.queue, dst, 0):
        transfer = clferry.copy_async(src, dst)
        src.delete()
        others = jax.block_until_ready([slowly_filled(9.0) for _ in range(3)])
    transfer.wait()
    assert (dst.get() == 1).all() and others[0][0] == 9
