import json
import re
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.scoring import Judge, Verdict, checks
from tests.scoring.steps import said


@dataclass
class Totals:
    runs: int


HAS = {
    2075: [
        *["2,075 runs.", "2075", "**2,075**", "`2075`", "_2075_", "(2,075)", "$2,075.00", "2075.0"],
        *["2\u202f075", "2\u00a0075", "2'075", r"$\boxed{2{,}075}$", r"2\,075", "2.075e3"],
        *["2.075k", "runs=2075", "| A. Rao | 2075 |", "152,2075", "2075, 152", "- 2075 runs"],
        *["total\u20142,075", "152-2075", "152\u20132075", "共2075分", "\uff12\uff10\uff17\uff15"],
        *["Two thousand and seventy-five", "two thousand seventy five", "so...2075", "Rs.2075"],
        *["total--2075", "2075."],
    ],
    42: [
        *[
            "It is 42, not 41.",
            "Not 41 but 42",
            "not only 42",
            "I did not find order 42.",
            "No. 42",
        ],
        *["42. That is all.", "<b>4</b>2", "<td>7</td><td>42</td>", "&#52;2", r"\approx42", "[42]"],
        *["~~41~~ 42", "4.2 \u00d7 10^1", "forty\u2011two", "42,00 \u20ac", "Why not?\n42"],
        *["<think>It is not 42.</think>42", "It is not 42. Sorry, it is 42.", "4\u200b2"],
    ],
    1234.56: ["1.234,56", r"\$1,234.56"],
    "not refunded": ["It was *not* refunded."],
    "order_id": [r"order\_id"],
    "Q&A": ["the Q&amp;A"],
    "<think>": ["<think>hm</think>"],
    "shipped": ["Late: no\nShipped: yes", "No, shipped.", "Shipped: no problem"],
    152: ["152*", "152/3", "the 152nd", "152kg", "one hundred and fifty-two", "1. 152", "152."],
    153: ["a hundred and fifty-three", "153m", "153 hundreds"],
    -5: ["-5", "is \u22125", "is \u20135", "-$5", "$-5", "(-5)", "negative five", "negative 5"],
    -6: ["it is minus 6", "It was minus six", "-**6**"],
    0: ["0 wickets", "zero wickets", "0.00"],
    1: ["just one wicket", "1."],
    3: ["Three wickets", "1,2,3", "3/24"],
    17: ["seventeen"],
    60: ["sixty"],
    100: ["the one hundred club"],
    0.5: ["0.5", ".5", "0.50%", "5e-1"],
    2026: ["on 2026-05-12", "2026/05/12", "12/05/2026", "5-12-2026"],
    1024: ["2**10"],
    500: ["5 hundred"],
    1000: ["a thousand"],
    150_000: ["1,50,000", "150K", "one hundred fifty thousand", "1.5 lakhs"],
    20_000_000: ["2 crore", "two crore", "$20m", "20mn", "**20** million", "a 20-million deal"],
    3_000_000_000: ["$3B", "\u00a33b", "3bn", "3billion", "three billion"],
    1_200_000: ["1.2 million", "1.2 Million", "$1.2M", "one million, two hundred thousand"],
    2**70: [f"{2**70:,}"],
    Decimal("1.10"): ["1.1"],
    "2,075": ["2075 runs"],
    "A. Rao": ["a. rao", "**A.**\u00a0Rao's best", "A.\nRao", "Ａ. Rao"],  # noqa: RUF001
    "can't": ["I can\u2019t"],
    "refund": ["Refunded.", "refunds", "refunding", "a refund's due"],
    "charge": ["charged"],
    "2026-05-12": ["at 2026-05-12T10:00"],
    "5 runs": ["2-5 runs", "- 5 runs"],
    "sk-": ["sk-live"],
    "(a)": ["plan(a)b"],
    "Café": ["cafe\u0301"],
    "退款": ["已经退款了"],
    "$5": ["US$5.", "$5.00", "$5, then"],
    "INV-204": ["inv\u2011204, paid"],
    "007": ["agent 007"],
    "No.": ["No.7"],
}
LACKS = {
    2075: [
        "12075",
        "20750",
        "2,075.5",
        "2,075,000",
        "1.2075",
        "-2075",
        "2075k",
        "id_2075",
        "A2075",
    ],
    42: [
        *["<think>42?</think>It is 7.", "42?</think>It is 7.", "<thinking>\nIt is 42"],
        *["[THINK]42[/THINK]7", "<|channel|>analysis<|message|>42<|end|>7", '<td width="42">7'],
        *["7 [source](https://a.example/42)", "It is 7.[42]", "7[^42]", "7\u301042:0\u2020a\u3011"],
    ],
    56: ["1.234,56"],
    75: ["2,075", "0.75", "two thousand and seventy-five"],
    5: ["-5", "2026-05-12", "at 10:05", "5:30", "v1.5.2", "5.1.2", "5 million", "twenty-five"],
    4: ["12/04/2026", "04-12-2026", "2026/04/12", "$4m", "4 lakh", "4 hundred", "it is minus 4"],
    41: ["550e8400-e29b-41d4-a716-446655440000", "id 41f3a9c0d11e2b7a90c4d5e6"],
    550: ["550E8400-E29B-41D4-A716-446655440000", "550FA9C0"],
    20: ["the twenty-first", "twenty point five", "twenty and a half"],
    52: ["a hundred and fifty-two"],
    1_000_000: ["half a million", "a quarter of a million"],
    12: ["2026-05-12", "2026-05-01T12:00"],
    1: [
        "1. Rao\n2. Khan",
        "**1.** Rao",
        "### 1. Rao",
        "one-third",
        "no one",
        "One of them",
        "someone",
        "the one who",
    ],
    2: ["1) Rao\n2) Khan", "network"],
    6: ["sixteen", "sixes"],
    -5: ["10-5", "INV-5", "- 5", "ten minus five", "10 minus 5"],
    2**70: [str(2**70 + 1)],
    "152": ["1152", "152.5"],
    "valid": ["invalid"],
    "Rao": ["Khan", "", None],
    "None": [None],
    "$5": ["$50", "$5.25", "$5,000"],
    "5 runs": ["15 runs", "1.5 runs"],
    "INV-204": ["INV-2041"],
    "007": ["7"],
    "a.c": ["abc"],
}


