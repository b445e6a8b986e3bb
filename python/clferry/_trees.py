"""Takes nested containers apart, and makes them again, each of its own type, around new leaves."""

import collections
import contextlib
import copy
import dataclasses
import functools
import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# Leaves that need no second look.
_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])


@dataclasses.dataclass(slots=True)
class Branch:
    """A container's children, and the call that makes one like it from new children."""

    children: list[Any]
    remake: Callable[[list[Any]], Any]
    is_always_remade: bool = False
    """Otherwise the container itself is kept if none of its children has changed."""
    moved_in_place: Sequence[Any] = ()
    """The arrays that `remake` changes, which stay themselves wherever else they are in the tree."""


class Tree:
    """`arrays` are the leaves for which `is_array` holds. `split` is asked before the usual containers."""

    def __init__(
        self, root: Any, is_array: Callable[[Any], bool], split: Callable[[Any], Branch | None]
    ) -> None:
        self._root, self._is_array, self._split = root, is_array, split
        self.arrays: list[Any] = []
        # By the ID of a node, which its parent's branch keeps alive. A leaf has None.
        self._branches: dict[int, Branch | None] = {}
        self._ancestors: set[int] = set()
        # The containers that their own descendants refer to.
        self._in_cycles: set[int] = set()
        self._made: dict[int, Any] = {}
        self._visit(root)
        if self._made:
            self.arrays = [array for array in self.arrays if id(array) not in self._made]

    def has_only_a_root(self) -> bool:
        return self._branches.get(id(self._root)) is None

    def _visit(self, node: Any) -> None:
        if type(node) in _ATOMS:
            return
        if id(node) in self._ancestors:
            self._in_cycles.add(id(node))
        if id(node) in self._branches:
            return
        if self._is_array(node):
            self._branches[id(node)] = None
            self.arrays.append(node)
            return
        branch = self._branches[id(node)] = self._split(node) or _split(node)
        if branch is not None:
            self._made.update((id(array), array) for array in branch.moved_in_place)
            self._ancestors.add(id(node))
            for child in branch.children:
                self._visit(child)
            self._ancestors.remove(id(node))

    def remake(self, copies: list[Any], change_other: Callable[[Any], Any]) -> Any:
        """The tree with `copies` in place of its arrays. It can be called only once."""
        self._made.update(zip(map(id, self.arrays), copies, strict=True))
        self.arrays.clear()
        return self._remake(self._root, change_other)

    def _remake(self, node: Any, change_other: Callable[[Any], Any]) -> Any:
        if type(node) in _ATOMS:
            return node
        if id(node) in self._made:
            return self._made[id(node)]
        self._made[id(node)] = node
        if (branch := self._branches[id(node)]) is None:
            self._made[id(node)] = change_other(node)
        else:
            new = [self._remake(child, change_other) for child in branch.children]
            if branch.is_always_remade or not all(map(operator.is_, new, branch.children)):
                if id(node) in self._in_cycles:
                    raise ValueError(
                        f"this {type(node).__name__} contains itself, so it is no tree"
                    )
                self._made[id(node)] = branch.remake(new)
        return self._made[id(node)]


def _split(node: Any) -> Branch | None:
    if isinstance(node, Mapping):
        # JAX's libraries have mappings that wrap their values as these are read.
        if not isinstance(node, dict | collections.UserDict) and (branch := _split_pytree(node)):
            return branch
        items = dict(node.items())
        return Branch(list(items.values()), functools.partial(_remake_mapping, node, items))
    if isinstance(node, tuple):
        return Branch(list(node), functools.partial(_remake_tuple, node))
    if isinstance(node, list | collections.deque | collections.UserList):
        return Branch(list(node), functools.partial(_remake_list, node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        # `__post_init__` may have set further attributes.
        return _split_attributes(
            node, list(dict.fromkeys([*names, *getattr(node, "__dict__", ())]))
        )
    if isinstance(node, types.SimpleNamespace):
        return _split_attributes(node, list(vars(node)))
    return _split_pytree(node)


def _split_attributes(node: Any, names: list[str]) -> Branch:
    def remake(values: list[Any]) -> Any:
        made = copy.copy(node)
        made = object.__new__(type(node)) if made is node else made
        for name, value in zip(names, values, strict=True):
            # This also serves a class that is frozen.
            object.__setattr__(made, name, value)
        return made

    return Branch([getattr(node, name) for name in names], remake)


def _split_pytree(node: Any) -> Branch | None:
    """Any class can register itself with JAX as a container."""
    if (tree_util := getattr(sys.modules.get("jax"), "tree_util", None)) is None:
        return None
    leaves, structure = tree_util.tree_flatten(node)
    is_leaf = len(leaves) == 1 and leaves[0] is node
    return None if is_leaf else Branch(leaves, structure.unflatten)


def _remake_tuple(node: Any, values: list[Any]) -> Any:
    kind = type(node)
    if hasattr(kind, "n_fields"):  # It is a structure of C's, such as the result of `torch.max`.
        return kind(values)
    # A subclass's own constructor may take anything.
    made = tuple.__new__(kind, values)
    if hasattr(node, "__dict__"):
        _copy_attributes(node, made, dict(zip(map(id, node), values, strict=True)))
    return made


def _remake_list(node: Any, values: list[Any]) -> Any:
    made = copy.copy(node)
    made.clear()
    made.extend(values)
    return made


def _remake_mapping(node: Any, items: dict[Any, Any], values: list[Any]) -> Any:
    new = dict(zip(items, values, strict=True))
    if type(node) is dict:
        return new
    changes = {id(items[key]): value for key, value in new.items() if value is not items[key]}
    # A mapping has no common constructor. One that none of these suits, such as a file, becomes a dict.
    for make in _assign_to_copy, _copy_around, _construct:
        with contextlib.suppress(Exception):
            made = make(node, new, changes)
            if made is not node and _holds(made, new, may_wrap=make is not _copy_around):
                return made
    return new


def _holds(mapping: Any, items: dict[Any, Any], may_wrap: bool) -> bool:
    """A mapping that has been given containers `may_wrap` them in classes of its own."""
    return len(mapping) == len(items) and all(
        mapping[key] is value or may_wrap and isinstance(value, Mapping | list | tuple)
        for key, value in items.items()
    )


def _assign_to_copy(node: Any, new: dict[Any, Any], changes: dict[int, Any]) -> Any:
    """The copy of any other class might share its items with the original."""
    if not isinstance(node, dict | collections.UserDict):
        raise TypeError
    if (made := copy.copy(node)) is node:
        raise TypeError
    for key, value in new.items():
        made[key] = value
    if hasattr(node, "__dict__"):
        _copy_attributes(made, made, changes)
    return made


def _copy_around(node: Any, _: dict[Any, Any], changes: dict[int, Any]) -> Any:
    """`deepcopy` takes what its memo names as the copy of each value."""
    attributes = getattr(node, "__dict__", {}).values()
    shared = [value for value in attributes if not isinstance(value, Mapping | list | tuple)]
    return copy.deepcopy(node, {id(value): value for value in [*shared, *node.values()]} | changes)


def _construct(node: Any, new: dict[Any, Any], _: dict[int, Any]) -> Any:
    return type(node)(new)


def _copy_attributes(node: Any, made: Any, changes: dict[int, Any]) -> None:
    """Some containers have their items as attributes too."""
    vars(made).update({name: changes.get(id(value), value) for name, value in vars(node).items()})
