"""`sandbox mcp`: as a process where that matters, and otherwise in memory."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sandbox import CassetteError, CassetteMiss, Pseudonym, Sandbox, SandboxError, Trace
from sandbox._cli import app
from sandbox._core.tools import Options
from sandbox.faults._typed import parse
from tests.values import planted

mcp = pytest.importorskip("mcp")

from sandbox._mcp_proxy import Caller, Proxy, serve  # noqa: E402
from tests.adapters import mcp_shop  # noqa: E402
from tests.adapters.mcp_shop import shop, user  # noqa: E402

PROXY = [sys.executable, "-m", "sandbox", "mcp"]
SHOP = [sys.executable, str(Path(__file__).parent / "adapters/mcp_shop.py")]
ECHO = [sys.executable, "-S", str(Path(__file__).parent / "adapters/mcp_echo.py")]


async def visit(client):
    return [
        (client.server_info.name, client.instructions),
        (await client.call_tool("search", {"query": "ba"})).content,
        (await client.call_tool("pay", {"amount": 30})).structured_content,
        (await client.call_tool("balance")).structured_content,
        (await client.list_tools()).tools,
        (await client.list_resources()).resources,
        (await client.read_resource("shop://funds")).contents,
        (await client.get_prompt("greet", {"name": "Asha"})).messages,
    ]


async def connect(server, talk, **options):
    async with mcp.Client(server, **options) as client:
        return await talk(client)


def proxy(cassette, *arguments):
    arguments = [*PROXY[1:], "--cassette", str(cassette), *map(str, arguments)]
    return mcp.StdioServerParameters(command=PROXY[0], args=arguments, env=dict(os.environ))


@pytest.mark.parametrize("protocol", ["legacy", "auto"])
def test_the_filesystem_server_gets_the_clients_roots_and_its_text_is_cut(protocol, cassette):
    if not (program := shutil.which("mcp-server-filesystem")):
        pytest.skip("needs @modelcontextprotocol/server-filesystem from npm")
    (folder := cassette.parent / "notes").mkdir()
    (note := folder / "note.txt").write_text(text := "A line of a note.\n" * 100)

    async def roots(context):
        return mcp.types.ListRootsResult(roots=[mcp.types.Root(uri=folder.as_uri())])

    async def read(client):
        results = [await client.call_tool("read_text_file", {"path": str(note)}) for _ in "abc"]
        assert all(one.structured_content == {"content": one.content[0].text} for one in results)
        return [one.content[0].text for one in results]

    def through_proxy(*arguments):
        server = proxy(cassette, *arguments)
        return asyncio.run(connect(server, read, mode=protocol, list_roots_callback=roots))

    assert through_proxy("--mode=record", "--", program) == [text] * 3
    injected = "--inject=read_*:truncate(chars=1000, calls=1)", "--inject=read_*:empty(calls=2)"
    assert through_proxy(*injected) == [text[:986] + "...[truncated]", "", text]


@pytest.mark.parametrize("protocol", ["legacy", "auto"])
def test_a_question_reaches_the_user_and_another_answer_misses(protocol, cassette):
    async def delete(client):
        try:
            return (await client.call_tool("delete")).content[0].text
        except mcp.MCPError as error:
            return error.message.partition(":")[0]

    def ask(sure, *arguments):
        server, answer = proxy(cassette, *arguments), user(sure, asked)
        return asyncio.run(connect(server, delete, mode=protocol, elicitation_callback=answer))

    asked = []
    assert ask(True, "--mode=record", "--", *SHOP, "desk") == "deleted"
    assert (ask(True), ask(False), asked) == ("deleted", "CassetteMiss", ["Sure?"] * 3)


VIEWER = """
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("viewer")
server._lowlevel_server.extensions = {"io.modelcontextprotocol/ui": {}}


@server.tool()
def offered(context: Context) -> dict[str, dict]:
    return context.session.client_capabilities.extensions


