"""Each test starts a real pytest process."""

import functools
import itertools
import json
import re
from pathlib import Path

import pytest

XDIST = ["-p", "xdist", "-n", "2"]
TOOLS = """
import sys

def look(word):
    assert "--color=no" not in sys.argv, "a real tool ran"
    return word.upper()
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # the frameworks' plugins are slow
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p tool_sandbox -p no:cacheprovider")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    pytester.makeini("[pytest]\npythonpath = .\naddopts = --import-mode=importlib")
    pytester.makepyfile(tools=TOOLS)
    return pytester


@pytest.fixture
def record(project):
    def run(*args, mode="record"):
        return project.runpytest_subprocess(f"--sandbox-mode={mode}", *args)

    return run


@pytest.fixture
def replay(project):
    """The flag tells the tool that it must not run. A variable would count as its input."""
    return functools.partial(project.runpytest_subprocess, "--color=no")


def write(project, **modules):
    head = "import pytest\nfrom tools import look\n"
    project.makepyfile(**{name: head + source for name, source in modules.items()})


def files(project):
    folder = project.path / "cassettes"
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def words(path):
    return sorted(json.loads(line)["args"]["word"] for line in path.read_text().splitlines()[1:])


ONE = """
def test_one(tool_sandbox):
    assert tool_sandbox.wrap(look, writes=[])("a") == "A"
"""


def test_a_test_misses_then_records_then_replays(project, record, replay):
    write(project, test_it=ONE)
    missed = replay()
    missed.assert_outcomes(failed=1)
    missed.stdout.fnmatch_lines(
        ["Calls: 0 replayed, 0 recorded, 1 missed.", "*--sandbox-mode=extend*"]
    )
    assert "engine.py" not in missed.stdout.str()
    record().stdout.fnmatch_lines(["Calls: 0 replayed, 1 recorded, 0 missed.", "*1 passed*"])
    assert files(project) == ["test_it/test_one.jsonl"]
    replay().stdout.fnmatch_lines(["Calls: 1 replayed, 0 recorded, 0 missed.", "*1 passed*"])


def test_swallowed_errors_fail_the_test_and_not_its_teardown(project, replay):
    source = """
from contextlib import suppress
from sandbox import faults

def test_swallows(tool_sandbox):
    with suppress(Exception):
        tool_sandbox.wrap(look)("a")

def test_fails_for_what_it_swallowed(tool_sandbox):
    test_swallows(tool_sandbox)
    assert False

def test_aims_at_nothing(tool_sandbox):
    tool_sandbox.wrap(look)
    tool_sandbox.inject("lok", faults.error())

def test_expects_a_miss(tool_sandbox):
    test_swallows(tool_sandbox)
    tool_sandbox.errors.clear()
"""
    write(project, test_it=source)
    result = replay("-vv")
    result.assert_outcomes(failed=3, passed=1, errors=0)
    result.stdout.fnmatch_lines(
        [
            "FAILED *test_swallows - *CassetteMiss*",
            "FAILED *test_fails_for_what_it_swallowed - *CassetteMiss*",
            "FAILED *test_aims_at_nothing - *nearest is 'look'*",
        ]
    )


def test_only_a_test_that_passes_replaces_its_cassette(project, record):
    source = """
import unittest

@pytest.fixture
def called(tool_sandbox):
    tool_sandbox.wrap(look, writes=[])("new")

@pytest.fixture
def broken(called):
    raise OSError

def test_fails(called): assert False
def test_skips(called): pytest.skip()
def test_never_starts(broken): pass
def test_passes(called): pass

@pytest.mark.xfail
def test_fails_as_expected(called): assert False

@pytest.mark.usefixtures("called")
class TestOld(unittest.TestCase):
    def test_fails(self): self.fail()
"""
    write(project, test_it=source)
    record().stdout.fnmatch_lines(["Calls: 0 replayed, 1 recorded, 0 missed.", "5 more *partial*"])
    assert [name for name in files(project) if not name.endswith(".partial")] == [
        "test_it/test_passes.jsonl"
    ]


def test_any_test_gets_a_distinct_portable_cassette_from_any_folder_and_worker(
    project, record, replay, monkeypatch
):
    source = """
