"""Takes one container apart, and makes another of its type around new children."""

import collections
import contextlib
import copy
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(slots=True)
class Branch:
    """A container's children, and the call that makes one like it from new children."""

    children: list[Any]
    remake: Callable[[list[Any]], Any]
    is_always_remade: bool = False
    """Otherwise the container itself is kept if none of its children has changed."""
    moved_in_place: Sequence[Any] = ()
    """The arrays that `remake` changes, which stay themselves wherever else they are in the tree."""


def split_container(node: Any) -> Branch | None:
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