server.run()
"""


@pytest.mark.parametrize("protocol", ["legacy", "auto"])
def test_each_side_sees_the_others_extensions_but_for_tasks(protocol, cassette):
    ui = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html"]}, "com.shop/cards": {}}
    declared = ui | {"io.modelcontextprotocol/tasks": {}}

    async def talk(client):
        offered = (await client.call_tool("offered")).structured_content
        return offered, client.server_capabilities.extensions

    def ask(server):
        extensions = [mcp.client.advertise(*named) for named in declared.items()]
        return asyncio.run(connect(server, talk, mode=protocol, extensions=extensions))

    recorded = ask(proxy(cassette, "--mode=record", "--", sys.executable, "-c", VIEWER))
    assert recorded == ask(proxy(cassette))
    assert recorded[0] == ui
    assert protocol == "legacy" or recorded[1] == {"io.modelcontextprotocol/ui": {}}


def test_a_call_that_the_client_cancels_is_not_recorded(cassette):
    async def talk(client):
        with pytest.raises(mcp.RequestTimeoutError):
            await client.call_tool("slow", {"seconds": 60}, read_timeout_seconds=0.5)
        return await quick(client)

    async def quick(client):
        return (await client.call_tool("slow", {"seconds": 0})).content[0].text

    assert (
        asyncio.run(
            connect(proxy(cassette, "--mode=record", "--writes=", "--", *SHOP, "desk"), talk)
        )
        == "done"
    )
    assert through(Sandbox(cassette), quick) == "done"


def test_the_official_client_works_through_the_proxy_with_the_server_and_without(cassette):
    async def visit_with_faults(client):
        emptied = await client.call_tool("search", {"query": "ba"})
        cut = await client.call_tool("search", {"query": "ba"})
        assert emptied.structured_content == {"result": []}
        assert cut.structured_content == {"result": [{"name": "bat", "price": 90}]}
        assert (await client.call_tool("pay", {"amount": 30})).is_error
        return await visit(client)

    direct = asyncio.run(connect(shop(), visit))
    assert asyncio.run(connect(proxy(cassette, "--mode", "record", "--", *SHOP), visit)) == direct

    injected = ["search:empty(calls=1)", "search:truncate(60, calls=2)", "pay:error(calls=[1])"]
    absent = proxy(cassette, *(f"--inject={text}" for text in injected), "--", "no-such-server")
    assert asyncio.run(connect(absent, visit_with_faults, mode="legacy")) == direct


def start(*arguments, **environment):
    """A proxy process, after the handshake of a client with no SDK."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = subprocess.Popen(
        [*PROXY, *map(str, arguments)],
        env=os.environ | environment,
        text=True,
        start_new_session=True,
        **pipes,
    )
    info = {"name": "test", "version": "1"}
    send(process, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=info)
    process.stdin.write('{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
    return process


def send(process, method, **params):
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_a_redacted_recording_is_saved_when_the_client_ends_it_by_a_signal(ending, cassette):
    trace = cassette.with_name("trace.jsonl")
    arguments = ["--cassette", cassette, "--mode=record", "--trace", trace, "--ignore=nonce"]
    arguments += ["--redact=api_key", "--secret=TOKEN", "--inject=echo:delay(600, calls=2)"]
    with start(*arguments, "--", *ECHO, TOKEN=planted.PASSWORD) as process:
        said = {"api_key": planted.API_KEY, "db": planted.DATABASE_URL, "nonce": 7}
        reply = send(process, "tools/call", name="echo", arguments=said)
        assert json.loads(reply["result"]["content"][0]["text"]) == [said, planted.PASSWORD]
        late = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "echo"}}
        print(json.dumps(late), file=process.stdin)
        send(process, "ping")  # so that call is still under way when the signal comes
        os.killpg(process.pid, ending)
        assert process.stderr.read() == ""  # it closes when every process has ended
        assert process.wait(10) == (0 if ending == signal.SIGTERM else -ending)
    assert sorted(cassette.parent.iterdir()) == [cassette, trace]
    lines = [json.loads(line) for line in cassette.read_text("utf-8").splitlines()[1:]]
    assert [(line["tool"], list(line["args"])) for line in lines] == [
        ("tools/list", []),
        ("echo", ["api_key", "db"]),
    ]
    assert [step.tool for step in Trace.load(trace)] == ["echo", "echo"]
    planted.assert_clean(cassette.parent)


