"""PyTorch, CuPy and the CUDA array interface. Each test is skipped without its library or a GPU."""

import clferry
import numpy as np
import pytest

needs_gpu = pytest.mark.skipif(
    all(device.cuda_ordinal is None for device in clferry.devices()),
    reason="there is no NVIDIA GPU",
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_tensors(queues, device):
    torch = pytest.importorskip("torch")
    data = torch.arange(24 * 1000, dtype=torch.float32).reshape(4, 6, 1000)
    x = clferry.to_device(data, device)
    there = clferry.to_device(x[1:, ::2, 5:].permute(2, 0, 1), queues[0])
    assert torch.equal(clferry.to_device(there, device).cpu(), data[1:, ::2, 5:].permute(2, 0, 1))
    halves = x.to(torch.bfloat16).transpose(0, 1).requires_grad_()
    assert torch.equal(clferry.to_host(halves), halves.cpu())
    assert clferry.to_host(x[:0]).shape == (0, 6, 1000)
    batches = clferry.prefetch(torch.utils.data.DataLoader(data, batch_size=3), device)
    assert torch.equal(torch.cat(list(batches)), x)
    with pytest.raises(TypeError, match="bfloat16"):
        clferry.copy(halves, x.transpose(0, 1))
    with pytest.raises(clferry.LayoutError, match="resolve_conj"):
        clferry.to_host(x.to(torch.complex64).conj())


@needs_gpu
def test_a_copy_follows_pytorchs_current_stream_and_sees_pinned_tensors():
    torch = pytest.importorskip("torch")
    x, pinned = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20).pin_memory()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(7)
        assert clferry.copy(x, pinned).route == "direct"
    assert (pinned == 7).all()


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