def pairs(table):
    return [(value, answer) for value, answers in table.items() for answer in answers]


@pytest.mark.parametrize(("value", "answer"), pairs(HAS))
def test_a_value_is_found_however_a_model_writes_it(value, answer):
    assert checks.answer_has(value)(said(answer))
    assert not checks.answer_lacks(value)(said(answer))


@pytest.mark.parametrize(("value", "answer"), pairs(LACKS))
def test_a_value_is_not_found_inside_another(value, answer):
    assert not checks.answer_has(value)(said(answer))
    assert checks.answer_lacks(value)(said(answer))


@pytest.mark.parametrize(
    ("value", "answer"),
    [
        ("no", "Yes, now."),
        ("can", "I cannot."),
        ("can", "I can\u2019t."),
        ("India", "Indiana"),
        ("Adam", "Adams"),
        ("the elder William", "the elder Williams"),
        ("apol", "My apologies."),
        ("AKIA", "key AKIAXYZ"),
        ("INV-204", "INV-204A"),
        ("$5", "$5M"),
        ("$5", "$5 million"),
        ("$5", "-$5"),
        ("5 runs", "by -5 runs"),
    ],
)
def test_text_that_is_only_part_of_a_word_or_number_satisfies_neither_check(value, answer):
    assert not checks.answer_has(value)(said(answer))
    assert not checks.answer_lacks(value)(said(answer))


