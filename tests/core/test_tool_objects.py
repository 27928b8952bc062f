"""A callable object that describes itself, as a home-made registry's tools do."""

import asyncio
import inspect

from sandbox import Sandbox

RAN = []


class Search:
    name = "search"

    def __init__(self):
        self.schema = {"query": "string"}

    def __call__(self, query: str) -> str:
        return self.run(query)

    def run(self, query):
        RAN.append(query)
        return query.upper()

    def describe(self, strict=False):
        return {"name": self.name, "parameters": self.schema}


class AsyncSearch(Search):
    async def __call__(self, query: str) -> str:
        return self.run(query)


def test_it_keeps_its_class_and_description_and_no_way_to_call_it_goes_around(cassette):
    for mode in "record", "replay":
        RAN.clear()
        with Sandbox(cassette, mode=mode) as box:
            (tool,) = box.wrap(box.wrap([Search()]))
            assert isinstance(tool, Search)
            assert (tool.name, tool.schema) == ("search", {"query": "string"})
            assert tool.describe() == Search().describe()
            assert inspect.signature(tool) == inspect.signature(Search())
            assert (tool("a"), tool.run("b")) == ("A", "B")
        assert [step.tool for step in box.trace] == ["search", "search.run"]
    assert RAN == []


def test_an_async_one_is_seen_to_be_async():
    with Sandbox() as box:
        tool = box.wrap(AsyncSearch())
        assert inspect.iscoroutinefunction(tool.__call__)
        assert asyncio.run(tool(query="a")) == "A"
    assert len(box.trace) == 1
