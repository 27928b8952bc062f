from types import SimpleNamespace

import pytest

from sandbox import Sandbox
from sandbox.worlds import Change, DirectoryWorld, MongoWorld, ObjectWorld, SqliteWorld, Worlds


def test_a_write_to_any_member_is_seen_listed_and_undone():
    with Worlds(files=DirectoryWorld({}), bank=ObjectWorld(lambda: {"funds": 1})) as world:
        seen = {world.seed_hash(), world.fingerprint()}
        world.bank.state["funds"] = 2
        seen.add(world.fingerprint())
        (world.files.path / "a.txt").write_text("A")
        assert len(seen | {world.fingerprint()}) == 3
        assert world.changes() == [
            Change("bank/funds", None, 1, 2),
            Change("files/a.txt", None, None, "A"),
        ]
        world.reset()
        assert world.fingerprint() == world.seed_hash()
        path = world.files.path
    assert not path.exists()


def test_a_member_may_be_the_users_own_with_just_the_two_methods():
    own = SimpleNamespace(reset=lambda: None, fingerprint=lambda: "same")
    world = Worlds(own=own, log=ObjectWorld(list))
    with Sandbox(world=world) as box:
        box.wrap({"note": lambda: world.log.state.append(1)})["note"]()
    assert [step.write for step in box.trace] == [True]
    assert world.seed_hash() is None
    assert not hasattr(world, "changes")


def test_a_bad_member_or_name_is_refused():
    with pytest.raises(TypeError, match=r"db=\) is a dict"):
        Worlds(db={})
    with pytest.raises(ValueError, match="'reset' itself"):
        Worlds(reset=ObjectWorld(list))


def test_a_files_path_may_be_stored_in_any_member_though_it_differs_by_run(tmp_path):
    (tmp_path / "seed.sql").write_text("CREATE TABLE t (path);")
    seen = set()
    for _ in range(2):
        members = {"sql": SqliteWorld(tmp_path / "seed.sql"), "mongo": MongoWorld({})}
        with Worlds(files=DirectoryWorld({}), log=ObjectWorld(list), **members) as world:
            file = world.files.path / "a.txt"
            file.write_text(f"I am {file}")
            world.sql.connection.execute("INSERT INTO t VALUES (?)", [str(file)])
            world.mongo.db.t.insert_one({"paths": [str(file)]})
            world.log.state.extend([file, str(file)])
            seen.add(world.fingerprint())
    assert len(seen) == 1


def test_a_member_that_a_run_changed_can_go_to_the_next_run_alone():
    rows = ObjectWorld(list)
    for world in Worlds(rows=rows), rows, Worlds(rows=rows, other=ObjectWorld(dict)):
        with Sandbox(world=world) as box:
            box.wrap({"add": lambda: rows.state.append(1)})["add"]()
        assert rows.state == [1]
