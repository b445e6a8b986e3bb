"""PyTorch's tensors, on the CPU and on a GPU if there is one."""

import clferry
import pyopencl.array as cla
import pytest
from conftest import held_fill, needs_gpu

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def test_tensors(queues, device):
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
    x, pinned = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20).pin_memory()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(7)
        assert clferry.copy(x, pinned).route == "direct"
    assert (pinned == 7).all()


@needs_gpu
def test_an_exchange_and_a_loader_follow_the_stream_that_is_current_when_they_run():
    x, found, exchange = torch.zeros(4, device="cuda"), torch.zeros(4), clferry.Exchange()
    exchange.add(x, found)

    def slowly_filled(value):
        torch.cuda._sleep(200_000_000)
        return x.fill_(value)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        slowly_filled(7)
        exchange.run()
        assert (found == 7).all()
        assert [int(batch[0]) for batch in clferry.prefetch(map(slowly_filled, [8]), "cuda")] == [8]


@needs_gpu
def test_a_graph_is_captured_while_copies_are_pending():
    src, x = torch.ones(16 << 20), torch.zeros(8, device="cuda") + 0
    dsts, graph = [torch.zeros_like(src, device="cuda") for _ in range(40)], torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        pending = [clferry.copy_async(src, dst) for dst in dsts]
        graph.capture_begin()
        x += 1
        for transfer in pending:
            transfer.wait()
        graph.capture_end()
    graph.replay()
    assert (x == 1).all() and all((dst == 1).all() for dst in dsts)


def test_transfers_keep_the_storage_that_a_parameter_had(queues, device):
    n = 1 << 20
    src, dst = (torch.nn.Parameter(torch.ones(n, device=device)) for _ in range(2))
    there, back, exchange = cla.zeros(queues[0], n, "f4"), torch.zeros(n), clferry.Exchange()
    exchange.add(src, back)
    with held_fill(there.queue, there, 0):
        transfers = [clferry.copy_async(src, there), clferry.copy_async(there, dst)]
        src.data = dst.data = torch.empty(0)
        others = [torch.full((n,), 7.0, device=device) for _ in range(4)]
    for transfer in transfers:
        transfer.wait()
    exchange.run()
    assert (there.get() == 1).all() and (back == 1).all()
    assert all((other == 7).all() for other in others)


def test_an_exchange_refuses_to_run_once_a_storage_has_been_resized(device):
    x, found, exchange = torch.ones(1000, device=device), torch.zeros(1000), clferry.Exchange()
    exchange.add(x, found)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="resized"):
        exchange.run()
    assert not found.any()
    whole = torch.ones(1000, device=device)
    part = whole[500:]
    whole.untyped_storage().resize_(2400)
    with pytest.raises(ValueError, match="resized"):
        clferry.to_host(part)


def test_a_transfer_fails_if_its_tensor_has_moved_to_shared_memory(queues):
    src, there = torch.ones(16), cla.zeros(queues[0], 16, "f4")
    with held_fill(there.queue, there, 0):
        transfer = clferry.copy_async(src, there)
        src.share_memory_()
    for _ in range(2):
        with pytest.raises(ValueError, match="shared memory"):
            transfer.wait()


def run_exchange_twice(src, dst, save):
    exchange = clferry.Exchange()
    exchange.add(src, dst)
    exchange.run()
    save()
    exchange.run()


@pytest.mark.parametrize(
    "write",
    [
        lambda src, dst, save: (save(), clferry.copy(src[:1], dst[:1])),
        lambda src, dst, save: (save(), clferry.copy_async(src, dst).wait()),
        lambda src, dst, save: (save(), clferry.broadcast(src, [dst])),
        run_exchange_twice,
    ],
)
def test_autograd_hears_of_a_write_and_not_of_a_read(device, write):
    weights = torch.ones(4, device=device, requires_grad=True)
    src, dst, losses = torch.full((4,), 2.0, device=device), torch.ones(4, device=device), []
    write(src, dst, lambda: losses.extend((weights * saved).sum() for saved in (src, dst)))
    losses[0].backward()
    assert (weights.grad == 2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[1].backward()


def test_only_a_result_that_autograd_follows_may_not_be_written(device):
    src, leaf = torch.full((4,), 5.0), torch.ones(4, device=device, requires_grad=True)
    result = leaf * 2
    with pytest.raises(ValueError, match="no_grad"):
        clferry.copy(src[1:], result[1:])
    assert (result == 2).all()
    joins, exchange = torch.zeros(4, device=device), clferry.Exchange()
    exchange.add(src, joins)
    joins += leaf
    with pytest.raises(ValueError, match="no_grad"):
        exchange.run()
    clferry.copy(src[1:], leaf[1:])
    with torch.no_grad():
        clferry.copy(src, result)
    with torch.inference_mode():
        made = torch.zeros(4, device=device)
    clferry.copy(src, made)
    assert leaf.tolist() == [1, 5, 5, 5] and result.tolist() == made.tolist() == [5] * 4


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradients_flow_through_to_device_and_to_host(device, dtype):
    def there_and_back(x):
        return clferry.to_host(clferry.to_device(x.T, device).sin().conj() * 2).mul_(x.T).sum(0)

    x = torch.randn(2, 3, dtype=dtype, generator=torch.manual_seed(1), requires_grad=True)
    assert torch.autograd.gradcheck(there_and_back, [x], check_forward_ad=True)
    assert torch.autograd.gradgradcheck(there_and_back, [x])
    real = torch.ones(3, requires_grad=True)
    clferry.to_device(real, device).sgn().sum().backward()
    assert real.grad.tolist() == [0] * 3
    with torch.no_grad():
        assert not clferry.to_device(x, device).requires_grad


def test_an_expanded_destination_is_refused(device):
    with pytest.raises(ValueError, match="overlap"):
        clferry.copy(torch.ones(2, 3), torch.zeros(3, device=device).expand(2, 3))
