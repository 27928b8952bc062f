"""The official client, wrapped, against a server in memory."""

import asyncio
import json
from contextlib import suppress

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, faults

mcp = pytest.importorskip("mcp")

from sandbox._adapters.mcp_results import Fitter  # noqa: E402
from tests.adapters.mcp_shop import desk, shop, user  # noqa: E402

BAT, BALL = {"name": "bat", "price": 90}, {"name": "ball", "price": 8}


def call(box, *calls, ran=None, session=False, **options):
    async def talk():
        try:
            async with mcp.Client(shop(ran), mode="legacy" if session else "auto") as real:
                client = box.wrap(real.session if session else real, **options)
                assert isinstance(client, type(real.session if session else real))
                assert await client.list_tools() == await real.list_tools()
                return [await client.call_tool(*arguments) for arguments in calls]
        except ExceptionGroup as group:
            while isinstance(group, ExceptionGroup):
                (group,) = group.exceptions
            raise group from None

    return asyncio.run(talk())


@pytest.mark.parametrize("session", [False, True], ids=["Client", "ClientSession"])
def test_a_client_replays_without_running_a_tool(session, cassette):
    calls = [
        ("balance",),
        ("pay", {"amount": 30}),
        ("balance",),
        ("photo",),
        ("pay", {}),
        ("nope",),
    ]
    with Sandbox(cassette, mode="record") as box:
        recorded = call(box, *calls, session=session)
    ran = []
    with Sandbox(cassette) as box:
        assert call(box, *calls, ran=ran, session=not session) == recorded
    assert ran == []
    assert recorded[2].structured_content == {"result": 70}
    assert [step.status for step in box.trace] == ["ok"] * 4 + ["error"] * 2


def test_read_only_hints_let_reads_move_within_their_state(cassette):
    with Sandbox(cassette, mode="record") as box:
        call(box, ("search", {"query": "ba"}), ("balance",), ("pay", {"amount": 30}), ("balance",))
    with Sandbox(cassette) as box:
        seen = call(box, ("balance",), ("search", {"query": "ba", "limit": 10}), ("balance",))
    assert seen[0].structured_content == seen[2].structured_content == {"result": 100}
    with pytest.raises(CassetteMiss, match="only before `pay"), Sandbox(cassette) as box:
        call(box, ("pay", {"amount": 30}), ("search", {"query": "ba"}))


def test_a_wrapped_client_can_be_entered_and_its_session_is_wrapped_too():
    async def talk(box):
        async with box.wrap(mcp.Client(shop())) as client:
            await client.call_tool("balance", meta={"trace": "1"})
            await client.session.call_tool(name="balance")

    with Sandbox() as box:
        asyncio.run(talk(box))
    assert [(step.tool, step.args) for step in box.trace] == [("balance", {})] * 2


def test_a_resource_is_recorded_once_a_write_may_have_changed_it(cassette):
    async def talk(box):
        async with box.wrap(mcp.Client(shop())) as client:
            await client.call_tool("balance")
            before = await client.read_resource("shop://funds")
            await client.call_tool("pay", {"amount": 30})
            after = await client.session.read_resource(uri="shop://funds")
            return [read.contents[0].text for read in (before, after)]

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            box.inject("*", faults.truncate(chars=200))
            assert asyncio.run(talk(box)) == ["100 left", "70 left"]
    assert [step.tool for step in box.trace] == ["balance", "pay", "resources/read"]


@pytest.mark.parametrize("protocol", ["legacy", "auto"])
def test_a_tool_that_asks_the_user_asks_on_replay_and_another_answer_misses(cassette, protocol):
    def ask(mode, sure):
        async def talk(box):
            client = mcp.Client(desk(), mode=protocol, elicitation_callback=user(sure, asked))
            async with box.wrap(client) as client:
                with suppress(CassetteMiss):
                    return (await client.call_tool("delete")).content[0].text

        asked = []
        with Sandbox(cassette, mode=mode) as box:
            return asyncio.run(talk(box)), asked

    assert ask("record", True) == ask("replay", True) == ("deleted", ["Sure?"])
    with pytest.raises(CassetteMiss, match="asked the user 'Sure"):
        ask("replay", False)


@pytest.mark.parametrize("limit", ["client", "task"])
def test_a_call_that_is_given_up_on_is_not_recorded(cassette, limit):
    async def talk(box):
        async with box.wrap(mcp.Client(desk()), writes=[]) as client:
            if box.mode == "record":
                with pytest.raises((mcp.RequestTimeoutError, TimeoutError)):  # noqa: PT012
                    seconds = {limit: 0.05}
                    calling = client.call_tool("slow", {"seconds": 60}, seconds.get("client"))
                    await asyncio.wait_for(calling, seconds.get("task"))
            return (await client.call_tool("slow", {"seconds": 0})).content[0].text

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert asyncio.run(talk(box)) == "done"
    assert "60" not in cassette.read_text()


def test_the_real_token_and_a_stand_in_reach_where_they_should(cassette):
    async def talk(box, more):
        options = {"writes": [], "stand_ins": {"delete": lambda: "pretended"}}
        async with box.wrap(mcp.Client(desk()), **options) as client:
            token = json.loads((await client.call_tool("login")).content[0].text)
            calls = [("me", token), ("delete", {})] * more
            return [(await client.call_tool(*call)).content[0].text for call in calls]

    with Sandbox(cassette, mode="record") as box:
        asyncio.run(talk(box, False))
    with Sandbox(cassette, mode="extend") as box:
        assert asyncio.run(talk(box, True)) == ["true", "pretended"]


