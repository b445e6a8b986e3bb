"""Exchanges, collectives and the benchmark."""

import subprocess
import sys

import clferry
import numpy as np
import pytest


def on_both(queues, *arrays):
    return [clferry.to_device(np.asarray(data), queues[i % 2]) for i, data in enumerate(arrays)]


def values(arrays):
    return [array.get().tolist() for array in arrays]


def test_an_exchange_swaps_at_every_run(queues):
    (x, y), swap = on_both(queues, [1, 2, 3], [7, 8, 9]), clferry.Exchange()
    swap.add(x[::2], y[1:])
    swap.add(y[1:], x[::2])
    assert swap.run().bytes == 32 and values([x, y]) == [[8, 2, 9], [7, 1, 3]]
    swap.start()
    assert swap.wait().bytes == 32 and swap.done() and values([x, y]) == [[1, 2, 3], [7, 8, 9]]
    swap.add(x[:1], y[2:])
    with pytest.raises(ValueError, match="overlap"):
        swap.run()


def test_a_joined_exchange_restarts_at_once_between_kernels(queues):
    (x, y), swap, on_host = on_both(queues, [1, 2], [10, 20]), clferry.Exchange(), np.zeros(2, int)
    swap.add(x, y)
    swap.add(y, x)
    for _ in range(5):
        x += 1
        swap.start()
        swap.join()
    assert values([x, y]) == [[12, 22], [4, 5]] and swap.wait().bytes == 32
    swap.add(y, on_host)
    swap.start()
    swap.join()
    assert on_host.tolist() == [4, 5] and values([x, y]) == [[4, 5], [12, 22]]


@pytest.mark.parametrize(
    ("shape", "blocks", "components"),
    [((9,), (2,), ()), ((7, 9), (2, 3), (2,)), ((5, 6, 7), (2, 1, 2), ())],
)
def test_halos_equal_those_of_the_whole_grid(queues, shape, blocks, components):
    whole = np.random.default_rng(1).random(shape + components)
    grid, halos = (
        clferry.Grid(shape, blocks, halo=2, periodic=True, corners=True),
        clferry.Exchange(),
    )
    parts = [np.zeros(block.shape + components) for block in grid]
    for part, block in zip(parts, grid, strict=True):
        part[block.interior] = whole[block.cells]
    arrays = on_both(queues, *parts)
    halos.add_halos(grid, arrays)
    halos.run()
    wrapped = np.pad(whole, [(2, 2)] * len(shape) + [(0, 0)] * len(components), "wrap")
    for array, block in zip(arrays, grid, strict=True):
        assert (
            array.get() == wrapped[tuple(slice(cut.start, cut.stop + 4) for cut in block.cells)]
        ).all()
    with pytest.raises(ValueError, match="shape"):
        halos.add_halos(grid, arrays[::-1])
    with pytest.raises(ValueError, match="cannot be cut"):
        clferry.Grid(shape, blocks, halo=9)


def test_each_collective_puts_each_part_in_its_place(queues):
    srcs, uneven = on_both(queues, [1, 2, 3, 4], [10, 20, 30, 40]), on_both(queues, [0], [0, 0, 0])
    dsts, host = on_both(queues, [0] * 4, [0] * 4), np.zeros(4, int)
    clferry.broadcast(srcs[1], dsts)
    assert values(dsts) == [[10, 20, 30, 40]] * 2
    clferry.scatter(srcs[0], uneven)
    assert values(uneven) == [[1], [2, 3, 4]]
    clferry.gather(uneven[::-1], host)
    assert host.tolist() == [2, 3, 4, 1]
    clferry.all_gather(uneven, dsts)
    assert values(dsts) == [[1, 2, 3, 4]] * 2
    clferry.all_to_all(srcs, dsts)
    assert values(dsts) == [[1, 2, 10, 20], [3, 4, 30, 40]]
    clferry.reduce(dsts, host, "max")
    assert host.tolist() == [3, 4, 30, 40]
    clferry.reduce_scatter(srcs, uneven, "product")
    assert values(uneven) == [[10], [40, 90, 160]]
    clferry.all_reduce(srcs, srcs)
    assert values(srcs) == [[11, 22, 33, 44]] * 2
    for error, call in [
        (ValueError, lambda: clferry.all_reduce(srcs, uneven)),
        (ValueError, lambda: clferry.all_reduce(srcs, dsts[:1])),
        (ValueError, lambda: clferry.all_reduce(srcs, dsts, "mean")),
        (TypeError, lambda: clferry.reduce(srcs, np.zeros(4))),
    ]:
        with pytest.raises(error):
            call()
    assert values(dsts) == [[1, 2, 10, 20], [3, 4, 30, 40]]


@pytest.mark.parametrize("orders", ["FFF", "FCF", "CCF"])
def test_collectives_take_any_layout(queues, orders):
    data = np.arange(24.0).reshape(2, 3, 4)
    x, y = on_both(queues, data.copy(orders[0]), (10 * data).copy(orders[1]))
    host, rows = (100 * data).copy(orders[2]), np.zeros((48, 2))
    clferry.all_reduce([x, y, host])
    assert all((clferry.to_host(array) == 111 * data).all() for array in (x, y, host))
    clferry.gather([x, data[::-1]], rows[:, 1])
    assert rows[:, 1].tolist() == [*(111 * data).flat, *data[::-1].flat] and not rows[:, 0].any()
    with pytest.raises(clferry.LayoutError, match="other fields"):
        fields = np.zeros(4, [("x", "f4"), ("y", "f4")])[["x"]]
        clferry.broadcast(fields, [fields.copy()[["x"]], fields])


@pytest.mark.parametrize("on_device", [False, True])
def test_views_that_overlap_are_refused_before_a_collective_writes(queues, on_device):
    whole, src = np.zeros(10, int), np.arange(1, 9)
    whole = clferry.to_device(whole, queues[0]) if on_device else whole
    for dsts in [whole[0:8:2], whole[2:10:2]], [whole[:4], whole[3:10:2]]:
        with pytest.raises(ValueError, match="overlap"):
            clferry.scatter(src, dsts)
    assert not clferry.to_host(whole).any()
    clferry.scatter(src, [whole[0:8:2], whole[1:8:2]])
    assert clferry.to_host(whole).tolist() == [1, 5, 2, 6, 3, 7, 4, 8, 0, 0]


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_the_host_reduces_to_the_same_bits_as_a_device(queues, dtype):
    rng = np.random.default_rng(1)
    parts = [np.frombuffer(rng.bytes(600_008), dtype) for _ in range(3)]
    for operation in ["sum", "product", "min", "max"] + ["mean"] * (dtype[0] == "f"):
        by_host, by_device = np.zeros_like(parts[0]), np.zeros_like(parts[0])
        clferry.reduce(parts, by_host, operation)
        clferry.reduce([clferry.to_device(parts[0], queues[0]), *parts[1:]], by_device, operation)
        assert np.array_equal(by_host, by_device, equal_nan=True) and by_host.any()


def test_the_benchmark_runs_and_skips_what_is_absent():
    printed = subprocess.check_output(
        [sys.executable, "-m", "clferry.bench", "--work", "arrays", "--sizes", "4K,1"],
        text=True,
        timeout=120,
    )
    assert "get, then set" in printed and "clferry_copy in C" in printed
    assert all(library in printed for library in ("PyTorch", "CuPy", "JAX"))
