"""`sandbox run` and `sweep`."""

import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from sandbox._cli import app
from sandbox.suite import Results
from tests.cli.bank import BANK
from tests.cli.command import as_json, refusal, sandbox, write
from tests.values import planted


@pytest.fixture(autouse=True)
def _bank(project):
    write("bank.py", BANK)


@pytest.fixture
def results():
    sandbox("run", "bank.py", "--trials", 3, "--out", "better.jsonl")
    sandbox("run", "bank.py:weaker", "--trials", 3, "--out", "weaker.jsonl", status=1)


@pytest.mark.parametrize("target", ["bank.py", "bank.py:suite", "bank:suite", "bank", "bank:make"])
def test_a_suite_is_named_by_file_or_module(target):
    assert "PASS 2 of 2 trials passed." in sandbox("run", target).stdout


@pytest.mark.parametrize("name", ["evals/deep/mine.py", "my evals/v1.2.py", "evals/json.py"])
def test_a_suite_file_may_lie_anywhere_and_import_its_neighbors(name):
    write(Path(name).with_name("neighbor.py"), "from bank import weaker")
    write(name, "from neighbor import weaker")
    assert as_json("run", name, status=1)["runs"][0]["suite"] == "bank"


def test_a_file_in_a_package_may_import_relatively():
    write("pkg/__init__.py", "from bank import suite")
    write("pkg/evals.py", "from . import suite")
    sandbox("run", "pkg/evals.py")


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("", "gone.py", "There is no file gone.py"),
        ("", "gone:suite", "No module named 'gone'"),
        ("", "cases/all.json", "is not file.py, file.py:name or module:name"),
        ("", "bank.py:weeker", "Did you mean weaker?"),
        ("", "bank.py:CASES", "gives a list, not a Suite"),
        ("", "bank.py:agent", "Calling bank.py:agent failed"),
        ("", "other.py", "no Suite at its top level"),
        ("from bank import *\na, b = suite, weaker\ndel suite", "other.py", "several suites"),
        ("\nundefined", "other.py", "other.py, line 2: NameError"),
        ("def (", "other.py", "SyntaxError"),
        ("raise SystemExit(0)", "other.py", "SystemExit"),
    ],
)
def test_a_suite_that_cannot_be_loaded_gets_a_message(source, target, message):
    write("other.py", source)
    assert message in refusal("run", target)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("run bank.py --trials 0", "--trials"),
        ("run bank.py --mode replya", "The modes are"),
        ("run bank.py --tags smok", "selects no case"),
        ("run bank.py --tags smoke --case pay", "must fit both ids and tags"),
        ("run bank.py --resume", "it needs --out"),
        ("run bank.py --meta model", "NAME=VALUE"),
        ("run bank.py --min-pass-rate 80", "--min-pass-rate"),
        ("run bank.py --baseline gone.jsonl", "Can't read gone.jsonl"),
        ("run bank.py --out same --junit same", "would be overwritten"),
        ("run bank.py --html .", "is a folder"),
        ("sweep bank.py --fault explode", "is not a fault"),
        ("sweep bank.py --fault empty --budget chars", "give --fault, or else --budget"),
        ("sweep bank.py --budget chars --depth 2", "--keep are for faults"),
        ("sweep bank.py --depth 3", "depth"),
        ("sweep bank.py --keep", "this one is live"),
        ("sweep bank.py --budget lines", "one of chars"),
        ("sweep bank.py --budget tokens", "--count"),
        ("gate gone.jsonl", "Can't read gone.jsonl"),
        ("report bank.py", "bank.py, line"),
    ],
)
def test_a_wrong_call_is_refused_before_any_trial(call, message):
    output = refusal(*call.split())
    assert message in output
    assert "chatter" not in output


def test_any_failed_trial_fails_a_run_unless_a_rate_or_a_baseline_is_given(results):
    weaker = ["run", "bank.py:weaker", "--trials", 3]
    shown = sandbox(*weaker, status=1).stdout
    assert "FAIL 4 of 6 trials passed." in shown
    assert "[/code]" in shown
    assert "\x1b" not in shown
    sandbox(*weaker, "--max-cost", 100, status=1)
    sandbox(*weaker, "--min-pass-rate", 0.6)
    sandbox(*weaker, "--min-pass-rate", 0.7, status=1)
    sandbox(*weaker, "--baseline", "weaker.jsonl")
    against = ["--baseline", "better.jsonl", "--max-drop", 0.2]
    assert "Regressed: read" in sandbox(*weaker, *against, status=1).stdout
    assert "over the budget" in sandbox("run", "bank.py", "--max-cost", 1.5, status=1).stdout


def test_json_is_all_that_reaches_stdout():
    options = ["--trials", 3, "--tags", "smoke", "--meta", "model=small=fast"]
    found = as_json("run", "bank.py:weaker", *options, status=1)
    (run,) = found["runs"]
    assert (found["passed"], run["meta"]) == (False, {"model": "small=fast"})
    assert [(case["case"], case["outcomes"]) for case in run["cases"]] == [
        ("read", ["wrong", "correct", "wrong"])
    ]
    assert run["summary"]["pass_at"]["3"] == 1