IDS = ["a/b", "a:b", "a b", "a-b", "x" * 300, "x" * 301, "Case", "case", "é", "..", "a\\\\b"]

@pytest.mark.parametrize("word", IDS)
def test_ids(tool_sandbox, word):
    assert tool_sandbox.wrap(look)(word) == word.upper()

class TestA:
    def test_one(self, tool_sandbox): tool_sandbox.wrap(look)("in a")

class TestB:
    def test_one(self, tool_sandbox): tool_sandbox.wrap(look)("in b")

def test_One(tool_sandbox): tool_sandbox.wrap(look)("capital")
"""
    write(project, **{"left/test_it": source + ONE, "right/test_it": ONE})
    parallel = record(*XDIST)
    parallel.stdout.fnmatch_lines(["Calls: 0 replayed, 16 recorded, 0 missed.", "*16 passed*"])
    names = files(project)
    assert len({name.lower() for name in names}) == 16
    assert all(re.fullmatch(r"(left|right)/test_it/[\w-]{1,100}\.jsonl", n, re.A) for n in names)
    monkeypatch.chdir(project.path / "left")
    replay().assert_outcomes(passed=15)


def test_cassettes_are_found_from_another_folder_without_a_configuration_file(
    project, record, replay, monkeypatch
):
    (project.path / "tox.ini").unlink()
    project.makepyfile(**{"inner/test_it": TOOLS + ONE})
    record().assert_outcomes(passed=1)
    monkeypatch.chdir(project.path / "inner")
    replay().assert_outcomes(passed=1)


def test_markers_override_the_options_fixture(project, record):
    source = """
import datetime

pytestmark = pytest.mark.sandbox(now="2020-01-02")

@pytest.fixture
def sandbox_options():
    return {"now": "2020-01-01", "mode": "live"}

def test_module(tool_sandbox):
    assert (tool_sandbox.mode, datetime.datetime.now(datetime.UTC).day) == ("live", 2)

@pytest.mark.sandbox(now="2020-01-03")
def test_own(tool_sandbox):
    assert (tool_sandbox.mode, datetime.datetime.now(datetime.UTC).day) == ("live", 3)

@pytest.mark.sandbox(writes=["pay"])
def test_wrong(tool_sandbox): pass
"""
    write(project, test_it=source)
    result = record("--strict-markers")
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["*'writes'*They take: cassette, mode, world*go to wrap()*"])


def test_a_project_names_once_what_does_not_matter(project, record, replay, monkeypatch):
    source = """
import os

DEBUG = os.environ["DEBUG"]

def find(word):
    return DEBUG and word

def test_finds(tool_sandbox):
    assert tool_sandbox.wrap(find, writes=[])("a") == "a"
"""
    write(project, test_it=source)
    monkeypatch.setenv("DEBUG", "1")
    record().assert_outcomes(passed=1)
    monkeypatch.setenv("DEBUG", "2")
    replay().stdout.fnmatch_lines(['*ignore=[[]"DEBUG"[]]*sandbox_options*', "*1 failed*"])
    project.makeconftest(
        "import pytest\n@pytest.fixture\ndef sandbox_options(): return {'ignore': ['DEBUG']}"
    )
    replay().assert_outcomes(passed=1)


def test_tests_that_share_a_cassette_keep_each_others_calls(project, record):
    source = """
pytestmark = pytest.mark.sandbox("cassettes/shared.jsonl")

def test_first(tool_sandbox):
    for word in {}:
        tool_sandbox.wrap(look, writes=[])(word)

def test_second(tool_sandbox):
    tool_sandbox.wrap(look, writes=[])("second")

def test_third(tool_sandbox):
    tool_sandbox.wrap(look, writes=[])("borrowed")
"""
    shared = project.path / "cassettes/shared.jsonl"
    write(project, test_it=source.format(["borrowed", "dropped"]))
    record("-k", "not third").assert_outcomes(passed=2)
    assert words(shared) == ["borrowed", "dropped", "second"]
    record("-k", "third", mode="extend").stdout.fnmatch_lines(["Calls: 1 replayed, 0 recorded*"])
    write(project, test_it=source.format(["new"]))
    record("-k", "first").assert_outcomes(passed=1)
    assert words(shared) == ["borrowed", "new", "second"]


@pytest.mark.parametrize("workers", [[], XDIST], ids=["serial", "xdist"])
def test_plain_sandboxes_that_record_into_one_cassette_keep_each_others_calls(
    project, record, replay, workers
):
    source = """
