import json

import pytest
import yaml

from sandbox import SandboxError
from sandbox.suite import Reply, Suite, load_cases

REFUND = {
    "id": "refund",
    "category": "happy path",
    "input": {"message": "Refund order 7, café.", "user": {"id": 3}},
    "expected": {
        "must_call_tools": ["look"],
        "must_not_call_tools": ["delete"],
        "output_must_contain": ["refunded", 2075],
        "output_must_not_contain": ["sorry"],
        "max_tokens": 100,
        "max_turns": 2,
    },
    "tags": ["smoke"],
    "critical": True,
}
HELLO = {"id": 2, "input": {"message": "Hi"}, "expected": {"output_must_contain": "hello"}}
CASES = [REFUND, HELLO]


@pytest.fixture
def load(tmp_path):
    def load(content, name="cases.json"):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return load_cases(tmp_path / name)

    return load


def test_a_case_keeps_its_fields(load):
    refund, hello = load(CASES)
    assert (refund.id, refund.category, refund.tags) == ("refund", "happy path", ("smoke",))
    assert (refund.input, refund.critical) == (REFUND["input"], True)
    assert (hello.id, hello.category, hello.critical) == ("2", "general", False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "c.JSON",
            "\ufeff" + json.dumps(CASES, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        ),
        ("c.json", json.dumps({"version": 1, "cases": CASES})),
        ("c.json", json.dumps([REFUND, HELLO | {"tags": None, "category": None}])),
        ("c.jsonl", "\r\n\r\n".join(map(json.dumps, CASES))),
        ("c.jsonl", json.dumps(CASES, indent=2)),
        ("c.json", "\n".join(json.dumps(case, indent=2) for case in CASES)),
        ("c.yaml", yaml.safe_dump(CASES, sort_keys=False)),
        ("c.yml", "# Cases\n" + yaml.safe_dump_all(CASES, sort_keys=False) + "---\n"),
    ],
)
def test_every_way_to_save_the_file_reads_the_same(load, name, text):
    assert repr(load(text, name)) == repr(load(CASES))


def test_yaml_keeps_what_was_typed(load):
    text = """
    - id: 007
      critical: yes
      input: {message: 12:30, country: NO, day: 2026-05-01, count: 3, share: 0.5, new: True}
      expected: {output_must_contain: [no, 1.10], max_tokens: 1_000}
    """
    [case] = load(text, "c.yaml")
    assert (case.id, case.critical) == ("007", True)
    assert list(case.input.values()) == ["12:30", "NO", "2026-05-01", 3, 0.5, True]
    assert [checkpoint.name for checkpoint in case.chain.checkpoints] == ["says no", "says 1.10"]


@pytest.mark.parametrize(
    ("calls", "answer", "usage", "outcome", "reason"),
    [
        (["look"], "Refunded 2,075.", {}, "correct", None),
        ([], "Refunded 2,075.", {}, "wrong", "calls look"),
        (["look", "delete"], "Refunded 2,075.", {}, "wrong", "never("),
        (["look"], "Refunded 12075.", {}, "wrong", "says 2075"),
        (["look"], "Sorry, refunded 2075.", {}, "wrong", "answer_lacks("),
        (["look"], "Refunded 2075.", {"tokens": 101}, "wrong", "max_tokens(100)"),
        (["look"], "Refunded 2075.", {"turns": 3}, "wrong", "max_turns(2)"),
        (["look"], "Refunded 2075.", {"tokens": None}, "broken", "did not report its tokens"),
        (["look"], "Refunded 2075.", {"turns": None}, "broken", "did not report its turns"),
    ],
)
def test_each_expectation_is_checked(load, calls, answer, usage, outcome, reason):
    def run(case, box):
        tools = box.wrap({"look": lambda: 1, "delete": lambda: 1})
        for name in calls:
            tools[name]()
        return Reply(answer, **{"tokens": 100, "turns": 2} | usage)

    [trial] = Suite("s", run, load([REFUND])).run().trials
    assert trial.outcome == outcome
    assert trial.reason is None if reason is None else reason in trial.reason


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"expected": {"must_call_tool": ["a"]}},
            "expected.must_call_tool: there is no such field",
        ),
        ({"expected": {"max_tokens": "lots"}}, "expected.max_tokens: .*integer"),
        ({"expected": {"max_turns": True}}, "expected.max_turns: .*a number"),
        ({"expected": {"output_must_contain": ["a", " "]}}, "expected.output_must_contain.1"),
        ({"expected": {"must_call_tools": "a", "must_not_call_tools": "a"}}, "expected: a both"),
        ({"expected": {}}, "expected: it asks for nothing"),
        ({"input": {"text": "Hi"}}, "input.message: Field required"),
        ({"input": {"message": None}}, "input.message: this should be text, and is blank"),
        ({"input": "Hi"}, "input: this should be an object"),
        ({"critical": "very"}, "critical: "),
        ({"tag": "smoke"}, "tag: there is no such field. The fields are id, "),
    ],
)
def test_an_error_names_the_case_and_the_field(load, change, message):
    with pytest.raises(SandboxError, match=rf"cases.json, case 'refund' \(entry 2\): {message}"):
        load([HELLO, REFUND | change])


