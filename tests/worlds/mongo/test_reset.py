"""Every run on a world answers as a new process would on a fresh database."""

import contextlib
import random
from datetime import datetime

import pymongo
import pytest
from pymongo import IndexModel
from pymongo.errors import DuplicateKeyError, PyMongoError

from sandbox import Sandbox, verify
from sandbox.worlds import MongoWorld
from tests.worlds.agreeing import ROUNDS
from tests.worlds.postgres.server import eventually

pytestmark = pytest.mark.filterwarnings("ignore:Tools were wrapped")

SEED = {"users": [{"_id": 0, "email": "a"}], "orders": [{"_id": 0, "code": "a"}]}
FIELDS = {"users": "email", "orders": "code"}


class App:
    """It makes its unique indexes as it starts, at first use, or before it writes."""

    def __init__(self, db, when):
        self._db, self._when, self._ready = db, when, set()
        if when == "at the start":
            self._ensure(*FIELDS)

    def _ensure(self, *names):
        for name in set(names) - self._ready:
            self._db[name].create_index(FIELDS[name], unique=True)
        if self._when != "every write":
            self._ready.update(names)

    def _get(self, name, *, writing=False):
        if writing or self._when not in ("first write", "every write"):
            self._ensure(*FIELDS if self._when == "all at first use" else [name])
        return self._db[name]

    def tools(self):
        def add(name, value):
            self._get(name, writing=True).insert_one({"_id": value * 2, FIELDS[name]: value})

        def rename(name, value):
            change = {"$set": {FIELDS[name]: value}}
            return self._get(name, writing=True).update_many({}, change).modified_count

        def remove(name, value):
            return self._get(name, writing=True).delete_many({FIELDS[name]: value}).deleted_count

        def look(name, value):
            return list(self._get(name).find().sort("_id"))

        def index(name, value):
            return self._db.notes.create_index(value, unique=True)

        def note(name, value):
            self._db.notes.insert_one({})
            return self._db.notes.count_documents({})

        def drop(name, value):
            return self._db.notes.drop()

        return [add, add, rename, remove, look, index, note, note, drop]


def play(tools, run):
    answers = []
    for tool, *args in run:
        try:
            answers.append(tools[tool](*args))
        except PyMongoError as error:
            answers.append(type(error))
    return answers


@contextlib.contextmanager
def database_of(world, uri):
    world.reset()
    with pymongo.MongoClient(world.uri) if uri else contextlib.nullcontext() as client:
        yield client.get_default_database() if uri else world.db


@pytest.mark.parametrize(
    "when", ["at the start", "at first use", "all at first use", "first write", "every write"]
)
def test_each_run_answers_as_a_new_process_on_a_fresh_database(mongo_uri, any_mongo_uri, when):
    chance = random.Random(f"{when} {bool(any_mongo_uri)}")
    with (
        pymongo.MongoClient(mongo_uri) as plain,
        MongoWorld(SEED, any_mongo_uri) as world,
        database_of(world, any_mongo_uri) as db,
    ):
        tools = App(db, when).tools()
        for number in range(4 * ROUNDS):
            calls = range(chance.randint(2, 6))
            run = [(chance.randrange(9), *map(chance.choice, [[*FIELDS], "ab"])) for _ in calls]
            run.insert(chance.choice([0, 6]), (0, chance.choice([*FIELDS]), "a"))
            run[:0] = [(4, name, "a") for name in FIELDS if number == 0 and when == "first write"]
            for name, documents in SEED.items():
                plain.fresh[name].insert_many(documents)
            expected = play(App(plain.fresh, when).tools(), run)
            plain.drop_database("fresh")
            world.reset()
            with Sandbox(world=world) as box:
                assert play(list(map(box.wrap, tools)), run) == expected, run
        world.reset()
        assert {name: list(db[name].find()) for name in db.list_collection_names()} == SEED
        assert [len(db[name].index_information()) for name in SEED] == [1, 1]


def test_mongoengines_indexes_hold_in_every_run_and_catch_up_alike(mongo_uri, cassette):
    engine = pytest.importorskip("mongoengine")

    class Users(engine.Document):
        id = engine.IntField(primary_key=True)
        email = engine.StringField(unique=True)

    def add(email):
        with contextlib.suppress(engine.NotUniqueError):
            return Users(id=Users.objects.count(), email=email).save().id

    def count():
        return Users.objects.count()

    with MongoWorld(SEED, mongo_uri) as world:
        engine.connect(host=world.uri, uuidRepresentation="standard")
        try:
            for first, answer in (count, 1), (add, None), (count, 1):
                with Sandbox(cassette, mode="extend", world=world) as box:
                    assert box.wrap(first)(*["a"] * (first is add)) == answer
                    assert [box.wrap(add)(email) for email in "bb"] == [1, None]
            assert verify(cassette, [add, count], world).passed
        finally:
            engine.disconnect()


def test_an_index_that_a_test_or_the_agent_asked_for_goes_with_its_run(any_mongo_uri):
    def make_unique(name, field):
        world.db[name].create_index(field, unique=True)
        return world.db[name].count_documents({})

    def add_twins():
        world.db.users.insert_one({"email": "a"}), world.db.orders.insert_one({"code": "a"})

    with MongoWorld(SEED, any_mongo_uri) as world:
        with Sandbox(world=world) as box:
            box.arrange(lambda: make_unique("users", "email"))
            box.wrap(make_unique)("orders", "code")
            with pytest.raises(DuplicateKeyError):
                box.wrap(add_twins)()
        with Sandbox(world=world) as box:
            box.wrap(add_twins)()


def test_the_app_may_ensure_a_ttl_index_whether_or_not_the_seed_has_it(any_mongo_uri):
    indexes, seen = {"users": [IndexModel("at", expireAfterSeconds=60)]}, set()
    with MongoWorld(SEED, any_mongo_uri, indexes=indexes) as world:
        world.db.users.create_index("at", expireAfterSeconds=60)
        assert world.fingerprint() == world.seed_hash()
        for seconds in 0, 60:
            world.reset()
            world.db.orders.create_index("at", expireAfterSeconds=seconds)
            seen.add(world.fingerprint())
    assert len(seen) == 2


def test_nothing_expires(mongo_uri, tmp_path):
    old = {"at": datetime(2020, 1, 1)}
    (tmp_path / "seeded.json").write_text('{"at": {"$date": "2020-01-01"}}')
    (tmp_path / "seeded.metadata.json").write_text(
        '{"options": {"timeseries": {"timeField": "at"}, "expireAfterSeconds": 1}}'
    )
    with (
        pymongo.MongoClient(mongo_uri) as plain,
        MongoWorld(tmp_path, mongo_uri) as world,
        database_of(world, mongo_uri) as db,
    ):
        db.create_collection("series", timeseries={"timeField": "at"}, expireAfterSeconds=1)
        db.changed.create_index("at")
        db.command("collMod", "changed", index={"name": "at_1", "expireAfterSeconds": 1})
        for collection in db.indexed, plain.control.indexed:
            collection.create_index("at", expireAfterSeconds=1)
        for collection in db.series, db.changed, db.indexed, plain.control.indexed:
            collection.insert_one(dict(old))

        def passes():
            return plain.admin.command("serverStatus")["metrics"]["ttl"]["passes"]

        start = passes()
        eventually(lambda: passes() >= start + 2 and not plain.control.indexed.find_one())
        names = "seeded", "series", "changed", "indexed"
        assert [db[name].count_documents({}) for name in names] == [1] * 4
        plain.drop_database("control")
