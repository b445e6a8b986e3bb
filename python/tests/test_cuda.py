"""CuPy and the CUDA array interface, on a GPU or on the stand-in for CUDA."""

import itertools
import os
from pathlib import Path

import clferry
import numpy as np
import pytest
from conftest import each_call, needs_gpu, run_script


@needs_gpu
def test_cupy_arrays_and_the_bare_interface(queues):
    cupy = pytest.importorskip("cupy")
    data = np.arange(1 << 22, dtype="i4").reshape(2048, -1)
    with cupy.cuda.Stream(non_blocking=True):
        x = clferry.to_device(data, cupy.cuda.Device())
        for _ in range(200):
            x += 1
        assert (clferry.to_device(x[::-64, 3:], queues[0]).get() == data[::-64, 3:] + 200).all()

    class Bare:
        __cuda_array_interface__ = x.__cuda_array_interface__

    assert (clferry.to_host(Bare()) == data + 200).all()
    assert [int(batch[0]) for batch in clferry.prefetch(data[:3], x.device)] == list(data[:3, 0])


@needs_gpu
def test_an_exchange_follows_cupys_current_stream_and_outlives_the_first():
    cupy = pytest.importorskip("cupy")
    x, found, exchange = cupy.zeros(1 << 24, "i4"), np.zeros(1, "i4"), clferry.Exchange()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        exchange.add(x[-1:], found)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(2000):
            x += 1
        exchange.run()
    assert found[0] == 2000


@needs_gpu
def test_a_join_orders_whichever_stream_is_current():
    cupy = pytest.importorskip("cupy")
    streams, exchange = [cupy.cuda.Stream(non_blocking=True) for _ in "ab"], clferry.Exchange()
    with streams[0]:
        x, y, total = cupy.zeros((3, 2048, 2048), "i4")
        exchange.add(x[:, ::2], y[:, 1::2])
    for stream in *streams, streams[0]:
        cupy.cuda.Device().synchronize()
        with stream:
            for _ in range(50):
                x += 1
                exchange.start()
                exchange.join()
                total += y
    cupy.cuda.Device().synchronize()
    assert (total[:, 1::2] == sum(range(151))).all() and not total[:, ::2].any()


@needs_gpu
@each_call
def test_cupys_views_move_exactly_their_elements(move, each_way):
    cupy = pytest.importorskip("cupy")
    data = np.arange(6 * 70 * 80, dtype="f4").reshape(6, 70, 80)
    views = [lambda a: a, lambda a: a.T.copy().T, lambda a: a.repeat(2, 2)[..., ::-2][..., ::-1]]
    views.append(lambda a: a[::-1, :, ::-1].copy()[::-1, :, ::-1])
    for (source, src_view), (target, dst_view) in itertools.product(
        itertools.product([np, cupy], views), repeat=2
    ):
        dst = dst_view(target.zeros(data.shape, data.dtype))
        move(src_view(source.asarray(data)), dst)
        assert (cupy.asnumpy(dst) == data).all() and (clferry.to_host(dst) == data).all()
    with pytest.raises(TypeError, match="swap the bytes"):
        clferry.to_device(data.astype(">f4"), cupy.cuda.Device())


@needs_gpu
def test_pinned_arrays_for_a_cupy_device():
    cupy = pytest.importorskip("cupy")
    pinned = clferry.pinned_empty(2 << 20, "i4", cupy.cuda.Device())
    assert clferry.copy(cupy.arange(2 << 20, dtype="i4"), pinned).route == "direct"
    assert (pinned == np.arange(2 << 20)).all()


@pytest.mark.parametrize("device", [None, (10, 0)])
def test_memory_that_only_poses_as_cudas_is_refused(device):
    memory = np.ones(4)
    members = {"__cuda_array_interface__": memory.__array_interface__}
    members |= {"__dlpack_device__": lambda _: device, "__dlpack__": None} if device else {}
    with pytest.raises(TypeError, match="ROCm"):
        clferry.to_host(type("Array", (), members)())


def test_a_producer_that_names_no_stream_is_waited_for(tmp_path, monkeypatch):
    layer = os.environ.get("TEST_LAYER_PATH") or pytest.skip("scripts/python sets TEST_LAYER_PATH")
    for name in "libcuda.so", "libcuda.so.1":
        (tmp_path / name).symlink_to(Path(layer).with_name("libtest_cuda.so"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("TEST_CUDA", "gpus=1")
    # The stand-in runs a stream's work only when that is waited for.
    code = """
        from ctypes import CDLL, byref, c_size_t
        from types import SimpleNamespace
        import clferry, numpy

        cuda, (context, stream, address) = CDLL("libcuda.so.1"), (c_size_t() for _ in range(3))
        cuda.cuInit(0)
        cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
        cuda.cuCtxPushCurrent_v2(context)
        cuda.cuStreamCreate(byref(stream), 1)
        cuda.cuMemAlloc_v2(byref(address), c_size_t(3))

        class Bare:
            __cuda_array_interface__ = {"shape": (3,), "typestr": "|u1", "data": (address.value, False)}

        class WithDLPack:
            def __dlpack_device__(self):
                return 2, 0

            def __dlpack__(self, *, stream=None, own=stream):
                if stream == 1:
                    cuda.cuStreamSynchronize(own)
                # NumPy makes the capsule, and never looks at the memory.
                interface = {**Bare.__cuda_array_interface__, "version": 3}
                return numpy.asarray(SimpleNamespace(__array_interface__=interface)).__dlpack__()

        class AsTensorFlow(WithDLPack):
            def __dlpack__(self, *, stream=None, **_):
                if stream is not None:
                    raise RuntimeError("it takes no stream")
                return super().__dlpack__()

        kinds = (Bare, [b"one", b"two"]), (WithDLPack, [b"six", b"ten"]), (AsTensorFlow, [b"red", b"tan"])
        for kind, words in kinds:
            found, exchange = bytearray(3), clferry.Exchange()
            exchange.add(kind(), found)
            for word, move in zip(words, [exchange.run, lambda: clferry.copy(kind(), found)]):
                cuda.cuMemcpyHtoDAsync_v2(address, word, c_size_t(3), stream)
                move()
                print(found.decode())
    """
    assert run_script(code, tmp_path).split() == ["one", "two", "six", "ten", "red", "tan"]
