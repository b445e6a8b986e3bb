"""TensorFlow, of which the package knows nothing but its DLPack."""

import gc

import clferry
import numpy as np
import pyopencl.array as cla
import pytest
from conftest import held_fill

tf = pytest.importorskip("tensorflow")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool", "complex64"])
def test_a_tensor_of_any_type_and_shape_is_a_source(queues, dtype):
    for shape in (), (0, 3), (40, 50):
        tensor = tf.cast(tf.random.stateless_uniform(shape, [1, 2], 0, 3, tf.int32), dtype)
        for found in clferry.to_host(tensor), clferry.to_host(clferry.to_device(tensor, queues[0])):
            assert found.dtype == dtype and np.array_equal(found, tensor.numpy())
        with pytest.raises(ValueError, match="read-only"):
            clferry.copy(tensor.numpy(), tensor)


def test_a_transfer_keeps_the_memory_of_a_dropped_tensor(queues):
    dst, exchange = cla.zeros(queues[0], 1 << 18, "f4"), clferry.Exchange()
    exchange.add(tf.fill([1 << 18], 1.0), dst)
    with held_fill(dst.queue, dst, 0):
        exchange.start()
        gc.collect()
        others = [tf.fill([1 << 18], 9.0) for _ in range(3)]
    exchange.wait()
    assert (dst.get() == 1).all() and others[0][0] == 9


def test_a_datasets_batches_and_a_variable(queues):
    dataset = tf.data.Dataset.from_tensor_slices({"x": np.arange(6.0), "name": list("abcdef")})
    batches = clferry.prefetch(dataset.batch(2), queues[0])
    assert len(batches) == 3
    found = [(batch["x"].get().tolist(), batch["name"].numpy().tolist()) for batch in batches]
    assert found[2] == ([4, 5], [b"e", b"f"])
    variable = tf.Variable([1.0, 2.0])
    assert clferry.to_device([variable], queues[0])[0].get().tolist() == [1, 2]
    with pytest.raises(TypeError, match="only a copy"):
        clferry.Exchange().add(variable, np.zeros(2, "f4"))


def test_tensors_without_numbers_are_refused_or_pass_through():
    for tensor in tf.constant(["a"]), tf.Variable(1.0).handle:
        assert clferry.to_host([tensor])[0] is tensor
        with pytest.raises(TypeError, match="no numbers"):
            clferry.to_host(tensor)