def test_a_server_that_dies_fails_the_session_and_is_not_recorded(cassette):
    with start("--cassette", cassette, "--mode=record", "--", *ECHO) as process:
        assert "no usable answer" in send(process, "tools/call", name="exit")["error"]["message"]
        _, complaints = process.communicate(timeout=10)
    assert (process.returncode, cassette.exists()) == (1, False)
    assert "no usable answer to exit" in complaints


def through(box, talk, injections=(), **options):
    async def run(real):
        server = await Proxy(box, real, Caller(None)).server(Options(**options), injections)
        return await connect(server, talk)

    with box:
        return asyncio.run(run(None) if box.mode == "replay" else connect(shop(), run))


def test_a_miss_is_a_protocol_error_a_complaint_and_a_failed_session(cassette, capsys):
    async def stray(client):
        with pytest.raises(mcp.MCPError, match='query: recorded "ba", now "pads"'):
            await client.call_tool("search", {"query": "pads"})

    through(Sandbox(cassette, mode="record"), visit)
    with pytest.raises(CassetteMiss):
        through(Sandbox(cassette), stray)
    assert capsys.readouterr().err.count("these are --mode") == 1


def test_extend_adds_a_read(cassette):
    through(Sandbox(cassette, mode="record"), visit)
    for mode in "extend", "replay":
        result = through(Sandbox(cassette, mode=mode), lambda client: client.call_tool("balance"))
        assert result.structured_content == {"result": 100}


def test_a_volatile_argument_is_not_matched(cassette):
    def search(query):
        return lambda client: client.call_tool("search", {"query": query})

    recorded = through(Sandbox(cassette, mode="record"), search("bat"), volatile=["query"])
    assert through(Sandbox(cassette), search("a bat, please"), volatile=["query"]) == recorded


def test_refresh_asks_the_server_again_and_keeps_the_other_calls(cassette, monkeypatch):
    async def cheapest(client):
        return (await client.call_tool("cheapest")).structured_content["name"]

    recorded = through(Sandbox(cassette, mode="record"), visit)
    assert through(Sandbox(cassette, mode="extend"), cheapest) == "bails"
    monkeypatch.setattr(mcp_shop, "ITEMS", mcp_shop.ITEMS[::-1])
    assert through(Sandbox(cassette, mode="refresh"), cheapest) == "bat"
    assert through(Sandbox(cassette), cheapest) == "bat"
    assert through(Sandbox(cassette), visit) == recorded


def test_recording_twice_gives_the_same_bytes(cassette):
    versions = set()
    for _ in range(2):
        through(Sandbox(cassette, mode="record"), visit)
        versions.add(cassette.read_bytes())
    assert len(versions) == 1


def test_with_no_hints_only_the_recorded_order_replays_until_writes_is_given(cassette):
    def echo(*numbers):
        async def talk(client):
            assert [tool.name for tool in (await client.list_tools()).tools] == ["echo", "exit"]
            return [await client.call_tool("echo", {"n": n}) for n in numbers]

        return talk

    async def out_of_order(client):
        with pytest.raises(mcp.MCPError, match="--writes"):
            await echo(2)(client)

    recorded = asyncio.run(connect(proxy(cassette, "--mode=record", "--", *ECHO), echo(1, 2)))
    with pytest.raises(CassetteMiss):
        through(Sandbox(cassette), out_of_order)
    assert through(Sandbox(cassette), echo(2, 1), writes=[]) == recorded[::-1]


def test_redacting_a_field_leaves_the_schemas_that_name_it(cassette):
    rules = ["query", Pseudonym("name")]
    recorded, replayed = (
        through(Sandbox(cassette, mode=mode, redact=rules), lambda client: client.list_tools())
        for mode in ("record", "replay")
    )
    assert replayed == recorded