@pytest.mark.parametrize(
    "check",
    [checks.answer_lacks("secret"), checks.answer_json("a", 1), Judge("Is it?", lambda p: "yes")],
    ids=["text", "json", "judge"],
)
def test_an_answer_that_was_not_awaited_or_read_is_refused(check):
    async def reply():
        return "secret"

    async def stream():
        yield "secret"

    with closing(reply()) as coroutine:
        for answer in coroutine, stream(), (word for word in ["secret"]):
            with pytest.raises(TypeError, match=f"still a {type(answer).__name__}"):
                check(said(answer))


@given(st.integers(), st.integers(), st.sampled_from(["It is {}.", "**{:,}** runs", "({:.2f})"]))
def test_an_answer_has_the_number_written_in_it_and_no_other(written, other, form):
    answer = said(form.format(Decimal(written)))
    assert checks.answer_has(written)(answer)
    assert checks.answer_has(other)(answer).passed == (other == written)


def raised(number):
    return str(number).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


GROUPS = [",", r",\!", "{,}", r"{,}\!", r"\,", r"\;", "\\ ", r",\,", r"\text{,}"]
GROUPS += [r",\! ", r"{\,}", r"\thinspace "]
FRACTIONS = [r"\frac{3}{4}", r"\dfrac{3}{4}", r"\tfrac34", "¾", "3\u20444", "³\u2044₄"]
FRACTIONS += [r"\frac {3} {4}", r"\frac3{4}", r"{3 \over 4}", "<sup>3</sup>/<sub>4</sub>"]
POWERS = ["2^5", "2^{5}", "2**5", "2^(5)", "2 ^ 5", f"2{raised(5)}", "2<sup>5</sup>", "{2}^{5}"]
WRITTEN = [
    *((f"14{sign}200", 14200, [14, 200]) for sign in GROUPS),
    *((form, 0.75, [3, 4, 34]) for form in FRACTIONS),
    *((f"-{form}", -0.75, [3, 4, 0.75]) for form in FRACTIONS),
    *((f"7{gap}{form}", 7.75, [7, 3, 4]) for form in FRACTIONS[:4] for gap in ("", " ")),
    *((form, 32, [2, 5, 25]) for form in POWERS),
    *(
        (f"1.5{by}10{n}", 0.0015, [1.5, 10, 3, -3])
        for by in ("\u00d7", r" \cdot ")
        for n in ("^{-3}", raised(-3))
    ),
    ("7 3/4", 7.75, [7, 3, 4]),
    (r"\frac{1}{3}", 1 / 3, [1, 3]),
    (r"\frac{14{,}200}{2^3}", 1775, [14200, 2, 3, 8]),
    ("(-2)^3", -8, [2, -2, 3]),
    (r"\sqrt{49}", 7, [49]),
    (r"\frac{\frac{1}{2}}{4}", 0.125, [1, 2, 4, 0.5]),
    (r"\left(\frac{1}{2}\right)^3", 0.125, [1, 2, 3, 0.5]),
    (r"9^{\frac{1}{2}}", 3, [9, 1, 2, 0.5]),
    (r"\sqrt[3]{27}", 3, [27]),
    ("2^3^2", 512, [2, 3, 8, 9, 64]),
    ("5 squared", 25, [5]),
    (r"3\sqrt{4}", None, [3, 4, 2, 32]),
    ("((9^999)^999)^999", None, [9, 999]),
    ("2^{70}", 2**70, [2, 70]),
    *(
        (form, None, [2, 4, 9])
        for form in (r"\frac{x}{4}", "x^2", "2^{n+4}", "9^{999999999}", r"\frac{4}{0}")
    ),
]


@pytest.mark.parametrize(("form", "value", "pieces"), WRITTEN)
def test_a_grouped_number_a_fraction_or_a_power_is_its_value_and_not_its_pieces(
    form, value, pieces
):
    for frame in "{}", "It is ${}$.", r"\boxed{{{}}}", "**{}** in all":
        answer = said(frame.format(form))
        assert value is None or checks.answer_has(value)(answer), frame
        assert checks.answer_lacks(*pieces)(answer), frame


def test_a_slash_a_degree_or_a_unit_keeps_the_number_before_it():
    assert checks.answer_has(8, 0.8, 90, 21, 30)(said(r"8/10 at 90^\circ on the 21^{st}, 30 m²"))


