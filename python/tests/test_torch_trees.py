"""PyTorch's modules, state dicts and batches."""

import copy
import dataclasses
import threading
import time
import weakref
from pathlib import Path

import clferry
import numpy as np
import pyopencl.array as cla
import pytest
from conftest import held_fill, needs_gpu, run_script

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, each_way):
    return request.param


@pytest.fixture
def is_on_gpu(device, monkeypatch):
    """A module that is on the CPU already stays as it is, so there each tensor is made to move once."""
    if device == "cpu":
        from clferry._targets.torch import TorchTarget

        monkeypatch.setattr(TorchTarget, "_holds", lambda _, tensor: False)
    return device == "cuda"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.head.weight = self.embedding.weight
        self.transposed = nn.Parameter(self.embedding.weight.data.T)
        self.recurrent, self.norm = nn.LSTM(16, 16), nn.BatchNorm1d(16)
        self.convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.head.register_buffer("mean", self.norm.running_mean, persistent=False)
        self.register_buffer("links", torch.eye(3).to_sparse())
        self.register_buffer("nothing", None)

    def forward(self, tokens):
        return self.head(self.norm(self.recurrent(self.embedding(tokens))[0]))


@pytest.mark.filterwarnings("error")
def test_a_module_moves_in_place_as_with_to(device, is_on_gpu):
    torch.manual_seed(1)
    model, tokens = Model(), torch.arange(8)
    model(tokens).square().sum().backward()
    expected, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    gradient, result = model.head.bias.grad.clone(), model.eval()(tokens)
    for move, where in (lambda m: clferry.to_device(m, device), device), (clferry.to_host, "cpu"):
        old = model.head.bias.data
        assert move({"model": model})["model"] is model
        assert model.head.bias.data_ptr() != old.data_ptr()
        assert all(new is own for new, own in zip(model.parameters(), parameters, strict=True))
        for key, tensor in model.state_dict().items():
            assert tensor.device.type == where
            assert torch.equal(tensor.cpu().to_dense(), expected[key].to_dense())
        assert model.head.weight is model.embedding.weight and model.head.weight.is_leaf
        assert model.transposed.data_ptr() == model.head.weight.data_ptr()
        assert model.head.mean.data_ptr() == model.norm.running_mean.data_ptr()
        assert model.convolution.weight.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(model.head.bias.grad, gradient.to(where))
        assert torch.allclose(model(tokens.to(where)).cpu(), result, atol=1e-2)


def test_a_module_that_is_there_already_keeps_its_memory(device):
    model = nn.Linear(4, 4, device=device)
    address = model.weight.data_ptr()
    assert clferry.to_device(model, device) is model and model.weight.data_ptr() == address


def test_a_modules_own_to_is_called_and_its_old_memory_is_freed(device, is_on_gpu):
    class Cached(nn.Linear):
        def to(self, device):
            self.devices.append(torch.device(device).type)
            return super().to(device)

    model, weights = Cached(1, 1), np.ones((4096, 4096), "f4")
    model.weight.data, model.devices = torch.from_numpy(weights), []
    alive = weakref.ref(weights)
    del weights
    clferry.to_device(model, device)
    for thread in threading.enumerate():
        thread.name == "clferry-free" and thread.join()
    assert model.devices == [device] and alive() is None and model.weight.all()


def test_a_module_is_unchanged_if_it_cannot_move(queues, device, is_on_gpu):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(TypeError, match="state_dict"):
        clferry.to_device(model, queues[0])
    address = model[0].weight.data_ptr()
    model[1].weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="resized"):
        clferry.to_device(model, device)
    assert model[0].weight.data_ptr() == address


def test_a_state_dict_keeps_its_metadata_and_its_ties(device):
    state = Model().state_dict()
    there = clferry.to_device(state, device)
    for found in there, clferry.to_host(there):
        assert type(found) is type(state) and found._metadata == state._metadata
        tied = [found[key] for key in ("head.weight", "embedding.weight", "transposed")]
        assert len({tensor.data_ptr() for tensor in tied}) == 1
        assert torch.equal(tied[2].cpu(), state["transposed"])
        assert tied[0].data_ptr() != state["head.weight"].data_ptr()


