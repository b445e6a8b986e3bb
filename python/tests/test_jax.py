"""JAX, whose arrays are handed over before they have been computed."""

import os

import clferry
import numpy as np
import pyopencl.array as cla
import pytest
from conftest import held_fill, needs_gpu

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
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


@pytest.mark.parametrize("dtype", ["float32", "complex64", "bfloat16", "float8_e4m3fn", "int4"])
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


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=needs_gpu)])
def device(request, each_way, monkeypatch):
    if each_way == "engine":
        monkeypatch.setattr("clferry._targets.jax._WORTH_COMPILING", 0)
        monkeypatch.setattr("clferry._targets.jax._SHORT", -1)
    return jax.devices(request.param)[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "float64", "int64", "int4"])
def test_to_device_gives_what_device_put_does(device, dtype):
    data = (np.arange(6 * 500).reshape(6, 500) % 5).astype(dtype)
    for source in data, data.T, data[::-2], data[:0], data[1, 2], jax.numpy.asarray(data):
        found, expected = clferry.to_device(source, device), jax.device_put(source, device)
        assert (found.dtype, found.devices(), found.committed) == (expected.dtype, {device}, True)
        assert np.array_equal(found, expected)


def test_each_result_has_memory_of_its_own_that_can_be_donated(queues, device):
    pinned = clferry.pinned_empty(1 << 18, "f4", device)
    aligned = clferry.pinned_empty(1 << 18, "f4", queues[0])
    sources = [pinned, aligned, cla.zeros(queues[0], 1 << 18, "f4")]
    for value, source in enumerate(sources):
        source.fill(value)
    found = clferry.to_device(sources, device)
    for source in sources:
        source.fill(9)
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    assert [set(np.array(double(x))) for x in found] == [{0}, {2}, {4}]
    assert found[2].is_deleted()


def test_pytrees_keys_and_batches(device):
    @jax.tree_util.register_pytree_node_class
    class Layer:
        def __init__(self, name, weights):
            self.name, self.weights = name, weights

        def tree_flatten(self):
            return [self.weights], self.name

        @classmethod
        def tree_unflatten(cls, name, children):
            return cls(name, *children)

    state = {"layer": Layer("first", np.ones((9, 9), "f4")), "key": jax.random.key(7)}
    there = clferry.to_device(state, device)
    assert there["layer"].weights.devices() == there["key"].devices() == {device}
    back = clferry.to_host(there)
    assert (back["layer"].name, back["layer"].weights.tolist()) == ("first", [[1] * 9] * 9)
    assert jax.random.key_data(back["key"]).tolist() == [0, 7]
    batches = clferry.prefetch([{"x": np.full(5, n, "f4")} for n in range(4)], device)
    assert [float(batch["x"].sum()) for batch in batches] == [0, 5, 10, 15]
    assert jax.jit(lambda x: clferry.to_device((x, np.ones(2, "f4")), device))(3.0)[1].sum() == 2


def test_sharded_arrays_go_by_jaxs_own_calls():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ["rows"])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    data, found = np.arange(8, dtype="f4"), np.zeros(8, "f4")
    sharded = clferry.to_device(data, sharding)
    clferry.copy(sharded, found)
    assert len(sharded.devices()) == 2 and (found == data).all()


def test_bfloat16_goes_between_jax_and_pytorch(device):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(300).to(torch.bfloat16)
    there = clferry.to_device({"x": tensor, "labels": torch.arange(3)}, device)
    assert (there["x"].dtype, there["labels"].dtype) == ("bfloat16", "int32")
    assert torch.equal(clferry.to_device(there["x"], "cpu"), tensor)


def test_jaxs_contexts_change_neither_the_device_nor_the_values(device):
    device = jax.devices("cpu")[1] if device.platform == "cpu" else device
    mesh, before = jax.sharding.Mesh(jax.devices("cpu"), ["rows"]), len(jax.live_arrays("cpu"))
    for length, context in enumerate([jax.disable_jit, lambda: jax.set_mesh(mesh)] * 2):
        with context():
            found = clferry.to_device(np.full(7001 + length // 3, length, "f4"), device)
        assert found.devices() == {device} and set(np.array(found)) == {length}
    del found
    assert len(jax.live_arrays("cpu")) <= before
    with jax.enable_x64(True):
        assert next(clferry.prefetch([np.array([2**40 + 1])], device)).tolist() == [2**40 + 1]
