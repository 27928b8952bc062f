"""Seeds as people export and save them."""

import gzip
import json
from datetime import datetime

import bson
import pymongo
import pytest
from bson import Decimal128, Int64, ObjectId, json_util
from pymongo import IndexModel
from pymongo.errors import DuplicateKeyError

from sandbox import SandboxError
from sandbox.worlds import MongoWorld

PLAYERS = [
    {"_id": ObjectId("6" * 24), "name": "Émile", "born": datetime(1969, 5, 1, 9, 30)},
    {"_id": 2, "name": "अशा\u2028", "fee": Decimal128("1.10"), "runs": Int64(2**40), "avg": 1.0},
]
CANONICAL = json_util.CANONICAL_JSON_OPTIONS
ARRAY = json_util.dumps(PLAYERS, indent=2, ensure_ascii=False)
LINES = "".join(f"{json_util.dumps(doc, ensure_ascii=False)}\n" for doc in PLAYERS)
DUMP = b"".join(map(bson.encode, PLAYERS))


def folder(tmp_path, files):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return tmp_path


def as_saved(text):
    return "\ufeff\r\n" + text.replace("\n", "\r\n \r\n")


FORMS = {
    "an array": ("players.json", ARRAY),
    "lines": ("players.jsonl", LINES),
    "mongoexport": ("players.json", LINES),
    "mongoexport --pretty": (
        "players.json",
        "\n".join(json_util.dumps(p, indent=1) for p in PLAYERS),
    ),
    "canonical": ("players.json", json_util.dumps(PLAYERS, json_options=CANONICAL)),
    "an array saved on Windows": ("players.JSON", as_saved(ARRAY)),
    "lines saved on Windows": ("players.ndjson", as_saved(LINES)),
    "mongodump": ("players.bson", DUMP),
    "mongodump --gzip": ("players.bson.gz", gzip.compress(DUMP)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_dict(tmp_path, form):
    name, data = FORMS[form]
    folder(
        tmp_path, {name: data, "README.md": "Notes", "._players.json": b"\0", "prelude.json": "{}"}
    )
    for seed in (tmp_path, str(tmp_path / name)):
        world = MongoWorld(seed)
        assert list(world.db.players.find()) == PLAYERS
        assert world.seed_hash() == MongoWorld({"players": PLAYERS}).seed_hash()


def test_one_file_may_hold_a_whole_database(tmp_path):
    database = {"players": PLAYERS, "teams": []}
    seed = folder(tmp_path, {"club.json": json_util.dumps(database)}) / "club.json"
    assert MongoWorld(seed).seed_hash() == MongoWorld(database).seed_hash()


def test_a_file_that_wraps_its_list_reads_in_a_folder_as_it_does_alone(tmp_path):
    wrapped = json_util.dumps({"players": PLAYERS})
    single = {"tags.json": '{"names": ["a"]}', "carts.json": '[{"items": [{}]}]'}
    documents = {"players": PLAYERS, "tags": [{"names": ["a"]}], "carts": [{"items": [{}]}]}
    seed = folder(tmp_path, {"players.json": wrapped, **single})
    assert MongoWorld(seed).seed_hash() == MongoWorld(documents).seed_hash()


def test_an_empty_file_is_an_empty_collection(tmp_path):
    world = MongoWorld(folder(tmp_path, {"a.json": "", "b.json": "[]", "prelude.bson": b""}))
    assert world.db.list_collection_names() == ["a", "b", "prelude"]


def test_an_edit_to_a_seed_file_is_noticed(tmp_path):
    first = MongoWorld(folder(tmp_path, {"a.json": '{"n": 1}'})).seed_hash()
    assert MongoWorld(folder(tmp_path, {"a.json": '{"n": 2}'})).seed_hash() != first


@pytest.mark.parametrize(
    "text", ["2020-01-02", "2020-01-02 00:00", "2020-01-02t00:00:00.0004z", "2020-01-02T05:30+0530"]
)
def test_a_date_reads_in_any_iso_spelling(tmp_path, text):
    world = MongoWorld(folder(tmp_path, {"days.json": json.dumps({"on": {"$date": text}})}))
    assert world.db.days.distinct("on") == [datetime(2020, 1, 2)]
    assert world.seed_hash() == MongoWorld({"days": [{"on": datetime(2020, 1, 2)}]}).seed_hash()


def test_an_ambiguous_date_is_refused(tmp_path):
    with pytest.raises(SandboxError, match="line 1: '01/02/2020' is not an ISO 8601 date"):
        MongoWorld(folder(tmp_path, {"days.json": '{"on": {"$date": "01/02/2020"}}'}))


def test_a_dict_is_neither_changed_nor_watched():
    seed = {"notes": [{"tags": ["a"]}]}
    world = MongoWorld(seed)
    world.db.notes.update_one({}, {"$push": {"tags": "b"}})
    assert seed == {"notes": [{"tags": ["a"]}]}
    seed["notes"][0]["tags"].clear()
    world.reset()
    assert world.db.notes.find_one()["tags"] == ["a"]


def test_a_dumps_indexes_hold_as_those_given_in_code(tmp_path, any_mongo_uri):
    indexes = [
        {"v": 2, "key": {"_id": 1}, "name": "_id_"},
        {"v": 2, "key": {"name": 1.0}, "name": "name_1", "unique": True, "background": True},
        {"v": 2, "key": {"born": 1}, "name": "born_1", "expireAfterSeconds": 1},
    ]
    metadata = json_util.dumps({"indexes": indexes, "type": "collection"}, json_options=CANONICAL)
    seed = folder(tmp_path, {"players.bson": DUMP, "players.metadata.json": metadata})
    in_code = {"players": [IndexModel("name", unique=True), {"key": {"born": 1}}]}
    with MongoWorld(seed, any_mongo_uri) as world:
        assert world.seed_hash() == MongoWorld({"players": PLAYERS}, indexes=in_code).seed_hash()
        assert "expireAfterSeconds" not in world.db.players.index_information()["born_1"]
        with pytest.raises(DuplicateKeyError):
            world.db.players.insert_one({"name": "Émile"})


def test_an_old_dump_loads_with_the_indexes_that_the_server_kept_apart(tmp_path, any_mongo_uri):
    index = {"v": 1, "key": {"name": 1}, "name": "name_1", "unique": True, "dropDups": True}
    files = {
        "players.bson": DUMP,
        "teams.metadata.json": '{"options": {"create": "teams", "flags": 1}, "indexes": []}',
        "system.indexes.bson": bson.encode({"ns": "club.players", **index}),
        "system.users.bson": bson.encode({"user": "root"}),
        "system.profile.metadata.json": '{"options": {"capped": true, "size": 1024}}',
    }
    with MongoWorld(folder(tmp_path, files), any_mongo_uri) as world:
        assert sorted(world.db.list_collection_names()) == ["players", "teams"]
        world.db.teams.insert_one({})
        with pytest.raises(DuplicateKeyError):
            world.db.players.insert_one({"name": "Émile"})


def test_a_time_series_loads_from_the_buckets_that_mongodump_writes(tmp_path, mongo_uri):
    readings = [{"_id": n, "at": datetime(2020, 1, 1, 0, n)} for n in range(4)]
    with pymongo.MongoClient(mongo_uri) as client:
        series = client.dumped.create_collection("heat", timeseries={"timeField": "at"})
        series.insert_many(readings[:3])
        files = {
            "system.buckets.heat.bson": b"".join(
                client.dumped["system.buckets.heat"].find_raw_batches()
            ),
            "heat.metadata.json": json_util.dumps({"options": series.options()}),
        }
        client.drop_database("dumped")
    with MongoWorld(folder(tmp_path, files), mongo_uri) as world:
        for _ in range(2):
            assert list(world.db.heat.find()) == readings[:3]
            assert world.fingerprint() == world.seed_hash()
            world.db.heat.insert_one(readings[3])
            assert [change.after for change in world.changes()] == readings[3:]
            world.reset()


def test_a_partial_unique_index_holds_only_where_it_applies(any_mongo_uri):
    index = IndexModel("seat", unique=True, partialFilterExpression={"live": True})
    seed = {"tickets": [{"seat": 1, "live": True}, {"seat": 1, "live": False}]}
    with MongoWorld(seed, any_mongo_uri, indexes={"tickets": [index]}) as world:
        world.db.tickets.insert_one({"seat": 1})
        with pytest.raises(DuplicateKeyError):
            world.db.tickets.update_many({}, {"$set": {"live": True}})


def test_the_embedded_mongo_refuses_to_write_past_a_validator(tmp_path):
    metadata = json.dumps({"options": {"validator": {"n": {"$gt": 0}}}})
    world = MongoWorld(folder(tmp_path, {"a.json": '{"n": 1}', "a.metadata.json": metadata}))
    assert world.db.a.count_documents({}) == 1
    with pytest.raises(SandboxError, match=r"validator.*uri="):
        world.db.a.insert_one({"n": 0})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": '{}\r\n\r\n{"n": }\r\n'}, r"a\.jsonl, line 3, column 7"),
        ({"a.json": "[\n{},\n]"}, r"a\.json, line 3.*trailing commas"),
        ({"a.json": "[\n{}\n{}]"}, r"a\.json, line 3: expected a comma"),
        ({"a.json": "[{}]\n[{}]"}, r"a\.json, line 2: there is more"),
        ({"a.json": "[{},\n7]"}, r"a\.json, line 2: expected a document"),
        ({"a.json": '{"_id": 1}\n{"_id": 1.0}'}, r"a\.json, line 2: .*duplicate key"),
        ({"a.json": '{}\n{"n": 1, "n": 2}'}, r"a\.json, line 2: the field 'n' appears twice"),
        ({"a.json": '\n{"_id": {"$oid": "x"}}'}, r"a\.json, line 2: .*not valid Extended JSON"),
        ({"a.json": '{"_id": [1]}'}, r"a\.json, line 1: .*_id"),
        ({"a.json": f'{{"n": {2**70}}}'}, r"a\.json, line 1: .*8-byte"),
        ({"a.json": '{"n":' * 101 + "1" + "}" * 101}, r"a\.json, line 1: .*100 levels"),
        ({"a.json": '{"n":' * 100_000}, r"a\.json, line 1: .*100 levels"),
        ({"a.json": '{}\n{"n": "é"}'.encode("cp1252")}, r"a\.json, line 2: the text is not UTF-8"),
        ({"a.bson": DUMP[:-3]}, r"a\.bson, document 2: bad BSON"),
        ({"a.bson.gz": DUMP}, r"a\.bson\.gz: Not a gzipped"),
        ({"a.json": "", "a.bson": ""}, r"a\.bson and .*a\.json both hold 'a'"),
        ({"a.metadata.json": "[]"}, r"a\.metadata\.json, line 1: expected one object"),
        ({"a.metadata.json": '{"indexes": ["n"]}'}, r"line 1, indexes\[0\]: .*an index such as"),
        ({"a.json": "", "b.csv": "n\n1"}, r"b\.csv: .*Export it as JSON"),
        ({"a.json": "", "b.yaml": "- n: 1"}, r"b\.yaml: .*Export it as JSON"),
        ({"a.json": "", "b.json.txt": "{}"}, r"b\.json\.txt: .*Export it as JSON"),
        ({"a.json": "", "b.json.zip": b"PK\x03\x04"}, r"b\.json\.zip is a zip archive"),
        ({"a.json": '{"a": [{}], "total": 1}'}, r"a\.json, line 1: .*a wrapper around"),
        ({"a.json": "", "all.json": '{"a": []}'}, r"a\.json and .*all\.json both hold 'a'"),
        ({"notes.txt": ""}, "holds no collection"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, files, message):
    with pytest.raises(SandboxError, match=message):
        MongoWorld(folder(tmp_path, files))


@pytest.mark.parametrize(
    ("seed", "message"),
    [
        ({"a": [{}, {"n": {1}}]}, r"seed\['a'\]\[1\]: can't be seeded"),
        ({"a": {"n": 1}}, r"seed\['a'\]: expected a list"),
        ({"$a": []}, "reserves or forbids"),
        ([{}], "a dict of collections, not a list"),
        ("no/such/seed", "Can't read the seed no/such/seed"),
    ],
)
def test_a_bad_seed_in_code_says_where(seed, message):
    with pytest.raises(SandboxError, match=message):
        MongoWorld(seed)


def test_a_whole_dump_points_to_the_database_inside_it(tmp_path):
    (tmp_path / "club").mkdir()
    with pytest.raises(SandboxError, match=r"folder of one database, such as .*club"):
        MongoWorld(tmp_path)
