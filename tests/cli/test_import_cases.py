import gzip
import json
from collections import Counter
from pathlib import Path

import pytest

from sandbox import Trace
from sandbox.suite import Suite, load_cases
from tests.cli.command import as_json, refusal, sandbox
from tests.transcripts.formats import ANSWER, CALLS, anthropic, chat, otlp, responses, save
from tests.values import planted

IMPORT = ("import", "run.json", "--out", "out", "--writes", "pay,refund,close")


def replay(path, calls_of):
    """The results of a scripted agent, which makes the calls that `calls_of` gives for a case."""

    def agent(case, box):
        call = box.wrap_dispatcher(lambda name, args: pytest.fail("a real tool ran"))
        for tool, args in calls_of(case):
            call(tool, args)
        return ANSWER

    return Suite("logged", agent, load_cases(path), cassettes="out", mode="replay").run()


def traced(case):
    return [(step.tool, step.args) for step in Trace.load(f"out/{case.id}.trace.jsonl")]


def passed(results):
    return [trial.passed for trial in results.trials]


@pytest.mark.parametrize("file", ["cases.yaml", "cases.json", "cases.jsonl"])
@pytest.mark.parametrize("write_as", [chat, responses, anthropic])
def test_a_case_passes_an_agent_that_repeats_the_log_and_fails_one_that_skips_its_write(
    write_as, file
):
    save(write_as())
    assert "Wrote 1 case" in sandbox(*IMPORT, "--cases", file).stdout
    (case,) = load_cases(file)
    assert case.input == {"message": "Pay 30.", "turns": ["Pay 30."]}
    assert case.tags == ("writes", "writes:pay")
    assert passed(replay(file, traced)) == [True]
    assert passed(replay(file, lambda case: traced(case)[:1])) == [False]


def run_of(number, *tools, result="ok"):
    messages = chat([(tool, {"n": number}, result) for tool in tools])
    return [{"role": "user", "content": f"Request {number}."}, *messages[1:]]


def test_a_run_with_no_write_must_read_and_one_with_no_call_must_make_none():
    save([run_of(1, "find", "balance", "find"), run_of(2), run_of(3, "pay")[:2]])
    sandbox(*IMPORT, "--cases", "cases.json")
    assert [(c["expected"], c["tags"]) for c in json.loads(Path("cases.json").read_text())] == [
        ({"must_call_tools": ["find", "balance"]}, ["reads", "reads:balance+find"]),
        ({"must_not_call_tools": ["*"]}, ["reads", "reads:nothing"]),
        ({"must_call_tools": ["pay"]}, ["writes", "writes:pay", "error", "incomplete"]),
    ]
    assert passed(replay("cases.json", traced))[:2] == [True, True]


TYPED = [
    "no",
    "007",
    "1,000",
    "12:30",
    "null",
    "a #1",
    "1e3",
    " x ",
    "- a: b",
    "“é” 😀",
    "a\r\nb\x85\u2028",
]


@pytest.mark.parametrize("file", ["cases.yaml", "cases.json", "cases.jsonl"])
def test_every_turn_and_name_reads_back_as_it_was_logged(file):
    turns = [{"role": "user", "content": text} for text in TYPED]
    names = ["_a", "Zoë", "con", "x" * 100, "1e3", "007", "no", "1_0", "true", "a.b", "12"]
    runs = [[turn, *chat()[1:], *turns] for turn in turns]
    save([{"id": name, "messages": run} for name, run in zip(names, runs, strict=True)])
    sandbox(*IMPORT, "--cases", file, "--name", "id")
    assert [case.input for case in load_cases(file)] == [
        {"message": text, "turns": [text, *TYPED]} for text in TYPED
    ]
    assert passed(replay(file, traced)) == [True] * len(TYPED)