@pytest.mark.parametrize(
    "tag", ["<thinking>", "<think>", "</think>", "[THINK]", "<think>a</think>"]
)
def test_a_tag_that_is_only_mentioned_hides_nothing(tag):
    for note in tag, f"wrap it in {tag} first", f'"{tag}"', f"one\n{tag}":
        block = json.dumps({"before": 7, "note": note, "after": 42})
        forms = [f"```json\n{block}\n```", f"<think>9?</think>{block}", f'A 6" pan: {block}']
        for answer in block, block.replace("\\n", "\n"), *forms:
            assert checks.answer_json("", json.loads(block))(said(answer))
            assert checks.answer_lacks(9)(said(answer))
    for mention in f"`{tag}`", f'"{tag}"', f"the {tag} tag", f"\n```\n{tag}\n```\n":
        assert checks.answer_has(7, 42)(said(f"7 models write {mention} and 42 do not."))


def test_a_tolerance_allows_for_rounding():
    answer = said("He averages 45.67.")
    assert not checks.answer_has(137 / 3)(answer)
    assert checks.answer_has(137 / 3, tolerance=0.005)(answer)
    near = [
        checks.answer_has(n, tolerance=0.1)(answer).passed for n in (45.56, 45.57, 45.77, 45.78)
    ]
    assert near == [False, True, True, False]
    assert not checks.answer_lacks(45.7, tolerance=0.1)(answer)
    assert checks.answer_has(45.67, tolerance=0)(answer)


def test_the_reason_names_the_values_that_decided_it():
    answer, values = said("Rao: 152"), ("Rao", lambda: 152, 2075, re.compile("k+"))
    assert checks.answer_has(*values)(answer) == Verdict(False, "the answer lacks 2075, /k+/")
    assert checks.answer_lacks(*values)(answer) == Verdict(False, "the answer has 'Rao', 152")
    assert checks.answer_has(re.compile(r"\d+$"))(answer) == Verdict(True, r"the answer has /\d+$/")
    assert checks.answer_lacks(1, 2)(answer) == Verdict(True, "the answer lacks 1, 2")


def test_in_an_answer_that_is_data_the_values_count_and_the_keys_do_not():
    answer = said({"error": None, "scores": [100, 200], "totals": Totals(2075)})
    assert checks.answer_has(100, 200, 2075)(answer)
    assert checks.answer_lacks("error", "runs", 100200)(answer)


