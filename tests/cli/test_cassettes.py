"""The commands that take a cassette: show, verify and recover."""

import runpy
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path

import pytest

from sandbox import Sandbox
from sandbox.worlds import ObjectWorld
from tests.cli.bank import BANK as SUITE
from tests.cli.command import as_json, refusal, sandbox, write
from tests.http.payments import Provider

BANK = """
from sandbox.worlds import ObjectWorld

FEE = 0

def make_world():
    return ObjectWorld(lambda: {"balance": 100})

def make_tools(world):
    def balance():
        print("chatter")
        return world.state["balance"]

    def pay(amount):
        if amount > world.state["balance"]:
            raise ValueError("too much")
        world.state["balance"] -= amount + FEE
        return "paid"

    return {"balance": balance, "pay": pay}

WORLD = make_world()
TOOLS = make_tools(WORLD)
"""


@pytest.fixture
def bank(project):
    """A cassette with two branches from the start."""
    write("bank.py", BANK)
    sys.path.insert(0, str(project))
    import bank

    for amounts in [30, 500, 20], [5]:
        with Sandbox("bank.jsonl", mode="extend", world=bank.WORLD) as box:
            tools = box.wrap(bank.TOOLS)
            tools["balance"]()
            for amount in amounts:
                with suppress(ValueError):
                    tools["pay"](amount)
            tools["balance"]()
    return bank


def test_show_draws_the_states_with_the_longest_branch_unindented(bank):
    heading, *rows = sandbox("show", "bank.jsonl").stdout.splitlines()
    assert heading.startswith("bank.jsonl: 7 calls, 4 states, world ")
    assert rows == [
        "2  · balance() -> 100",
        '7  ├─● pay(amount=5) -> "paid"',
        "8  │ · balance() -> 95",
        '3  ● pay(amount=30) -> "paid"',
        '4  · pay(amount=500) raises ValueError("too much")',
        '5  ● pay(amount=20) -> "paid"',
        "6  · balance() -> 50",
    ]


def test_show_gives_machines_a_flat_list_of_states(bank):
    start, paid, *_ = as_json("show", "bank.jsonl")["states"]
    assert [(call["line"], call["args"]) for call in start["calls"]] == [
        (2, {}),
        (3, {"amount": 30}),
        (7, {"amount": 5}),
    ]
    assert (start["id"], paid["after"], paid["id"]) == (None, None, start["calls"][1]["id"])


def test_a_long_chain_that_forks_at_every_write_stays_shallow():
    rows = ['{"cassette":"tool-sandbox","format":1}']
    for n in range(1500):
        after = f',"after":"main{n - 1}"' if n else ""
        rows += [
            f'{{"tool":"{name}","args":{{}},"result":1{after},"effect":"write","id":"{name}{n}"}}'
            for name in ("main", "side")
        ]
    write("long.jsonl", "\n".join(rows))
    shown = sandbox("show", "long.jsonl").stdout.splitlines()
    assert len(shown) == 3001
    assert max(map(len, shown[1:])) < 25
    assert len(as_json("show", "long.jsonl")["states"]) == 3001


@pytest.mark.parametrize("options", [[], ["--full"], ["--json"]])
def test_recorded_text_is_neither_markup_nor_a_terminal_escape(options):
    text = "[/red] :smile: \x1b[2J\x9b\u202e" + "x" * 200 + "end"
    with Sandbox("odd.jsonl", mode="record") as box:
        box.wrap({"[/b]\x1b\n": lambda: text}, writes=[])["[/b]\x1b\n"]()
    shown = sandbox("show", "odd.jsonl", *options).stdout
    assert "[/red] :smile:" in shown
    assert "[/b]" in shown
    assert not set(shown) & set("\x1b\x9b\u202e")
    assert ("xend" in shown) == bool(options)


@pytest.mark.parametrize("command", ["show", "recover"])
def test_a_missing_or_damaged_cassette_is_a_wrong_call(command):
    assert "There is no cassette at none.jsonl" in refusal(command, "none.jsonl")
    write("bad.jsonl", '{"cassette":"tool-sandbox","format":1}\n<<<<<<< HEAD\n')
    assert "line 2: a merge conflict" in as_json(command, "bad.jsonl", status=2)["error"]


@pytest.mark.parametrize(
    "options",
    [
        ["--tools", "bank.py:TOOLS", "--world", "bank.py:WORLD"],
        ["--make-tools", "bank:make_tools", "--world", "bank:make_world"],
    ],
)
def test_verify_passes_until_a_tool_drifts(bank, options):
    before = Path("bank.jsonl").read_bytes()
    assert "PASS bank.jsonl: 7 checked" in sandbox("verify", "bank.jsonl", *options).stdout
    bank.FEE = 1
    assert "recorded 95, now 94" in sandbox("verify", "bank.jsonl", *options, status=1).stdout
    (drift,) = as_json("verify", "bank.jsonl", *options, status=1)["cassettes"]
    assert 8 in [finding["line"] for finding in drift["changed"]]
    assert Path("bank.jsonl").read_bytes() == before


def test_verify_refuses_tools_that_would_not_use_the_world(bank):
    tools = ["verify", "bank.jsonl", "--tools", "bank:TOOLS"]
    assert "needs --make-tools" in refusal(*tools, "--world", "bank:make_world")
    assert "recorded against a world" in refusal(*tools)
    assert "give one of them" in refusal("verify", "bank.jsonl")


