"""What holds of a Mongo world, embedded or real."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from bson import ObjectId
from pymongo import DeleteOne, IndexModel, InsertOne, ReplaceOne, UpdateOne
from pymongo.errors import DuplicateKeyError

from sandbox import Sandbox, SandboxError
from sandbox.worlds import Change, MongoWorld

SEED = {
    "players": [{"_id": 1, "name": "Asha", "runs": 10}, {"_id": 2, "name": "Émile", "runs": 7}],
    "teams": [{"name": "Otters"}],
}
INDEXES = {"players": [IndexModel("name", unique=True)]}

WRITES = {
    "insert": lambda db: db.players.insert_one({"name": "Bo"}),
    "insert_many": lambda db: db.notes.insert_many({"n": n} for n in range(3)),
    "update": lambda db: db.players.update_many({}, {"$inc": {"runs": 1}}),
    "change_a_type": lambda db: db.players.update_one({"_id": 1}, {"$set": {"runs": 10.0}}),
    "reorder_fields": lambda db: db.players.replace_one({"_id": 1}, {"runs": 10, "name": "Asha"}),
    "upsert": lambda db: db.teams.update_one({"name": "Owls"}, {"$set": {"n": 1}}, upsert=True),
    "upsert_a_replacement": lambda db: db.teams.replace_one({"n": 1}, {"n": 2}, upsert=True),
    "upsert_a_pipeline": lambda db: db.teams.update_one({"n": 1}, [{"$set": {"m": "$n"}}], True),
    "find_and_upsert": lambda db: db.teams.find_one_and_replace({"n": 3}, {"n": 4}, upsert=True),
    "delete": lambda db: db.players.find_one_and_delete({"_id": 2}),
    "bulk": lambda db: db.players.bulk_write(
        [
            InsertOne({"name": "Al"}),
            UpdateOne({"name": "Cy"}, {"$set": {"runs": 0}}, upsert=True),
            ReplaceOne({"name": "Di"}, {"name": "Di"}, upsert=True),
            DeleteOne({"_id": 1}),
        ]
    ),
    "index": lambda db: db.players.create_index([("name", -1), ("runs", 1)], unique=True),
    "create": lambda db: db.create_collection("fixtures"),
    "drop": lambda db: db.players.drop(),
}


@pytest.fixture
def world(any_mongo_uri):
    with MongoWorld(SEED, any_mongo_uri, indexes=INDEXES) as world:
        yield world


def contents(db):
    return {
        name: (list(db[name].find()), db[name].index_information())
        for name in db.list_collection_names()
    }


def test_each_write_is_seen_undone_by_a_reset_and_repeatable(world):
    db, seeded, fingerprints = world.db, contents(world.db), set()
    for name, write in WRITES.items():
        write(db)
        written = world.fingerprint(), contents(db)
        world.reset()
        assert (world.fingerprint(), contents(db)) == (world.seed_hash(), seeded), name
        write(db)
        assert (world.fingerprint(), contents(db)) == written, name
        fingerprints.add(world.fingerprint())
        world.reset()
    assert len(fingerprints - {world.seed_hash()}) == len(WRITES)


def test_embedded_and_real_have_the_same_fingerprints(mongo_uri):
    ours = MongoWorld(SEED, indexes=INDEXES)
    with MongoWorld(SEED, mongo_uri, indexes=INDEXES) as real:
        for name, write in WRITES.items():
            write(ours.db), write(real.db)
            assert ours.fingerprint() == real.fingerprint(), name


def test_an_upsert_is_repeatable_though_a_server_shuffles_its_fields(world):
    fingerprints = set()
    for _ in range(12):
        world.reset()
        world.db.teams.update_one({"a": 1, "b.x": 2, "b.y": 3}, {"$set": {"n": 1}}, upsert=True)
        fingerprints.add(world.fingerprint())
    assert len(fingerprints) == 1


@pytest.mark.parametrize("real_first", [False, True])
def test_a_cassette_recorded_on_one_extends_on_the_other(mongo_uri, cassette, real_first):
    def run(mode, uri, *, count):
        with MongoWorld(SEED, uri) as world, Sandbox(cassette, mode=mode, world=world) as box:
            add = box.wrap({"add": lambda: world.db.teams.insert_one({}).inserted_id})["add"]
            ids = box.wrap({"ids": lambda: world.db.teams.distinct("_id")})["ids"]
            added = add()
            assert not count or added in ids()
        return [step.source for step in box.trace]

    first, second = (mongo_uri, None) if real_first else (None, mongo_uri)
    run("record", first, count=False)
    assert run("extend", second, count=True) == ["cassette", "live"]


def test_reads_and_writes_that_change_nothing_keep_the_fingerprint(world):
    players = world.db.players
    list(players.aggregate([{"$set": {"runs": 0}}]))
    players.find_one()["runs"] = 99
    list(world.db.absent.find())
    players.update_one({"_id": 1}, {"$set": {"runs": 10}})
    players.update_one({"name": "Asha"}, {"$set": {"runs": 10}}, upsert=True)
    players.delete_many({"runs": 0})
    with pytest.raises(DuplicateKeyError, match=r"sandbox\.players index: name_1 .*Asha"):
        players.insert_one({"_id": 3, "name": "Asha"})
    assert world.fingerprint() == world.seed_hash()


def test_drawing_an_id_changes_the_world_and_repeats_after_a_reset(world):
    drawn = [world.object_id(), world.object_id()]
    assert drawn[0] != drawn[1]
    assert world.fingerprint() != world.seed_hash()
    world.reset()
    assert [world.object_id(), world.object_id()] == drawn


def test_a_uuid_can_be_stored_and_found(world):
    ref = world.uuid()
    world.db.notes.insert_one({"ref": ref})
    assert world.db.notes.find_one({"ref": ref})["ref"] == ref


def test_a_new_object_id_sorts_after_the_seeds():
    newest = ObjectId.from_datetime(datetime(2031, 1, 1))
    notes = MongoWorld({"notes": [{"_id": newest}]}).db.notes
    assert notes.insert_one({}).inserted_id > newest


def test_reaching_for_another_database_stops_the_run(world):
    with pytest.raises(SandboxError, match="'billing', which is outside"):
        world.db.client.billing.invoices.insert_one({})
    with pytest.raises(SandboxError, match="billing"):
        world.fingerprint()


def test_a_tool_cannot_close_the_worlds_client(world):
    world.db.client.close()
    assert world.db.client.admin.command("ping")["ok"] == 1
    assert world.db.client[world.db.name].players.count_documents({}) == 2


def test_a_closed_world_says_so(world):
    players = world.db.players
    world.close()
    with pytest.raises(SandboxError, match="closed"):
        players.find_one()


def test_a_tools_threads_lose_no_update():
    players = MongoWorld(SEED).db.players
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: players.update_one({"_id": 1}, {"$inc": {"runs": 1}}), range(400)))
    assert players.find_one(1)["runs"] == 410


def test_a_tools_threads_upsert_under_different_ids(world):
    def upsert(n):
        return world.db.notes.update_one({"n": n}, {"$set": {"m": 1}}, upsert=True).upserted_id

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(upsert, range(40)))) == 40


def test_another_process_that_loads_the_world_under_freezegun_agrees():
    pytest.importorskip("freezegun")
    script = """
import datetime, freezegun
with freezegun.freeze_time("2026-05-01"):
    from sandbox.worlds import Change, MongoWorld
    world = MongoWorld({"days": [{"on": datetime.datetime(2026, 4, 30)}]})
    world.db.days.update_one({}, {"$currentDate": {"seen": True}})
    past = {"$match": {"on": {"$lt": datetime.datetime.now()}}}
    [day] = world.db.days.aggregate([past, {"$set": {"gap": {"$subtract": ["$seen", "$on"]}}}])
print(day["gap"], world.seed_hash())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    here = MongoWorld({"days": [{"on": datetime(2026, 4, 30)}]})
    assert printed.split() == ["86400000", here.seed_hash()]


def test_changes_pair_documents_by_their_id(world):
    asha, emile = SEED["players"]
    assert world.changes() == []
    world.db.players.update_one({"_id": 1}, {"$inc": {"runs": 1}})
    world.db.players.delete_one({"_id": 2})
    world.db.notes.insert_one({"_id": {"day": 1}})
    assert world.changes() == [
        Change("notes", {"day": 1}, None, {"_id": {"day": 1}}),
        Change("players", 2, emile, None),
        Change("players", 1, asha, asha | {"runs": 11}),
    ]
