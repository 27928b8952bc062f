import pytest

from sandbox import CassetteMiss, Sandbox
from tests.format2 import agents


@pytest.mark.parametrize("mode", ["replay", "extend", "refresh"])
def test_what_was_read_and_changed_in_a_context_is_replayed(old, mode):
    with Sandbox(old / "agents.jsonl", mode=mode) as box:
        seen = agents.visit(box)
    assert seen == (["ann said go", "ann", "ann of red"], ["bat", "cap"], [{"team": "red"}])


@pytest.mark.parametrize("part", ["deps", "context", "name", "team"])
def test_another_value_in_a_context_misses(old, part):
    with pytest.raises(CassetteMiss), Sandbox(old / "agents.jsonl") as box:
        agents.visit(box, **{part: "another"})
    assert f".{part}" in str(box.errors[0])
