"""Uploads ahead of the consumer."""

import collections
import gc
import threading
import time

import clferry
import numpy as np
import pyopencl.array as cla
import pytest
from conftest import held_fill, needs_gpu


def test_it_keeps_the_structure_stays_ahead_and_ends_with_the_loaders_error(queues):
    Sample, made = collections.namedtuple("Sample", "pixels extra"), []

    def loader():
        reused = np.zeros(3)
        for number in range(6):
            made.append(number)
            reused[:] = number
            yield Sample(reused, {"name": "a", "weights": [reused + 1, np.float32(2)]})
        raise KeyError("the loader's")

    batches = clferry.prefetch(loader(), queues[0], ahead=2)
    for number in range(6):
        pixels, extra = batch = next(batches)
        time.sleep(0.05)
        assert isinstance(batch, Sample) and len(made) <= number + 3
        assert (pixels.get() == number).all() and (extra["weights"][0].get() == number + 1).all()
        assert (extra["name"], extra["weights"][1]) == ("a", 2)
    with pytest.raises(KeyError):
        next(batches)


def test_it_has_the_loaders_length_and_makes_one_pass(queues):
    batches = clferry.prefetch([None, np.ones(2), object], queues[0])
    assert len(batches) == 3 and len(list(batches)) == 3 and list(batches) == []
    endless = clferry.prefetch(iter(lambda: np.ones(2), object()), queues[0])
    assert endless
    pytest.raises(TypeError, len, endless)


@pytest.mark.parametrize("is_closed", [False, True])
def test_its_thread_ends_when_it_is_closed_or_dropped(queues, is_closed):
    before = set(threading.enumerate())
    batches = clferry.prefetch([np.ones(2)] * 99, queues[0])
    next(batches)
    (thread,) = set(threading.enumerate()) - before
    batches = (batches.close(), batches) if is_closed else None
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.parametrize("length", [8, 1 << 21])
def test_uploads_do_not_wait_for_the_consumers_queue(queues, length):
    busy = cla.zeros(queues[0], 4, "i4")
    with held_fill(busy.queue, busy, 7):
        found = list(clferry.prefetch([np.full(length, n) for n in range(4)], queues[0]))
    assert [(x.queue, set(x.get())) for x in found] == [(queues[0], {n}) for n in range(4)]


class Torch:
    def __init__(self):
        self.torch, self.device = pytest.importorskip("torch"), "cuda"
        self.total = self.torch.zeros(1, device="cuda", dtype=self.torch.int64)

    def is_busy(self):
        return not self.torch.cuda.current_stream().query()

    def spin(self, cycles):
        self.torch.cuda._sleep(cycles)

    def memory(self):
        return self.torch.cuda.memory_reserved()


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.device, self.total = self.cupy.cuda.Device(), self.cupy.zeros(1, "i8")
        code = "long long t = clock64(); while (clock64() - t < cycles); y = cycles"
        self.kernel = self.cupy.ElementwiseKernel("int64 cycles", "int64 y", code)

    def is_busy(self):
        return not self.cupy.cuda.get_current_stream().done

    def spin(self, cycles):
        self.kernel(cycles, self.cupy.empty(1, "i8"))

    def memory(self):
        return self.cupy.get_default_memory_pool().total_bytes()


@needs_gpu
@pytest.mark.parametrize("library", [Torch, CuPy])
@pytest.mark.parametrize("length", [1000, 1 << 21])
def test_uploads_pass_the_consumers_kernels_and_spare_their_batches(library, length):
    gpu, data = library(), [{"x": np.full(length, n), "y": np.ones(8)} for n in range(12)]
    for cycles in 1, 2_000_000_000:
        gpu.total *= 0
        gpu.spin(cycles)
        for _ in range(2):
            for batch in clferry.prefetch(data, gpu.device):
                gpu.total += batch["x"].sum()
    assert gpu.is_busy()
    assert int(gpu.total[0]) == 2 * length * sum(range(12))


@needs_gpu
@pytest.mark.parametrize("library", [Torch, CuPy])
def test_batches_do_not_pile_up_behind_a_slow_gpu(library):
    gpu = library()
    before = gpu.memory()
    for batch in clferry.prefetch([np.ones(8 << 20, "i8")] * 60, gpu.device):
        gpu.spin(40_000_000)
        gpu.total += batch.sum()
    assert int(gpu.total[0]) == 60 << 23 and gpu.memory() - before < 24 << 26


@needs_gpu
@pytest.mark.parametrize("library", [Torch, CuPy])
def test_an_epoch_leaves_no_garbage_for_a_forked_worker(library):
    """A child that collects one of CUDA's events aborts."""
    device, data = library().device, [{"x": np.ones(8 << 20)}] * 8
    list(clferry.prefetch(data, device))
    gc.collect()
    gc.disable()
    try:
        assert len(list(clferry.prefetch(data, device))) == 8 and gc.collect() == 0
    finally:
        gc.enable()
