"""The files in frozen/ are format 1 for good. Never edit them to make a test pass."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import SandboxError
from sandbox.scoring import Chain, Checkpoint, Score, Verdict
from sandbox.suite import Case, Reply, Results, Suite, Sweep, gate

RESULTS = Path(__file__).parents[1] / "frozen" / "results-format-1.jsonl"
SWEEP = RESULTS.with_name("sweep-format-1.jsonl")


def test_a_format_1_results_file_loads():
    results = Results.load(RESULTS)
    assert (results.suite, results.mode, results.trials_per_case) == ("bank", "record", 3)
    assert (results.commit[:4], results.seed[:4], results.started[:4]) == ("0123", "d434", "2026")
    assert results.meta == {"model": "small", "stops": ("a", "b")}
    assert [trial.reason for trial in results.trials] == [
        None,
        "paid: pay was not called",
        "max_calls(3): 4 calls",
        "RuntimeError: gone",
        "CassetteMiss: balance() is not recorded.",
        "KeyError: 'total'",
    ]
    assert list(results.summary().outcomes.values()) == [1] * 6
    trial = results.trials[0]
    assert (trial.tags, trial.critical, trial.meta) == (("smoke",), True, {"lang": "en"})
    assert (trial.input, trial.seconds, trial.category) == ({"amount": 10}, 1.5, "writes")
    assert trial.reply == Reply("90 is left.", tokens=120, cost=0.01, turns=2)
    verdicts, rules = (
        {"paid": Verdict(True, "pay succeeded", 1)},
        {"max_calls(3)": Verdict(True, "3 calls")},
    )
    assert trial.score == Score(1.0, True, None, verdicts, {"paid": 2}, rules, True, True, True)
    lost, paid, cut = trial.trace
    assert (str(lost.error), lost.faults) == ("TimeoutError: The tool timed out.", ("timeout",))
    assert (paid.write, paid.labels, cut.cut.unseen) == (True, {"tier": "named"}, 2)


def test_results_are_still_written_as_format_1(tmp_path):
    Results.load(RESULTS).save(tmp_path / "again.jsonl")
    # All but the trial whose values have no class at hand.
    frozen = [line for line in RESULTS.read_text().splitlines() if "!unstorable" not in line]
    assert set(frozen[1:]) < set((tmp_path / "again.jsonl").read_text().splitlines())


def test_a_format_1_sweep_file_loads_and_is_written_the_same(tmp_path):
    sweep = Sweep.load(SWEEP)
    assert (list(sweep.runs), list(sweep.skipped)) == (["pay"], ["ask"])
    assert (sweep.failures[0].outcome, sweep.thresholds[0].passes_at) == ("repeated a write", 40)
    sweep.save(tmp_path / "again.jsonl")
    assert (tmp_path / "again.jsonl").read_text() == SWEEP.read_text().replace(":1,", ":3,", 1)


@pytest.mark.parametrize(("kind", "frozen"), [(Results, RESULTS), (Sweep, SWEEP)])
def test_a_newer_format_is_refused(tmp_path, kind, frozen):
    (tmp_path / "new").write_text(frozen.read_text().replace('"format":1', '"format":99'))
    with pytest.raises(SandboxError, match="upgrade tool-sandbox"):
        kind.load(tmp_path / "new")


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace('"category"', '"added_later":1,"category"'),
    ],
)
def test_a_file_saved_again_or_with_more_fields_reads_the_same(tmp_path, edit):
    (tmp_path / "edited").write_bytes(edit(RESULTS.read_text()).encode())
    assert Results.load(tmp_path / "edited") == Results.load(RESULTS)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: [*lines[:2], lines[2][:30], *lines[3:]], "line 3: "),
        (lambda lines: [lines[0], "<<<<<<< ours", *lines[1:]], "line 2: a merge conflict"),
        (lambda lines: [*lines, lines[-1].replace("broken", "fine")], r"line 8: .*\$.outcome"),
        (lambda lines: [*lines, lines[1]], "trial 0 of 'pay' 2 times"),
        (lambda lines: ["\r".join(lines)], "LF"),
        (lambda lines: lines[1:], "line 1: this is not a results file"),
    ],
)
def test_damage_is_named_and_not_passed_over(tmp_path, edit, message):
    (tmp_path / "damaged").write_text("\n".join(edit(RESULTS.read_text().splitlines())))
    with pytest.raises(SandboxError, match=message):
        Results.load(tmp_path / "damaged")


def places(tree):
    if isinstance(tree, dict | list):
        for name in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, name
            yield from places(tree[name])


@settings(max_examples=60)
@given(st.data())
def test_a_retyped_field_either_loads_and_prints_or_is_refused(tmp_path, data):
    lines = [json.loads(line) for line in RESULTS.read_text().splitlines()]
    holder, name = data.draw(st.sampled_from(list(places(lines))))
    holder[name] = data.draw(st.sampled_from([None, -1, 0, "", "x", [], {}, [{}], {"!x": 1}]))
    (tmp_path / "retyped").write_text("\n".join(map(json.dumps, lines)))
    try:
        results = Results.load(tmp_path / "retyped")
    except SandboxError:
        return
    assert "passed" in f"{results} {gate(results, results, max_cost=1)} {results.failed_calls()}"


@dataclass
class Receipt:
    number: int


def test_results_load_without_the_users_classes_and_import_nothing(tmp_path):
    case = Case("a", None, Chain(Checkpoint("answer", lambda run: True)))
    Suite("s", lambda case, box: box.wrap(lambda: Receipt(7))(), [case]).run(out=tmp_path / "r")
    code = (
        "import sys; from sandbox.suite import Results\n"
        "[trial] = Results.load('r').trials\n"
        "print(trial.passed, type(trial.reply.answer).__name__, 'tests' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed == "True dict False\n"
    assert Results.load(tmp_path / "r", types=[Receipt]).trials[0].trace[0].result == Receipt(7)
