"""Trees of dicts, lists and tuples, as used by nested meta features and batches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

# The keys and indices from the root of a tree to one of its nodes.
type Path = tuple[Any, ...]


def iterate_leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Mapping):
        for key, child in tree.items():
            yield from iterate_leaves(child, (*path, key))
    elif isinstance(tree, list | tuple):
        for index, child in enumerate(tree):
            yield from iterate_leaves(child, (*path, index))
    else:
        yield path, tree


def format_path(path: Path) -> str:
    return "/".join(map(str, path))


def get_setting(tree: Any, path: Path) -> Any:
    """Returns the setting in `tree` for the leaf at `path` or an ancestor, or None."""
    for key in path:
        if isinstance(tree, Mapping):
            tree = tree.get(key)
        elif isinstance(tree, list | tuple) and key in range(len(tree)):
            tree = tree[key]
    return tree


def build_tree(tree: Any, get_leaf: Callable[[Path], Any], path: Path = ()) -> Any:
    """Returns the structure of `tree`, with each leaf replaced by `get_leaf(path)`."""
    if isinstance(tree, Mapping):
        return {key: build_tree(tree[key], get_leaf, (*path, key)) for key in tree}
    if not isinstance(tree, list | tuple):
        return get_leaf(path)
    children = [build_tree(child, get_leaf, (*path, i)) for i, child in enumerate(tree)]
    return getattr(tree, "_make", type(tree))(children)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves = dict(iterate_leaves(tree))
    return build_tree(tree, lambda path: function(leaves[path]))


def nest_features(flat: dict[str, Any], nested: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces keys such as "a/b" in `flat`, in place, by the trees in `nested`."""
    for key, tree in nested.items():
        flat[key] = build_tree(tree, lambda path: flat.pop(format_path(path)), (key,))
    return flat
