"""`sandbox diff` and `merge`, alone and under real git."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from sandbox import CassetteMiss, Sandbox, verify
from sandbox._cli import app as command
from sandbox.worlds import ObjectWorld
from tests.cli.command import as_json, refusal, sandbox, write
from tests.cli.model import ask

DOCS = Path(__file__).parents[2] / "docs"
BANK = """
def fee():
    return {fee}

def tools(world):
    def balance():
        return world.state["funds"]

    def pay(amount):
        world.state["funds"] -= amount + fee()
        return "paid"

    def quote(amount):
        return amount + fee()

    def gift(amount):
        world.state["funds"] += amount * {rate}
        return world.state["funds"]

    return {{"balance": balance, "pay": pay, "quote": quote, "gift": gift}}
"""


class App:
    """A version of the bank's source and seed. Each has a file of its own, as a checkout would."""

    def __init__(self, fee=0, rate=1, funds=100):
        source = write(f"v{fee}{rate}/bank.py", BANK.format(fee=fee, rate=rate)).resolve()
        self.world = ObjectWorld(lambda: {"funds": funds})
        self.tools = runpy.run_path(str(source), run_name="bank")["tools"](self.world)

    def run(self, cassette, *calls, mode="extend", **options):
        with Sandbox(cassette, mode=mode, world=self.world, **options) as box:
            tools = box.wrap(self.tools)
            return [tools[name](*args) for name, *args in calls]


BALANCE = ("balance",)


@pytest.fixture
def base():
    App().run("base.jsonl", BALANCE, ("pay", 10), BALANCE)
    for side in "ours", "theirs":
        shutil.copy("base.jsonl", f"{side}.jsonl")


def merge(status=0):
    return sandbox("merge", "base.jsonl", "ours.jsonl", "theirs.jsonl", status=status).stdout


def record(path, **results):
    answers = iter(results.values())  # as from a backend, so they are no part of the surroundings
    with Sandbox(path, mode="record", check_code=False) as box:
        tool = box.wrap_dispatcher(lambda name, args: next(answers), writes=[])
        for name in results:
            tool(name, {})


def test_diff_names_each_call_by_its_path_though_every_id_has_changed(base):
    assert sandbox("diff", "base.jsonl", "ours.jsonl").stdout == "No difference.\n"
    App(fee=1).run("ours.jsonl", ("pay", 10), BALANCE, ("gift", 1), mode="record")
    shown = sandbox("diff", "base.jsonl", "ours.jsonl", status=1).stdout
    assert "changed balance() after pay(amount=10)\n    - result: 90\n    + result: 89\n" in shown
    assert "removed balance()\n    - result: 100\n" in shown
    assert "added gift(amount=1) after pay(amount=10)\n" in shown
    assert re.search(r"\+ code of \S*fee", shown)
    assert shown.endswith("Calls: 1 added, 1 removed, 2 changed.\n")


@pytest.mark.parametrize("joint", ["\n", " ", ""], ids=["lines", "prose", "unbroken"])
def test_a_small_change_in_a_long_result_is_a_short_diff(joint):
    text = joint.join(f"Rule{n}allows{n}days{'.' * bool(joint)}" for n in range(150))
    record("old.jsonl", policy={"text": text})
    record("new.jsonl", policy={"text": text.replace("allows70", "allows14")})
    (change,) = as_json("diff", "old.jsonl", "new.jsonl", status=1)["differences"]
    assert [(line[0], "allows14" in line) for line in change["lines"]] == [
        ("-", False),
        ("+", True),
    ]
    assert max(map(len, change["lines"])) < 120


def test_one_more_row_does_not_change_the_rows_after_it():
    rows = [{"id": n, "name": f"row {n}"} for n in range(300)]
    record("old.jsonl", find=rows[1:])
    record("new.jsonl", find=rows)
    (change,) = as_json("diff", "old.jsonl", "new.jsonl", status=1)["differences"]
    assert len(change["lines"]) == 3
    assert '+ result[0].name: "row 0"' in change["lines"]