def test_a_sample_takes_each_write_then_each_shape_then_errors_then_the_rest_in_proportion():
    shapes = [["find"]] * 12 + [["pay"]] * 4 + [["pay", "refund"], ["refund"], ["close"]]
    runs = [run_of(n, *tools) for n, tools in enumerate(shapes)]
    save([*runs, *(run_of(n, "pay", result="Error: no") for n in (98, 99))])

    def sampled(size):
        report = as_json(*IMPORT, "--cases=cases.json", f"--sample={size}", "--force")
        assert (report["cases"], len(report["runs"])) == (size, 21)
        return Counter(" ".join(case.tags[1:]) for case in load_cases("cases.json"))

    assert sampled(2) == {"writes:pay+refund": 1, "writes:close": 1}
    rare = {"writes:pay+refund": 1, "writes:close": 1, "writes:refund": 1}
    assert sampled(6) == rare | {"reads:find": 1, "writes:pay error": 2}
    assert sampled(12) == rare | {"reads:find": 6, "writes:pay error": 2, "writes:pay": 1}


def test_a_case_holds_no_secret_and_its_stand_ins_replay():
    calls = [("log_in", {"email": planted.EMAIL, "password": planted.PASSWORD}, "ok"), CALLS[1]]
    said = f"I am {planted.EMAIL} with {planted.PASSWORD} and {planted.PROVIDER_KEY}"
    only_typed = [{"role": "user", "content": said.replace("I am", "It is")}, *chat(calls[1:])[1:]]
    save([[{"role": "user", "content": said}, *chat(calls)[1:]], only_typed])
    sandbox(*IMPORT, "--cases", "out/cases.yaml", "--pseudonym", "email")
    planted.assert_clean(Path("out"))

    def from_the_message(case):
        email, password = case.input["message"].split()[2:5:2]
        log_in = [("log_in", {"email": email, "password": password})]
        return [*(log_in if case.id == "run-1" else []), CALLS[1][:2]]

    assert passed(replay("out/cases.yaml", from_the_message)) == [True, True]


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (chat(), ["--sample=3"], "give --cases too"),
        (chat(), ["--cases=a.json", "--sample=0"], "--sample"),
        (chat(), ["--cases=cases.csv"], "must end in"),
        (chat(), ["--cases=kept.json"], "--force"),
        (chat(), ["--cases=run.json", "--force"], "would overwrite"),
        (chat(), ["--cases=out/run.jsonl", "--force"], "a run's file"),
        (otlp(), ["--cases=a.json"], "No run holds a user's turn"),
    ],
    ids=range(7),
)
def test_a_wrong_call_writes_nothing(log, options, message):
    save(log)
    save("mine", "kept.json")
    assert message in refusal(*IMPORT, *options)
    assert sorted(path.name for path in Path().iterdir()) == ["kept.json", "run.json"]


def test_tau_benchs_runs_give_forty_cases_that_cover_its_writes_and_replay(shared_data):
    log = shared_data / "tau-airline-transcripts.json.gz"
    writes = "book_reservation,cancel_reservation,send_certificate,update_reservation_*"
    people = "user_id,email,dob,first_name,last_name,address1"
    options = ["--name=task_id,trial", f"--writes={writes}", f"--pseudonym={people}"]
    sandbox("import", log, "--out=out", *options, "--cases=cases.yaml", "--sample=40")

    cases = load_cases("cases.yaml")
    shapes = {case.tags[1] for case in cases}
    tools = {t for shape in shapes if "writes" in shape for t in shape.partition(":")[2].split("+")}
    assert (len(cases), len(shapes), len(tools)) == (40, 29, 6)
    assert passed(replay("cases.yaml", traced)) == [True] * 40

    runs = {
        f"{r['task_id']}-{r['trial']}": r["traj"]
        for r in json.loads(gzip.decompress(log.read_bytes()))
    }
    hidden = 0
    for case in cases:
        kept = json.dumps(case.input) + Path(f"out/{case.id}.jsonl").read_text("utf-8")
        for message in runs[case.id]:
            if message.get("name") == "get_user_details" and message["content"].startswith("{"):
                user = json.loads(message["content"])
                named = [user["email"], user["dob"], user["address"]["address1"]]
                assert not [text for text in named if text in kept]
                hidden += 1
    assert hidden > 20