from sandbox import Sandbox

@pytest.mark.parametrize("word", "abcd")
def test_shared(word):
    with Sandbox("shared.jsonl") as box:
        box.wrap(look, writes=[])(word + {!r})

def test_alone():
    with Sandbox("alone.jsonl") as box:
        box.wrap(look, writes=[])("alone")
"""
    shared = project.path / "shared.jsonl"
    write(project, test_it=source.format(""))
    record(*workers).assert_outcomes(passed=5)
    replay().assert_outcomes(passed=5)
    assert "tests" not in (project.path / "alone.jsonl").read_text()
    write(project, test_it=source.format("2"))
    record("test_it.py::test_shared[a]").assert_outcomes(passed=1)
    assert words(shared) == ["a2", "b", "c", "d"]


def test_tools_from_other_fixtures_are_recorded_and_replayed(project, record, replay):
    source = """
from sandbox import Sandbox

@pytest.fixture(scope="module")
def plain():
    return {"look": look}

@pytest.fixture(scope="module")
def wrapped(request):
    with Sandbox(request.config.rootpath / "cassettes/module.jsonl") as box:
        yield box.wrap(look, writes=[])

@pytest.fixture
def tidy(tool_sandbox):
    tool = tool_sandbox.wrap(look)
    yield tool
    tool("clean up")

@pytest.mark.parametrize("word", "ab")
def test_both(tool_sandbox, plain, wrapped, word):
    assert tool_sandbox.wrap(plain)["look"](word) == wrapped(word) == word.upper()

def test_with_a_call_in_teardown(tidy):
    assert tidy("c") == "C"
"""
    write(project, test_it=source)
    record().assert_outcomes(passed=3)
    replay().assert_outcomes(passed=3)


ASKS = """
from tests.cli.model import ask
from sandbox import Sandbox

@pytest.mark.parametrize("n", "12")
def test_asks(n):
    with Sandbox("shared.jsonl", http=True) as box:
        assert box.wrap(look, writes=[])(ask({!r} + n)[-1]) == n
"""


def test_a_new_prompt_is_sampled_while_the_tools_replay(project, record, replay, model):
    write(project, test_it=ASKS.format("old"))
    record(*XDIST).stdout.fnmatch_lines(["Requests: 0 replayed, 2 live, 0 missed.", "*2 passed*"])
    replay().stdout.fnmatch_lines(["Requests: 2 replayed, 0 live, 0 missed.", "*2 passed*"])
    write(project, test_it=ASKS.format("a new one"))
    replay().stdout.fnmatch_lines(["Requests: 0 replayed, 0 live, 2 missed.", "*--sandbox-http*"])
    replay("--sandbox-http=extend").stdout.fnmatch_lines(
        ["Calls: 2 replayed, 0 recorded, 0 missed.", "Requests: 0 replayed, 2 live*", "*2 passed*"]
    )
    replay("--sandbox-prune").stdout.fnmatch_lines(["Pruned 0 calls, 2 requests and 0 cassettes."])
    replay().assert_outcomes(passed=2)


def test_sampling_afresh_keeps_the_requests_of_each_test_that_shares_a_cassette(
    project, record, replay, model
):
    write(project, test_it=ASKS.format("old"))
    record(mode="extend").assert_outcomes(passed=2)
    write(project, test_it=ASKS.format("a new one"))
    replay("--sandbox-http=record").assert_outcomes(passed=2)
    replay().assert_outcomes(passed=2)


def test_under_replay_a_sandbox_with_no_cassette_sends_nothing(project, replay):
    source = """
from pathlib import Path
from sandbox import Sandbox

def test_sends():
    with Sandbox() as box:
        box.wrap({"send": lambda: Path("sent").touch()}, external="send")["send"]()