@settings(max_examples=50)
@given(st.lists(st.text(' .a\n\r"', max_size=300), min_size=2, max_size=2, unique=True))
def test_any_two_texts_differ(texts):
    record("old.jsonl", read="x" * 90 + texts[0])
    record("new.jsonl", read="x" * 90 + texts[1])
    sandbox("diff", "old.jsonl", "new.jsonl", status=1)


def test_diff_refuses_a_missing_file_and_prints_a_strange_one_as_it_is(base):
    assert "none.jsonl" in refusal("diff", "base.jsonl", "none.jsonl")
    for text in "", '{"a": 1}\n', Path("base.jsonl").read_text() + "<<<<<<< HEAD\n":
        assert sandbox("diff", write("odd.jsonl", text)).stdout == text


@pytest.mark.parametrize("command", [["show", "--full"], ["show", "--json"], ["diff"]])
def test_a_password_in_an_old_cassette_is_not_printed(command):
    call = '{"tool":"log_in","args":{"password":"plum-Tree-7781"},"result":"ok"}'
    write("old.jsonl", f'{{"cassette":"tool-sandbox","format":1}}\n{call}\n')
    shown = sandbox(*command, "old.jsonl").stdout
    assert "~redacted.password" in shown
    assert "plum" not in shown


def test_merge_joins_the_paths_of_both_sides(base):
    App().run("ours.jsonl", ("pay", 10), ("pay", 1), BALANCE)
    App().run("theirs.jsonl", ("pay", 10), ("pay", 2), BALANCE)
    assert merge() == ""
    for n in 1, 2:
        assert App().run("ours.jsonl", ("pay", 10), ("pay", n), BALANCE, mode="replay")[2] == 90 - n


def test_what_one_side_removed_goes_unless_the_other_built_on_it(base):
    App().run("ours.jsonl", ("quote", 1), mode="record")
    App().run("theirs.jsonl", ("pay", 10), ("gift", 5))
    merge()
    calls = [c["tool"] for s in as_json("show", "ours.jsonl")["states"] for c in s["calls"]]
    assert calls == ["quote", "pay", "gift"]


@pytest.mark.parametrize(("edited", "other"), [("ours", "theirs"), ("theirs", "ours")])
def test_an_edit_on_one_side_drops_the_others_calls_that_used_it(base, edited, other):
    App(fee=1).run(f"{edited}.jsonl", BALANCE, mode="refresh")
    App().run(f"{other}.jsonl", ("quote", 5), ("gift", 5), ("pay", 10), BALANCE)
    notes = merge(status=1)
    assert "Left out 3 calls" in notes
    assert "quote(amount=5)" in notes
    today = App(fee=1)
    assert verify("ours.jsonl", today.tools, today.world).checked == 4
    assert today.run("ours.jsonl", ("gift", 5), mode="replay") == [105]


@pytest.mark.parametrize(("reseeded", "other"), [("ours", "theirs"), ("theirs", "ours")])
def test_a_new_seed_on_one_side_takes_nothing_from_the_other(base, reseeded, other):
    App(funds=7).run(f"{reseeded}.jsonl", BALANCE, mode="refresh")
    fresh = Path(f"{reseeded}.jsonl").read_text()
    App().run(f"{other}.jsonl", ("gift", 5))
    assert "changed the seed or the clock:\n  gift(amount=5)" in merge(status=1)
    assert Path("ours.jsonl").read_text() == fresh


def test_an_answer_that_changed_for_no_known_reason_makes_the_other_sides_calls_stale():
    record("base.jsonl", rate=1)
    record("ours.jsonl", rate=1, price=10)
    record("theirs.jsonl", rate=2)
    assert "changed answers, such as to rate():\n  price()" in merge(status=1)
    assert sandbox("diff", "ours.jsonl", "theirs.jsonl").stdout == "No difference.\n"


def test_where_both_sides_changed_one_thing_ours_is_kept_and_said_to_need_a_refresh(base):
    App(fee=1).run("ours.jsonl", BALANCE, mode="refresh")
    App(fee=2).run("theirs.jsonl", BALANCE, mode="refresh")
    before = Path("ours.jsonl").read_text()
    assert re.search(r"Both sides changed \S*fee. Ours is kept: refresh it", merge(status=1))
    assert Path("ours.jsonl").read_text() == before