@pytest.mark.parametrize("workers", [["--workers", 3], ["--processes"]])
def test_workers_give_the_same_trials(workers, capfd):
    write("my evals/v1.2.py", BANK)  # no other process could import it by name
    command = ["run", "my evals/v1.2.py:weaker", "--trials", 3]
    sandbox(*command, "--out", "serial.jsonl", status=1)
    as_json(*command, *workers, "--out", "parallel.jsonl", status=1)
    assert Results.load("parallel.jsonl").trials == Results.load("serial.jsonl").trials
    assert "chatter" not in capfd.readouterr().out


def test_an_interrupted_run_says_how_to_resume_and_repeats_no_trial():
    sandbox("run", "bank.py", "--case", "read")
    import bank

    bank.calls.clear()
    bank.stop_at = 4
    command = ["run", "bank.py", "--trials", 3, "--out", "run.jsonl"]
    assert "--resume" in sandbox(*command, status=130).stderr
    assert "unfinished" in sandbox("gate", "run.jsonl", status=1).stdout
    bank.stop_at = None
    assert "6 of 6" in sandbox(*command, "--resume", "--progress").stderr
    assert len(bank.calls) == len(set(bank.calls)) == 6


def test_an_agent_that_exits_with_0_does_not_pass_the_run():
    write(
        "quits.py", "import sys, bank\nsuite = bank.Suite('s', lambda *_: sys.exit(0), bank.CASES)"
    )
    assert CliRunner().invoke(app, ["run", "quits.py"]).exit_code in (1, 2)


def test_a_sweep_prints_the_line_that_reproduces_each_failure():
    command = ["sweep", "bank.py", "--case", "pay", "--fault", "timeout"]
    line = 'box.inject("pay", faults.timeout(after=True), calls=[1])'
    assert line in sandbox(*command, status=1).stdout
    cells = as_json(*command, status=1)["sweeps"][0]["cells"]
    assert [(cell["outcome"], cell["failed"]) for cell in cells] == [
        ("recovered", False),
        ("repeated a write", True),
    ]


def test_a_deep_sweep_announces_its_trials_and_every_format_has_its_cells_and_totals():
    files = ["--junit", "a.xml", "--markdown", "a.md", "--html", "a.html"]
    command = ["sweep", "bank.py", "--case", "pay", "--fault", "timeout", "--depth", 2, *files]
    ended = sandbox(*command, status=1)
    assert "About to run" in ended.stderr
    totals = ended.stdout.splitlines()[0].removeprefix("bank: ")
    junit, *pages = (Path(name).read_text("utf-8") for name in files[1::2])
    assert all(totals in page and "2. pay, after timeout() on 1. pay" in page for page in pages)
    assert 'calls=[1])` and `box.inject("pay"' in pages[0]
    names = [case.get("name") for case in ElementTree.fromstring(junit).iter("testcase")]
    assert len(names) == len(set(names)) == 3


def test_a_sweep_breaks_the_models_requests_and_a_fault_may_name_a_function(model):
    source = """
        from bank import *
        from tests.cli.model import ask

        def run(case, box):
            box.wrap({"note": lambda: 1}, writes=[])["note"]()
            return ask("the code is 4711")

        suite = Suite("asks", run, CASES[:1])
        """
    write("asks.py", source)
    (sweep,) = as_json("sweep", "asks.py", "--fault=timeout", "--requests", status=1)["sweeps"]
    assert sorted(bool(cell["request"]) for cell in sweep["cells"]) == [False, True]
    (sweep,) = as_json("sweep", "asks.py", "--fault=rewrite('builtins:str')")["sweeps"]
    assert [cell["fault"] for cell in sweep["cells"]] == ["faults.rewrite(str)"]


@pytest.mark.parametrize(
    ("options", "size"), [(["chars"], 16), (["tokens", "--count", "bank:count_words"], 4)]
)
def test_a_budget_sweep_finds_the_size_that_a_case_needs(options, size):
    (sweep,) = as_json("sweep", "bank.py", "--tags", "smoke", "--budget", *options)["sweeps"]
    assert [found["passes_at"] for found in sweep["thresholds"]] == [size]


