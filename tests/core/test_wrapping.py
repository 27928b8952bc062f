import asyncio
import functools
import inspect
import sys
import types
from collections import OrderedDict

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, faults
from tests.core.bank import Bank, lines, record, replay


def search(query: str, limit: int = 10) -> list[str]:
    """Find things."""
    return [query] * limit


async def fetch(url: str) -> str:
    """Get a page."""
    return url


def rows(count: int):
    yield from range(count)


async def events(count: int):
    for number in range(count):
        yield number


class Fetcher:
    async def __call__(self, url: str) -> str:
        return url


@pytest.fixture
def box():
    with Sandbox() as box:
        yield box


def kind(fn):
    tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    return [test(fn) for test in tests]


@pytest.mark.parametrize("tool", [search, fetch, rows, events, Bank().find])
def test_a_function_keeps_its_name_signature_docstring_and_kind(box, tool):
    wrapped = box.wrap(tool)
    assert (wrapped.__name__, wrapped.__doc__) == (tool.__name__, tool.__doc__)
    assert (inspect.signature(wrapped), kind(wrapped)) == (inspect.signature(tool), kind(tool))


@pytest.mark.parametrize(
    ("tool", "like"),
    [(Fetcher(), fetch), (functools.partial(fetch), fetch), (functools.partial(rows, 1), rows)],
)
def test_a_callable_object_or_partial_keeps_its_signature_and_kind(box, tool, like):
    wrapped = box.wrap(tool)
    assert (inspect.signature(wrapped), kind(wrapped)) == (inspect.signature(tool), kind(like))


def test_async_tools_record_and_replay(cassette):
    async def agent(tools):
        return await asyncio.gather(*(tool("page") for tool in tools))

    def script(tools):
        return asyncio.run(agent(tools))

    record(cassette, [fetch, Fetcher()], script, writes=[])
    with Sandbox(cassette) as box:
        assert script(box.wrap([fetch, Fetcher()])) == ["page", "page"]
    assert [(s.tool, s.source) for s in box.trace] == [
        ("fetch", "cassette"),
        ("Fetcher", "cassette"),
    ]


@pytest.mark.parametrize("mode", ["record", "live"])
def test_a_plain_function_that_returns_a_coroutine_is_refused_with_the_fix(cassette, mode):
    with pytest.raises(SandboxError, match="async def"), Sandbox(cassette, mode=mode) as box:
        box.wrap({"get": lambda url: fetch(url)}, writes=[])["get"]("page")


def test_an_async_tool_that_a_decorator_made_sync_is_sync(cassette):
    @functools.wraps(fetch)
    def blocking(*args, **kwargs):
        return asyncio.run(fetch(*args, **kwargs))

    for run in (record, replay):
        assert run(cassette, blocking, lambda tool: tool("page")) == "page"


@pytest.mark.parametrize("tools", [[search], (search,), {"s": search}, OrderedDict(s=search)])
def test_a_collection_comes_back_as_its_own_kind_and_is_itself_unchanged(box, tools):
    wrapped = box.wrap(tools)
    key = "s" if isinstance(tools, dict) else 0
    assert (type(wrapped), wrapped[key]("x", 1), tools[key]) == (type(tools), ["x"], search)
    assert box.trace[0].tool == (key or "search")


def test_an_object_keeps_its_class_and_attributes(box):
    bank = Bank()
    wrapped = box.wrap(bank)
    wrapped.pay(1)
    assert (isinstance(wrapped, Bank), wrapped._balance, len(box.trace)) == (True, 99, 1)


@pytest.mark.parametrize("thing", [42, "search", None, Bank, [Bank()], object()])
def test_what_is_not_a_tool_is_refused(box, thing):
    with pytest.raises(SandboxError, match="Can't wrap"):
        box.wrap(thing)


def test_two_different_tools_of_one_name_are_refused(box):
    box.wrap(functools.partial(search, limit=1))
    with pytest.raises(SandboxError, match="Two different tools are named 'search'"):
        box.wrap(functools.partial(search, limit=2))


def test_every_kind_of_parameter_is_bound_to_a_name(box):
    def tool(a, /, b, *rest, c=3, **extra):
        return "ran"

    box.wrap(tool)(1, 2, 9, a="again", d=4)
    assert box.trace[0].args == {"a": 1, "b": 2, "rest": (9,), "c": 3, "**a": "again", "d": 4}


@pytest.mark.parametrize("mode", ["record", "replay"])
def test_a_call_that_does_not_fit_the_signature_fails_alike_in_every_mode(cassette, mode):
    with Sandbox(cassette, mode=mode) as box, pytest.raises(TypeError, match=r"search\(\).*'text'"):
        box.wrap(search)(text="x")
    assert [(step.args, step.status) for step in box.trace] == [({"text": "x"}, "error")]


def test_patch_works_in_place_until_exit():
    module, registry, bank = types.ModuleType("tools"), {"search": search, "rows": rows}, Bank()
    module.search = search
    with Sandbox() as box:
        box.patch(module, "search")
        box.patch(registry, "s*")
        box.patch(bank)
        module.search("a"), registry["search"]("b"), list(registry["rows"](1)), bank.pay(1)
    assert [step.tool for step in box.trace] == ["search", "search", "pay"]
    assert (module.search, registry["search"], "pay" in vars(bank)) == (search, search, False)


def test_patch_names_the_nearest_tool(box):
    with pytest.raises(SandboxError, match=r"no tool 'pai'\. The nearest is 'pay'"):
        box.patch(Bank(), "pai")


def test_a_patched_tool_that_is_wrapped_too_makes_one_step(box):
    registry = {"search": search}
    box.patch(registry)
    box.wrap(registry)["search"]("x")
    assert len(box.trace) == 1


def test_a_dispatcher_treats_each_name_as_a_tool(cassette):
    def dispatcher(bank):
        return lambda name, args: getattr(bank, name)(**args)

    with Sandbox(cassette, mode="record") as box:
        call = box.wrap_dispatcher(dispatcher(Bank()), writes=["pay"])
        call("balance", {}), call("pay", {"amount": 30}), call("balance", {})
    assert [line["tool"] for line in lines(cassette)] == ["balance", "pay", "balance"]
    with Sandbox(cassette) as box:
        call = box.wrap_dispatcher(dispatcher(None))
        assert [call("pay", '{"amount": 30}'), call("balance", {})] == ["paid", 70]


def test_a_dispatchers_other_arguments_are_part_of_the_key(cassette):
    async def dispatch(name, args, user):
        return f"{name} for {user}"

    with Sandbox(cassette, mode="record") as box:
        asyncio.run(box.wrap_dispatcher(dispatch, writes=[])("orders", {}, "ann"))
    with pytest.raises(CassetteMiss), Sandbox(cassette) as box:
        asyncio.run(box.wrap_dispatcher(dispatch)("orders", {}, "bob"))


def test_an_annotation_may_name_what_only_a_type_checker_imports():
    scope = {}
    unknown = "Unknown" if sys.version_info >= (3, 14) else "'Unknown'"
    exec(f"def find(context: {unknown}, query: str) -> list[str]: ...", scope)
    for tool in (scope["find"], functools.partial(scope["find"], query="rent")):
        with Sandbox() as box:
            box.inject("find", faults.empty())
            assert box.wrap(tool)(None, query="rent") == []
