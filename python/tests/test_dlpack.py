"""Arrays that have nothing but DLPack. NumPy makes their capsules."""

import gc
import weakref

import clferry
import numpy as np
import pyopencl.array as cla
import pytest
from conftest import each_call, held_fill, needs_gpu


class Lender:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **arguments):
        return self.array.__dlpack__(**arguments)


class OldLender(Lender):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@each_call
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float64", "complex64"])
def test_views_are_read_and_written(queues, move, dtype):
    data = (np.arange(5 * 6 * 7).reshape(5, 6, 7) % 11).astype(dtype)
    for view in np.s_[:], np.s_[1:, ::-2, 3], np.s_[:0], np.s_[2, 3, 4, ...]:
        for kind in Lender, OldLender:
            there = cla.empty(queues[0], data[view].T.shape, dtype)
            move(kind(data[view].T), there)
            found, expected = np.zeros_like(data), np.zeros_like(data)
            move(there, Lender(found[view].T))
            expected[view] = data[view]
            assert (found == expected).all()


def test_a_destination_must_say_that_it_may_be_written():
    frozen, plain = np.zeros(4), np.zeros(4)
    frozen.flags.writeable = False
    for dst in Lender(frozen), OldLender(plain):
        with pytest.raises(ValueError, match="read-only"):
            clferry.copy(np.ones(4), dst)
    assert not plain.any() and not clferry.to_host([Lender(frozen)])[0].any()


@pytest.mark.parametrize("kind", [Lender, OldLender])
def test_the_capsule_holds_the_memory_until_the_transfer_has_ended(queues, kind):
    lender, dst = kind(np.full(1000, 5, "i4")), cla.zeros(queues[0], 1000, "i4")
    alive = weakref.ref(lender.array)
    with held_fill(dst.queue, dst, 0):
        transfer = clferry.copy_async(lender, dst)
        lender.array = None
        gc.collect()
        assert alive() is not None
    transfer.wait()
    del transfer
    assert alive() is None and (dst.get() == 5).all()


def test_what_dlpack_cannot_lend_goes_by_its_librarys_download():
    class Remote(Lender):
        def __dlpack_device__(self):
            return 8, 0

    class Downloadable(Remote):
        def __array__(self, dtype=None, copy=None):
            return self.array.copy()

    data = np.arange(4)
    with pytest.raises(TypeError, match="device type 8"):
        clferry.to_host(Remote(data))
    assert clferry.to_host(Downloadable(data)).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):
        clferry.copy(data, Downloadable(data))
    with pytest.raises(TypeError, match="only a copy"):
        clferry.Exchange().add(Downloadable(data), data)


@needs_gpu
@each_call
def test_a_copy_follows_the_producers_stream(move):
    torch = pytest.importorskip("torch")
    x, found = torch.zeros(1 << 20, device="cuda"), np.zeros(1 << 20, "f4")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(7)
        move(Lender(x), found)
        move(found + 1, Lender(x))
    assert (found == 7).all() and (x == 8).all()