def test_planted_secrets_are_in_no_report_and_no_output():
    write(
        "leaky.py",
        """
        from sandbox.scoring import Chain, Checkpoint, Verdict, checks
        from sandbox.suite import Case, Suite
        from tests.values import planted

        def run(case, box):
            answer = planted.agent(box.wrap(planted.TOOLS, writes=planted.WRITES))
            if case.id == "crashes":
                raise RuntimeError(answer)
            return answer

        def quotes(run):
            return Verdict(not any(step.faults for step in run.trace), run.answer)

        chains = {
            "fails": Chain(Checkpoint("quotes", lambda run: Verdict(False, run.answer))),
            "crashes": Chain(rules=[checks.never("send", {"text": planted.PASSWORD})]),
            "passes": Chain(Checkpoint("quotes", quotes)),
        }
        cases = [Case(id, planted.PASSWORD, chain, critical=True) for id, chain in chains.items()]
        suite = Suite("leaky", run, cases, redact=planted.REDACT, meta={"db": planted.DATABASE_URL})
        """,
    )
    calls = {
        "run": ["run", "leaky.py", "--out", "out/run.jsonl"],
        "sweep": ["sweep", "leaky.py", "--tries=1", "--fault=truncate(chars=60)", "--out=out/s"],
        "gate": ["gate", "out/run.jsonl"],
    }
    for name, call in calls.items():
        files = [f"--{kind}=out/{name}.{kind}" for kind in ("html", "junit", "markdown")]
        planted.assert_clean(sandbox(*call, *files, status=1).output)
        planted.assert_clean(sandbox(*call, "--json", status=1).output)
    assert "~redacted.api_key~" in Path("out/run.html").read_text("utf-8")
    planted.assert_clean(Path("out"))


HANGS = """
import os, tempfile, time
from pathlib import Path

from sandbox.scoring import Chain, Checkpoint
from sandbox.suite import Case, Suite
from sandbox.worlds import ObjectWorld

class Folder(ObjectWorld):
    def __init__(self):
        super().__init__(dict)
        self.path = tempfile.mkdtemp(dir="folders")

    def close(self):
        os.rmdir(self.path)

def run(case, box):
    def email():
        with open("sent", "a") as file:
            file.write(case.id)

    box.wrap(email, external=["email"])()
    if case.id == "b" and Path("die").exists():
        os._exit(1)
    if Path("hang").exists():
        os.write(2, b"hung\\n")
        time.sleep(600)

cases = [Case(id, None, Chain(Checkpoint("ended", lambda run: True))) for id in "ab"]
suite = Suite("hangs", run, cases, world=Folder, cassettes="cassettes", mode="extend")
"""


@pytest.mark.parametrize(
    ("options", "sent", "status"),
    [
        ([], signal.SIGINT, 130),
        (["--processes"], signal.SIGINT, 130),
        (["--processes"], signal.SIGTERM, 143),
        (["--processes"], signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_signal_ends_hung_workers_and_loses_no_call(options, sent, status):
    write("hangs.py", HANGS)
    Path("folders").mkdir()
    hang = write("hang", "")
    command = ["run", "hangs.py", "--out", "out.jsonl"]
    started = [sys.executable, "-m", "sandbox", *command, "--workers", "2", *options]
    with subprocess.Popen(
        started,
        stderr=subprocess.PIPE,
        text=True,
        # Tests run as a background job would hand down an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert [process.stderr.readline() for _ in "ab"] == ["hung\n"] * 2
        process.send_signal(sent)
        process.communicate(timeout=60)  # which waits for each worker too, as they share the pipe
    assert (process.returncode, list(Path("folders").iterdir())) == (status, [])
    hang.unlink()
    assert "2 of 2 trials passed" in sandbox(*command, "--resume").stdout
    assert sorted(Path("sent").read_text()) == ["a", "b"]


def test_a_worker_that_dies_is_named_in_junit():
    write("hangs.py", HANGS)
    Path("folders").mkdir()
    write("die", "")
    shown = sandbox("run", "hangs.py", "--processes", "--junit", "junit.xml", status=1).stdout
    assert "1 of 2 trials passed" in shown
    assert "process died" in Path("junit.xml").read_text()


def test_limits_end_a_trial():
    assert "limit of 1 step" in sandbox("sweep", "bank.py", "--max-steps", 1, status=1).stdout
    write(
        "slow.py",
        "import time, bank\nsuite = bank.Suite('s', lambda *_: time.sleep(60), bank.CASES)",
    )
    assert "limit of 0.1 s" in sandbox("run", "slow.py", "--timeout", 0.1, status=1).stdout


def test_saved_results_are_rescored_and_then_gated():
    sandbox("run", "bank.py:weaker", "--trials", 3, "--out", "run.jsonl", status=1)
    write(
        "lax.py",
        """
        from bank import *
        chain = Chain(Checkpoint("asked", lambda run: run.input == "?"))
        lax = Suite("bank", print, [Case("read", "?", chain), CASES[1]], world=dict)
        """,
    )
    assert "6 of 6" in sandbox("rescore", "lax.py:lax", "run.jsonl", "--out", "new.jsonl").stdout
    sandbox("gate", "new.jsonl", "--min-pass-rate", 1)
    assert "overwritten" in refusal("rescore", "lax.py:lax", "run.jsonl", "--out", "run.jsonl")


def test_an_audit_names_what_survived():
    assert "Survived, pay: no answer" in sandbox("audit", "bank.py", status=1).stdout
    assert as_json("audit", "bank.py", "--case", "read")["tried"] == 1
