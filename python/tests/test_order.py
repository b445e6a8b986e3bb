"""The order of queues and events, transfers in the background, threads, signals, forks and exit."""

import gc
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import clferry
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest
from conftest import held_fill, run_exchange, run_script, wait_for_copy


def zeros(queue):
    return cla.to_device(queue, np.zeros(1000, "i4"))


@pytest.mark.parametrize("in_another_queue", [False, True])
def test_a_copy_follows_queues_and_events_and_releases_the_gil(queues, in_another_queue):
    x, found = zeros(queues[0]), np.zeros(1000, "i4")
    with held_fill(cl.CommandQueue(x.context) if in_another_queue else x.queue, x, 7) as release:
        if not in_another_queue:
            x.events.clear()
        threading.Timer(0.2, release).start()
        clferry.copy(x, found)
    assert (found == 7).all()


def test_a_transfer_keeps_its_ends_even_if_it_is_dropped(queues):
    x, dst = zeros(queues[0]), np.zeros(1000, "i4")
    with held_fill(x.queue, x, 7):
        transfer, alive = clferry.copy_async(x, dst), weakref.ref(dst)
        assert not transfer.done() and transfer.report is None
        with pytest.raises(TimeoutError):
            transfer.wait(0.06)
        last = clferry.copy_async(x, np.zeros(1000, "i4"))
        del transfer, dst
        gc.collect()
        assert alive() is not None
    assert last.wait() == last.report and last.report.bytes == 4000
    for _ in range(8):
        clferry.copy_async(x, np.zeros(1000, "i4"))
        threading.Event().wait(0.02)
    assert alive() is None


@pytest.mark.parametrize("first_order", "CF")
@pytest.mark.parametrize("second_order", "CF")
@pytest.mark.parametrize("host_order", "CF")
def test_a_chain_through_the_host_keeps_its_order(queues, first_order, host_order, second_order):
    x = cla.to_device(queues[0], np.zeros((20, 50), "i4", order=first_order))
    y = cla.to_device(queues[1], np.zeros((20, 50), "i4", order=second_order))
    between = np.zeros((20, 50), "i4", order=host_order)
    with held_fill(x.queue, x, 7) as release:
        first = clferry.copy_async(x, between)
        threading.Timer(0.05, release).start()
        clferry.copy(between[...], y)
    assert (y.get() == 7).all() and first.done()


def test_a_short_copy_does_not_overtake_a_transfer(queues):
    x, first, second = zeros(queues[0]), np.zeros(1000, "i4"), np.zeros(1000, "i4")
    assert clferry.copy(first, second).route == "library"
    for read in (
        lambda: (clferry.copy(first, second), second)[1],
        lambda: clferry.to_host({"a": first})["a"],
        lambda: clferry.to_device(first, queues[1]).get(),
    ):
        first[:] = 0
        with held_fill(x.queue, x, 7) as release:
            transfer = clferry.copy_async(x, first)
            threading.Timer(0.05, release).start()
            assert (read() == 7).all()
        transfer.wait()


def test_transposing_calls_start_behind_a_held_transfer_on_their_arrays(queues):
    data, y = np.arange(10_000, dtype="i4").reshape(100, 100), zeros(queues[0])
    there, turned = (cla.zeros(queues[1], data.shape, "i4") for _ in range(2))
    between, found, exchange = np.zeros_like(data), np.zeros_like(data), clferry.Exchange()
    exchange.add(between.T, turned)
    x = cla.to_device(queues[0], data)
    with held_fill(y.queue, y, 7):
        pending = [clferry.copy_async(x, between), clferry.copy_async(between.T, found)]
        exchange.start()
        pending += [clferry.copy_async(there, between.T), exchange]
    for transfer in pending:
        transfer.wait()
    assert (found == data.T).all() and (turned.get() == data.T).all() and not between.any()


