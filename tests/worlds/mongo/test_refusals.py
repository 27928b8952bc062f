"""What the embedded Mongo can't vouch for stops the run."""

import pytest
from bson import Timestamp
from pymongo import IndexModel

from sandbox import Sandbox, SandboxError
from sandbox.worlds import MongoWorld

SEED = {"players": [{"_id": 1, "name": "Asha", "scores": [3, 1]}]}


def project(expression):
    return lambda players: players.aggregate([{"$project": {"v": expression}}])


def update(change, **options):
    return lambda players: players.update_one({}, change, **options)


def upsert(query, change):
    return lambda players: players.update_one(query, change, upsert=True)


REFUSED = {
    "$text": lambda players: players.find_one({"$text": {"$search": "Asha"}}),
    "$where": lambda players: players.count_documents({"$where": "true"}),
    "$near": lambda players: players.find_one({"at": {"$near": [0, 0]}}),
    "$natural": lambda players: players.find_one(sort=[("$natural", -1)]),
    "[[:alpha:]]": lambda players: players.find_one({"name": {"$regex": "[[:alpha:]]"}}),
    "an empty line": lambda players: players.find_one({"name": {"$regex": "(?m)^$"}}),
    "non-ASCII": lambda players: players.find_one({"name": {"$regex": r"(?i)\xe9\s"}}),
    "batch_size": lambda players: players.aggregate([], batch_size=5),
    "collation": lambda players: players.find_one(collation={"locale": "en"}),
    "hint": lambda players: players.find().hint("_id_")[0],
    "explain": lambda players: players.find().explain(),
    "listDatabases": lambda players: players.database.client.list_database_names(),
    "$sample": lambda players: players.aggregate([{"$sample": {"size": 1}}]),
    "$out": lambda players: players.aggregate([{"$out": "copy"}]),
    "$topN": lambda players: players.aggregate([{"$group": {"_id": 0, "v": {"$topN": {}}}}]),
    "$dateDiff": project({"$cond": [False, {"$dateDiff": {}}, 0]}),
    "$$NOW": project("$$NOW"),
    "timezone": project({"$month": {"date": "$on", "timezone": "Asia/Kolkata"}}),
    "+05:30": project({"$dateToString": {"date": "$on", "format": "%H", "timezone": "+05:30"}}),
    "$sqrt": project({"$sqrt": -1}),
    "$switch": project({"$switch": {"branches": [{"case": False, "then": 1}]}}),
    "a constant": project({"$size": {"$cond": [False, "$scores", 0]}}),
    "$concat does not": project({"$concat": ["$name", "-", 3]}),
    "$each": update({"$push": {"scores": {"by": 1, "$each": [2]}}}),
    "an upsert": upsert({"n": {"$in": [1, 1.0]}}, {"$set": {"m": 1}}),
    "drops _id": upsert({"n": 1}, [{"$unset": "_id"}]),
    "starts with $": lambda players: players.replace_one({}, {"n": 1, "$set": {"n": 2}}),
    "forbids": lambda players: players.insert_one({"_id": {"n": {"$gt": 1}}}),
    "Timestamp": lambda players: players.insert_one({"at": Timestamp(0, 0)}),
    "_id_-1": lambda players: players.create_index([("_id", -1)]),
    "$rename": update({"$rename": {"name": "who"}}),
    "$sort": update({"$push": {"scores": {"$each": [2], "$sort": {"a.b": 1}}}}),
    "$[]": update({"$set": {"scores.$[]": 0}}),
    "arrayFilters": update({"$set": {"scores.$[s]": 0}}, array_filters=[{"s": 1}]),
    "text": lambda players: players.create_index([("name", "text")]),
    "$changeStream": lambda players: players.watch(),
    "transactions": lambda players: players.database.client.start_session(),
    "dbStats": lambda players: players.database.command("dbStats"),
}


@pytest.mark.parametrize("collection", ["players", "empty"])
@pytest.mark.parametrize("construct", REFUSED)
def test_a_refusal_names_the_construct_and_the_fix_until_a_reset(construct, collection):
    world = MongoWorld(SEED)
    with pytest.raises(SandboxError, match="uri=") as refusal:
        REFUSED[construct](world.db[collection])
    assert construct in str(refusal.value)
    with pytest.raises(SandboxError) as again:
        world.fingerprint()
    assert again.value is refusal.value
    world.reset()
    assert world.fingerprint() == world.seed_hash()