"""
    write(project, test_it=source)
    replay("--sandbox-mode=replay").assert_outcomes(failed=1)
    assert not (project.path / "sent").exists()


@pytest.mark.parametrize("style", ["long", "native"])
def test_a_failure_shows_no_secret_of_its_run(project, record, monkeypatch, style):
    source = """
import os
from sandbox import Sandbox

def log_in(password):
    return "welcome"

def agent(log_in, word):
    print("trying", word)
    raise ValueError(f"{log_in(word)} with {word}")

def test_fixture(tool_sandbox):
    agent(tool_sandbox.wrap(log_in, writes=[]), os.environ["WORD"])

def test_plain():
    with Sandbox() as box:
        agent(box.wrap(log_in, writes=[]), os.environ["WORD"])
"""
    write(project, test_it=source)
    monkeypatch.setenv("WORD", "plum-Tree-7781")
    result = record("--showlocals", f"--tb={style}", "--junitxml=j.xml", "-o", "junit_logging=all")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*ValueError: welcome with ~redacted.*"])
    assert "plum-Tree" not in result.stdout.str() + (project.path / "j.xml").read_text()


LOOKS = """
def looks(box, *words):
    for word in words:
        box.wrap(look, writes=[])(word)

def test_kept(tool_sandbox): looks(tool_sandbox, *{words})
def test_{name}(tool_sandbox): looks(tool_sandbox, "x")

@pytest.mark.sandbox("cassettes/shared.jsonl")
@pytest.mark.parametrize("word", {words})
def test_shares(tool_sandbox, word): looks(tool_sandbox, word)
"""


@pytest.fixture
def outgrown(project, record):
    """Since it was recorded, a module, a test, a parameter and a call have gone."""
    write(project, test_it=LOOKS.format(words=["a", "b", "c"], name="old"))
    write(project, test_gone=ONE, test_other=ONE)
    record().assert_outcomes(passed=7)
    (project.path / "test_gone.py").unlink()
    write(project, test_it=LOOKS.format(words=["a", "b"], name="old").replace("def test_old", "#"))
    (project.path / "cassettes/test_it/test_notes.jsonl").write_text("{}")
    return lambda: {
        name: (project.path / "cassettes" / name).read_text() for name in files(project)
    }


@pytest.mark.parametrize("args", [[], XDIST, [".", "--sandbox-mode=extend"]], ids=range(3))
def test_prune_drops_what_no_test_used(project, outgrown, replay, args):
    result = replay("--sandbox-prune", *args)
    result.stdout.fnmatch_lines(["Pruned 2 calls, 0 requests and 2 cassettes."])
    assert files(project) == [
        "shared.jsonl",
        "test_it/test_kept.jsonl",
        "test_it/test_notes.jsonl",
        "test_other/test_one.jsonl",
    ]
    assert words(project.path / "cassettes/shared.jsonl") == ["a", "b"]
    assert (result.ret, replay().ret) == (0, 0)


def test_prune_deletes_nothing_after_a_filtered_failed_or_interrupted_run(
    project, outgrown, replay
):
    def assert_refused(*args):
        result = replay("--sandbox-prune", *args)
        result.stdout.fnmatch_lines(["Nothing was pruned*"])
        assert result.ret != 0
        assert outgrown() == before

    before = outgrown()
    assert_refused("-k", "kept")
    assert_refused("test_it.py")
    assert_refused("test_it.py::test_kept", "test_other.py")
    assert_refused("--collect-only")
    project.makeconftest("def pytest_collection_modifyitems(items): items.pop()")
    assert_refused(*XDIST)
    project.makeconftest("")
    for ending in "assert False", "raise KeyboardInterrupt", "pytest.exit('bye', returncode=0)":
        write(project, test_z=f"def test_last(): {ending}")
        assert_refused()


def test_prune_follows_links_to_cassettes_outside_the_project(
    project, outgrown, replay, tmp_path_factory
):
    for name in "cassettes/test_other/test_one.jsonl", "cassettes":
        link = project.path / name
        link.symlink_to(link.rename(tmp_path_factory.mktemp("elsewhere") / link.name))
    replay("--sandbox-prune").stdout.fnmatch_lines(["Pruned 2 calls, 0 requests and 2 cassettes."])
    replay().assert_outcomes(passed=4)


def test_prune_leaves_alone_what_a_skipped_test_may_need(project, outgrown, replay):
    source = LOOKS.format(words=["a"], name="old")
    write(project, test_it=source.replace("def test_old", "@pytest.mark.skip\ndef test_old"))
    write(project, test_other="pytest.importorskip('absent')\n" + ONE)
    before = outgrown()
    replay("--sandbox-prune").stdout.fnmatch_lines(["Pruned 2 calls*1 cassette. *was skipped."])
    changed = {name for name, text in before.items() if outgrown().get(name) != text}
    assert changed == {"test_gone/test_one.jsonl", "test_it/test_kept.jsonl"}


def test_a_misspelt_mode_lists_the_modes(record):
    record(mode="replya").stderr.fnmatch_lines(["*replya*replay*record*extend*live*"])


CHILD = """
import subprocess, sys

