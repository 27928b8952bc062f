"""Aggregation stages and projections. A pipeline is checked as a whole before any of it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from bson import Int64

from sandbox.worlds._mongo.query import Refused, Rejected, expressions, filters
from sandbox.worlds._mongo.query.expressions import SUMMARIES, evaluator, slice_of, unless_optimised
from sandbox.worlds._mongo.query.filters import is_operators, item_matcher
from sandbox.worlds._mongo.query.values import (
    MISSING,
    NUMBER,
    Document,
    Rank,
    kind,
    nullish,
    or_null,
    rank,
    reach,
    sorter,
    split,
    spread,
    truthy,
    unique,
    whole,
)

Stage = Callable[[list[Document]], list[Document]]
Reshape = Callable[[Document], Document]
# Field names lead to subtrees, to a flag, or to a function that computes the field.
Tree = dict[str, Any]

_ACCUMULATORS: dict[str, Callable[[list[Any]], Any]] = {
    **SUMMARIES,
    "$first": lambda values: or_null(values[0]),
    "$last": lambda values: or_null(values[-1]),
    "$push": lambda values: [value for value in values if value is not MISSING],
    "$addToSet": lambda values: unique(value for value in values if value is not MISSING),
}


@dataclass(frozen=True)
class Context:
    """What a stage can see besides its input: other collections, and a `$lookup`'s variables."""

    read: Callable[[str], list[Document]]
    variables: Document = field(default_factory=dict)


def pipeline(stages: Any, context: Context) -> Stage:
    """Check `stages`, and return the function that runs them."""
    if not isinstance(stages, list) or not all(isinstance(s, dict) and len(s) == 1 for s in stages):
        raise Rejected(40323, "A pipeline stage specification must contain exactly one field.")
    names = [next(iter(stage)) for stage in stages]
    steps = [_stage(name, stage[name], context) for name, stage in zip(names, stages, strict=True)]

    def run(docs: list[Document]) -> list[Document]:
        for at, step in enumerate(steps):
            # Other later stages may move ahead of this one, or leave its failing field unused.
            sure = names[at + 1 :] in ([], ["$sort"])
            with nullcontext() if sure else unless_optimised(names[at]):
                docs = step(docs)
        return docs

    return run


def _stage(name: str, spec: Any, context: Context) -> Stage:
    variables = context.variables
    match name, spec:
        case "$match", dict():
            matches = filters.matcher(spec, variables)
            return lambda docs: list(filter(matches, docs))
        case "$project", dict():
            return _each(projector(spec, variables))
        case "$addFields" | "$set", dict():
            return _each(field_adder(spec, variables))
        case "$unset", str() | [str(), *_]:
            paths = spread([spec])
            if len(set(paths)) == len(paths):
                return _stage("$project", dict.fromkeys(paths, 0), context)
        case "$replaceRoot", {"newRoot": root} if len(spec) == 1:
            return _stage("$replaceWith", root, context)
        case "$replaceWith", _:
            return _each(partial(_new_root, evaluator(spec, variables)))
        case "$sort", dict():
            return sorter(spec)
        case "$limit" | "$skip", _:
            if (count := whole(spec, name)) < (name == "$limit"):
                raise Rejected(15958, f"invalid argument to {name} stage: {count}")
            return lambda docs: docs[:count] if name == "$limit" else docs[count:]
        case "$count", str() if split(spec) == [spec] != ["_id"]:
            return lambda docs: docs and [{spec: len(docs)}]
        case "$group", {"_id": key, **fields}:
            return _group(_group_key(key, variables), fields, variables)
        case "$sortByCount", _ if filters.is_operators(spec) or str(spec).startswith("$"):
            group = {"$group": {"_id": spec, "count": {"$sum": 1}}}
            return pipeline([group, {"$sort": {"count": -1}}], context)
        case "$unwind", str():
            return _stage(name, {"path": spec}, context)
        case "$unwind", {"path": str(path), **options} if path.startswith("$"):
            return _unwind(split(path[1:]), options)
        case "$lookup", {"from": str(source), "as": str(target), **options} if split(source):
            return _lookup(source, split(target), options, context)
        case "$unionWith", str() if split(spec):
            return lambda docs: docs + context.read(spec)
        case "$facet", dict() if spec and all(split(key) == [key] and spec[key] for key in spec):
            facets = {key: _inner(name, stages, context) for key, stages in spec.items()}
            return lambda docs: [{key: facet(docs) for key, facet in facets.items()}]
    raise Refused(f"the stage {name} (given {spec!r})")


def _each(reshape: Reshape) -> Stage:
    return lambda docs: list(map(reshape, docs))


def _inner(name: str, stages: Any, context: Context) -> Stage:
    run = pipeline(stages, context)
    if name == "$facet" and any(name in stage for stage in stages):
        raise Refused("a $facet inside a $facet")
    return unless_optimised(name)(run)


def _new_root(evaluate: expressions.Evaluate, doc: Document) -> Document:
    if not isinstance(root := evaluate(doc), dict):
        raise Rejected(40228, "'newRoot' expression must evaluate to an object")
    return root