def test_a_protocol_error_is_raised_again_on_replay(cassette):
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box, pytest.raises(mcp.MCPError) as error:
            call(box, ("pay", {"amount": -1}))
        assert (error.value.code, error.value.message) == (-32602, "The amount is negative.")


def test_a_misspelled_write_is_refused():
    with pytest.raises(SandboxError, match="Did you mean 'pay'"), Sandbox() as box:
        call(box, ("balance",), writes=["payy"])


def test_a_session_group_is_refused():
    with Sandbox() as box, pytest.raises(SandboxError, match="each of its sessions"):
        box.wrap(mcp.ClientSessionGroup())


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("mcp") / "shop.jsonl"
    with Sandbox(path, mode="record") as box:
        call(box, ("search", {"query": "ba"}), ("cheapest",), ("policy",), ("photo",))
    return path


def broken(cassette, tool, fault):
    with Sandbox(cassette) as box:
        box.inject(tool, fault)
        (result,) = call(box, (tool, {"query": "ba"} if tool == "search" else {}))
    return result, box.trace[0]


@pytest.mark.parametrize(
    ("tool", "fault", "text", "structured"),
    [
        ("search", faults.empty(), "[]", {"result": []}),
        ("search", faults.empty("Nothing found."), "Nothing found.", {"result": []}),
        ("cheapest", faults.empty(), "{}", {"name": "", "price": 1}),
        ("policy", faults.empty(), "", {"result": ""}),
        ("photo", faults.empty(), "[]", None),
        ("search", faults.truncate(items=2), json.dumps([BAT, BALL]), {"result": [BAT, BALL]}),
        (
            "search",
            faults.truncate(chars=60),
            '[{"name": "bat", "price": 90}, {"name": "ball"...[truncated]',
            {"result": [BAT]},
        ),
        (
            "policy",
            faults.truncate(21),
            "Returns...[truncated]",
            {"result": "Returns...[truncated]"},
        ),
        ("search", faults.rewrite(lambda rows: rows[1:2]), json.dumps([BALL]), {"result": [BALL]}),
    ],
)
def test_faults_hit_the_payload_and_satisfy_the_schema(tool, fault, text, structured, recorded):
    result, step = broken(recorded, tool, fault)
    assert ([block.text for block in result.content], result.is_error) == ([text], False)
    assert (result.structured_content, step.faults) == (structured, (fault.name,))

    async def validate():
        async with mcp.Client(shop()) as client:
            await client.session.validate_tool_result(tool, result)

    asyncio.run(validate())


def test_cutting_items_keeps_whole_blocks(recorded):
    result, _ = broken(recorded, "photo", faults.truncate(items=2))
    assert [block.type for block in result.content] == ["text", "image"]


def test_cutting_text_leaves_an_image_whole(recorded):
    result, _ = broken(recorded, "photo", faults.truncate(chars=8))
    assert [getattr(block, "data", "text") for block in result.content] == ["text", "AAAA"]


def test_a_result_that_fits_its_budget_is_untouched(recorded):
    result, step = broken(recorded, "search", faults.truncate(chars=100))
    assert (len(result.content), step.faults) == (3, ())


def test_an_injected_error_is_an_error_result(recorded):
    result, step = broken(recorded, "search", faults.timeout())
    assert (result.is_error, result.content[0].text) == (True, "The tool timed out.")
    assert step.status == "error"


@pytest.mark.parametrize(
    ("tool", "fault"),
    [("pay", faults.empty()), ("search", faults.drop("price")), ("cheapest", faults.drop("price"))],
)
def test_a_fault_that_no_result_can_carry_names_the_fix(recorded, tool, fault):
    with pytest.raises(SandboxError, match=r"empty\(value\)"):
        broken(recorded, tool, fault)


@pytest.mark.parametrize(
    ("field", "fitted"),
    [
        ({"type": ["string", "null"]}, None),
        ({"anyOf": [{"type": "array"}, {"type": "string"}]}, []),
        ({"enum": ["open", "shut"]}, "open"),
        ({"const": 2}, 2),
        ({"type": "string", "minLength": 2}, "  "),
        ({"type": "number", "minimum": 5}, 5),
        ({"type": "array", "minItems": 1, "items": {"type": "boolean"}}, [False]),
        ({"type": "array", "minItems": 1, "prefixItems": [{"type": "integer"}]}, [0]),
        ({"allOf": [{"$ref": "#/$defs/row"}]}, {"id": 0}),
    ],
)
def test_a_required_field_gets_the_least_that_its_schema_allows(field, fitted):
    row = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}
    schema = {
        "type": "object",
        "properties": {"a": field},
        "required": ["a"],
        "$defs": {"row": row},
    }
    assert Fitter(schema).fit({}) == {"a": fitted}


def test_a_schema_that_requires_itself_is_given_up_on():
    itself = {"$ref": "#"}
    fitter = Fitter({"type": "object", "properties": {"a": itself}, "required": ["a"]})
    assert not fitter.accepts(fitter.fit({}))
