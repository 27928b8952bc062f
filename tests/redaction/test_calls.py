"""Secrets that only a call as a whole, or a later call, gives away."""

import base64
import sqlite3
import uuid
from contextlib import closing

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, verify
from sandbox.worlds import ObjectWorld

PLANTED = "made-Up7-horse"


@pytest.fixture(params=["a key", "no key"])
def any_key(request, monkeypatch):
    if request.param == "no key":
        monkeypatch.delenv("TOOL_SANDBOX_KEY")


def written(cassette, box):
    box.trace.save(cassette.with_name("trace.jsonl"))
    files = "".join(path.read_text() for path in cassette.parent.iterdir())
    return f"{files} {box.trace} {list(box.trace)}"


@pytest.mark.parametrize("mode", ["live", "record"])
@pytest.mark.parametrize("word", [PLANTED, "swordfish"])
@pytest.mark.parametrize("shape", [str, "{}\n".format, lambda s: {"value": s}, lambda s: [s]])
@pytest.mark.parametrize(
    ("tool", "given"),
    [
        ("get_config", "DB_PASSWORD"),
        ("redis_get", "app:smtp:password"),
        ("read_file", "/run/secrets/api_key"),
        ("run", ["printenv", "DB_PASSWORD"]),
        ("input_value", "#password"),
    ],
)
def test_the_result_of_a_look_up_by_a_credentials_name(cassette, tool, given, shape, word, mode):
    with Sandbox(cassette, mode=mode) as box:
        assert box.wrap({tool: lambda it: shape(word)}, writes=[])[tool](given) == shape(word)
    assert word not in written(cassette, box)


@pytest.mark.parametrize(
    ("tool", "given", "result"),
    [
        ("get_config", ["DB_PASSWORD"], "DB_PASSWORD is not set"),
        ("get_config", ["DB_PASSWORD"], "Error: no such name"),
        ("get_config", ["DB_PASSWORD"], {"rotated": "2026-01-14", "owner": "platform-team"}),
        ("get_config", ["DB_HOST"], "db-1"),
        ("set_config", ["DB_PASSWORD", PLANTED], "revision-12"),
        ("translate", ["password"], "contraseña"),
        ("find", ["password"], ["src/auth.py"]),
        ("article", ["password"], "A password is a string of characters."),
        ("focus", ["#password"], "focused"),
        ("read_file", ["/etc/passwd"], "root:x:0:0::/root:/bin/sh\nann:x:1:1::/home:/bin/sh\n"),
    ],
)
def test_an_answer_that_is_only_about_one_replays_as_it_was(cassette, tool, given, result):
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert box.wrap({tool: lambda a, value=0: result}, writes=[])[tool](*given) == result


@pytest.mark.parametrize(
    "shape", [list, str, lambda rows: {"rows": rows}, lambda rows: rows[0], iter]
)
@pytest.mark.parametrize("columns", ["name, password", "password", "upper(name), u.password as p"])
def test_a_query_names_the_columns_of_bare_rows(cassette, columns, shape):
    def query(sql):
        with closing(sqlite3.connect(":memory:")) as db:
            return shape(db.execute(sql.replace("users", table), [PLANTED]).fetchall())

    def stream(sql):
        yield from query(sql)

    table = "(select 'Ann' as name, ? as password)"
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            tool = box.wrap(stream if shape is iter else query, writes=[])
            rows = tool(f"select {columns} from users u")
            rows = list(rows) if shape is iter else rows
        assert PLANTED not in written(cassette, box)
    assert ("ann" in str(rows).lower()) == ("name" in columns)


@pytest.mark.parametrize("word", [PLANTED, "swordfish"])
@pytest.mark.parametrize(
    ("give", "take"),
    [
        (str, str),
        *(
            (
                lambda word, n=name: base64.b64encode(f"{n}={word}".encode()).decode(),
                lambda text: base64.b64decode(text).decode().partition("=")[2],
            )
            for name in ("A_PASSWORD", "DB_PASSWORD", "APP_PASSWORD")
        ),
    ],
)
def test_extend_and_verify_hand_a_real_tool_the_real_one(cassette, give, take, word):
    tools = {
        "get": lambda name: give(word),
        "connect": lambda using: take(using) == word,
    }
    name = "DB_PASSWORD" if give is str else ".env"
    for mode in "record", "extend", "replay":
        with Sandbox(cassette, mode=mode) as box:
            get, connect = box.wrap(tools, writes=[]).values()
            found = get(name)
            assert mode == "record" or connect(found)
    drift = verify(cassette, tools, writes=[])
    assert (drift.checked, drift.changed) == (2, ())


