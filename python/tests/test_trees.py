"""Nested containers in `to_device` and `to_host`."""

import collections
import dataclasses
import threading
import types
from collections.abc import Mapping, MutableMapping

import clferry
import numpy as np
import pyopencl.array as cla
import pytest
from conftest import held_fill

Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    name: str


@dataclasses.dataclass
class Derived:
    given: dataclasses.InitVar[object]
    name: str

    def __post_init__(self, given):
        self.x = given


class Encoding(collections.UserDict):
    x = property(lambda self: self["x"])


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(Mapping):
    def __init__(self, label, **items):
        self.label, self._items = label, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Wrapper(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


class Lenient(dict):
    __getattr__ = dict.get


class Rewrapping(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, Rewrapping(value) if isinstance(value, dict) else value)


class Point(tuple):
    def __new__(cls, x, name):
        return super().__new__(cls, (x, name))


class Layers(list):
    pass


def by_key(node):
    return node["x"]


def by_position(node):
    return node[0]


def by_attribute(node):
    return node.x


@pytest.mark.parametrize(
    ("make", "find"),
    [
        (lambda x: {"x": x, "name": "a"}, by_key),
        (lambda x: collections.OrderedDict(name="a", x=x), by_key),
        (lambda x: collections.defaultdict(list, x=x), by_key),
        (lambda x: collections.ChainMap({"name": "a"}, {"x": x}), by_key),
        (lambda x: types.MappingProxyType({"x": x}), by_key),
        (lambda x: ReadOnly("a", x=x), by_key),
        (lambda x: Wrapper("a", x=x), by_key),
        (lambda x: Lenient(x=x), by_key),
        (lambda x: Rewrapping(x=x), by_key),
        (lambda x: Encoding(x=x), by_attribute),
        (lambda x: Attributes(x=x), by_attribute),
        (lambda x: Pair(x, "a"), by_attribute),
        (lambda x: Frozen(x, "a"), by_attribute),
        (lambda x: Derived(x, "a"), by_attribute),
        (lambda x: types.SimpleNamespace(x=x), by_attribute),
        (lambda x: (x, "a"), by_position),
        (lambda x: Point(x, "a"), by_position),
        (lambda x: Layers([x, "a"]), by_position),
        (lambda x: collections.deque([x], maxlen=3), by_position),
    ],
)
def test_a_container_keeps_its_type_and_the_original_is_unchanged(queues, make, find):
    data = np.arange(5)
    inner = make(data)
    outer = make(inner)
    there = clferry.to_device(outer, queues[0])
    back = clferry.to_host(there)
    assert {type(node) for node in (there, find(there), back, find(back))} == {type(outer)}
    assert isinstance(find(find(there)), cla.Array) and find(find(back)).tolist() == [0, 1, 2, 3, 4]
    assert find(outer) is inner and find(inner) is data
    for name in "label", "name", "default_factory", "maxlen":
        assert getattr(back, name, None) == getattr(outer, name, None)


def test_an_archive_becomes_a_dict(queues, tmp_path):
    np.savez(tmp_path / "saved.npz", x=np.arange(3), y=np.ones(2))
    with np.load(tmp_path / "saved.npz") as archive:
        there = clferry.to_device(archive, queues[0])
    assert {key: value.get().tolist() for key, value in there.items()} == {
        "x": [0, 1, 2],
        "y": [1, 1],
    }


def test_what_is_no_array_of_numbers_passes_through(queues):
    names, dates = np.array(["a.png", "b.png"]), np.array(["2020-01-01"], "M8[D]")
    others = ["a", b"b", None, 3, 2.5, np.float32(2), names, names.astype(object), dates, {1}, len]
    family, column = (
        {"name": "a"},
        {"__array__": np.ones, "dtype": np.dtype("f4"), "to_numpy": None},
    )
    family["parent"] = [family]
    others += [Pair("a", [1]), Frozen, cla.Array, family, type("Column", (), column)()]
    others.append(np.zeros(2, [("x", "f4"), ("name", object)]))
    found = clferry.to_device([np.ones(2), *others], queues[0])
    assert all(new is old for new, old in zip(found[1:], others, strict=True))
    assert [clferry.to_host(leaf) for leaf in ("a", None, 3, [], {})] == ["a", None, 3, [], {}]
    with pytest.raises(TypeError, match="object is no array"):
        clferry.to_device(object(), queues[0])


def test_tied_arrays_and_shared_containers_stay_so(queues, each_way):
    data = np.arange(12).reshape(3, 4)
    shared = [data]
    found = clferry.to_device([shared, shared, data[...], data[1:], data.T], queues[0])
    assert found[0] is found[1] and found[0][0] is found[2]
    assert (found[3].get() == data[1:]).all() and (found[4].get() == data.T).all()
    shared.append(shared)
    with pytest.raises(ValueError, match="contains itself"):
        clferry.to_host(shared)


def test_the_long_arrays_move_as_one_transfer(queues, transfers):
    tree = {n: [np.full(1 << 17, n), np.full(3, n)] for n in range(9)}
    back = clferry.to_host(clferry.to_device(tree, queues[0]))
    assert all(np.array_equal(*pair) for n in tree for pair in zip(tree[n], back[n], strict=True))
    assert [count for count in transfers if count > 1] == [9, 9]


def test_each_leaf_follows_its_own_queue(queues, each_way):
    x, y = (cla.zeros(queue, 1000, "i4") for queue in queues)
    with held_fill(x.queue, x, 7) as first, held_fill(y.queue, y, 8) as second:
        threading.Timer(0.05, first).start()
        threading.Timer(0.1, second).start()
        found = clferry.to_host([x, clferry.with_queue(y.data, y.queue), x[::-2]])
    assert [set(array.view("i4")) for array in found] == [{7}, {8}, {7}]
    found = clferry.to_host([x.with_queue(None), x.data], queue=x.queue)
    assert [set(array.view("i4")) for array in found] == [{7}, {7}]
