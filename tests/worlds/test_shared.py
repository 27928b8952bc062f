import gzip

import pytest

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
