"""PyOpenCL programs that know nothing of clferry. Each prints all that it can observe."""

import ctypes
import gc
import hashlib
import itertools
import os
import sys
import threading
import time

import numpy as np
import pyopencl as cl
from conftest import make_queues

FLAGS, COMPLETE = cl.mem_flags, cl.command_execution_status.COMPLETE
PROPERTIES = cl.command_queue_properties
RGBA = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT8)
N = 1 << 18


def noise(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, "u1")


def show(*values):
    print(*(hashlib.md5(v).hexdigest() if isinstance(v, np.ndarray) else v for v in values))


def shapes(queue):
    for blocks in True, False:
        x, back = cl.Buffer(queue.context, 0, N), np.zeros(N, "u1")
        part = x.get_sub_region(4096, N // 2)
        image = cl.create_image(queue.context, 0, RGBA, (30, 20, 5))
        box = {"buffer_origin": (3, 2, 1), "host_origin": (1, 0, 2), "region": (50, 7, 3)}
        box |= {"buffer_pitches": (64, 640), "host_pitches": (53, 530)}
        whole = {"origin": (0, 0, 0), "region": (30, 20, 5)}
        pixels = {"origin": (1, 2, 1), "region": (25, 9, 3), "pitches": (104, 1040)}
        for dst, src, where in [
            (x, noise(N), {}),
            (part, noise(999), {"dst_offset": 5}),
            (x, noise(9999), box),
            (back[: N - 7], x, {"src_offset": 7}),
            (back, x, box),
            (image, noise(5, 20, 30, 4), whole),
            (image, noise(8000), pixels),
            (back[9000:], image, pixels),
        ]:
            event = cl.enqueue_copy(queue, dst, src, is_blocking=blocks, **where)
            event.wait()
            show(event.command_type, event.command_queue == queue, back)


def creation(queue):
    flags = FLAGS.COPY_HOST_PTR | FLAGS.HOST_NO_ACCESS | FLAGS.READ_ONLY
    x, y = cl.Buffer(queue.context, flags, hostbuf=noise(N)), cl.Buffer(queue.context, 0, N)
    image = cl.create_image(queue.context, FLAGS.COPY_HOST_PTR, RGBA, hostbuf=noise(9, 9, 4))
    back = np.zeros(N, "u1")
    cl.enqueue_copy(queue, y, x)
    cl.enqueue_copy(queue, back, y)
    cl.enqueue_copy(queue, back, image, origin=(0, 0), region=(9, 9))
    show(x.flags, x.get_sub_region(0, 8).flags, y.flags, image.flags, back)


def errors(queue):
    host, other = np.zeros(N, "u1"), make_queues()[0]
    x, image = cl.Buffer(queue.context, 0, N), cl.create_image(queue.context, 0, RGBA, (8, 8))
    # NVIDIA's driver takes another context's event, and would wait for it.
    foreign = cl.UserEvent(other.context)
    foreign.set_status(COMPLETE)
    closed = [
        cl.Buffer(queue.context, flags, N)
        for flags in (FLAGS.HOST_NO_ACCESS, FLAGS.HOST_READ_ONLY, FLAGS.HOST_WRITE_ONLY)
    ]
    box = {"buffer_origin": (0, 0), "host_origin": (0, 0), "region": (8, 8)}
    for blocks in True, False:
        for dst, src, where in [
            (x, host, {"dst_offset": 1}),
            (host, cl.Buffer(other.context, 0, N), {}),
            (x, host, {"wait_for": [foreign]}),
            (x, host, box | {"buffer_pitches": (4,)}),
            (x, host, box | {"buffer_pitches": (N,)}),
            (image, host, {"origin": (1, 0), "region": (8, 8)}),
            (host, closed[0], {}),
            (closed[1], host, {}),
            (host, closed[2].get_sub_region(0, N), {}),
            (closed[2], host, {}),
        ]:
            try:
                show(cl.enqueue_copy(queue, dst, src, is_blocking=blocks, **where).wait())
            except cl.Error as error:
                show(error.code)


def order(queue):
    """The calls must return while an event that comes before them is still unset."""
    x, gate, back = cl.Buffer(queue.context, 0, N), cl.UserEvent(queue.context), np.ones(N, "u1")
    y = cl.Buffer(queue.context, 0, N)
    cl.enqueue_fill_buffer(queue, x, np.uint8(7), 0, N, wait_for=[gate])
    read = cl.enqueue_copy(queue, back, x, is_blocking=False)
    written = cl.enqueue_copy(queue, y, back, is_blocking=False)
    cl.enqueue_fill_buffer(queue, x, np.uint8(9), 0, N)
    queue.flush()
    time.sleep(0.05)
    show(read.command_execution_status > 0, written.command_execution_status > 0, back.max())
    gate.set_status(COMPLETE)
    last = np.ones(N, "u1")
    cl.enqueue_copy(queue, last, y)
    show(written.command_execution_status, last.min(), last.max())


def out_of_order(queue):
    """A call waits for its wait list, and not for the other commands before it."""
    queue = cl.CommandQueue(queue.context, properties=PROPERTIES.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    x, y, gate = *(cl.Buffer(queue.context, 0, N) for _ in range(2)), cl.UserEvent(queue.context)
    back, filled = np.ones(N, "u1"), cl.enqueue_fill_buffer(queue, x, np.uint8(7), 0, N, [gate])
    read = cl.enqueue_copy(queue, back, x, is_blocking=False, wait_for=[filled])
    if not queue.device.type & cl.device_type.GPU:  # NVIDIA runs such a queue in order.
        cl.enqueue_copy(queue, y, noise(N), is_blocking=False).wait()
    show(back.max())
    gate.set_status(COMPLETE)
    read.wait()
    show(back.min())


def two_threads(queue):
    """One thread fills a buffer again and again, and each read must see exactly one fill."""
    x, back = cl.Buffer(queue.context, 0, 16 << 20), np.zeros(16 << 20, "u1")
    cl.enqueue_fill_buffer(queue, x, np.uint32(0), 0, x.size)
    stop = threading.Event()

    def fill():
        for value in itertools.count(1):
            cl.enqueue_fill_buffer(queue, x, np.uint32(value), 0, x.size).wait()
            if stop.wait(value % 8 * 0.005):
                return

    filler = threading.Thread(target=fill)
    filler.start()
    for blocks in [True, False] * 20:
        cl.enqueue_copy(queue, back, x, is_blocking=blocks).wait()
        show(np.ptp(back.view("u4")))
    stop.set()
    filler.join()


def blocked_by_another_thread(queue):
    """A blocking read waits for an event that another thread sets only after its own fill."""
    for properties in 0, PROPERTIES.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        own, back = cl.CommandQueue(queue.context, properties=properties), np.ones(N, "u1")
        x, gate = cl.Buffer(own.context, 0, N), cl.UserEvent(own.context)
        cl.enqueue_fill_buffer(own, x, np.uint8(7), 0, N).wait()

        def fill_and_open(own=own, x=x, gate=gate):
            filled = cl.enqueue_fill_buffer(own, x, np.uint8(9), 0, N)
            if own.properties:
                filled.wait()
            gate.set_status(COMPLETE)

        threading.Timer(0.5, fill_and_open).start()
        cl.enqueue_copy(own, back, x, wait_for=[gate])
        show(back.min(), back.max())
        if queue.device.type & cl.device_type.GPU:  # NVIDIA runs every queue in order.
            break


def events(queue):
    timed = cl.CommandQueue(queue.context, properties=PROPERTIES.PROFILING_ENABLE)
    x, host = cl.Buffer(queue.context, 0, 64 << 20), np.ones(64 << 20, "u1")
    cl.enqueue_copy(timed, x, host)
    for blocks in True, False:
        began, called = time.perf_counter_ns(), threading.Event()
        event = cl.enqueue_copy(timed, x, host, is_blocking=blocks)
        event.set_callback(COMPLETE, lambda _, called=called: called.set())
        timed.flush()
        event.wait()
        elapsed, at = time.perf_counter_ns() - began, event.profile
        # No link moves 64 MiB in 100 µs, though a marker takes less.
        show(at.queued <= at.submit <= at.start, 100_000 < at.end - at.start < elapsed)
        show(called.wait(10))
    try:
        show(cl.enqueue_copy(queue, x, host).profile.start)
    except cl.Error as error:
        show(error.code)


def release(queue):
    """The test layer beneath prints how many objects were live at once."""
    for _ in range(5):
        own = cl.CommandQueue(cl.Context([queue.device]))
        x = cl.Buffer(own.context, FLAGS.COPY_HOST_PTR, hostbuf=noise(N))
        cl.enqueue_copy(own, np.zeros(N, "u1"), x, is_blocking=False).wait()
        del own, x
        gc.collect()
        time.sleep(0.05)


def relay(queue):
    other, host = make_queues()[1], noise(N)
    x, y = cl.Buffer(queue.context, 0, N), cl.Buffer(other.context, 0, N)
    for own, dst, src in (queue, host, x), (queue, x, host), (queue, host, x), (other, y, host):
        cl.enqueue_copy(own, dst, src)
    mapped, _ = cl.enqueue_map_buffer(queue, x, cl.map_flags.READ, 0, N, "u1")
    cl.enqueue_copy(other, y, mapped[8:])


def little(queue):
    x = cl.Buffer(queue.context, 0, 4 << 20)
    for size in 16, 4 << 20:
        cl.enqueue_copy(queue, x, noise(size))
    show(len(os.listdir("/proc/self/task")))


def long_calls(queue):
    x, back = cl.Buffer(queue.context, 0, 33 << 20), np.zeros(33 << 20, "u1")
    for _ in range(2):
        cl.enqueue_copy(queue, x, noise(33 << 20))
        cl.enqueue_copy(queue, back, x)
    show(back)


def long_calls_behind_an_event(queue):
    """The calls must return before any of their reads, or any like them, has been made."""
    x, back = cl.Buffer(queue.context, 0, 33 << 20), np.zeros(33 << 20, "u1")
    gate = cl.UserEvent(queue.context)
    cl.enqueue_fill_buffer(queue, x, np.uint8(7), 0, x.size, wait_for=[gate])
    reads = [cl.enqueue_copy(queue, back, x, is_blocking=False) for _ in range(3)]
    gate.set_status(COMPLETE)
    cl.wait_for_events(reads)
    show(back)


def odd_and_even_addresses(queue):
    x, host = cl.Buffer(queue.context, 0, N), noise(N + 1)
    for start in 0, 1:
        cl.enqueue_copy(queue, x, host[start:][:N])


def allocated_by_the_driver(queue):
    x, back = cl.Buffer(queue.context, FLAGS.ALLOC_HOST_PTR, N), np.zeros(N, "u1")
    cl.enqueue_copy(queue, x, noise(N))
    cl.enqueue_copy(queue, back, x)
    show(back)


def linked(queue):
    import clferry
    import pyopencl.array

    x, y = clferry.to_device(noise(8 << 20), queue), pyopencl.array.empty(queue, 8 << 20, "u1")
    clferry.copy(x[::2], y[1::2])
    show(clferry.to_host(y[1::2]))


def open_userfaultfd():
    number, user_mode_only = {"x86_64": 323, "aarch64": 282}[os.uname().machine], 1
    ctypes.CDLL(None).syscall(number, user_mode_only)


if __name__ == "__main__":
    # The layer pins nothing in such a program, and so takes calls that recur too.
    if "--unpinned" in sys.argv:
        open_userfaultfd()
    globals()[sys.argv[1]](make_queues()[0])