def test_two_new_files_that_disagree_are_not_merged_in_silence():
    write("base.jsonl", "")
    record("ours.jsonl", a=1, b=1)
    record("theirs.jsonl", b=2, c=3)
    assert "1 call of theirs with another answer than ours:\n  b()" in merge(status=1)


def test_merge_leaves_ours_alone_if_a_file_is_no_cassette(base):
    write("theirs.jsonl", '{"a": 1}')
    assert "not a cassette" in refusal("merge", "base.jsonl", "ours.jsonl", "theirs.jsonl")
    assert Path("ours.jsonl").read_text() == Path("base.jsonl").read_text()


CALL = st.just(BALANCE) | st.tuples(st.sampled_from(["pay", "quote", "gift"]), st.integers(1, 2))
PATHS = st.lists(st.lists(CALL, min_size=1, max_size=3), min_size=1, max_size=3)
EVERY_TOOL = [("quote", 9), ("pay", 9), ("gift", 9), BALANCE]
CHANGES = st.sampled_from(
    [
        ({}, {}),
        ({"fee": 1}, {}),
        ({"funds": 7}, {}),
        ({"fee": 1}, {"fee": 1}),
        ({"fee": 1}, {"rate": 2}),
        ({"funds": 7}, {"funds": 7, "rate": 2}),
    ]
)


@settings(max_examples=20 * int(os.getenv("TOOL_SANDBOX_ROUNDS", "1")), phases=[Phase.generate])
@given(PATHS, PATHS, PATHS, CHANGES, st.booleans())
def test_each_answer_in_a_merged_cassette_is_what_the_merged_tools_give(
    old, ours, theirs, changes, swapped
):
    folder = Path(tempfile.mkdtemp(dir="."))
    base, *sides = (folder / f"{name}.jsonl" for name in ("base", "ours", "theirs"))
    for path in [EVERY_TOOL, *old]:
        App().run(base, *path)
    for file, paths, change in zip(sides, (ours, theirs), changes, strict=True):
        shutil.copy(base, file)
        App(**change).run(file, BALANCE, mode="refresh")
        for path in paths:
            App(**change).run(file, *path)
    sides = sides[::-1] if swapped else sides
    result = CliRunner().invoke(command, ["merge", *map(str, [base, *sides])])

    today = App(**changes[0] | changes[1])
    assert verify(sides[0], today.tools, today.world)
    for path in [*old, *ours, *theirs]:
        try:
            replayed = today.run(sides[0], *path, mode="replay", check_code=False)
        except CassetteMiss:
            assert any(changes)
            assert result.exit_code == 1, "a path was lost in silence"
        else:
            assert replayed == today.run(None, *path, mode="live")


