"""What the embedded Mongo can't vouch for stops the run."""

import pytest
from pymongo import WriteConcern

from sandbox import Sandbox, SandboxError
from sandbox.worlds import MongoWorld

SEED = {"players": [{"_id": 1, "name": "Asha", "scores": [3, 1]}]}


def project(expression):
    return lambda players: players.aggregate([{"$project": {"v": expression}}])


def update(change, **options):
    return lambda players: players.update_one({}, change, **options)


REFUSED = {
    "$text": lambda players: players.find_one({"$text": {"$search": "Asha"}}),
    "$where": lambda players: players.count_documents({"$where": "true"}),
    "$near": lambda players: players.find_one({"at": {"$near": [0, 0]}}),
    "$natural": lambda players: players.find_one(sort=[("$natural", -1)]),
    "[[:alpha:]]": lambda players: players.find_one({"name": {"$regex": "[[:alpha:]]"}}),
    "collation": lambda players: players.find_one(collation={"locale": "en"}),
    "Cursor.hint": lambda players: players.find().hint("_id_"),
    "indexing a cursor": lambda players: players.find()[0],
    "$sample": lambda players: players.aggregate([{"$sample": {"size": 1}}]),
    "$out": lambda players: players.aggregate([{"$out": "copy"}]),
    "$topN": lambda players: players.aggregate([{"$group": {"_id": 0, "v": {"$topN": {}}}}]),
    "$dateDiff": project({"$cond": [False, {"$dateDiff": {}}, 0]}),
    "$$NOW": project("$$NOW"),
    "timezone": project({"$month": {"date": "$on", "timezone": "Asia/Kolkata"}}),
    "$rename": update({"$rename": {"name": "who"}}),
    "$sort": update({"$push": {"scores": {"$each": [2], "$sort": 1}}}),
    "$[]": update({"$set": {"scores.$[]": 0}}),
    "array_filters": update({"$set": {"scores.$[s]": 0}}, array_filters=[{"s": 1}]),
    "text": lambda players: players.create_index([("name", "text")]),
    "Collection.watch": lambda players: players.watch(),
    "transactions": lambda players: players.database.client.start_session(),
    "dbStats": lambda players: players.database.command("dbStats"),
    "unacknowledged": lambda players: players.with_options(write_concern=WriteConcern(w=0)),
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