@pytest.mark.usefixtures("any_key")
def test_what_is_typed_beside_a_selector_matches_by_value(cassette):
    def type_in(mode, text):
        with Sandbox(cassette, mode=mode) as box:
            fill = box.wrap({"fill": lambda selector, text: f"typed {text}"}, writes=[])["fill"]
            return fill("#user", "ann"), fill("#password", text)

    type_in("record", PLANTED)
    assert PLANTED not in cassette.read_text()
    assert type_in("replay", PLANTED)[0] == "typed ann"
    with pytest.raises(CassetteMiss):
        type_in("replay", f"{PLANTED}8")


@pytest.mark.usefixtures("any_key")
@pytest.mark.parametrize("token", ["t0k-1", "251675", "abc123xyz", "Made0Up1For2This3Test4Only"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda token: {"access_token": token},
        lambda token: {"session": token},
        lambda token: {"Authorization": f"Bearer {token}"},
        lambda token: f"https://shop.example/?access_token={token}&page=2",
    ],
)
def test_a_token_matches_passed_on_or_as_a_literal_and_no_other_does(cassette, spell, token):
    world = ObjectWorld(lambda: {"orders": []})

    def order(request, item):
        world.state["orders"].append(str(uuid.uuid4()))
        return request == spell(token)

    def agent(mode, literal=None, items=1):
        with Sandbox(cassette, mode=mode, world=world) as box:
            tools = box.wrap({"log_in": lambda: {"access_token": token}, "order": order})
            given = tools["log_in"]()["access_token"]
            return [tools["order"](spell(literal or given), item) for item in range(items)]

    assert agent("record", token) == agent("replay", token) == agent("replay") == [True]
    assert agent("extend", token, 2) == agent("replay", None, 2) == [True, True]
    assert token not in cassette.read_text()
    with pytest.raises(CassetteMiss):
        agent("replay", f"9{token}")


def test_a_short_password_that_a_tool_gave_out_needs_the_key_to_match_as_a_literal(
    cassette, monkeypatch
):
    def agent(mode):
        with Sandbox(cassette, mode=mode) as box:
            tools = {"row": lambda: {"password": "a-b1"}, "log_in": lambda password: "welcome"}
            row, log_in = box.wrap(tools, writes=[]).values()
            return row() and log_in("a-b1")

    assert agent("record") == agent("replay")
    monkeypatch.delenv("TOOL_SANDBOX_KEY")
    agent("record")
    with pytest.raises(SandboxError, match="TOOL_SANDBOX_KEY"):
        agent("replay")


class Door:
    def __init__(self, code):
        self.code = code

    def hint(self, notes):
        notes.append(f"try {self.code}")
        return len(self.code)


@pytest.mark.usefixtures("any_key")
def test_a_secret_that_a_later_call_names_leaves_an_earlier_calls_edits_and_bound(cassette):
    def agent(mode, code):
        with Sandbox(cassette, mode=mode) as box:
            box.wrap(Door(code).hint, writes=[])(notes := [])
            box.wrap({"log_in": lambda password: "welcome"}, writes=[])["log_in"](PLANTED)
            assert not any(PLANTED in path.read_text() for path in cassette.parent.iterdir())
        return len(notes)

    assert agent("record", PLANTED) == agent("replay", PLANTED) == 1
    assert '"bound"' in cassette.read_text()
    with pytest.raises(CassetteMiss, match="code"):
        agent("replay", "another-code-1")


@pytest.mark.usefixtures("any_key")
@pytest.mark.parametrize("word", [PLANTED, "made-u7"])
def test_a_bound_value_that_its_tool_gives_out_as_a_secret_replays(cassette, word):
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert box.wrap({"row": lambda: {"password": word}}, writes=[])["row"]()
    assert word not in cassette.read_text()


def test_a_call_that_is_spelled_otherwise_draws_its_recordings_ids(cassette, monkeypatch):
    world = ObjectWorld(lambda: {"users": []})

    def add(api_key, name):
        world.state["users"].append(str(uuid.uuid4()))

    def agent(mode, *names):
        with Sandbox(cassette, mode=mode, world=world) as box:
            tool = box.wrap(add)
            for name in names:
                tool(PLANTED, name)
        return [step.source for step in box.trace]

    with monkeypatch.context() as first:
        first.setenv("SHOP_API_KEY", PLANTED)
        agent("record", "ann")
    monkeypatch.setenv("OTHER_API_KEY", PLANTED)
    assert agent("extend", "ann", "bob") == ["cassette", "live"]