def test_parent(tool_sandbox):
    tool_sandbox.wrap(look, writes=[])("a")
    with Sandbox("cassettes/shared.jsonl", mode=os.environ["MODE"]) as box:
        box.wrap(look, writes=[])("a")
    for name in "shared", "test_it/test_childs":
        subprocess.run([sys.executable, __file__, f"cassettes/{name}.jsonl"], check=True)

if __name__ == "__main__":
    with Sandbox(sys.argv[1], mode=os.environ["MODE"]) as box:
        box.wrap(look, writes=[])("b")
"""


@pytest.mark.parametrize("args", [[], XDIST], ids=range(2))
def test_prune_keeps_what_a_child_process_uses(project, record, replay, monkeypatch, args):
    write(project, test_it="import os\nfrom sandbox import Sandbox\n" + CHILD)
    monkeypatch.setenv("MODE", "extend")
    record().assert_outcomes(passed=1)
    monkeypatch.setenv("MODE", "replay")
    replay("--sandbox-prune", *args).stdout.fnmatch_lines(["Pruned 0 calls*0 cassettes."])
    replay().assert_outcomes(passed=1)


CHOSEN = {
    "a function": "if FULL:\n    def test_more(tool_sandbox): looks(tool_sandbox, 'b')",
    "a class": "class Base:\n    def test_more(self, tool_sandbox): looks(tool_sandbox, 'b')\n"
    "class TestAlways(Base): pass\nif FULL:\n    class TestMore(Base): pass",
    "a parameter": "@pytest.mark.parametrize('word', ['c', 'b'][: 1 + FULL])\n"
    "def test_more(tool_sandbox, word): looks(tool_sandbox, word)",
    "a fixture's parameter": "@pytest.fixture(params=['c', 'b'][: 1 + FULL])\n"
    "def word(request): return request.param\n"
    "def test_more(tool_sandbox, word): looks(tool_sandbox, word)",
    "a branch": "def test_more(tool_sandbox): looks(tool_sandbox, 'c', *os.environ['FULL'])",
}


# The first two spare every shared cassette, which would hide a fault in the others.
@pytest.mark.parametrize("ways", [["a function"], ["a class"], [*CHOSEN][2:]], ids=str)
def test_prune_keeps_what_a_test_chosen_by_a_variable_uses(
    project, record, replay, monkeypatch, ways
):
    for number, (way, shared) in enumerate(itertools.product(ways, [False, True])):
        head = LOOKS.partition("def test_kept")[0] + "import os\nFULL = bool(os.environ['FULL'])\n"
        head += f"pytestmark = pytest.mark.sandbox('cassettes/shared{number}.jsonl')\n" * shared
        head += "def test_one(tool_sandbox): looks(tool_sandbox, 'a')\n"
        write(project, **{f"test_{number}": head + CHOSEN[way]})
    monkeypatch.setenv("FULL", "b")
    assert record(mode="extend").ret == 0
    monkeypatch.setenv("FULL", "")
    assert replay("--sandbox-prune").ret == 0
    monkeypatch.setenv("FULL", "b")
    assert replay().ret == 0


def test_an_unrelated_run_does_not_load_the_library(pytester):
    pytester.makepyfile("import sys\ndef test_it(): assert 'sandbox._codec' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