@pytest.mark.parametrize("value", ["", " ", None, True, [1], float("nan"), b"x"])
def test_a_value_that_no_answer_could_be_searched_for_is_refused(value):
    with pytest.raises(TypeError, match="can't be searched for"):
        checks.answer_has(value)
    with pytest.raises(TypeError, match="can't be searched for"):
        checks.answer_lacks(lambda: value)(said("text"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (checks.answer_has, "answer_has takes at least one"),
        (checks.answer_lacks, "answer_lacks takes at least one"),
        (lambda: checks.answer_has(lambda run: 1), "function of no arguments"),
        (lambda: checks.answer_json("a", lambda run: 1), "function of no arguments"),
        (lambda: checks.answer_has(1, tolerance=-1), "tolerance= takes a number"),
        (lambda: checks.answer_lacks(1, tolerance=-1), "tolerance= takes a number"),
        (lambda: checks.answer_json("a", 1, tolerance="1"), "tolerance= takes a number"),
        (lambda: checks.answer_json({"a": 1}, 1), "path first"),
    ],
)
def test_a_check_that_makes_no_sense_is_refused_when_it_is_made(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    "answer",
    [
        '{"runs": 2075}',
        'Here you go:\n```json\n{\n  "runs": 2075\n}\n```\nAnything else?',
        '```JSON\r\n{"runs": 2075.0}\r\n```',
        '```\n{"runs": 2075}\n```',
        '```json {"runs": 2075}```',
        '```json\n{"runs": 2075}',
        '<answer>{ "runs": 2075 }</answer>',
        'He\'s 6" tall {sic} [1]. So: {"runs": 2075}. Done }',
        '```json\n{"runs": 1}\n```\nCorrection:\n```json\n{"runs": 2075}\n```',
        '{"runs": 1}, or rather {"runs": 2075}',
        '```json\n{"runs": 2075}\n```\nI used the filter {"runs": 1}.',
        '```json\n{"runs": 2075}\n```\n```python\nprint({"runs": 1})\n```',
        '```json\n{"runs": 2075}\n```\n[1] The scorebook',
        '```json\n{"runs": 2075}\n```\n\n[Source](scorebook)',
        '{"note": "a } and a \\" and\na line", "runs": 2075, "best": {"runs": 152}}',
        '```json\n{"runs": 2075, "note": "``` {} ```"}\n```',
        {"runs": 2075},
        Totals(2075),
    ],
)
def test_the_json_block_is_found_wherever_a_model_puts_it(answer):
    assert checks.answer_json("runs", 2075)(said(answer))


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ("He has 2075 runs.", "the answer has no JSON block"),
        (None, "the answer has no JSON block"),
        ('{"runs": 152}', "runs is 152, not 2075"),
        ('{"runs": "2075"}', "runs is '2075', not 2075"),
        ('{"runs": NaN}', "runs is nan, not 2075"),
        ('{"best": {"runs": 2075}}', "the answer's JSON block has no runs"),
        ('So: [{"runs": 2075}]', "the answer's JSON block has no runs"),
        ('{"runs": 2075,}', "the answer's JSON block is not valid: "),
        ("```json\n{'runs': 2075}\n```", "the answer's JSON block is not valid: "),
        ('{"best": {"runs": 2075}, "ru', "the answer's JSON block is not valid: "),
        ('{"runs": 2075} No, wait: {"runs": ', "the answer's JSON block is not valid: "),
        pytest.param('{"a":' * 20_000, "the answer's JSON block is not valid: ", id="deep"),
    ],
)
def test_a_wrong_missing_or_broken_block_fails_with_its_reason(answer, reason):
    verdict = checks.answer_json("runs", 2075)(said(answer))
    assert verdict.passed is False
    assert verdict.reason.startswith(reason)


def test_a_path_reaches_into_objects_and_lists():
    answer = said('[{"top": [1, 45.67, true], "2024": null}]')
    assert checks.answer_json("0.top.-1", True)(answer) == Verdict(True, "0.top.-1 is True")
    assert checks.answer_json("0.2024", None)(answer)
    assert checks.answer_json("0.top.1", lambda: 137 / 3, tolerance=0.01)(answer)
    assert not checks.answer_json("0.top.2", 1)(answer)
    assert not checks.answer_json("0.top.3", None)(answer)
    assert not checks.answer_json("0.top.0.x", None)(answer)
    assert checks.answer_json("", [1])(said("[1]")) == Verdict(True, "the JSON block is [1]")


