"""Aggregation stages. A pipeline is checked as a whole before any of it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from bson import Int64
from mongomock import aggregate

from sandbox.worlds._mongo.corrections import expressions, filters, projections
from sandbox.worlds._mongo.corrections.expressions import evaluator, unless_optimised
from sandbox.worlds._mongo.corrections.operators import SUMMARIES
from sandbox.worlds._mongo.corrections.projections import with_field
from sandbox.worlds._mongo.corrections.values import (
    MISSING,
    NUMBER,
    Document,
    Rank,
    nullish,
    or_null,
    rank,
    reach,
    sorter,
    split,
    spread,
    unique,
    whole,
)
from sandbox.worlds._mongo.errors import Refused, Rejected

Stage = Callable[[list[Document]], list[Document]]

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
            return _each(projections.projector(spec, variables))
        case "$addFields" | "$set", dict():
            return _each(projections.field_adder(spec, variables))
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
            return partial(_mongomock, name, count)
        case "$count", str() if split(spec) == [spec] != ["_id"]:
            return lambda docs: docs and _mongomock(name, spec, docs)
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


def _mongomock(name: str, spec: Any, docs: list[Document]) -> list[Document]:
    handlers: Any = aggregate._PIPELINE_HANDLERS
    return list(handlers[name](docs, None, spec))


def _each(reshape: projections.Reshape) -> Stage:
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
