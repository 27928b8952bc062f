"""`sandbox history`."""

import random
from pathlib import Path

import pytest

from sandbox.suite import Reply, Results, Sweep, Trial
from tests.cli.command import as_json, refusal, sandbox, write


def save(runs, folder="runs", **fields):
    """Each run spells its cases' trials as + and -. The names sort against the runs' order."""
    for number, cases in enumerate(runs):
        trials = [
            Trial(case, n, "correct" if sign == "+" else "wrong", reply=Reply("", cost=0.5))
            for case, signs in cases.items()
            for n, sign in enumerate(signs)
        ]
        about = {"commit": f"{number:x}" * 40, "started": f"2026-01-01T00:{number:02}:00Z"}
        about |= {"suite": "bank", "meta": {"model": "large" if number < 2 else "small"}}
        Results(trials, **about | fields).save(f"{folder}/{99 - number}.jsonl")


def falls():
    found = as_json("history", "runs")["suites"][0]["falls"]
    return [(fall["case"], fall["file"], fall["back"], fall["sure"]) for fall in found]


def test_each_run_has_its_commit_rate_cost_and_what_changed():
    save([{"pay": "+++++", "look": "+++++"}] * 2 + [{"pay": "-----", "look": "+++++", "new": "+"}])
    lines = [" ".join(line.split()) for line in sandbox("history", "runs").stdout.splitlines()]
    low, high = Results.load("runs/97.jsonl").summary().interval
    assert lines[0] == "bank: 3 runs"
    assert lines[4] == (
        f"97.jsonl 2222222222 2026-01-01T00:02:00Z 6/11 54.5% ({low:.0%} to {high:.0%}) "
        "########### 5.5 pay model went from 'large' to 'small'; cases added: new"
    )
    assert lines[7] == "pay 97.jsonl 10/10 0/5"


def test_one_case_can_be_followed():
    save([{"pay": "++", "look": "++"}, {"look": "++"}, {"pay": "+-", "look": "++"}])
    runs = as_json("history", "runs", "--case", "pay")["suites"][0]["runs"]
    assert [(run["passes"], run["trials"], run["cost"]) for run in runs] == [(2, 2, 1), (1, 2, 1)]
    assert "no trial of a case 'pya'" in refusal("history", "runs", "--case", "pya")


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ([0.9] * 40, []),
        ([0.1] * 20 + [0.9] * 20, []),
        ([0.95] * 39 + [0], [(39, None)]),
        ([1] + [0] * 39, [(1, None)]),
        ([0.9] * 12 + [0.05] * 28, [(12, None)]),
        ([0.9] * 12 + [0] * 3 + [1] + [0.9] * 24, [(12, 15)]),
        ([0] * 10 + [1] * 10 + [0] * 20, [(20, None)]),
        ([1] * 5 + [0] * 5 + [1] * 20 + [0] * 10, [(5, 10), (30, None)]),
    ],
)
def test_a_fall_is_found_at_its_run_among_cases_that_vary(rates, expected):
    luck = random.Random(1)

    def trials(rate):
        return "".join("+" if luck.random() < rate else "-" for _ in range(5))

    save({"planted": trials(rate), **{str(n): trials(0.7) for n in range(5)}} for rate in rates)
    assert falls() == [
        ("planted", f"{99 - start}.jsonl", end and f"{99 - end}.jsonl", True)
        for start, end in expected
    ]


def test_a_fall_in_too_few_trials_is_shown_as_doubtful():
    save([{"pay": "+"}, {"pay": "+"}, {"pay": "-"}])
    assert falls() == [("pay", "97.jsonl", None, False)]
    assert "too few trials" in sandbox("history", "runs").stdout


def test_a_file_that_cannot_be_read_is_named_and_the_rest_are_shown():
    save([{"pay": "+"}] * 2)
    save([{"pay": "-"}], "runs/nightly", suite="other")
    good = Path("runs/99.jsonl").read_text()
    broken = {"conflict": f"<<<<<<<\n{good}", "torn": f"{good}{{\n", "empty": "", "other": "[1]"}
    broken |= {"unstarted": good.splitlines()[0], "twice": good + good.splitlines()[1]}
    for name, text in broken.items():
        write(f"runs/{name}.jsonl", text)
    write("runs/notes.md", "no results")
    Sweep("bank").save("runs/sweep.jsonl")
    Path("runs/98.jsonl").rename("runs/98.jsonl.1")  # as a run keeps the file that it replaces
    shown = sandbox("history", "runs", "--html", "history.html")
    assert ("bank: 2 runs" in shown.stdout, "other: 1 run" in shown.stdout) == (True, True)
    assert shown.stderr.count("Left out") == len(broken)
    for text in shown.stderr, Path("history.html").read_text("utf-8"):
        assert all(f"{name}.jsonl" in text for name in broken)


def test_a_folder_with_no_results_is_a_wrong_call():
    assert "is not a folder" in refusal("history", "runs")
    Path("runs").mkdir()
    assert "holds no results file" in refusal("history", "runs")