@pytest.mark.parametrize("path", ["scores.01", "scores.\N{ARABIC-INDIC DIGIT ONE}"])
def test_a_position_that_only_python_reads_as_a_number_is_refused(path):
    players = MongoWorld(SEED).db.players
    with pytest.raises(SandboxError, match="array position"):
        players.find_one({path: 1})
    with pytest.raises(SandboxError, match="array position"):
        players.update_one({}, {"$set": {path: 0}})


def test_a_sort_whose_order_a_projection_would_change_is_refused():
    orders = MongoWorld({"orders": [{"lines": [{"n": 3}, "void"]}]}).db.orders
    assert orders.find_one(sort=[("lines", 1)])
    with pytest.raises(SandboxError, match="mixes documents"):
        orders.find_one(sort=[("lines.n", 1)])
    with pytest.raises(SandboxError, match="by a position"):
        MongoWorld(SEED).db.players.find_one(sort=[("scores.0", 1)])


def test_unsetting_a_null_item_is_refused():
    with pytest.raises(SandboxError, match="already null"):
        MongoWorld({"a": [{"list": [None]}]}).db.a.update_one({}, {"$unset": {"list.0": ""}})


@pytest.mark.parametrize(
    "read",
    [
        lambda c: c.distinct("fee", {"team": 1}),
        lambda c: c.find_one({"team": 1}, {"_id": 0, "team": 1, "fee": 1}),
        lambda c: list(c.aggregate([{"$match": {"team": 1}}, {"$project": {"_id": 0, "fee": 1}}])),
    ],
)
def test_a_missing_field_that_an_index_would_turn_into_null_is_refused(read, mongo_uri):
    seed, indexes = {"players": [{"team": 1}]}, {"players": [IndexModel(["team", "fee"])]}
    with MongoWorld(seed, mongo_uri, indexes=indexes) as real:
        assert read(real.db.players) != read(MongoWorld(seed).db.players)
    players = MongoWorld(seed, indexes=indexes).db.players
    assert players.distinct("team") == [1]
    assert players.find_one({"team": 1}, {"_id": 0}) == {"team": 1}
    with pytest.raises(SandboxError, match="covered by the index team_1_fee_1"):
        read(players)


def test_an_update_that_fails_part_way_through_an_index_is_refused():
    players = MongoWorld(
        {"players": [{"_id": 2, "runs": 0}, {"_id": 1, "runs": "none"}]}
    ).db.players
    with pytest.raises(SandboxError, match="part way"):
        players.update_many({"_id": {"$ne": []}}, {"$inc": {"runs": 1}})


def test_a_lookups_variable_is_a_constant_that_may_fail_with_no_document_to_join():
    join = {"from": "none", "let": {"v": "$name"}, "pipeline": [{"$set": {"n": {"$size": "$$v"}}}]}
    with pytest.raises(SandboxError, match="a constant"):
        MongoWorld(SEED).db.players.aggregate([{"$lookup": join | {"as": "joined"}}])


@pytest.mark.parametrize("mode", ["record", "extend", "live"])
def test_it_stops_the_run_unrecorded_though_the_tool_and_the_agent_catch_it(cassette, mode):
    world = MongoWorld(SEED)

    def search(query):
        try:
            return world.db.players.count_documents(query)
        except Exception:
            return "Error: bad query"

    def agent(search):
        try:
            return search({"name": "Asha"}), search({"$text": {"$search": "Asha"}})
        except Exception:
            return None

    box = Sandbox(None if mode == "live" else cassette, mode=mode, world=world)
    with pytest.raises(SandboxError, match=r"\$text.*uri="), box:
        answer = agent(box.wrap(search))
    assert answer is None
    assert not any("$text" in path.read_text() for path in cassette.parent.glob("*.jsonl*"))

    with Sandbox(world=world) as box:
        assert box.wrap(search)({}) == 1