def test_what_the_engine_cannot_move_goes_by_pytorchs_own_call(device):
    class Graph:
        def __init__(self, edges):
            self.edges = edges

        def to(self, device):
            return Graph(self.edges.to(device, copy=True))

    class Length:
        def to(self, unit):
            raise AssertionError

    class Tagged(torch.Tensor):
        pass

    x = torch.arange(24.0).view(4, 3, 2)
    tensors = [x.to_sparse(), x.to(torch.complex64).conj(), x.as_subclass(Tagged)]
    packed = nn.utils.rnn.pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)
    batch = [tensors, packed, Graph(x), Length(), x.max(0)]
    for found in clferry.to_device(batch, device), next(clferry.prefetch([batch], device)):
        for new, old in zip(found[0], tensors, strict=True):
            assert (type(new), new.layout, new.device.type) == (type(old), old.layout, device)
            assert torch.equal(new.cpu().to_dense().resolve_conj(), old.to_dense().resolve_conj())
        assert found[1].batch_sizes.is_cpu and found[1].sorted_indices.device.type == device
        assert torch.equal(found[1].data.cpu(), packed.data)
        assert found[2].edges is not x and found[2].edges.device.type == device
        assert found[3] is batch[3] and found[4].values.device.type == device
    assert clferry.to_device([x, np.ones(2)], "meta")[1].is_meta
    doubled = torch.func.vmap(lambda row: clferry.to_device(row, device) * 2)(x)
    assert torch.equal(doubled.cpu(), 2 * x)


def test_a_container_that_knows_its_device_moves_itself():
    @dataclasses.dataclass
    class InPlace:
        x: object
        device = property(lambda self: self.x.device)

        def to(self, device):
            self.x = self.x.to(device)

    batch = InPlace(torch.ones(2))
    assert list(clferry.prefetch([batch], "meta")) == [batch] and batch.x.is_meta


def test_pytorchs_own_call_does_not_overtake_a_transfer(queues):
    there, tagged = cla.zeros(queues[0], 1000, "i4"), type("Tagged", (torch.Tensor,), {})
    for view in lambda x: x.as_subclass(tagged), lambda x: x.view(torch.complex64).conj():
        x = torch.zeros(1000, dtype=torch.int32)
        with held_fill(there.queue, there, 7) as release:
            transfer = clferry.copy_async(there, x)
            threading.Timer(0.05, release).start()
            found = clferry.to_host([view(x)])[0]
        transfer.wait()
        assert found.any() and torch.equal(found, view(x))


def test_a_subclass_is_copied_even_on_its_own_device():
    tagged = torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {}))
    assert clferry.to_device(tagged, "cpu").data_ptr() != tagged.data_ptr()


def test_parameters_beside_their_module_stay_its_own(device, is_on_gpu):
    model = nn.Linear(4, 4)
    parameters = list(model.parameters())
    assert clferry.to_device((parameters, model), device)[0] is parameters
    assert parameters[0] is model.weight and model.weight.device.type == device


def test_ties_hold_in_another_library(queues):
    state = Model().state_dict()
    found = clferry.to_device([state["head.weight"], state["embedding.weight"]], queues[0])
    assert found[0] is found[1]


def test_each_tensor_of_a_tree_has_its_own_gradient(device):
    @dataclasses.dataclass
    class Batch:
        first: object
        second: object

    x, y = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    found = clferry.to_device(Batch(x * x, [y * y, y.detach()]), device)
    found.first.sum().backward()
    assert x.grad.tolist() == [2] * 3 and y.grad is None and not found.second[1].requires_grad
    (3 * found.second[0]).sum().backward()
    assert y.grad.tolist() == [6] * 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_workers_feed_prefetch_until_it_is_dropped(device):
    data, before = torch.arange(40.0).view(20, 2), set(threading.enumerate())
    loader = torch.utils.data.DataLoader(data, batch_size=3, num_workers=1)
    batches = clferry.prefetch(loader, device)
    assert len(batches) == 7 and torch.equal(torch.cat(list(batches)).cpu(), data)
    next(clferry.prefetch(loader, device))
    for thread in set(threading.enumerate()) - before:
        thread.name == "clferry-prefetch" and thread.join(60)
        assert thread.name != "clferry-prefetch" or not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_dropped", [False, True])
def test_an_unfinished_pass_takes_no_batch_from_the_next(is_dropped):
    def collate(samples):
        time.sleep(0.01)
        return torch.tensor(samples)

    loader = torch.utils.data.DataLoader(
        range(6), collate_fn=collate, num_workers=1, persistent_workers=True, timeout=20
    )
    for _ in range(5):
        unfinished = clferry.prefetch(loader, "cpu")
        next(unfinished)
        if is_dropped:
            del unfinished
        found = loader if is_dropped else clferry.prefetch(loader, "cpu")
        assert [int(batch) for batch in found] == list(range(6))


def test_a_downloaded_model_can_be_saved(device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    state = {str(n): torch.full((1 << 19,), n, device=device) for n in range(3)}
    safetensors.save_file(clferry.to_host(state), tmp_path / "saved")
    found = clferry.to_device(safetensors.load_file(tmp_path / "saved"), device)
    assert all(torch.equal(found[key], tensor) for key, tensor in state.items())


@pytest.mark.parametrize("name", ["torch_checkpoint", "torch_loader"])
def test_the_example(name, tmp_path):
    example = Path(__file__).parents[2] / f"examples/python/{name}.py"
    assert run_script(example.read_text(), tmp_path).startswith("the same")
