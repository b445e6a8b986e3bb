"""Blocks, which are arrays with boxes in NumPy's order of axes."""

import clferry
import numpy as np
import pyopencl.array
import pytest
from clferry import ArrayBlock
from conftest import needs_gpu

WHOLE = np.arange(6 * 7 * 2.0).reshape(6, 7, 2) + 1


def wrapped(box):
    return WHOLE[np.ix_(*(np.arange(*axis) % n for axis, n in zip(box, WHOLE.shape, strict=False)))]


def check_uneven_halos(place, fetch, order):
    """The halos differ by side, and one is wider than the other block."""
    blocks = []
    for owned, stored in [
        ([(0, 1), (0, 7)], [(-2, 4), (-1, 7)]),
        ([(1, 6), (0, 7)], [(1, 8), (-3, 9)]),
    ]:
        data = np.zeros_like(wrapped(stored), order=order)
        inside = (slice(a - s, b - s) for (a, b), (s, _) in zip(owned, stored, strict=True))
        data[tuple(inside)] = wrapped(owned)
        blocks.append(ArrayBlock(place(len(blocks), data), stored, owned, wanted=np.s_[:, :]))
    halos = clferry.Exchange()
    halos.add_blocks(blocks, period=(6, 7), corners=True)
    halos.start()
    halos.join()
    assert all((fetch(block.array) == wrapped(block.stored)).all() for block in blocks)


@pytest.mark.parametrize("order", "CF")
def test_uneven_halos_in_either_order(queues, order):
    def place(number, data):
        return pyopencl.array.to_device(queues[number], data)

    check_uneven_halos(place, lambda array: array.get(), order)


@needs_gpu
@pytest.mark.parametrize("order", "CF")
def test_uneven_halos_in_a_stream_of_cupys(order):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        check_uneven_halos(lambda _, data: cupy.asarray(data), cupy.asnumpy, order)


def test_a_transpose_between_orders_and_into_a_view(queues):
    rows = [np.s_[0:2, 0:7], np.s_[2:6, 0:7]]
    columns = {(0, 3): np.zeros((6, 3, 2), order="F"), (3, 7): np.zeros((6, 9, 2))[:, 1::2]}
    sources = [
        clferry.to_device(WHOLE[box], queue) for box, queue in zip(rows, queues, strict=True)
    ]
    exchange = clferry.Exchange()
    exchange.add_blocks(
        [ArrayBlock(array, box, owned=box) for array, box in zip(sources, rows, strict=True)]
        + [
            ArrayBlock(array, [range(6), at], wanted=[range(6), at])
            for at, array in columns.items()
        ]
    )
    assert exchange.run().bytes == WHOLE.nbytes
    assert all((array == WHOLE[:, slice(*at)]).all() for at, array in columns.items())


def test_mistakes_are_named_in_numpys_order_of_axes():
    x, y, box = np.ones((2, 3)), np.zeros((2, 3)), np.s_[0:2, 0:3]
    exchange, owner = clferry.Exchange(), ArrayBlock(x, box, box)
    for error, words, block, period in [
        (ValueError, r"block 0 and block 1 both own the cell \(1, 2\)", (y, box, np.s_[1:, 2:]), 0),
        (ValueError, "block 1 wants the cells 0..4 along axis 1", (y, box, None, np.s_[:, :4]), 0),
        (ValueError, "shape", (y.T, box), 0),
        (ValueError, "counts from the end", (y, box, np.s_[1:-1, :]), 0),
        (ValueError, "period", (y, box), True),
        (ValueError, "period", (y, box), (2, 3, 4)),
        (TypeError, "float32", (y.astype("f4"), box), 0),
        (clferry.LayoutError, "backwards", (y[::-1], box), 0),
    ]:
        with pytest.raises(error, match=words):
            exchange.add_blocks([owner, ArrayBlock(*block)], period)
    assert exchange.run().bytes == 0 and not y.any()