def test_an_exchange_that_was_not_waited_for_never_sends_its_old_source(queues):
    data, exchange = np.zeros((100, 100), "i4"), clferry.Exchange()
    there = cla.zeros(queues[0], data.shape, "i4")
    exchange.add(data.T, there)
    with held_fill(there.queue, there, 7):
        exchange.start()
        pytest.raises(clferry.Error, exchange.start)
    clferry.to_host(there)
    data[...] = 2
    exchange.run()
    assert (there.get() == 2).all()


def test_a_librarys_failure_in_an_assignment_comes_only_from_its_own_wait(queues, monkeypatch):
    x, found = zeros(queues[0]).reshape(40, 25), np.ones((25, 40), "i4")
    monkeypatch.setattr("clferry._stand_ins.StandIn.assign", lambda _: 1 / 0)
    transfer = clferry.copy_async(x, found.T)
    while not transfer.done():
        time.sleep(0.01)
    monkeypatch.undo()
    assert wait_for_copy(x, found.T).bytes == 4000 and not found.any()
    with pytest.raises(clferry.Error, match="division by zero"):
        transfer.wait()


def test_a_chain_of_views_with_gaps_starts_behind_a_busy_queue(queues):
    x, y, between = zeros(queues[0]), zeros(queues[1]), np.zeros(2000, "i4")[::2]
    with held_fill(x.queue, x, 7):
        pending = [clferry.copy_async(x, between), clferry.copy_async(between, y)]
    assert [transfer.wait().bytes for transfer in pending] == [4000] * 2 and (y.get() == 7).all()


@pytest.mark.parametrize(
    "move",
    [
        clferry.copy,
        run_exchange,
        wait_for_copy,
        lambda src, dst: clferry.broadcast(src, [dst]),
        lambda src, dst: np.copyto(dst, clferry.to_host(src)),
    ],
)
def test_memory_with_no_queue_is_refused_and_follows_one_that_is_named(queues, move):
    x, found = zeros(queues[0]), np.zeros(4000, "u1")
    rgba = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT8)
    image = cl.create_image(x.context, 0, rgba, (1000,))
    for unnamed in x.data, x.with_queue(None), image:
        with pytest.raises(TypeError, match="with_queue"):
            move(unnamed, found)
    with held_fill(x.queue, x, 7) as release:
        threading.Timer(0.1, release).start()
        move(clferry.with_queue(x.data, x.queue), found)
    assert (found.view("i4") == 7).all()
    for wrong in (found, x.queue), (x.data, x.context):
        with pytest.raises(TypeError, match="PyOpenCL"):
            clferry.with_queue(*wrong)


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T.copy().T, lambda a: a[::-1]])
def test_a_dropped_transfer_completes_with_no_further_call(queues, view):
    x, dst = zeros(queues[0]), view(np.zeros((40, 25), "i4"))
    with held_fill(x.queue, x, 7):
        threads = threading.active_count()
        for _ in range(20):
            clferry.copy_async(x.reshape(40, 25), dst)
        assert threading.active_count() <= threads + 1
    deadline = time.monotonic() + 20
    while not (dst == 7).all():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_exchange_keeps_the_pooled_buffer_that_an_array_had(queues):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queues[0]))
    x, found = cla.to_device(queues[0], np.ones(9), allocator=pool), np.zeros(9)
    exchange = x.halos = clferry.Exchange()
    exchange.add(x, found)
    x.base_data = None
    other = cla.to_device(queues[0], np.full(9, 7.0), allocator=pool)
    exchange.run()
    assert (found == 1).all()
    del x, other, exchange
    gc.collect()
    assert pool.active_blocks == 0


