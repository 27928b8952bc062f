"""Running one operation on the embedded Mongo and on a real one, and comparing the outcomes.

python -m tests.worlds.mongo.differential [--seed N] [--count N]
"""

import argparse
import copy
import random
import sys
from collections import Counter
from dataclasses import dataclass, field

from bson import json_util
from pymongo.errors import BulkWriteError, PyMongoError

from sandbox.worlds import MongoWorld
from sandbox.worlds._mongo.query import Refused
from tests import mongod
from tests.worlds.mongo.generated import Generator

PER_SEED = 100  # operations on one set of documents


@dataclass
class Tally:
    agreed: Counter = field(default_factory=Counter)  # by method
    failed_alike: int = 0
    refused: Counter = field(default_factory=Counter)  # by construct
    differed: list = field(default_factory=list)


def compare(uri, seed, count):
    generator, tally = Generator(seed), Tally()
    for start in range(0, count, PER_SEED):
        documents = generator.seed()
        with MongoWorld(documents) as embedded, MongoWorld(documents, uri) as real:
            for _ in range(min(PER_SEED, count - start)):
                operation = generator.operation()
                try:
                    ours = outcome(embedded, *operation)
                except Refused as refusal:
                    tally.refused[refusal.args[0]] += 1
                    continue
                if ours == (theirs := outcome(real, *operation)):
                    tally.agreed[operation[1]] += 1
                    tally.failed_alike += ours[0].startswith("raised")
                else:
                    tally.differed.append((operation, ours, theirs, documents))
    return tally


def outcome(world, name, method, args, options):
    """The answer and the end state, as text that tells 1 from 1.0, Int64(1) and True."""
    world.reset()
    args, options = copy.deepcopy((args, options))
    # A server orders the fields of a pipeline's result, and of an upsert, as it likes.
    loose = method in ("aggregate", "bulk_write") or options.get("upsert", False)
    try:
        result = getattr(world.db[name], method)(*args, **options)
        answer = _text(_answer(method, args, result), loose)
    except BulkWriteError as error:
        errors = [(each["index"], each["code"] == 11000) for each in error.details["writeErrors"]]
        answer = f"raised BulkWriteError {error.details | {'writeErrors': errors}}"
    except PyMongoError as error:
        answer = f"raised {type(error).__name__}"
    if world.fingerprint() == world.seed_hash():
        return answer, "unchanged", ""
    return answer, world.fingerprint(), _text(list(world.db[name].find()), loose)


def _answer(method, args, result):
    if method == "distinct":
        return sorted(map(_text, _as_doubles(result)))
    if method == "aggregate" and "$group" in args[0][-1]:
        return sorted(_text(_group(doc), loose=True) for doc in result)
    if method in ("find", "aggregate"):
        return list(map(_joins_sorted, result))
    if method == "bulk_write":
        return result.bulk_api_result
    if method.startswith("update"):
        return [result.matched_count, result.modified_count, result.upserted_id]
    return result.deleted_count if method.startswith("delete") else result


def _joins_sorted(value):
    """The order of a `$lookup`'s matches is open."""
    if isinstance(value, list):
        return list(map(_joins_sorted, value))
    if not isinstance(value, dict):
        return value
    return {
        key: sorted(item, key=lambda doc: doc["_id"]) if key == "joined" else _joins_sorted(item)
        for key, item in value.items()
    }


def _group(doc):
    """MongoDB leaves open a set's order, which equal number is kept, and a sum's last digit."""
    doc |= {
        name: float(f"{doc[name]:.13g}") for name in ("sum", "avg") if type(doc.get(name)) is float
    }
    doc |= {name: _as_doubles(doc[name]) for name in ("_id", "min", "max") if name in doc}
    return doc | {"addToSet": sorted(map(_text, _as_doubles(doc.get("addToSet", []))))}


def _as_doubles(value):
    if isinstance(value, dict):
        return {key: _as_doubles(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_doubles, value))
    return value + 0.0 if isinstance(value, int | float) and not isinstance(value, bool) else value


def _text(value, loose=False):
    return json_util.dumps(value, json_options=json_util.CANONICAL_JSON_OPTIONS, sort_keys=loose)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--count", type=int, default=2000)
    options = parser.parse_args()
    if not mongod.installed():
        sys.exit(f"This {mongod.MISSING}.")
    with mongod.running() as uri:
        tally = compare(uri, options.seed, options.count)
    for operation, ours, theirs, documents in tally.differed:
        print(f"{operation}\n  embedded: {ours}\n  real:     {theirs}\n  seed: {documents}\n")
    for construct, times in tally.refused.most_common(10):
        print(f"{times:5} refused: {construct:.100}")
    print(
        f"Seed {options.seed}: {tally.agreed.total()} agree ({tally.failed_alike} by failing alike)"
        f", {tally.refused.total()} refused, {len(tally.differed)} differ."
    )
    sys.exit(bool(tally.differed) or tally.refused.total() > options.count / 10)


if __name__ == "__main__":
    main()