def test_verify_takes_a_redacted_argument_from_the_environment(monkeypatch):
    write("api.py", "def size(key):\n    return len(key)\n")
    with Sandbox("api.jsonl", mode="record", redact=["key"]) as box:
        box.wrap({"size": lambda key: len(key)}, writes=[])["size"]("hunter22")
    command = ["verify", "api.jsonl", "--tools", "api.py", "--redact", "key"]
    assert "1 skipped" in sandbox(*command, status=1).stdout
    assert "hunter22" not in refusal(*command, "--supply", "key=hunter22")
    monkeypatch.setenv("API_KEY", "hunter22")
    assert "1 checked" in sandbox(*command, "--supply", "key=API_KEY").stdout


def test_verify_takes_what_varies_and_what_is_only_test_data():
    source = """
        import time

        def build(password):
            return {"took": time.monotonic(), "log": f"{password} at {time.monotonic()}"}
        """
    tools = runpy.run_path(str(write("ci.py", source)))
    with Sandbox("ci.jsonl", mode="record", reveal="password") as box:
        box.wrap(tools["build"], writes=[])("1234")
    command = ["verify", "ci.jsonl", "--tools", "ci.py:build", "--reveal", "password"]
    assert "result.log" in sandbox(*command, "--volatile", "took", status=1).stdout
    sandbox(*command, "--volatile", "took", "--volatile-pattern", r"at [\d.]+")


def test_an_error_in_the_users_code_is_shown_without_its_credentials():
    write("app.py", "raise OSError('no route to postgresql://shop:plum-Tree-7781@db/shop')")
    message = refusal("verify", "any.jsonl", "--tools", "app.py")
    assert ("app.py, line 1" in message, "plum" in message) == (True, False)


def test_recover_adds_what_a_failed_recording_left():
    world = ObjectWorld(dict)
    with suppress(KeyError), Sandbox("calls.jsonl", mode="record", world=world) as box:
        box.wrap({"double": lambda n: 2 * n})["double"](4)
        raise KeyError
    (partial,) = Path().glob("*.partial")
    assert "name the cassette, calls.jsonl" in refusal("recover", partial)
    assert "Added 1 call" in sandbox("recover", "calls.jsonl").stdout
    assert "double(n=4) -> 8" in sandbox("show", "calls.jsonl").stdout
    assert as_json("recover", "calls.jsonl")["added"] == 0


def test_the_module_runs_as_a_program_even_on_an_ascii_pipe(bank, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "sandbox", "show", "bank.jsonl"]
    assert b"balance() -> 95" in subprocess.run(command, capture_output=True, check=True).stdout


def test_the_program_ends_though_the_users_code_left_a_thread_hanging(bank):
    hang = "import threading\nthreading.Thread(target=threading.Event().wait).start()\n"
    write("hanging.py", f"{hang}from bank import *")
    options = ["--make-tools", "hanging:make_tools", "--world", "hanging:make_world"]
    impatient = "from sandbox import _cli; _cli._GRACE_SECONDS = 0.1; _cli.main()"
    command = [sys.executable, "-c", impatient, "verify", "bank.jsonl", *options]
    assert b"PASS" in subprocess.run(command, capture_output=True, check=True, timeout=60).stdout


def test_the_version_is_the_installed_one():
    assert sandbox("--version").stdout == f"tool-sandbox {version('tool-sandbox')}\n"


def test_show_and_diff_give_a_suites_stored_verdicts():
    write("shop.py", SUITE.replace("world=world)", "world=world, cassettes='c')"))
    sandbox("run", "shop.py", "--mode", "record")
    shown = sandbox("show", "c/pay.jsonl").stdout
    assert "1 call, 2 states, 1 stored verdict" in shown
    assert '· stored verdict(of="state(<lambda>, 1)") -> {"passed":true' in shown
    write(
        "edited.jsonl", Path("c/pay.jsonl").read_text().replace('"passed":true', '"passed":false')
    )
    changed = sandbox("diff", "c/pay.jsonl", "edited.jsonl", status=1).stdout
    assert "after pay()\n    - result.passed: true\n    + result.passed: false\n" in changed
    assert "Calls: 0 added, 0 removed, 0 changed." in changed


PAYING = """
import os, requests
from sandbox.worlds import ObjectWorld

world = ObjectWorld(list)

def refund(amount):
    url = os.environ["PROVIDER"] + "/refunds"
    world.state.append(requests.post(url, json={"amount": amount}).json())

tools = [refund]
"""


def test_verify_serves_the_requests_that_were_stored_and_show_names_them(project, monkeypatch):
    pytest.importorskip("requests")
    write("paying.py", PAYING)
    monkeypatch.syspath_prepend(project)
    import paying

    with ExitStack() as stack:
        stack.callback((provider := Provider()).stop)
        monkeypatch.setenv("PROVIDER", provider.url)
        with Sandbox("pay.jsonl", mode="record", world=paying.world) as box:
            box.wrap(paying.refund, record_http="refund")(30)
        options = ["verify", "pay.jsonl", "--tools", "paying:tools", "--world", "paying:world"]
        (row,) = as_json(*options, "--record-http", "refund")["cassettes"]
        assert (row["checked"], row["skipped"], len(provider.refunds)) == (1, [], 1)
    assert "[external] sends POST " in sandbox("show", "pay.jsonl").stdout