@pytest.mark.parametrize("call, written", [(clferry.copy_async, 7), (clferry.copy, 1)])
def test_ctrl_c_as_a_transfer_starts_neither_frees_its_ends_nor_blocks(queues, call, written):
    def interrupt(_frame, event, function):
        if event == "c_return" and function.__qualname__ == "Exchange.start":
            raise KeyboardInterrupt

    x, memory = zeros(queues[0]), np.ones(1000, "i4")
    dst = memory[:]
    alive = weakref.ref(dst)
    with held_fill(x.queue, x, 7):
        sys.setprofile(interrupt)
        with pytest.raises(KeyboardInterrupt):
            call(x, dst)
        del dst
        gc.collect()
        assert (alive() is not None) == (call is clferry.copy_async)
    deadline = time.monotonic() + 20
    while alive() is not None:
        assert time.monotonic() < deadline
        for transfer in [clferry.copy_async(x, np.zeros(1000, "i4")) for _ in range(20)]:
            transfer.wait()
    x.queue.finish()
    assert (memory == written).all()


def test_a_cancel_or_ctrl_c_before_the_start_writes_nothing(queues):
    x, dst = zeros(queues[0]), np.ones(1000, "i4")
    with held_fill(x.queue, x, 7):
        transfer = clferry.copy_async(x, dst)
        for wait in (
            transfer.wait,
            lambda: clferry.copy(x, dst),
            lambda: clferry.broadcast(x, [dst]),
        ):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
        transfer.cancel()
        with pytest.raises(clferry.CancelledError):
            transfer.wait()
        assert transfer.done()
    assert (clferry.to_host(x) == 7).all() and (dst == 1).all()


def test_threads_copy_at_once(queues):
    def round_trips(seed):
        data = np.random.default_rng(seed).random(1 << (8 + seed))
        return all(
            (clferry.to_host(clferry.to_device(data, queues[i % 2])) == data).all()
            for i in range(20)
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trips, range(12)))


def test_the_package_imports_no_array_library(tmp_path):
    code = """
        import sys, clferry
        found = bytearray(3)
        clferry.copy(b"abc", found)
        print(found.decode(), {"numpy", "pyopencl", "torch", "cupy"} & set(sys.modules))
    """
    assert run_script(code, tmp_path) == "abc set()\n"


def test_children_and_exit_with_work_in_flight(tmp_path):
    code = """
        import multiprocessing, warnings
        import numpy as np, pyopencl as cl, clferry
        from conftest import make_queues

        def child(_):
            try:
                return clferry.copy(b"a", bytearray(1)).bytes
            except clferry.Error as error:
                return "forked" in str(error) and "refused"

        if __name__ == "__main__":
            warnings.simplefilter("ignore")
            queue = make_queues()[0]
            x = clferry.to_device(np.zeros(1 << 22), queue)
            clferry.copy_async(x, np.zeros(1 << 22))
            for method in "fork", "spawn":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(child, [0]))
            clferry.copy_async(x, np.zeros(1 << 22))
            next(clferry.prefetch((np.zeros(1 << 20) for _ in range(99)), queue))
    """
    assert run_script(code, tmp_path) == "['refused']\n[1]\n"


def test_exit_while_a_daemon_thread_copies(tmp_path):
    code = """
        import threading, clferry
        src, dst, began = bytes(1 << 22), bytearray(1 << 22), threading.Event()

        def copy_for_ever():
            while clferry.copy(src, dst):
                began.set()

        threading.Thread(target=copy_for_ever, daemon=True).start()
        print(began.wait(60))
    """
    assert run_script(code, tmp_path) == "True\n"


def test_a_drivers_failure_is_typed(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "OPENCL_LAYERS",
        os.environ.get("TEST_LAYER_PATH") or pytest.skip("scripts/python sets TEST_LAYER_PATH"),
    )
    monkeypatch.setenv("TEST_LAYER", "fail clEnqueueWriteBuffer")
    code = """
        import numpy as np, clferry
        from conftest import make_queues
        try:
            clferry.to_device(np.zeros(9), make_queues()[0])
        except clferry.DriverError as error:
            print(error.code, "clEnqueueWriteBuffer" in str(error))
    """
    assert run_script(code, tmp_path) == "-5 True\n"
