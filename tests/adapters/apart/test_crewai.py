import pytest

from sandbox import CassetteMiss, Sandbox
from tests.adapters.loops.crewai import run

# isort: split
from crewai.tools import BaseTool


class Greeter(BaseTool):
    name: str = "greet"
    description: str = "Greet someone."
    sender: str

    def _run(self, who: str) -> str:
        return f"{self.sender} greets {who}."


def test_a_subclass_keeps_its_class_and_schema_and_is_bound_to_its_fields(cassette):
    calls = [("greet", {"who": "Ada"})]
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            wrapped = box.wrap(Greeter(sender="Ann"))
            assert run([wrapped], calls) == run([Greeter(sender="Ann")], calls)
    assert (type(wrapped), box.trace[0].source) == (Greeter, "cassette")
    with pytest.raises(CassetteMiss, match=r"self\.sender"), Sandbox(cassette) as box:
        box.wrap(Greeter(sender="Bob")).run(who="Ada")
