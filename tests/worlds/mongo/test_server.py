"""What is particular to a world on a real server."""

import socket
import subprocess
import sys
from datetime import datetime

import pymongo
import pytest
from pymongo import IndexModel, WriteConcern
from pymongo.errors import OperationFailure

from sandbox import Sandbox, SandboxError
from sandbox.worlds import MongoWorld
from tests import mongod

SEED = {"players": [{"_id": 1, "name": "Asha Rao"}], "teams": [{"_id": 1}]}


@pytest.fixture
def outsider(mongo_uri):
    with pymongo.MongoClient(mongo_uri) as client:
        yield client


@pytest.fixture
def world(mongo_uri):
    with MongoWorld(SEED, mongo_uri) as world:
        yield world


@pytest.fixture
def app(world):
    """The world's database, through a client of the app's own."""
    world.reset()
    with pymongo.MongoClient(world.uri) as client:
        yield client.get_default_database()


@pytest.fixture
def silent_port():
    """A port of ours on which nothing answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def uri_of(server):
    port = server.getsockname()[1]
    return f"mongodb://127.0.0.1:{port}/?serverSelectionTimeoutMS=50&connectTimeoutMS=50"


def test_it_creates_and_drops_its_own_database_and_leaves_the_uris_alone(mongo_uri, outsider):
    outsider.precious.players.insert_one({"_id": "mine"})
    before = set(outsider.list_database_names())
    with MongoWorld(SEED, mongo_uri.replace("/?", "/precious?")) as world:
        assert set(outsider.list_database_names()) == before
        world.db.client.get_default_database().players.delete_many({})
        assert set(outsider.list_database_names()) - before == {world.db.name}
        world.reset()
    assert set(outsider.list_database_names()) == before
    assert list(outsider.precious.players.find()) == [{"_id": "mine"}]


@pytest.mark.parametrize(
    "reach",
    [
        lambda db: db.players.aggregate([{"$out": {"db": "next_door", "coll": "kept"}}]),
        lambda db: db.players.aggregate(
            [{"$merge": {"into": {"db": "next_door", "coll": "kept"}}}]
        ),
        lambda db: db.aggregate(
            [{"$documents": []}, {"$out": {"db": "next_door", "coll": "kept"}}]
        ),
        lambda db: db.client.drop_database("next_door"),
        lambda db: db.client.admin.command(
            "renameCollection", f"{db.name}.players", to="next_door.kept", dropTarget=True
        ),
        lambda db: db.client.bulk_write([pymongo.DeleteMany({}, namespace="next_door.kept")]),
    ],
)
def test_a_write_to_another_database_is_stopped_before_it_is_sent(world, outsider, reach):
    outsider.next_door.kept.replace_one({"_id": "mine"}, {}, upsert=True)
    with pytest.raises(SandboxError, match=r"next_door|one database"):
        reach(world.db)
    assert list(outsider.next_door.kept.find()) == [{"_id": "mine"}]


def test_the_admin_database_takes_no_writes(world, outsider):
    with pytest.raises(SandboxError, match="'admin', which is outside"):
        world.db.client.admin.notes.insert_one({})
    assert "notes" not in outsider.admin.list_collection_names()


def test_replies_and_errors_repeat_though_a_replica_set_stamps_them(mongo_uri):
    def answers(db):
        yield repr(db.players.update_one({}, {"$set": {"n": 1}}))
        yield repr(db.teams.delete_one({}))
        yield repr(db.command("insert", "teams", documents=[{"_id": 2}, {"_id": 3}]))
        for failing in (
            lambda: db.players.find_one({"name": {"$in": "Asha"}}),
            lambda: db.players.aggregate([{"$set": {"n": {"$size": "$name"}}}]),
            lambda: db.teams.create_index("name", unique=True),
        ):
            with pytest.raises(OperationFailure) as caught:
                failing()
            yield str(caught.value), caught.value.details

    with MongoWorld(SEED, mongo_uri) as first, MongoWorld(SEED, mongo_uri) as second:
        assert list(answers(first.db)) == list(answers(second.db))


def test_the_seed_hash_and_the_uri_connect_to_nothing(silent_port):
    with MongoWorld(SEED, uri_of(silent_port)) as world:
        world.db.players.find()
        assert f"/{world.db.name}?serverSelectionTimeoutMS=50&" in world.uri
        assert world.seed_hash() == MongoWorld(SEED).seed_hash()
    with pytest.raises(BlockingIOError):
        silent_port.accept()


def test_a_server_that_does_not_answer_is_not_recorded_as_the_tools_answer(silent_port, cassette):
    with MongoWorld(SEED, uri_of(silent_port)) as world:
        box = Sandbox(cassette, mode="record", world=world)
        with pytest.raises(SandboxError, match="could not seed"), box:
            box.wrap({"one": lambda: world.db.players.find_one()})["one"]()
    assert not cassette.exists()


def test_losing_the_server_stops_the_run():
    if not mongod.installed():
        pytest.skip(mongod.MISSING)
    with mongod.running() as uri:
        world = MongoWorld(SEED, f"{uri}&serverSelectionTimeoutMS=300&retryReads=false")
        world.db.players.find_one()
    for step in (world.db.players.find_one, world.fingerprint, world.close):
        with pytest.raises(SandboxError, match="lost the server"):
            step()


def test_a_bad_uri_is_named():
    with pytest.raises(SandboxError, match="can't use its uri"):
        MongoWorld(SEED, "http://127.0.0.1")


def test_reads_and_a_reset_after_them_touch_no_collection(world, outsider):
    def operations():
        totals = outsider.admin.command("top")["totals"]
        return sum(totals[f"{world.db.name}.{name}"]["total"]["count"] for name in SEED)

    world.db.players.find_one()
    before = operations()
    world.db.players.find_one()
    world.db.players.count_documents({})
    world.fingerprint()
    world.reset()
    assert operations() == before + 2


def test_ensuring_a_seeded_index_reads_no_document(mongo_uri, outsider):
    with MongoWorld(SEED, mongo_uri, indexes={"players": [IndexModel("name")]}) as world:
        for _ in range(2):
            world.db.players.create_index("name")
            assert world.fingerprint() == world.seed_hash()
        use = outsider.admin.command("top")["totals"][f"{world.db.name}.players"]
        assert use["queries"]["count"] == 0


def test_a_read_that_fails_hides_no_change_to_the_options(world, app):
    with pytest.raises(OperationFailure):
        app.players.aggregate([{"$unknown": 1}])
    app.command("collMod", "players", validator={"name": {"$exists": True}})
    assert world.fingerprint() != world.seed_hash()


@pytest.mark.parametrize("own_client", [False, True])
def test_writes_that_only_a_server_has_are_seen_and_undone(world, app, own_client):
    db = app if own_client else world.db
    writes = [
        lambda: db.players.aggregate([{"$out": "teams"}]),
        lambda: db.players.aggregate([{"$merge": {"into": "copy"}}]),
        lambda: db.players.aggregate([{"$out": "copy"}]),
        lambda: db.aggregate([{"$documents": [{"_id": 1}]}, {"$out": "copy"}]),
        lambda: db.players.rename("people"),
        lambda: db.players.rename("teams", dropTarget=True),
        lambda: db.players.create_index("name"),
        lambda: db.new.create_index("name"),
        lambda: db.players.find_one_and_delete({}),
        lambda: (db.teams.drop(), db.teams.insert_one({"_id": 2})),
        lambda: db.command("insert", "teams", documents=[{"_id": 2}]),
        lambda: db.command("collMod", "teams", validator={"name": {"$exists": True}}),
        lambda: db.create_collection("names", viewOn="players", pipeline=[]),
        lambda: db.client.drop_database(db.name),
    ]
    for at, write in enumerate(writes):
        db.players.count_documents({}), db.teams.distinct("_id")
        write()
        assert world.fingerprint() != world.seed_hash(), at
        world.reset()
        names = set(db.list_collection_names()) - {"system.views"}
        assert {name: list(db[name].find()) for name in names} == SEED, at
        assert db.teams.options() == {}


def test_a_transaction_counts_when_it_commits(world, app):
    with app.client.start_session() as session:
        for end in (session.abort_transaction, session.commit_transaction):
            session.start_transaction()
            app.players.delete_one({}, session=session)
            assert world.fingerprint() == world.seed_hash()
            end()
    assert world.fingerprint() != world.seed_hash()


def test_a_reset_ends_an_abandoned_transaction(world, app):
    for db in world.db, app:
        with db.client.start_session() as session:
            session.start_transaction()
            db.players.delete_one({}, session=session)
            world.reset()
            assert db.players.delete_one({}).deleted_count == 1
        world.reset()


def test_an_unacknowledged_write_stops_the_run(world, app):
    embedded = MongoWorld(SEED)
    for each, db in (world, app), (embedded, embedded.db):
        db.players.with_options(write_concern=WriteConcern(w=0)).delete_one({"_id": 9})
        with pytest.raises(SandboxError, match="w=0"):
            each.fingerprint()


def test_a_seeded_text_index_works_and_leaves_the_fingerprints_equal(mongo_uri):
    indexes = {"players": [IndexModel([("name", "text")])]}
    with MongoWorld(SEED, mongo_uri, indexes=indexes) as real:
        assert real.db.players.count_documents({"$text": {"$search": "rao"}}) == 1
        embedded = MongoWorld(SEED, indexes=indexes)
        for world in (real, embedded):
            world.db.players.insert_one({"name": "Bo"})
        assert real.fingerprint() == embedded.fingerprint()


def test_the_apps_own_upserts_get_ids_and_times_that_repeat(world, app):
    def upsert():
        stamp = {"$currentDate": {"at": True}}
        app.teams.update_one({"n": 1}, stamp, upsert=True)
        app.teams.replace_one({"n": 2}, {"n": 2}, upsert=True)
        app.teams.find_one_and_update({"n": 3}, [{"$set": {"m": 1}}], upsert=True)
        app.teams.bulk_write([pymongo.UpdateMany({"n": 4}, stamp, upsert=True)])
        return list(app.teams.find().sort("_id"))

    runs = []
    for _ in range(2):
        with Sandbox(world=world, now="2026-05-01") as box:
            runs += [box.wrap(upsert)(), box.wrap(upsert)()]
        assert [step.write for step in box.trace] == [True, False]
    assert runs == [runs[0]] * 4
    assert [team.get("n") for team in runs[0]] == [None, 1, 2, 3, 4]
    assert runs[0][1]["at"] == runs[0][4]["at"] == datetime(2026, 5, 1)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ("mongodb://u:p@a:1,b:2", "authSource=admin&"),
        ("mongodb://u:p@a:1,b:2/users?w=1&appName=x", "w=1&authSource=users&"),
        ("mongodb://u:p@a:1,b:2/users?authSource=other", "authSource=other&"),
    ],
)
def test_the_uri_names_the_database_and_still_finds_its_user(given, options):
    with MongoWorld(SEED, given, database="shop") as world:
        assert world.uri.startswith(f"mongodb://u:p@a:1,b:2/shop?{options}appName=tool_sandbox_")
        assert sorted(world.places()) == [("a", 1, "shop"), ("b", 2, "shop")]


def test_the_embedded_mongo_has_no_uri():
    with pytest.raises(SandboxError, match="uri="):
        pymongo.MongoClient(MongoWorld(SEED).uri)


def test_a_database_that_no_world_made_or_that_one_is_using_is_refused(mongo_uri, outsider):
    outsider.live.players.insert_one({"_id": "mine"})
    outsider.scripts["system.js"].insert_one({"_id": "mine"})
    for name in "live", "scripts":
        refused = pytest.raises(SandboxError, match="no world is known to have made it")
        with refused, MongoWorld(SEED, mongo_uri, database=name) as world:
            world.reset()
    assert list(outsider.live.players.find()) == [{"_id": "mine"}]
    with MongoWorld(SEED, mongo_uri, database="Asha") as first:
        assert first.db.command("find", "players")["cursor"]["firstBatch"] == SEED["players"]
        refused = pytest.raises(SandboxError, match="another world is using it")
        with refused, MongoWorld(SEED, mongo_uri, database="Asha") as second:
            second.reset()
        assert outsider.Asha.players.count_documents({}) == 1


@pytest.mark.parametrize("spaced", [False, True])
def test_a_fixed_name_that_a_killed_process_left_is_taken_over(mongo_uri, outsider, spaced):
    """About one collection in 16 gets a UUID with the byte of a space in it."""
    code = f"""
import os, pymongo
from sandbox.worlds import MongoWorld
world = MongoWorld({{"old": [{{}}]}}, {mongo_uri!r}, database="left")
world.reset()
db = pymongo.MongoClient(world.uri).left
while (b" " in next(db.list_collections())["info"]["uuid"]) != {spaced}:
    db.old.drop()
    db.create_collection("old")
world.fingerprint()
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
    assert outsider.left.list_collection_names() == ["old"]
    with MongoWorld(SEED, mongo_uri, database="left") as world:
        assert sorted(world.db.list_collection_names()) == list(SEED)
    assert "left" not in outsider.list_database_names()
