"""Finds the arrays in nested containers, and makes those again around new arrays."""

import operator
from collections.abc import Callable
from typing import Any

from ._containers import Branch, split_container

# Leaves that need no second look.
_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])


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
        branch = self._branches[id(node)] = self._split(node) or split_container(node)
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
