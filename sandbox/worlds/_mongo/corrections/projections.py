"""`$project`, `$addFields` and a find's projection.

mongomock misreads nested and computed fields in all three, and changes its input.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sandbox.worlds._mongo.corrections.expressions import evaluator
from sandbox.worlds._mongo.corrections.filters import is_operators, item_matcher
from sandbox.worlds._mongo.corrections.operators import slice_of
from sandbox.worlds._mongo.corrections.values import (
    MISSING,
    NUMBER,
    Document,
    kind,
    split,
    spread,
    truthy,
)
from sandbox.worlds._mongo.errors import Refused, Rejected

Reshape = Callable[[Document], Document]
# Field names lead to subtrees, to a flag, or to a function that computes the field.
Tree = dict[str, Any]


def projector(spec: Document, variables: Document) -> Reshape:
    """`$project`."""
    if not spec:
        raise Rejected(51272, "projection specification must have at least one field")
    leaves = [
        (path, truthy(leaf) if type(leaf) in (bool, *NUMBER) else evaluator(leaf, variables))
        for path, leaf in _leaves(spec)
    ]
    keeps = {leaf is not False for path, leaf in leaves if path != "_id" or callable(leaf)}
    if len(keeps) > 1:
        raise Rejected(31254, "Cannot mix inclusion and exclusion in a projection")
    tree = _tree(leaves)
    if keeps == {False} or (not keeps and tree["_id"] is False):
        return partial(_exclude, tree)
    tree.setdefault("_id", True)
    return lambda doc: _compute(tree, doc, _include(tree, doc))


def field_adder(spec: Document, variables: Document) -> Reshape:
    """`$addFields`."""
    tree = _tree([(path, evaluator(leaf, variables)) for path, leaf in _leaves(spec, empty=True)])
    return lambda doc: _compute(tree, doc, doc)


def find_projector(spec: Document) -> Reshape:
    """A find's projection, which also knows `$slice` and `$elemMatch` on top-level fields."""
    plain, cuts = dict(spec), {}
    for path, leaf in _leaves(spec):
        if isinstance(leaf, dict) and leaf.keys() & {"$slice", "$elemMatch"}:
            if "." in path or len(leaf) > 1 or any(key.startswith(f"{path}.") for key in spec):
                raise Refused(f"$slice or $elemMatch in a projection with the nested {path}")
            cuts[path] = _cut(plain.pop(path))
    picked = [path for path in cuts if "$elemMatch" in spec[path]]
    keeps = [truthy(v) or v is None for path, v in _leaves(plain) if path != "_id" or truthy(v)]
    if picked and not all(keeps):
        raise Refused("$elemMatch in a projection that excludes fields")
    if picked or (keeps and all(keeps)):
        plain |= dict.fromkeys(cuts, 1)
    project = projector(plain, {}) if plain else dict

    def reshape(doc: Document) -> Document:
        doc = project(doc)
        for path in [path for path in cuts if path in doc]:
            old = doc.pop(path) if path in picked else doc[path]  # MongoDB puts a pick last
            doc = with_field(doc, [path], cuts[path](old))
        return doc

    return reshape


def with_field(value: Any, parts: list[str], new: Any) -> Document:
    """A copy of a document with one field set, or removed if `new` is MISSING."""
    doc = dict(value) if isinstance(value, dict) else {}
    doc[parts[0]] = with_field(doc.get(parts[0]), parts[1:], new) if parts[1:] else new
    if doc[parts[0]] is MISSING:
        del doc[parts[0]]
    return doc


def _cut(spec: Document) -> Callable[[Any], Any]:
    if "$elemMatch" in spec:
        matches = item_matcher(spec["$elemMatch"])
        return lambda v: (isinstance(v, list) and list(filter(matches, v))[:1]) or MISSING
    bounds = spread([spec["$slice"]])
    if isinstance(spec["$slice"], list) and len(bounds) != 2:
        raise Refused(f"the projection {spec!r}")
    slice_of([], *bounds)  # refuses bad bounds, whatever the documents
    return lambda v: slice_of(v, *bounds) if isinstance(v, list) else v


def _leaves(spec: Document, prefix: str = "", *, empty: bool = False) -> Iterator[tuple[str, Any]]:
    for key, value in spec.items():
        if value == {} and not empty:
            raise Refused(f"an empty sub-projection ({prefix}{key})")
        if prefix and "." in key:
            raise Refused(f"a dotted name inside {prefix[:-1]}")
        if isinstance(value, dict) and value and not is_operators(value):
            yield from _leaves(value, f"{prefix}{key}.", empty=empty)
        else:
            yield prefix + key, value


def _tree(leaves: list[tuple[str, Any]]) -> Tree:
    tree: Tree = {}
    for path, leaf in leaves:
        node: Any = tree
        *parents, last = split(path)
        for part in parents:
            node = node.setdefault(part, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or last in node:
            raise Rejected(31250, f"Path collision at {path}")
        node[last] = leaf
    return tree


def _include(tree: Tree, value: Any) -> Any:
    if isinstance(value, list):
        return [_include(tree, item) for item in value if _descends(tree, item)]
    return {
        key: item if node is True else _include(node, item)
        for key, item in value.items()
        if (node := tree.get(key)) is True
        or (isinstance(node, dict) and item is not None and _descends(node, item))
    }


def _descends(tree: Tree, value: Any) -> bool:
    if kind(value) not in ("object", "array") and _computes(tree):
        raise Refused("a nested computed field in $project, over a value that is no document")
    return isinstance(value, dict | list)


def _exclude(tree: Tree, value: Any) -> Any:
    if isinstance(value, list):
        return [_exclude(tree, item) for item in value]
    if kind(value) != "object":
        return value
    return {
        key: _exclude(node, item) if isinstance(node, dict) else item
        for key, item in value.items()
        if (node := tree.get(key)) is not False
    }


def _computes(node: Any) -> bool:
    return any(map(_computes, node.values())) if isinstance(node, dict) else callable(node)


def _compute(tree: Tree, root: Document, value: Any) -> Any:
    if isinstance(value, list):
        return [_compute(tree, root, item) for item in value]
    doc = dict(value) if isinstance(value, dict) else {}
    for key, node in tree.items():
        if _computes(node):
            doc[key] = node(root) if callable(node) else _compute(node, root, doc.get(key))
    return {key: item for key, item in doc.items() if item is not MISSING}
