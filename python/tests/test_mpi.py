"""mpi4py's communicators. These also cover the C calls for MPI, which the package wraps."""

import itertools
import os
import sys
import threading
import weakref
from queue import SimpleQueue

import clferry
import numpy as np
import pyopencl.array
import pytest
from conftest import held_fill, launch, make_queues, needs_mpi

pytestmark = needs_mpi


@pytest.mark.parametrize("path", ["network", "shared-ring"])
def test_two_ranks(path, monkeypatch):
    monkeypatch.setenv("CLFERRY_MPI_PATH", path)
    assert launch(2, __file__, path).count("passed") == 2


def test_the_example():
    assert "0 cells are wrong on 4 ranks" in launch(4, "../../examples/python/mpi_stencil.py")


def messages(comm, queue, peer, mpi):
    values = np.arange(1 << 19) + comm.rank
    x, y = clferry.to_device(values, queue), np.zeros_like(values)
    assert comm.sendrecv(x, peer, y, peer, 7)[:3] == (peer, 7, sys.argv[1])
    assert (y == values - comm.rank + peer).all()
    assert comm.recv(y, mpi.PROC_NULL).rank == comm.send(x, mpi.PROC_NULL).rank == mpi.PROC_NULL
    with pytest.raises(ValueError, match="bytes"):
        comm.send(x, peer) if comm.rank else comm.recv(y[1:])
    with pytest.raises(clferry.LayoutError):
        comm.send(y[::2], peer)

    refusals = []
    other = threading.Thread(
        target=lambda: refusals.append(pytest.raises(clferry.Error, comm.recv, y))
    )
    other.start()
    other.join(60)
    assert "thread" in str(refusals[0].value)


def messages_follow_their_queue(comm, queue, peer, _):
    for length in 4, 1 << 18:
        for holder in 0, 1:
            x = pyopencl.array.zeros(queue, length, "i4") + np.int32(3)
            x.finish()
            if comm.rank == holder:
                with held_fill(queue, x, 9):
                    request = comm.irecv(x) if comm.rank else comm.isend(x, peer)
                    pytest.raises(TimeoutError, request.wait, 0.1)
                request.wait()
            else:
                comm.recv(x) if comm.rank else comm.send(x, peer)
            assert (x.get() == (9 if holder == 0 else 3)).all()


def bare_buffers_name_their_queue(comm, queue, peer, _):
    x, found = pyopencl.array.zeros(queue, 4, "i4"), np.zeros(16, "u1")
    named, exchange = clferry.with_queue(x.data, queue), clferry.Exchange()
    exchange.add_send(comm, named, peer)
    exchange.add_recv(comm, found, peer)
    calls = [
        lambda: comm.sendrecv(named, peer, found, peer),
        lambda: comm.all_to_all(named, found),
        exchange.run,
    ]
    for value, call in enumerate(calls, 1):
        with held_fill(queue, x, value) as release:
            threading.Timer(0.1, release).start()
            call()
        assert (found.view("i4") == value).all()
    pytest.raises(TypeError, comm.send, x.data, peer)
    pytest.raises(TypeError, comm.broadcast, x.data)
    some_fields = np.zeros(4, [("x", "f4"), ("y", "f4")])[["x"]]
    pytest.raises(clferry.LayoutError, comm.recv, some_fields)
    pytest.raises(clferry.LayoutError, exchange.add_recv, comm, some_fields, peer)


def dropped_requests_let_go_of_their_arrays(comm, _, peer, __):
    sent, found = [], np.zeros(4)
    for _ in range(100):
        values = np.ones(4)
        sent.append(weakref.ref(values))
        comm.isend(values, peer)
        comm.recv(found, peer)
    assert sum(alive() is not None for alive in sent) < 20


def exchanges_take_any_view(comm, queue, peer, mpi):
    cubes = [np.arange(7 * 8 * 9).reshape(7, 8, 9) + 1000 * rank for rank in range(2)]
    views = [lambda a: a[1:5, ::2, 3:], lambda a: a.T[2:], lambda a: a[::-2, :, 4], lambda a: a[:0]]
    exchange, received = clferry.Exchange(), [np.zeros_like(view(cubes[0])) for view in views]
    there = clferry.to_device(cubes[comm.rank], queue)
    for tag, (view, dst) in enumerate(zip(views, received, strict=True)):
        exchange.add_send(comm, view(there if tag < 2 else cubes[comm.rank]), peer, tag)
        exchange.add_recv(comm, dst, peer, tag)
    exchange.add_recv(comm, there, mpi.PROC_NULL)
    assert exchange.run().route == sys.argv[1]
    assert all((dst == view(cubes[peer])).all() for view, dst in zip(views, received, strict=True))


