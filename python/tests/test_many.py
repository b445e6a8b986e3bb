"""Exchanges, collectives, the prefetching iterator and the benchmark."""

import collections
import subprocess
import sys
import time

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
        (clferry.LayoutError, lambda: clferry.broadcast(np.zeros(8, int)[::2], dsts)),
    ]:
        with pytest.raises(error):
            call()
    assert values(dsts) == [[1, 2, 10, 20], [3, 4, 30, 40]]


def test_prefetch_keeps_the_structure_stays_ahead_and_ends_with_the_loaders_error(queues):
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
        assert values([pixels, extra["weights"][0]]) == [[number] * 3, [number + 1] * 3]
        assert (extra["name"], extra["weights"][1]) == ("a", 2)
    with pytest.raises(KeyError):
        next(batches)


def test_the_benchmark_runs_and_skips_what_is_absent():
    printed = subprocess.check_output(
        [sys.executable, "-m", "clferry.bench", "--sizes", "1"], text=True, timeout=120
    )
    assert "get, then set" in printed and "clferry_copy in C" in printed
    assert all(library in printed for library in ("PyTorch", "CuPy"))
