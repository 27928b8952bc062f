"""The embedded Mongo gives MongoDB's answer, or none."""

import json
from datetime import datetime

import pymongo
import pytest
from bson import json_util
from pymongo.cursor import Cursor
from pymongo.database import Database
from pymongo.errors import OperationFailure, PyMongoError, WriteError

from sandbox import SandboxError
from sandbox.worlds import MongoWorld
from tests.worlds.mongo import differential

SEED = {
    "pets": [
        {"_id": 3, "age": 1, "home": "b", "tags": [{"k": "a"}, {"k": "b"}]},
        {"_id": 1, "age": True, "home": "a", "tags": []},
        {"_id": 2, "age": None, "home": "a", "born": datetime(2024, 3, 31, 19, 30)},
        {"_id": 4, "weight": 2.675, "sizes": [1, 2]},
    ],
    "homes": [{"_id": "a"}, {"_id": "b"}],
}


@pytest.fixture(scope="module", params=["embedded", "real"])
def world(request):
    uri = request.getfixturevalue("mongo_uri") if request.param == "real" else None
    with MongoWorld(SEED, uri) as world:
        yield world


@pytest.fixture
def pets(world):
    world.reset()
    return world.db.pets


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ({"age": 1}, [3]),
        ({"age": {"$gte": 0}}, [3]),
        ({"age": None}, [2, 4]),
        ({"age": {"$ne": None}}, [3, 1]),
        ({"age": {"$exists": False}}, [4]),
        ({"tags.k": {"$nin": ["a"]}}, [1, 2, 4]),
        ({"sizes": {"$gt": 1, "$lt": 2}}, [4]),
        ({"_id": {"$in": [4, 3, 1]}}, [1, 3, 4]),
    ],
)
def test_a_filter_matches_as_on_mongodb(pets, query, ids):
    assert [pet["_id"] for pet in pets.find(query)] == ids


NOTHING = {"$match": {"age": 99}}
PRODUCT = {"input": "$sizes", "initialValue": 10, "in": {"$multiply": ["$$value", "$$this"]}}
JOIN = {"from": "homes", "localField": "tags.k", "foreignField": "_id", "as": "v"}


def value(expression, of):
    return [{"$match": {"_id": of}}, {"$project": {"_id": 0, "v": expression}}]


@pytest.mark.parametrize(
    ("pipeline", "answer"),
    [
        ([NOTHING, {"$count": "n"}], []),
        ([NOTHING, {"$group": {"_id": None, "n": {"$sum": 1}}}], []),
        ([NOTHING, {"$lookup": JOIN}], []),
        ([{"$group": {"_id": "$age"}}, {"$count": "n"}], [{"n": 3}]),
        ([{"$group": {"_id": 0, "v": {"$avg": "$age"}}}], [{"_id": 0, "v": 1.0}]),
        (
            [{"$group": {"_id": {"a": "$age"}, "n": {"$sum": 1}}}, {"$match": {"n": 2}}],
            [{"_id": {"a": None}, "n": 2}],
        ),
        ([{"$sortByCount": "$home"}, {"$limit": 1}], [{"_id": "a", "count": 2}]),
        ([{"$lookup": JOIN}, *value("$v._id", of=3)], [{"v": ["a", "b"]}]),
        ([{"$unwind": "$sizes"}, *value("$sizes", of=4)], [{"v": 1}, {"v": 2}]),
        ([{"$replaceRoot": {"newRoot": {"v": "$home"}}}, {"$skip": 3}], [{}]),
        (value({"$round": ["$weight", 2]}, of=4), [{"v": 2.67}]),
        (value({"$divide": [2**53 + 1, "$_id"]}, of=3), [{"v": 2.0**53 / 3}]),
        (value({"$reduce": PRODUCT}, of=4), [{"v": 20}]),
        (value({"$reduce": PRODUCT}, of=3), [{"v": None}]),
        (value({"$sum": [[108.36, "$weight", 111.04]]}, of=4), [{"v": 222.075}]),
        (value({"$multiply": [{"$size": "$tags"}, -4, 2.5]}, of=1), [{"v": -0.0}]),
        (value({"$add": ["$absent", 1]}, of=3), [{"v": None}]),
        (value(["$home", "$absent"], of=3), [{"v": ["b", None]}]),
        (value({"$substr": ["$home", 0, 5]}, of=3), [{"v": "b"}]),
        (value({"$dayOfYear": "$born"}, of=2), [{"v": 91}]),
    ],
)
def test_an_everyday_pipeline_gives_mongodbs_answer(pets, pipeline, answer):
    assert repr(list(pets.aggregate(pipeline))) == repr(answer)