ALIAS_BOMB = "- a0: &a0 [x]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.json", "", "holds no case"),
        ("c.json", [HELLO, HELLO], "an earlier case has it too"),
        ("c.json", [{"input": {"message": ""}}, 5], r"entry 1: id: Field required(.|\n)*entry 2: "),
        ("c.json", '[\n{"id": 1},\n]', r"line \d, column \d+: .*comma"),
        ("c.json", "// mine\n[]", "no comments"),
        ("c.json", '[{"id": 1, "id": 2}]', "'id' is given twice"),
        ("c.json", {"defaults": {"tags": []}, "cases": CASES}, "'defaults' stands beside"),
        ("c.json", json.dumps(CASES).encode("utf-16"), "as UTF-8"),
        ("c.json", "[" * 5000 + "]" * 5000, "nested 64 levels"),
        ("c.jsonl", json.dumps(HELLO) + '\n{"id": 1', "line 2, column 9: .*not valid JSON"),
        ("c.yaml", "- id: a\n  tags: x\n  tags: y\n", "line 1: the field 'tags' is given twice"),
        ("c.yaml", "- id: a\n\ttags: x\n", "line 2: this is not valid YAML"),
        ("c.yaml", "- !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("c.yaml", ALIAS_BOMB, "may hold 100,000 values"),
        ("c.yaml", "```yaml\n- id: a\n```", "Markdown fence"),
        ("c.yaml", "- id:\xa0a\n  tags: x\n", "no-break space"),
        ("c.csv", "id,message", "must end in one of .json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_says_why(load, name, content, message):
    with pytest.raises(SandboxError, match=message):
        load(content, name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SandboxError, match=r"Can't read .*gone\.json"):
        load_cases(tmp_path / "gone.json")


def typed(expected="must_call_tools: look", message="Hi", more=""):
    return f"- id: a\n  input:\n    message: {message}\n  expected:\n    {expected}\n  {more}\n"


@pytest.mark.parametrize("names", ["{}, {}", "{},{},", "\n      - {}, {}", "[{}, {}] #both"])
def test_names_on_one_line_are_several(load, names):
    forbidden = "must_not_call_tools: " + names.format("refund", "delete")
    [case] = load(typed(forbidden, more="tags: " + names.format("smoke", "holdout")), "c.yaml")
    assert case.tags == ("smoke", "holdout")
    assert repr(case.chain) == "Chain(rules=[never('refund'), never('delete')])"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (typed("must_not_call_tools: refund delete"), "would be one name"),
        (typed("must_not_call_tools:\n      -refund"), "would be one name"),
        (typed(more="tags: smoke;holdout"), "would be one name"),
        (typed("output_must_contain:\n      - order #12"), "line 5: .* drops '#12' as a comment"),
        (typed("output_must_not_contain: #12\n    max_turns: 3"), "drops '#12'"),
        (typed(message="Refund order #12, please."), "line 3: message: YAML drops '#12, please.'"),
        (typed(message="Refund order # 12."), "drops '# 12.'"),
        (typed("output_must_contain: [$1,200]"), r"comma after '\$1' would split a number"),
        (typed("output_must_not_contain: [1,5 kg]"), "would split a number"),
        (typed("output_must_not_contain: sorry, oops"), "one text or several"),
        (typed("output_must_not_contain: [\u201csorry\u201d]"), "curly quotes"),
        ("- {id: a, input: {message: Hello, world}}", "a comma ended the text before 'world'"),
        ("critical: true\ncases:\n" + typed(), "'critical' stands beside the cases"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_yaml_would_misread_is_refused_with_its_cause(load, text, message):
    with pytest.raises(SandboxError, match=message):
        load(text, "c.yaml")


def test_comments_operators_and_anchors_are_read_as_meant(load):
    text = """
    shared:
      safe: &safe {must_not_call_tools: [delete]}
    cases:
      - id: a  # the first
        critical: true #always
        input: {message: "Order #12, for $1,200", op: =, shift: <<, ids: [100,200], blank: }
        expected: #what counts
          <<: *safe
          output_must_contain: ["$1,200", 12, 13]
          max_turns: 4 #at most
    """
    [case] = load(text, "c.yaml")
    assert list(case.input.values()) == ["Order #12, for $1,200", "=", "<<", [100, 200], None]
    assert (len(case.chain.checkpoints), len(case.chain.rules)) == (3, 2)