def _group_key(spec: Any, variables: Document) -> expressions.Evaluate:
    """A missing key is null, and so is the missing field of a key that has only that one."""
    evaluate = evaluator(spec, variables)
    fields = spec if isinstance(spec, dict) and not filters.is_operators(spec) else {}
    if any(type(value) in (bool, *NUMBER) for value in fields.values()):
        raise Rejected(17390, "$group does not support inclusion-style expressions")
    if len(fields) == 1:
        return lambda doc: evaluate(doc) or dict.fromkeys(fields)
    return lambda doc: or_null(evaluate(doc))


def _group(key: expressions.Evaluate, fields: Any, variables: Document) -> Stage:
    accumulators = {name: _accumulator(name, spec, variables) for name, spec in fields.items()}

    def run(docs: list[Document]) -> list[Document]:
        groups: dict[Rank, tuple[Any, list[Document]]] = {}
        for doc in docs:
            value = key(doc)
            groups.setdefault(rank(value), (value, []))[1].append(doc)
        return [
            {"_id": value} | {name: summarise(members) for name, summarise in accumulators.items()}
            for _, (value, members) in sorted(groups.items())
        ]

    return run


def _accumulator(name: str, spec: Any, variables: Document) -> Callable[[list[Document]], Any]:
    if spec == {"$count": {}}:
        spec = {"$sum": 1}
    if split(name) != [name] or not filters.is_operators(spec) or len(spec) > 1:
        raise Rejected(40234, f"The field '{name}' must be an accumulator object")
    [(operator, expression)] = spec.items()
    if operator not in _ACCUMULATORS:
        raise Refused(f"the accumulator {operator}")
    if isinstance(expression, list):
        raise Rejected(40237, f"The {operator} accumulator is a unary operator")
    evaluate = evaluator(expression, variables)
    if operator in ("$first", "$last"):
        evaluate = unless_optimised(operator)(evaluate)
    return lambda docs: _ACCUMULATORS[operator](list(map(evaluate, docs)))


def _unwind(parts: list[str], options: Any) -> Stage:
    preserve = options.pop("preserveNullAndEmptyArrays", False)
    index = split(options.pop("includeArrayIndex")) if "includeArrayIndex" in options else None
    if options or not isinstance(preserve, bool):
        raise Refused(f"$unwind with {options or preserve!r}")

    def copies(doc: Document) -> Iterable[tuple[Int64 | None, Document]]:
        value: Any = doc
        for part in parts:
            value = value.get(part, MISSING) if isinstance(value, dict) else MISSING
        if value == []:
            return [(None, with_field(doc, parts, MISSING))] if preserve else []
        if isinstance(value, list):
            return [(Int64(at), with_field(doc, parts, item)) for at, item in enumerate(value)]
        return [(None, doc)] if preserve or not nullish(value) else []

    return lambda docs: [
        with_field(copy, index, at) if index else copy for doc in docs for at, copy in copies(doc)
    ]


def _lookup(source: str, target: list[str], options: Any, context: Context) -> Stage:
    joins = options.keys() - {"let", "pipeline"}
    if joins not in (set(), {"localField", "foreignField"}) or not (
        "pipeline" in options or (joins and "let" not in options)
    ):
        raise Refused(f"$lookup with {', '.join(options) or 'no condition'}")
    paths = [split(options[key]) for key in ("localField", "foreignField") if joins]
    if any(part.isdecimal() for parts in paths for part in parts):
        raise Refused("$lookup on a position in an array")
    expressions.check_variables(options.get("let", {}))
    let = {key: evaluator(item, context.variables) for key, item in options.get("let", {}).items()}

    def refine(doc: Document) -> Stage:
        with unless_optimised("$lookup"):
            bound = context.variables | {key: evaluate(doc) for key, evaluate in let.items()}
        return _inner("$lookup", options.get("pipeline", []), replace(context, variables=bound))

    unbound = context.variables | dict.fromkeys(let, expressions.UNKNOWN)
    _inner("$lookup", options.get("pipeline", []), replace(context, variables=unbound))

    def run(docs: list[Document]) -> list[Document]:
        foreign = context.read(source)
        join = _join(foreign, *paths) if paths else lambda _: foreign
        return [with_field(doc, target, refine(doc)(join(doc))) for doc in docs]

    return run


def _join(
    foreign: list[Document], local_path: list[str], foreign_path: list[str]
) -> Callable[[Document], list[Document]]:
    places: dict[Rank, list[int]] = defaultdict(list)
    for at, doc in enumerate(foreign):
        found = list(reach(doc, foreign_path))
        for value in (*found, *spread(found)):
            places[rank(or_null(value))].append(at)

    def join(doc: Document) -> list[Document]:
        values = [value for value in spread(reach(doc, local_path)) if value is not MISSING]
        hits = sorted({at for value in values or [None] for at in places[rank(value)]})
        if foreign_path == ["_id"]:  # MongoDB reads these from the index, in its order.
            hits.sort(key=lambda at: rank(foreign[at]["_id"]))
        return [foreign[at] for at in hits]

    return join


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