def arrays_in_fortran_order_travel_in_c_order(comm, queue, peer, _):
    cubes = [np.arange(301 * 203 * 5).reshape(5, 203, 301).T + rank for rank in range(2)]
    boxes = np.s_[:, :, 1], np.s_[:, 7], np.s_[3:9, 1::2, 2:4], np.s_[::-1, :, 0], np.s_[:]
    for box, on_device in itertools.product(boxes, (True, False)):
        own, expected = cubes[comm.rank].copy("F"), cubes[comm.rank].copy("F")
        x = pyopencl.array.to_device(queue, own) if on_device else own
        exchange, plain = clferry.Exchange(), np.zeros(own[box].shape, int)
        for tag, dst in enumerate([x[box], plain]):
            exchange.add_send(comm, x[box], peer, tag)
            exchange.add_recv(comm, dst, peer, tag)
        exchange.run()
        expected[box] = cubes[peer][box]
        assert ((x.get() if on_device else x) == expected).all() and (plain == expected[box]).all()


def collectives(comm, queue, _, __):
    x = clferry.to_device(np.array([1.5, 2.5]) * (comm.rank + 1), queue)
    y = np.zeros(4)
    comm.all_gather(x, y)
    comm.all_to_all(x, x)
    assert (list(y), list(x.get())) == ([1.5, 2.5, 3, 5], [[1.5, 3], [2.5, 5]][comm.rank])
    comm.all_reduce(x, y[:2], "product")
    comm.broadcast(x, 1)
    assert (list(y[:2]), list(x.get())) == ([3.75, 15], [2.5, 5])
    with pytest.raises(ValueError if comm.rank else clferry.Error):
        comm.all_reduce(x, y[: 2 + comm.rank])


def collectives_take_each_ranks_own_layout(comm, queue, _, __):
    data = np.arange(6.0).reshape(2, 3)
    x = clferry.to_device((data * 10**comm.rank).copy("CF"[comm.rank]), queue)
    comm.all_reduce(x)
    assert (x.get() == 11 * data).all()
    wide = np.full((2, 6), comm.rank + 1.0)
    wide.flags.writeable = comm.rank == 0
    comm.broadcast(wide[:, ::2], 1)
    assert wide[0].tolist() == [[2, 1] * 3, [2] * 6][comm.rank]


def any_one_thread_makes_a_collective(comm, queue, _, mpi):
    x, outcomes = clferry.to_device(np.ones(1 << 17), queue), SimpleQueue()

    def reduce():
        try:
            outcomes.put(comm.all_reduce(x))
        except clferry.Error as error:
            outcomes.put(str(error))

    # Rank 0's first thread waits in the collective, so its second is refused.
    for _ in range(2 * (comm.rank == 0)):
        threading.Thread(target=reduce).start()
    assert comm.rank or "another thread" in outcomes.get(timeout=60)
    mpi.COMM_WORLD.Barrier()
    if comm.rank:
        threading.Thread(target=reduce).start()
    assert outcomes.get(timeout=60) is None and (x.get() == 2).all()


def halves_are_rounded_once(comm, queue, _, __):
    x = clferry.to_device(np.full(3, 60000, "f2"), queue)
    comm.all_reduce(x, x, "mean")
    assert (x.get() == 60000).all()


def probes_give_sizes(comm, _, peer, __):
    sends = [comm.isend(np.full(3 + comm.rank + tag, tag, "u1"), peer, tag) for tag in (1, 2)]
    assert comm.probe(tag=2) == (peer, 2, 5 + peer) and comm.iprobe(peer, 3) is None
    for tag in 1, 2:
        found = np.zeros(comm.iprobe().bytes, "u1")
        assert comm.recv(found).tag == tag and found.tolist() == [tag] * (3 + peer + tag)
    assert clferry.Request.wait_any(sends) == 0 or sends[1].done()
    assert [status.tag for status in clferry.Request.wait_all(sends)] == [1, 2]


