"""Copies between every kind of end, in every layout."""

import array
import contextlib
import itertools
import random

import clferry
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.cltypes
import pyopencl.tools
import pytest
from conftest import each_call, run_exchange


def view_on(queue, base, view):
    """A PyOpenCL copy of `base`, and the view of it that `view` is of `base`."""
    whole = cla.to_device(queue, base)
    offset = view.__array_interface__["data"][0] - base.ctypes.data
    return whole, cla.Array(
        queue, view.shape, view.dtype, data=whole.data, offset=offset, strides=view.strides
    )


def random_view(rng, shape, dtype):
    """A view with random steps and a random order of axes, and the array that it is of."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2, 3, -1, -2]) for _ in shape]
    padded = [
        shape[axis] * abs(step) + rng.choice([0, 1])
        for axis, step in zip(order, steps, strict=True)
    ]
    base = np.frombuffer(
        rng.randbytes(int(np.prod(padded)) * np.dtype(dtype).itemsize), dtype
    ).copy()
    cut = base.reshape(padded)[(*(slice(None, None, step) for step in steps), ...)]
    return base, cut[(*(slice(shape[axis]) for axis in order), ...)].transpose(np.argsort(order))


@each_call
@pytest.mark.parametrize("on_device", [(True, True), (False, True), (True, False), (False, False)])
def test_views_move_exactly_their_elements(queues, on_device, move):
    rng = random.Random(1)
    for _ in range(100):
        shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randrange(5))]
        dtype = rng.choice(["u1", "i2", "u8", "V3"])
        (src_base, src), (dst_base, dst) = (random_view(rng, shape, dtype) for _ in range(2))
        expected = dst_base.copy()
        np.ndarray(dst.shape, dtype, expected, dst.ctypes.data - dst_base.ctypes.data, dst.strides)[
            ...
        ] = src
        if on_device[0]:
            src = view_on(queues[0], src_base, src)[1]
        if on_device[1]:
            dst_base, dst = view_on(queues[1], dst_base, dst)
        assert move(src, dst).bytes == src.nbytes
        assert (dst_base.get() if on_device[1] else dst_base).tobytes() == expected.tobytes()


def test_long_transposed_broadcast_empty_and_overlapping_arrays(queues):
    data = np.arange(1500 * 1100, dtype="f4").reshape(1500, 1100)
    x = cla.empty(queues[0], data.shape, "f4", order="F")
    clferry.copy(data, x)
    assert (x.get() == data).all()
    back = np.zeros_like(data)
    clferry.copy_async(x, back[::-1]).wait()
    assert (back[::-1] == data).all()
    clferry.copy(np.broadcast_to(data[0], data.shape), x)
    assert (x.get() == data[0]).all()
    assert clferry.copy(np.empty((0, 3)), cla.empty(queues[0], (0, 3), "f8")).bytes == 0
    for shifted in np.arange(9), cla.arange(queues[0], 9, dtype="i8"):
        clferry.copy(shifted[:-1], shifted[1:])
        assert list(clferry.to_host(shifted)) == [0, *range(8)]


def test_long_awkward_layouts_between_devices_take_few_moves(queues):
    data = np.arange(5 << 20, dtype="u4")
    x, y = cla.to_device(queues[0], data), cla.empty(queues[1], data.shape, data.dtype)
    clferry.copy(x[::-1], y)
    assert (y.get() == data[::-1]).all()
    square = y[: 1 << 22].reshape(2048, 2048)
    clferry.copy(square.T, square)
    assert (square.get() == data[::-1][: 1 << 22].reshape(2048, 2048).T).all()
    columns = cla.Array(queues[0], (5 << 10, 1024), "u4", data=x.data, strides=(4, 0))
    found = np.zeros(columns.shape, "u4")
    assert clferry.copy(columns, found).link_bytes == 20 << 10
    clferry.copy(columns, y.reshape(columns.shape))
    assert (found == data[: 5 << 10, None]).all() and (y.get() == found.flat).all()


def test_an_exchange_rearranges_its_source_anew_at_each_run(queues):
    data, exchange = np.arange(300 * 200).reshape(300, 200), clferry.Exchange()
    there, expected = cla.zeros(queues[0], (200, 300), data.dtype), data.T.copy()
    exchange.add(data.T, there)
    exchange.add(there.reshape(300, 200), data)
    exchange.run()
    assert (there.get() == expected).all() and not data.any()
    exchange.run()
    assert not there.get().any() and (data.flat == expected.flat).all()


def test_a_numpy_scalar_is_a_source(queues):
    for scalar in np.float32(3.5), np.arange(4).mean(), np.True_, np.complex64(1j):
        found = np.zeros((), scalar.dtype)
        clferry.copy(scalar, found)
        assert found == scalar == clferry.to_host(scalar)
        assert clferry.to_device(scalar, queues[0]).get() == scalar
        with pytest.raises(ValueError, match="read-only"):
            clferry.copy(found, scalar)


@each_call
def test_overlapping_views_with_different_steps_are_read_before_they_are_written(move):
    for src, dst in itertools.permutations([np.s_[:8], np.s_[::2], np.s_[15:7:-1], np.s_[3:11]], 2):
        data, expected = np.arange(16), np.arange(16)
        expected[dst] = data[src]
        move(data[src], data[dst])
        assert (data == expected).all()


def test_buffers_take_the_other_ends_shape(queues):
    data = np.arange(6, dtype="i4").reshape(2, 3)
    pooled = cla.empty(
        queues[0],
        (2, 3),
        "i4",
        allocator=cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queues[0])),
    )
    plain, found, typed = (
        clferry.with_queue(cl.Buffer(queues[1].context, 0, 24), queues[1]),
        bytearray(24),
        array.array("i", [0] * 6),
    )
    for src, dst in (data.tobytes(), pooled), (pooled, plain), (plain, found), (found, typed):
        clferry.copy(src, dst)
    assert list(typed) == list(range(6))
    clferry.copy(memoryview(typed)[::2], pooled[1])
    assert pooled.get().tolist() == [[0, 1, 2], [0, 2, 4]]


def test_svm_allocations_and_arrays_in_them(queues):
    queue, data = queues[0], np.arange(1000, dtype="i4")
    x = cla.empty(queue, 1000, "i4", allocator=cl.tools.SVMAllocator(queue.context, queue=queue))
    clferry.copy(data, x)
    assert (clferry.to_host(x[10::3]) == data[10::3]).all()
    shared = cl.csvm_empty(queue.context, 1000, "i4")
    clferry.copy(x.base_data, cl.SVM(shared), src_queue=queue, dst_queue=queue)
    assert (clferry.to_host(cl.SVM(shared[5:]), queue=queue) == data[5:]).all()
    with pytest.raises(TypeError, match="with_queue"):
        clferry.copy(x.base_data, data)


def test_images_take_arrays_with_a_last_axis_of_channels(queues):
    rgba = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    x, y = (clferry.with_queue(cl.create_image(q.context, 0, rgba, (5, 3)), q) for q in queues)
    data = np.arange(3 * 6 * 4, dtype="f4").reshape(3, 6, 4)
    clferry.copy(cla.to_device(queues[1], data)[:, 1:], x)
    clferry.copy(x, y)
    assert (clferry.to_host(y) == data[:, 1:]).all()
    clferry.copy(data[::-1, :5], y)
    assert (clferry.to_host(y) == data[::-1, :5]).all()
    with pytest.raises(ValueError, match="shape"):
        clferry.copy(data[:, :5, :3], y)
    with pytest.raises(clferry.LayoutError, match="contiguous"):
        clferry.copy(cla.to_device(queues[1], np.zeros((3, 10, 4), "f4"))[:, ::2], y)


@pytest.mark.parametrize(
    ("src", "error", "words"),
    [
        (np.ones((3, 2), "i4"), ValueError, "shape"),
        (np.ones(6, "i4"), ValueError, "shape"),
        (np.ones((2, 3), "f4"), TypeError, "float32"),
        (np.ones((2, 3), ">i4"), TypeError, ">i4.*swap the bytes"),
        (np.ones((2, 3), object), TypeError, "Python objects"),
        (np.ma.ones((2, 3), "i4"), TypeError, "mask"),
        (bytes(23), ValueError, "23 bytes"),
        ([[1, 2, 3], [4, 5, 6]], TypeError, "list is no array"),
    ],
)
def test_ends_that_do_not_fit_are_refused_and_nothing_is_written(queues, src, error, words):
    dst = cla.to_device(queues[0], np.zeros((2, 3), "i4"))
    with pytest.raises(error, match=words):
        clferry.copy(src, dst)
    assert not dst.get().any()


def test_read_only_destinations_and_hopeless_layouts_are_refused(queues):
    x = cla.to_device(queues[0], np.ones(8, "u1"))
    for dst in bytes(8), np.frombuffer(bytes(8), "u1"):
        with pytest.raises(ValueError, match="read-only"):
            clferry.copy(x, dst)
    long = cla.empty(queues[0], 5 << 20, "u1")
    with pytest.raises(clferry.LayoutError, match="same direction"):
        run_exchange(long[::-1], cla.empty_like(long))
    with pytest.raises(ValueError, match="does not lie within"):
        clferry.copy(
            np.zeros((2, 2), "u1"), cla.Array(queues[0], (2, 2), "u1", data=x.data, strides=(7, 1))
        )
    assert x.get().all()


@pytest.mark.parametrize("on_device", [(True, True), (False, True), (True, False), (False, False)])
def test_a_destination_is_refused_exactly_if_its_elements_overlap(queues, on_device):
    rng, refused = random.Random(2), 0
    for _ in range(200):
        shape, strides = (
            [rng.choice(values) for _ in range(2)] for values in ([1, 2, 3], range(9))
        )
        src = np.asarray(rng.choices(range(1, 9999), k=shape[0] * shape[1]), "u2").reshape(shape)
        base, expected = np.zeros(40, "u1"), np.zeros(40, "u1")
        dst = np.ndarray(shape, "u2", base, 0, strides)
        starts = sorted(np.dot(index, strides) for index in np.ndindex(*shape))
        overlaps = bool((np.diff(starts) < 2).any())
        if not overlaps:
            np.ndarray(shape, "u2", expected, 0, strides)[...] = src
        if on_device[1]:
            base, dst = view_on(queues[1], base, dst)
        with pytest.raises(ValueError, match="overlap") if overlaps else contextlib.nullcontext():
            clferry.copy(cla.to_device(queues[0], src) if on_device[0] else src, dst)
        assert (clferry.to_host(base) == expected).all()
        refused += overlaps
    assert 20 < refused < 180


def records(align, seed):
    inner = np.dtype([("tag", "u1"), ("weight", "f4")], align=align)
    fields = [("x", "i8"), ("id", "i4"), ("mask", "u1"), ("pair", inner, 2), ("mass", "i8")]
    made = np.zeros((6, 5), np.dtype(fields, align=align))
    made.view("u1")[...] = np.random.default_rng(seed).integers(1, 100, made.view("u1").shape)
    return made


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("names", [["x", "mass"], ["id"], ["x", "id", "pair", "mass"]])
def test_a_view_of_some_fields_leaves_the_other_fields_alone(queues, align, names):
    new, expected = records(align, 1), records(align, 2)
    expected[names] = new[names]
    there = clferry.to_device(new[names], queues[0])
    transposed = clferry.to_device(np.asfortranarray(new)[names], queues[0])
    for src in new[names], there, transposed, clferry.with_queue(there.data, queues[0]):
        got = records(align, 2)
        clferry.copy(src, got[names])
        assert (got == expected).all()
    got = records(align, 2)
    clferry.copy(memoryview(new[names]), memoryview(got[names]))
    assert (got == expected).all()
    with pytest.raises(clferry.LayoutError, match="other fields"):
        clferry.broadcast(there, [got[names]])
    if "pair" not in names:
        whole = cla.to_device(queues[1], records(align, 2))
        clferry.copy(there, whole.view(there.dtype))
        assert (whole.get() == expected).all()


def test_a_view_that_looks_like_a_c_struct_keeps_its_other_field(queues):
    kind = np.dtype([("x", "f8"), ("id", "i4"), ("flag", "i4")])
    src, old = np.array([(1, 2, -1)] * 4, kind)[["x", "id"]], np.array([(0, 0, 7)] * 4, kind)
    there, raw = cla.to_device(queues[0], old), bytearray(old.tobytes())
    for dst in there.view(src.dtype), np.frombuffer(raw, src.dtype):
        clferry.copy(src, dst)
    assert there.get().tolist() == np.frombuffer(raw, kind).tolist() == [(1, 2, 7)] * 4


def test_whole_records_move_with_their_padding_in_any_call(queues):
    data = records(True, 1)
    there = clferry.to_device(data.view(np.recarray), queues[0]).view(data.dtype)
    pinned = clferry.pinned_empty(data.shape, data.dtype, queues[0])
    dsts = [np.zeros_like(data), pinned[:], clferry.to_host(there), cla.empty_like(there)]
    clferry.broadcast(there, dsts)
    assert all(clferry.to_host(dst).tobytes() == data.tobytes() for dst in dsts)


def test_a_struct_that_opencl_has_aligned_is_whole(queues):
    members = np.dtype([("id", "i4"), ("position", cl.cltypes.float4), ("mass", "f4")])
    struct, _ = cl.tools.match_dtype_to_c_struct(queues[0].device, "particle", members)
    data = np.frombuffer(bytes(range(2 * struct.itemsize)), struct)
    dst = cla.empty(queues[1], 2, struct)
    clferry.broadcast(clferry.to_device(data, queues[0]), [dst])
    assert struct.itemsize == 48 and clferry.to_host(dst).tobytes() == data.tobytes()


def test_new_arrays_keep_their_order_and_their_own_memory(queues):
    data = np.asfortranarray(np.arange(1 << 21, dtype="i4").reshape(1024, -1))
    x = clferry.to_device(data, queues[0])
    first = clferry.to_host(clferry.to_device(x, queues[1]))
    assert x.flags.f_contiguous and first.flags.f_contiguous and (first == data).all()
    address, row = first.ctypes.data, first[3]
    del first
    assert clferry.to_host(x).ctypes.data != address
    del row
    assert address in [made.ctypes.data for made in [clferry.to_host(x), clferry.to_host(x)]]
    with pytest.raises(TypeError, match="CommandQueue"):
        clferry.to_device(data, queues[0].context)


def test_a_pinned_array_outlives_a_change_of_settings(queues):
    pinned = clferry.pinned_empty((300, 1000), "f8", queues[0])
    assert not pinned.any()
    pinned[1] = 7
    x = clferry.to_device(pinned, queues[0])
    try:
        clferry.configure(route="staged", pinned_budget=1 << 16)
        y = cla.empty(queues[1], x.shape, x.dtype)
        assert clferry.copy(x, y).route == clferry.settings().route == "staged"
        for wrong in {"route": "quick"}, {"pinned_budget": 1}, {"timeout": 0}, {"copy_threads": -1}:
            with pytest.raises(ValueError):
                clferry.configure(**wrong)
    finally:
        clferry.configure(route=None, pinned_budget=None)
    clferry.copy(y[1], pinned[2])
    assert pinned.sum() == 14000


def test_devices_are_those_of_pyopencl():
    names = [device.name for platform in cl.get_platforms() for device in platform.get_devices()]
    assert [device.name for device in clferry.devices() if device.has_opencl] == [
        name.strip() for name in names
    ]


def test_compression_shrinks_what_crosses_the_link(queues):
    data = np.arange(100_000, dtype=np.float32)
    src, dst = cla.to_device(queues[0], data), cla.zeros(queues[1], data.shape, data.dtype)
    before = clferry.settings()
    try:
        clferry.configure(compress="always", route="staged")
        report = clferry.copy(src, dst)
        with pytest.raises(ValueError, match="must be one of"):
            clferry.configure(compress="zstd")
    finally:
        clferry.configure(**vars(before))
    assert report.link_bytes < report.bytes / 2
    assert (dst.get() == data).all()