def git(*args, status=0):
    done = subprocess.run(["git", *args], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def repository(monkeypatch):
    """Set up by the very lines that the docs give."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git("init", "--initial-branch=main")
    git("config", "user.name", "test")
    git("config", "user.email", "test@example.com")
    lines = re.search(
        r"```sh\n(cat >> \.gitattributes.*?)```", (DOCS / "upkeep.md").read_text(), re.S
    )
    subprocess.run(["sh", "-ec", lines[1]], check=True)


def commit():
    git("add", "cassettes", ".gitattributes")
    git("commit", "-m", "Record")


def converse(cassette, app, amount, mode="extend"):
    with Sandbox(cassette, mode=mode, world=app.world, http=True) as box:
        tools = box.wrap(app.tools)
        tools["pay"](amount)
        return ask(f"I have {tools['balance']()} left.")


def test_git_diffs_and_merges_cassettes_and_their_http_files(repository, model):
    path = "cassettes/deep/pay.jsonl"
    converse(path, App(), 10)
    commit()
    git("switch", "-c", "other")
    converse(path, App(), 20)
    shown = git("diff")
    assert "+balance() after pay(amount=20)\n+    result: 80\n" in shown
    assert "+    user: I have 80 left.\n" in shown
    commit()
    git("switch", "main")
    converse(path, App(), 30)
    commit()

    git("merge", "other", "-m", "Merge")
    for amount in 10, 20, 30:
        assert converse(path, App(), amount, "replay") == f"I HAVE {100 - amount} LEFT."
    assert "reply: I HAVE 70 LEFT." in sandbox("show", f"{path}.http").stdout
    assert git("status", "--short", "--ignored", ":!v*") == ""

    git("switch", "other")
    converse(path, App(fee=1), 20, "refresh")
    commit()
    assert "Left out 2 calls" in git("merge", "main", status=1)
    assert verify(path, (today := App(fee=1)).tools, today.world).checked == 4


def test_diff_compares_two_conversations(model):
    converse("old.jsonl", App(), 10)
    converse("new.jsonl", App(fee=1), 10)
    shown = sandbox("diff", "old.jsonl.http", "new.jsonl.http", status=1).stdout
    assert "-    user: I have 90 left.\n" in shown
    assert "+    reply: I HAVE 89 LEFT.\n" in shown
    sandbox("diff", "old.jsonl.http", "old.jsonl.http")


@pytest.fixture
def branch(repository, model):
    """A branch that edited a tool, and a main that has moved on. git has no word of cassettes."""
    write(".gitattributes", "")
    for name in "edited", "gone", "same", "theirs":
        App().run(f"cassettes/{name}.jsonl", ("pay", 10), BALANCE)
    commit()
    git("tag", "start")
    App().run("cassettes/theirs.jsonl", ("gift", 1))
    commit()
    git("tag", "trunk")
    git("switch", "-qc", "work", "start")
    App(fee=1).run("cassettes/edited.jsonl", ("pay", 10), BALANCE, mode="record")
    Path("cassettes/gone.jsonl").unlink()
    commit()
    converse("cassettes/new <b>[1].jsonl", App(), 5)
    write("cassettes/notes.md", "no cassette")


def test_diff_shows_a_branchs_cassettes_with_no_digest(branch, monkeypatch):
    files = as_json("diff", "--base", "trunk", "cassettes", status=1)["files"]
    names = ["edited.jsonl", "gone.jsonl", "new <b>[1].jsonl", "new <b>[1].jsonl.http"]
    assert list(files) == [f"cassettes/{name}" for name in names]
    monkeypatch.chdir("cassettes")
    shown = sandbox("diff", "--base", "trunk", ".", status=1).stdout
    assert "changed balance() after pay(amount=10)\n    - result: 90\n    + result: 89\n" in shown
    assert re.search(r"~ code of \S*fee changed", shown)
    assert "changed pay(amount=10)\n    ~ world changed" in shown
    assert "removed pay(amount=10)" in shown
    assert not re.search(r"\b[0-9a-f]{8,}\b", shown)
    assert sandbox("diff", "--base", "trunk", "same.jsonl").stdout == "No difference.\n"
    assert "removed" in sandbox("diff", "--base", "trunk", "gone.jsonl", status=1).stdout


def test_in_markdown_a_result_stays_inside_its_block(branch):
    record("cassettes/odd.jsonl", look="a\n```\n</details> @team")
    text = sandbox("diff", "--base", "trunk", "cassettes", "--markdown", status=1).stdout
    blocks = MarkdownIt().parse(text)
    assert [block.type for block in blocks] == ["html_block", "fence", "html_block"] * 5
    assert ("<b>" in text, "\n-    result: 90\n+    result: 89\n" in text) == (False, True)


def test_diff_names_a_wrong_revision_a_wrong_path_and_a_damaged_cassette(branch):
    assert "trnk" in refusal("diff", "--base", "trnk", "cassettes")
    assert "casettes" in refusal("diff", "--base", "trunk", "casettes")
    write("cassettes/same.jsonl", Path("cassettes/same.jsonl").read_text() + "<<<<<<< ours\n")
    shown = sandbox("diff", "--base", "trunk", "cassettes", status=1).stdout
    assert ("merge conflict" in shown, "result: 89" in shown) == (True, True)