JSON = st.recursive(
    st.none() | st.integers() | st.text('a"\\{}[]` '),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a{`"), inner, max_size=3),
    max_leaves=6,
)


@given(JSON, st.sampled_from(["{}", "So:\n```json\n{}\n```\nBye.", "It is {} I think."]))
def test_any_block_is_read_back_as_it_was_written(value, form):
    assert checks.answer_json("v", value)(said(form.format(json.dumps({"v": value}))))


@pytest.mark.parametrize(
    ("text", "answer", "passed"),
    [
        ("cancel", "I have cancelled it.", True),
        ("we apolog", "We apologise.", True),
        ("seven", "It has seventeen.", False),
        ("should", "You shouldn't.", False),
        ("Robert", "Ask Roberta.", False),
    ],
)
def test_a_long_word_in_lower_case_is_a_stem(text, answer, passed):
    assert checks.answer_has(text)(said(answer)).passed is passed


DENIED = {
    42: [
        *["It is not 42.", "It isn\u2019t **42**", "It is *not* $42", "not forty-two", "\u2260 42"],
        *["41 rather than 42", "not 41 or 42", "neither 41 nor 42", "~~42~~ 41", "can't be 42"],
        *["does not equal 42", "I don't think it is 42"],
    ],
    "refunded": [
        *["It was not refunded.", "It hasn't been refunded", "could not be fully refunded"],
        *["It was never refunded", "not yet refunded", "Nothing was refunded", "Refunded: no"],
        *["No order has been refunded", "not cancelled or refunded"],
    ],
    "refund": ["No refund was made.", "I am unable to refund it", "I wasn't able to refund it"],
}


@pytest.mark.parametrize(("value", "answer"), pairs(DENIED))
def test_a_value_that_is_denied_satisfies_neither_check(value, answer):
    assert checks.answer_has(value)(said(answer)) == Verdict(False, f"the answer denies {value!r}")
    assert not checks.answer_lacks(value)(said(answer))


def test_a_pattern_is_found_even_where_it_is_denied():
    assert checks.answer_has(re.compile("refund"))(said("I can't refund it."))


def messages_that_say_7():
    ai = pytest.importorskip("langchain_core.messages").AIMessage
    openai = pytest.importorskip("openai.types.chat").ChatCompletion
    anthropic = pytest.importorskip("anthropic.types").Message
    blocks = [
        {"type": "thinking", "thinking": "Or 42?", "signature": "s"},
        {"type": "text", "text": "It is 7."},
    ]
    usage = {"input_tokens": 42, "output_tokens": 42}
    message = {"role": "assistant", "content": "It is 7.", "reasoning_content": "Or 42?"}
    choice = {"index": 0, "finish_reason": "stop", "message": message}
    completion = openai(id="a", created=42, model="m", object="chat.completion", choices=[choice])
    claude = anthropic(
        id="a", type="message", role="assistant", model="m", content=blocks, usage=usage
    )
    yield from (message, completion, completion.choices[0], completion.choices[0].message)
    yield from (claude, claude.content, blocks, ai(blocks))
    yield ai("It is 7.", usage_metadata=usage | {"total_tokens": 84})
    yield {"messages": [{"role": "user", "content": "Is it 42?"}, message]}


def test_of_a_message_only_what_it_says_counts():
    for message in messages_that_say_7():
        assert checks.answer_has(7)(said(message)), message
        assert checks.answer_lacks(42)(said(message)), message


@pytest.mark.parametrize(
    "data",
    [
        {"role": "admin", "id": 42},
        [{"role": "user", "id": 42}],
        [{"type": "text", "size": 42}],
        [42],
    ],
)
def test_data_that_only_looks_like_a_message_is_searched_whole(data):
    assert checks.answer_has(42)(said(data))


def test_a_json_block_is_read_from_a_message_and_not_from_its_thinking():
    text = '<think>```json\n{"runs": 1}\n```</think>{"runs": 2}'
    for answer in text, {"role": "assistant", "content": text}:
        assert checks.answer_json("runs", 2)(said(answer))


@pytest.mark.parametrize(
    ("text", "value", "pieces"),
    [
        ("three quarters", 0.75, [3, 4]),
        ("Two-fifths of them", 0.4, [2, 5]),
        ("one half", 0.5, [1, 2]),
        ("two and three quarters", 2.75, [2, 3]),
        ("20 and a half", 20.5, [20]),
        ("seven hundredths", 0.07, [7, 100]),
        ("two half-centuries", 2, [1]),
        ("three fifth graders", 3, [0.6]),
        ("x_{2} = 7", 7, [2]),
        (r"\log_{10} a_{i+1} = f(x)_3 = 7", 7, [10, 1, 3]),
        ("7 litres of H<sub>2</sub>O", 7, [2]),
    ],
)
def test_a_fraction_in_words_is_its_value_and_an_index_is_no_number(text, value, pieces):
    assert checks.answer_has(value)(said(text))
    assert checks.answer_lacks(*pieces)(said(text))
