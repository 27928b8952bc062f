import gzip

import pytest

from sandbox import SandboxError, worlds
from tests.worlds.capped import run_capped


@pytest.mark.parametrize(
    ("world", "name"),
    [("MongoWorld", "a.json.gz"), ("MongoWorld", "a.bson.gz"), ("SqliteWorld", "a.sql.gz")],
)
def test_a_gzipped_seed_that_grows_past_the_limit_is_refused(tmp_path, world, name):
    seed = tmp_path / name
    seed.write_bytes(gzip.compress(b" " * 2**20) * 1100)
    output = run_capped("RLIMIT_AS", 600 * 2**20, f"{world}({str(seed)!r}).seed_hash()")
    assert f"{name} holds more than the limit of 268,435,456 bytes" in output


@pytest.mark.parametrize(("world", "name"), [("MongoWorld", "a.json"), ("SqliteWorld", "a.sql")])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (gzip.compress(b"SELECT 1;", mtime=0), "is gzipped. End its name in .gz"),
        (b"PK\x03\x04\x14\x00", "zip archive"),
    ],
)
def test_a_seed_that_is_not_what_its_name_says_is_named(tmp_path, world, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SandboxError, match=f"{name} .*{cause}"):
        getattr(worlds, world)(tmp_path / name).seed_hash()


def test_a_gzipped_script_reads_like_a_plain_one(tmp_path):
    (tmp_path / "a.sql.gz").write_bytes(gzip.compress(b"CREATE TABLE t AS SELECT 7;"))
    with worlds.SqliteWorld(tmp_path / "a.sql.gz") as world:
        assert world.connection.execute("SELECT * FROM t").fetchall() == [(7,)]