def blocks_and_halos_take_either_order(comm, queue, _, __):
    whole = np.arange(6 * 4 * 5).reshape(6, 4, 5)
    grid = clferry.Grid(whole.shape, (2, 1, 1), periodic=True, corners=True)
    block, rows = grid[comm.rank], np.s_[3 * comm.rank : 3 * comm.rank + 3, 0:4, 0:5]
    columns = np.s_[0:6, 2 * comm.rank : 2 * comm.rank + 2, 0:5]
    for order in "CF":
        data, exchange = np.zeros(block.shape, int, order), clferry.Exchange()
        data[block.interior] = whole[block.cells]
        x, y = pyopencl.array.to_device(queue, data), np.zeros((6, 2, 5), int, "CF"[comm.rank])
        exchange.add_rank_halos(comm, grid, x)
        source = clferry.ArrayBlock(x[block.interior], rows, owned=rows)
        with pytest.raises((ValueError, clferry.Error), match=["rank 1", "shape"][comm.rank]):
            exchange.add_rank_blocks(comm, [clferry.ArrayBlock(y, rows)] if comm.rank else [])
        exchange.add_rank_blocks(comm, [source, clferry.ArrayBlock(y, columns, wanted=columns)])
        exchange.run()
        assert (x.get() == np.pad(whole, 1, "wrap")[3 * comm.rank :][:5]).all()
        assert (y == whole[columns]).all()
    exchange = clferry.Exchange()
    exchange.add_rank_halos(comm, grid, np.zeros(block.shape, order="CF"[comm.rank]))
    pytest.raises(ValueError, exchange.run)


def arrays_are_in_use_until_the_wait(comm, queue, peer, _):
    host = np.zeros((4, 4))
    device, request = pyopencl.array.zeros(queue, (4, 4), "f8"), comm.irecv(host, peer)
    for call in lambda: comm.irecv(host[1:], peer), lambda: clferry.copy(host.T, device):
        with pytest.raises(clferry.Error, match="in use"):
            call()
    comm.send(np.ones((4, 4)), peer)
    request.wait()
    assert (host == 1).all()


def a_barrier_holds_up_no_message(comm, _, peer, mpi):
    values = np.full(1 << 20, comm.rank)
    request = comm.irecv(values, peer) if comm.rank else None
    if not comm.rank:
        comm.send(values, peer)
    mpi.COMM_WORLD.Barrier()
    assert (request is None or request.wait()) and not values.any()


def communicators_give_their_descriptors_back(comm, _, peer, mpi):
    def used():
        made = clferry.Communicator(mpi.COMM_WORLD)
        made.sendrecv(np.ones(1 << 16), peer, np.zeros(1 << 16), peer)
        return made

    counts, closed = [], []
    for _ in range(4):
        with pytest.warns(ResourceWarning, match="unclosed"):
            used()
        with used() as made:
            closed.append(made)
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] == counts[0]


def an_exception_in_the_block_fails_the_neighbour(comm, _, peer, mpi):
    expected = (
        pytest.raises(KeyError) if comm.rank else pytest.raises(clferry.Error, match="rank 1")
    )
    with expected, clferry.Communicator(mpi.COMM_WORLD) as inner:
        if comm.rank:
            raise KeyError
        inner.recv(np.zeros(1), peer)


if __name__ == "__main__":
    from mpi4py import MPI

    with clferry.Communicator(MPI.COMM_WORLD) as own:
        for check in (
            messages,
            messages_follow_their_queue,
            bare_buffers_name_their_queue,
            dropped_requests_let_go_of_their_arrays,
            exchanges_take_any_view,
            arrays_in_fortran_order_travel_in_c_order,
            collectives,
            collectives_take_each_ranks_own_layout,
            any_one_thread_makes_a_collective,
            halves_are_rounded_once,
            probes_give_sizes,
            blocks_and_halos_take_either_order,
            arrays_are_in_use_until_the_wait,
            a_barrier_holds_up_no_message,
            communicators_give_their_descriptors_back,
            an_exception_in_the_block_fails_the_neighbour,
        ):
            check(own, make_queues()[0], 1 - own.rank, MPI)
    pytest.raises(clferry.Error, own.broadcast, bytearray(1))
    print("passed")
