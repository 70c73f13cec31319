"""Trees: dicts, lists and tuples nested to any depth. Whatever else they hold is a leaf."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def tree_map(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """A tree of `fn(leaf, ...)`, which also gets the leaf in the same place of each other tree.

    Example:
        >>> mlx.tree_map(lambda p, g: p - g, {"w": [5, 7]}, {"w": [1, 2]})
        {'w': [4, 5]}
    """
    if isinstance(tree, Mapping):
        if not all(isinstance(other, Mapping) and other.keys() == tree.keys() for other in rest):
            raise ValueError(f"the trees differ where the first has the keys {list(tree)}")
        return {key: tree_map(fn, tree[key], *(other[key] for other in rest)) for key in tree}
    if not isinstance(tree, list | tuple):
        return fn(tree, *rest)
    if not all(isinstance(other, list | tuple) and len(other) == len(tree) for other in rest):
        raise ValueError(f"the trees differ where the first has {len(tree)} items")
    items = [tree_map(fn, *branches) for branches in zip(tree, *rest, strict=True)]
    return getattr(tree, "_make", type(tree))(items)  # A named tuple has _make.


def is_nested(tree: Any) -> bool:
    """Whether it is more than a leaf or a plain sequence of leaves."""
    branches = tree if isinstance(tree, list | tuple) else ()
    return isinstance(tree, Mapping) or any(isinstance(b, Mapping | list | tuple) for b in branches)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def rebuilt(tree: Any, new_leaves: Iterable[Any]) -> Any:
    """A tree in the form of `tree`, with other leaves."""
    remaining = iter(new_leaves)
    return tree_map(lambda _: next(remaining), tree)
