"""PyTorch's tensors, on the CPU and on a GPU if there is one."""

import random
import time

import clferry
import numpy as np
import pyopencl.array as cla
import pytest
from conftest import each_call, held_fill, launch, needs_gpu, needs_mpi

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, each_way):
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
        clferry.copy(x.to(torch.complex64).conj(), x.to(torch.complex64))


@needs_gpu
def test_a_copy_follows_pytorchs_current_stream_and_sees_pinned_tensors():
    x, pinned = torch.zeros(1 << 21, device="cuda"), torch.zeros(1 << 21).pin_memory()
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
    assert real.grad.clone().tolist() == [0] * 3
    with torch.no_grad():
        assert not clferry.to_device(x, device).requires_grad


def test_an_expanded_destination_is_refused(device):
    with pytest.raises(ValueError, match="overlap"):
        clferry.copy(torch.ones(2, 3), torch.zeros(3, device=device).expand(2, 3))


def random_view(rng, shape, dtype, device):
    """A view with random steps and a random order of axes, and the tensor that it is of."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2, 3]) for _ in shape]
    padded = [shape[axis] * step for axis, step in zip(order, steps, strict=True)]
    base = torch.randint(100, padded, generator=torch.manual_seed(rng.randrange(999)))
    base = base.to(device, dtype)
    return base, base[(*(slice(None, None, step) for step in steps), ...)].permute(
        np.argsort(order).tolist()
    )


@each_call
def test_views_move_exactly_their_elements(device, move):
    rng = random.Random(1)
    for _ in range(60):
        shape = [rng.choice([1, 2, 3, 9]) for _ in range(rng.randrange(1, 5))]
        dtype = rng.choice([torch.uint8, torch.bfloat16, torch.complex128])
        ends = [rng.choice(["cpu", device]) for _ in range(2)]
        (_, src), (base, dst) = (random_view(rng, shape, dtype, end) for end in ends)
        src = src[:1].expand(shape) if rng.random() < 0.2 else src
        expected = base.clone()
        expected.as_strided(dst.shape, dst.stride()).copy_(src)
        assert move(src, dst).bytes == src.nbytes and torch.equal(base, expected)
        backwards = np.zeros(shape, "c16")[::-1]
        move(src.to(torch.complex128), backwards)
        assert (backwards == src.to("cpu", torch.complex128).numpy()).all()


def test_overlapping_tensors_are_read_before_they_are_written(device):
    for step in 1, 2:
        x = torch.arange(40, device=device)
        clferry.copy(x[:-step:step], x[step::step])
        assert x[::step].tolist() == [0, *range(0, 40 - step, step)]
    square = torch.arange(100 * 100, device=device).view(100, 100)
    expected = square.T.clone()
    clferry.copy(square.T, square)
    assert torch.equal(square, expected)


@needs_gpu
def test_a_later_transfer_in_another_stream_waits_for_a_rearranged_source():
    x, found = torch.ones(512, 512, device="cuda"), torch.zeros(512, 512)
    clferry.copy_async(x.T, found.clone()).wait()
    torch.cuda._sleep(200_000_000)
    transfer = clferry.copy_async(x.T, found)
    with torch.cuda.stream(torch.cuda.Stream()):
        clferry.copy(torch.zeros(512, 512), x)
    transfer.wait()
    assert (found == 1).all() and not x.any()


@needs_gpu
def test_an_exchange_rearranges_its_source_in_the_stream_that_is_current():
    x, found = torch.zeros(512, 512, device="cuda"), torch.zeros(512, 512)
    exchange = clferry.Exchange()
    exchange.add(x.T, found)
    exchange.run()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x[1] = 7
        exchange.run()
    assert torch.equal(found, x.T.cpu()) and found.sum() == 7 * 512


@needs_gpu
def test_a_graph_is_captured_while_a_loader_and_a_transposing_copy_go_on():
    x, graph = torch.zeros(8, device="cuda") + 0, torch.cuda.CUDAGraph()
    src, dst = torch.rand(2048, 2048), torch.zeros(2048, 2048, device="cuda")
    slow = (time.sleep(0.02) or torch.full((9,), n) for n in range(9))
    batches = clferry.prefetch(slow, "cuda", ahead=9)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        found, transfer = [next(batches)], clferry.copy_async(src, dst.T)
        graph.capture_begin()
        x += 1
        time.sleep(0.3)
        graph.capture_end()
    graph.replay()
    transfer.wait()
    assert (x == 1).all() and torch.equal(dst.T.cpu(), src)
    assert [int(batch[0]) for batch in [*found, *batches]] == list(range(9))


@needs_gpu
def test_a_short_copy_in_a_captured_stream_is_refused():
    x, graph = torch.zeros(8, device="cuda") + 0, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
        for call in lambda: clferry.to_host(x), lambda: clferry.copy(torch.ones(8), x):
            pytest.raises(ValueError, call)
    graph.replay()
    assert (x == 1).all()


def test_other_byte_orders_get_the_advice_to_swap(device):
    data = np.arange(4, dtype=">f4")
    with pytest.raises(TypeError, match="swap the bytes"):
        clferry.to_device(data, device)
    swapped = data.astype(data.dtype.newbyteorder("="))
    assert clferry.to_device(swapped, device).tolist() == [0, 1, 2, 3]


def test_pinned_arrays_for_a_torch_device(device):
    pinned = clferry.pinned_empty((3, 1 << 19), "f4", device)
    assert not pinned.any() and torch.from_numpy(pinned).is_pinned() == (device == "cuda")
    clferry.copy(torch.ones(pinned.shape, device=device), pinned)
    assert pinned.all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tensors_alone_are_reduced_in_any_dense_layout(device, dtype):
    values = [torch.randn(2, 3, 50, 70, generator=torch.manual_seed(i)).to(dtype) for i in range(4)]
    expected = (sum(part.float() for part in values) / 4).to(dtype)
    for count in 4, 2:
        formats = [torch.channels_last] * count + [torch.contiguous_format] * (4 - count)
        parts = [
            part.to(device, memory_format=layout, copy=True)
            for part, layout in zip(values, formats, strict=True)
        ]
        clferry.all_reduce(parts, operation="mean")
        assert all(torch.equal(part.cpu(), expected) for part in parts)


@needs_mpi
def test_distributed_training_gets_gloos_weights():
    assert "the same weights on 2 ranks" in launch(2, "../../examples/python/torch_ddp.py")
