"""Aggregation stages and projections. A pipeline is checked as a whole before any of it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any

from bson import Int64

from sandbox.worlds._mongo.query import Document, Refused, Rejected, unless_optimised, values
from sandbox.worlds._mongo.query.expressions import Evaluate, evaluator, unknown
from sandbox.worlds._mongo.query.filters import is_operators, item_matcher, matcher
from sandbox.worlds._mongo.query.operators import SUMMARIES, slice_of
from sandbox.worlds._mongo.query.values import MISSING, NUMBER, or_null, rank, split, spread, truthy

Stage = Callable[[list[Document]], list[Document]]
Read = Callable[[str], list[Document]]  # another collection's documents
Tree = dict[str, Any]  # field names lead to subtrees, to a flag, or to what computes the field

_LOOKUPS = {"pipeline", "let pipeline", "foreignField localField"}
_LOOKUPS |= {"foreignField localField pipeline", "foreignField let localField pipeline"}
_ACCUMULATORS: dict[str, Callable[[list[Any]], Any]] = SUMMARIES | {
    "$first": lambda items: or_null(items[0]),
    "$last": lambda items: or_null(items[-1]),
    "$push": lambda items: [item for item in items if item is not MISSING],
    "$addToSet": lambda items: values.unique(item for item in items if item is not MISSING),
}


def pipeline(stages: Any, read: Read, variables: Document) -> Stage:
    """Check `stages`, and return the function that runs them."""
    if not isinstance(stages, list) or not all(isinstance(s, dict) and len(s) == 1 for s in stages):
        raise Rejected(40323, "A pipeline stage specification must contain exactly one field.")
    names, steps = [next(iter(stage)) for stage in stages], []
    for at, name in enumerate(names):
        step = _stage(name, stages[at][name], read, variables)
        # Other later stages may move ahead of this one, or leave its failing field unused.
        steps.append(step if names[at + 1 :] in ([], ["$sort"]) else unless_optimised(name, step))
    return partial(reduce, lambda docs, step: step(docs), steps)


def _stage(name: str, spec: Any, read: Read, variables: Document) -> Stage:
    match name, spec:
        case "$match", dict():
            matches = matcher(spec, variables)
            return lambda docs: list(filter(matches, docs))
        case "$project", dict():
            return _each(_projector(spec, variables))
        case "$addFields" | "$set", dict():
            tree = _tree((p, evaluator(leaf, variables)) for p, leaf in _leaves(spec, empty=True))
            return _each(lambda doc: _compute(tree, doc, doc))
        case "$unset", str() | [str(), *_] if len(set(paths := spread([spec]))) == len(paths):
            return _each(_projector(dict.fromkeys(paths, 0), variables))
        case ("$replaceRoot", {"newRoot": _}) | ("$replaceWith", _):
            [root] = spec.values() if name == "$replaceRoot" else [spec]
            return _each(partial(_new_root, evaluator(root, variables)))
        case "$sort", dict():
            return values.sorter(spec)
        case "$limit" | "$skip", _:
            if (count := values.whole(spec, name)) < (name == "$limit"):
                raise Rejected(15958, f"invalid argument to {name} stage: {count}")
            return lambda docs: docs[:count] if name == "$limit" else docs[count:]
        case "$count", str() if split(spec) == [spec] != ["_id"]:
            return lambda docs: docs and [{spec: len(docs)}]
        case "$group", {"_id": key, **fields}:
            return _group(key, fields, variables)
        case "$sortByCount", _ if is_operators(spec) or str(spec).startswith("$"):
            group = {"$group": {"_id": spec, "count": {"$sum": 1}}}
            return pipeline([group, {"$sort": {"count": -1}}], read, variables)
        case "$unwind", str():
            return _stage(name, {"path": spec}, read, variables)
        case "$unwind", {"path": str(path), **options} if path.startswith("$"):
            return _unwind(split(path[1:]), options)
        case "$lookup", {"from": str(source), "as": str(target), **options} if split(source):
            return _lookup(source, split(target), options, read, variables)
        case "$unionWith", str() if split(spec):
            return lambda docs: docs + read(spec)
        case "$facet", dict() if spec and all(split(key) == [key] and spec[key] for key in spec):
            facets = {key: pipeline(stages, read, variables) for key, stages in spec.items()}
            if not any(name in stage for stages in spec.values() for stage in stages):
                return unless_optimised(name, lambda of: [{k: f(of) for k, f in facets.items()}])
    raise Refused(f"the stage {name} (given {spec!r})")


def _each(reshape: Evaluate) -> Stage:
    return lambda docs: list(map(reshape, docs))


def _new_root(evaluate: Evaluate, doc: Document) -> Document:
    if not isinstance(root := evaluate(doc), dict):
        raise Rejected(40228, "'newRoot' expression must evaluate to an object")
    return root


def _group(by: Any, fields: Any, variables: Document) -> Stage:
    key, named = evaluator(by, variables), by if type(by) is dict and not is_operators(by) else {}
    if any(type(value) in (bool, *NUMBER) for value in named.values()):
        raise Rejected(17390, "$group does not support inclusion-style expressions")
    accumulators = {name: _accumulator(name, spec, variables) for name, spec in fields.items()}

    def run(docs: list[Document]) -> list[Document]:
        groups: dict[values.Rank, tuple[Any, list[Document]]] = {}
        for doc in docs:
            # A missing key is null, and so is the missing field of a key that has only that one.
            value = (key(doc) or dict.fromkeys(named)) if len(named) == 1 else or_null(key(doc))
            groups.setdefault(rank(value), (value, []))[1].append(doc)
        return [
            {"_id": value} | {name: summarise(members) for name, summarise in accumulators.items()}
            for _, (value, members) in sorted(groups.items())
        ]

    return run


def _accumulator(name: str, spec: Any, variables: Document) -> Callable[[list[Document]], Any]:
    if split(name) != [name] or not is_operators(spec) or len(spec) > 1:
        raise Rejected(40234, f"The field '{name}' must be an accumulator object")
    [(operator, expression)] = [("$sum", 1)] if spec == {"$count": {}} else spec.items()
    if operator not in _ACCUMULATORS:
        raise Refused(f"the accumulator {operator}")
    if isinstance(expression, list):
        raise Rejected(40237, f"The {operator} accumulator is a unary operator")
    evaluate = evaluator(expression, variables)
    if operator in ("$first", "$last"):
        evaluate = unless_optimised(operator, evaluate)
    return lambda docs: _ACCUMULATORS[operator](list(map(evaluate, docs)))


def _unwind(parts: list[str], options: Any) -> Stage:
    preserve = options.pop("preserveNullAndEmptyArrays", False)
    index = split(options.pop("includeArrayIndex")) if "includeArrayIndex" in options else None
    if options or not isinstance(preserve, bool):
        raise Refused(f"$unwind with {options or preserve!r}")

    def copies(doc: Document) -> Iterable[tuple[Int64 | None, Document]]:
        value: Any = doc
        for part in parts:
            value = value.get(part) if isinstance(value, dict) else None
        if value == []:
            return [(None, with_field(doc, parts, MISSING))] if preserve else []
        if isinstance(value, list):
            return [(Int64(at), with_field(doc, parts, item)) for at, item in enumerate(value)]
        return [(None, doc)] if preserve or value is not None else []

    return lambda docs: [
        with_field(copy, index, at) if index else copy for doc in docs for at, copy in copies(doc)
    ]


def _lookup(source: str, target: list[str], options: Any, read: Read, variables: Document) -> Stage:
    paths = [split(options[key]) for key in ("localField", "foreignField") if key in options]
    is_by_position = any(part.isdecimal() for parts in paths for part in parts)
    if " ".join(sorted(options)) not in _LOOKUPS or is_by_position:
        raise Refused(f"$lookup with {options!r}")
    let = {key: evaluator(item, variables) for key, item in options.get("let", {}).items()}
    inner = partial(pipeline, options.get("pipeline", []), read)
    inner(variables | unknown(let))  # refuses a bad one, whatever the documents

    def run(docs: list[Document]) -> list[Document]:
        foreign, joined = read(source), []
        join = _join(foreign, *paths) if paths else lambda _: foreign
        for doc in docs:
            refine = inner(variables | {key: evaluate(doc) for key, evaluate in let.items()})
            joined.append(with_field(doc, target, refine(join(doc))))
        return joined

    return unless_optimised("$lookup", run)


def _join(foreign: list[Document], local_path: list[str], foreign_path: list[str]) -> Evaluate:
    places: dict[values.Rank, list[int]] = defaultdict(list)
    for at, doc in enumerate(foreign):
        found = list(values.reach(doc, foreign_path))
        for value in (*found, *spread(found)):
            places[rank(or_null(value))].append(at)

    def join(doc: Document) -> list[Document]:
        own = [value for value in spread(values.reach(doc, local_path)) if value is not MISSING]
        hits = sorted({at for value in own or [None] for at in places[rank(value)]})
        if foreign_path == ["_id"]:  # MongoDB reads these from the index, in its order.
            hits.sort(key=lambda at: rank(foreign[at]["_id"]))
        return [foreign[at] for at in hits]

    return join


def _projector(spec: Document, variables: Document) -> Evaluate:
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


def find_projector(spec: Document) -> Evaluate:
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
    project = _projector(plain, {}) if plain else dict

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
        if (value == {} and not empty) or (prefix and "." in key):
            raise Refused(f"a sub-projection that is empty or has a dotted name ({prefix}{key})")
        if isinstance(value, dict) and value and not is_operators(value):
            yield from _leaves(value, f"{prefix}{key}.", empty=empty)
        else:
            yield prefix + key, value


def _tree(leaves: Iterable[tuple[str, Any]]) -> Tree:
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
    if values.kind(value) not in ("object", "array") and _computes(tree):
        raise Refused("a nested computed field in $project, over a value that is no document")
    return isinstance(value, dict | list)


def _exclude(tree: Tree, value: Any) -> Any:
    if isinstance(value, list):
        return [_exclude(tree, item) for item in value]
    if values.kind(value) != "object":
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