def test_a_cursor_sorts_skips_and_limits(pets):
    with pets.find({}, ["home"]).sort("_id", -1).skip(1).limit(2).batch_size(1) as cursor:
        assert cursor.to_list() == [{"_id": 3, "home": "b"}, {"_id": 2, "home": "a"}]
    assert pets.count_documents({}, skip=1) == pets.estimated_document_count() - 1 == 3


def test_handles_behave_as_pymongos(pets, world):
    assert isinstance(world.db, Database)
    assert isinstance(pets.find(), Cursor)
    assert len({pets, world.db["pets"], world.db.homes}) == 2
    with pytest.raises(NotImplementedError, match="compare with None"):
        bool(world.db)
    with pytest.raises(TypeError, match="list of"):
        pets.find_one(sort="age")
    assert world.db.drop_collection("pets") == {"nIndexesWas": 1, "ns": "sandbox.pets", "ok": 1.0}


def test_new_fields_are_added_in_the_order_of_their_names(pets):
    pets.update_one({"_id": 4}, {"$set": {"by.b": 0, "by.10": 0, "by.9": 0}})
    assert list(pets.find_one(4)["by"]) == ["9", "10", "b"]


def test_a_push_keeps_the_best_few(pets):
    best = {"$each": [{"k": "c"}], "$sort": {"k": -1}, "$slice": 2}
    pets.update_one({"_id": 3}, {"$push": {"tags": best}})
    assert pets.find_one(3)["tags"] == [{"k": "c"}, {"k": "b"}]


def test_a_sparse_unique_index_skips_the_items_that_lack_its_field(pets):
    pets.create_index("tags.k", unique=True, sparse=True)
    pets.insert_many([{"tags": [{"k": "c"}, {}]}, {"tags": [{"k": "d"}, {}]}])
    assert pets.count_documents({"tags": {}}) == 2


def test_a_push_that_is_sliced_away_still_counts_as_a_modification(pets):
    push = {"$push": {"sizes": {"$each": [3], "$slice": 2}}}
    assert pets.update_one({"_id": 4}, push).modified_count == 1
    assert pets.find_one(4)["sizes"] == [1, 2]


def test_a_query_that_is_at_fault_gets_pymongos_error_and_the_run_goes_on(pets, world):
    with pytest.raises(WriteError, match="conflict"):
        pets.update_one({"_id": 3}, {"$set": {"age": 0}, "$inc": {"age": 1}})
    with pytest.raises(OperationFailure, match="by zero"):
        pets.aggregate(value({"$divide": ["$age", 0]}, of=3))
    with pytest.raises(OperationFailure, match="inclusion-style"):
        pets.aggregate([{"$group": {"_id": {"age": 1}}}])
    assert world.fingerprint() == world.seed_hash()


def test_no_generated_query_differs_and_few_are_refused(mongo_uri):
    tally = differential.compare(mongo_uri, seed=1, count=400)
    assert tally.differed == []
    assert tally.refused.total() <= 40


def test_the_sixty_reference_queries_agree_or_are_refused(shared_data, any_mongo_uri):
    data = json_util.loads((shared_data / "mongo-queries.json").read_text(encoding="utf-8"))
    agreed = []
    with MongoWorld(data["seed"], any_mongo_uri) as world:
        for query in data["queries"]:
            world.reset()
            try:
                outcome = {"result": [run(world.db, step) for step in query["steps"]]}
            except PyMongoError as error:
                outcome = {"error": type(error).__name__}
            except SandboxError:
                continue
            query["expected"].pop("message", None)
            assert typed(outcome) == typed(query["expected"]), query["name"]
            agreed.append(query["name"])
    assert len(agreed) >= (60 if any_mongo_uri else 40)


def typed(value):
    """As text, which tells 1 from 1.0 and True."""
    return json.dumps(json.loads(json_util.dumps(value)), sort_keys=True)


def run(db, step, **session):
    method, args, options = step["op"], step.get("args", []), step.get("kwargs", {}) | session
    if method == "transaction":
        with db.client.start_session() as started:
            started.start_transaction()
            for inner in step["steps"]:
                run(db, inner, session=started)
            return started.abort_transaction()
    if method == "bulk_write":
        args = [[getattr(pymongo, name)(*rest) for name, *rest in args[0]]]
    if method == "create_index" and isinstance(args[0], list):
        args = [list(map(tuple, args[0]))]
    if "sort" in options:
        options["sort"] = list(map(tuple, options["sort"]))
    result = getattr(db[step["coll"]], method)(*args, **options)
    if method.startswith(("update", "bulk")):
        return {"matched": result.matched_count, "modified": result.modified_count}
    shape = {"find": list, "aggregate": list, "distinct": sorted}.get(method)
    return shape(result) if shape else result