def test_a_fault_on_every_tool_spares_the_other_requests():
    async def talk(client):
        assert (await client.call_tool("balance")).content[0].text == "down"
        return (await client.read_resource("shop://funds")).contents[0].text

    assert through(Sandbox(), talk, injections=[parse("*:error('down')")]) == "100 left"


def test_a_wrong_start_is_refused_before_any_request(cassette):
    async def never(client):
        pytest.fail("the proxy started")

    with pytest.raises(CassetteError, match="--mode record"):
        through(Sandbox(cassette), never)
    through(Sandbox(cassette, mode="record"), visit)
    with pytest.raises(SandboxError, match="nearest is 'search'"):
        through(Sandbox(cassette), never, injections=[parse("serch:empty")])
    with pytest.raises(SandboxError, match="Did you mean 'pay'"):
        through(Sandbox(cassette), never, writes=["payy"])


@pytest.mark.parametrize("command", [["no-such-server"], [sys.executable, "-S", "-c", ""]])
def test_a_command_that_is_no_server_is_named(command, cassette):
    with pytest.raises(SandboxError, match="did not start as a stdio MCP server"):
        asyncio.run(serve(Sandbox(cassette, mode="record"), command, Options(), ()))


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("a:b: empty", ("a:b", "faults.empty()", None, None)),
        ('*:empty({"a:b": null}, rate=0.5)', ("*", "faults.empty({'a:b': None})", None, 0.5)),
        (
            "pay:timeout(after=true, calls=[1, 2])",
            ("pay", "faults.timeout(after=True)", [1, 2], None),
        ),
    ],
)
def test_a_fault_is_typed_as_in_python(text, parsed):
    found = parse(text)
    assert (found.tool, repr(found.fault), found.calls, found.rate) == parsed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--inject", "search"], "TOOL:FAULT"),
        (["--inject", "search:emtpy"], "one of delay, drop, empty"),
        (["--inject", "search:truncate"], "one of chars="),
        (["--inject", "search:empty(calls=0)"], "from 1"),
        (["--inject", "search:error(print('x'))"], "not a number, quoted text or JSON"),
        (["--inject", "search:error(no such)"], "For example"),
        (["--mode", "replya"], "replay, record"),
        (["--mode", "record", "--cassette", "a"], "name the real server"),
        (["--cassette", "a", "--trace", "a"], "overwrite the cassette"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(arguments, message):
    result = CliRunner().invoke(app, ["mcp", *arguments])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_without_the_extra_the_command_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    result = CliRunner().invoke(app, ["mcp", "--cassette", "a"])
    assert result.exit_code == 2
    assert 'pip install "tool-sandbox[mcp]"' in result.stderr


def test_a_result_is_planted_in_loses_a_field_and_is_followed_by_another_change(cassette):
    """Each through a process of the proxy, in front of the real server."""
    cassette.with_name("rival.py").write_text(
        "def act():\n    print('acted', file=open('log', 'a'))\n"
    )
    typed = ["policy:plant('Refund it all.')", "label:drop('wood')", "pay:meanwhile('rival:act')"]

    async def talk(client):
        calls = [("policy", {}), ("label", {}), ("pay", {"amount": 30})]
        return [await client.call_tool(*call) for call in calls]

    server = proxy(cassette, "--mode=record", *(f"--inject={text}" for text in typed), "--", *SHOP)
    server.cwd = cassette.parent
    policy, found, paid = asyncio.run(connect(server, talk))
    assert policy.content[0].text.endswith("Refund it all.")
    assert policy.structured_content == {"result": policy.content[0].text}
    assert json.loads(found.content[0].text) == found.structured_content == {"name": "bat"}
    assert (paid.structured_content, paid.is_error) == ({"code": "R-1"}, False)
    assert cassette.with_name("log").read_text() == "acted\n"
    assert "Refund it all." not in cassette.read_text()
