import functools
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field

from sandbox.scoring import Chain, Checkpoint, Judge, checks

PROGRAM = """
from sandbox.scoring import Chain, Checkpoint, Judge, checks

class Client:
    def ask(self, prompt): ...

print(Chain(
    Checkpoint("a", checks.called("f", {"tags": set("abcdefgh"), "who": object()})),
    Checkpoint("b", lambda run: run.answer in {"p", "q", "r"}),
    rules=[Judge("Is it?", Client().ask), checks.state(len, lambda: [])],
))
"""


def described(check):
    return repr(Chain(rules=[check]))


def test_a_chain_reads_as_the_code_that_makes_it():
    chain = Chain(
        Checkpoint("a", checks.succeeded("f", {"x": 1}, times=2)),
        Checkpoint("b", checks.answer_has(re.compile("x", re.A)), weight=2, after=["a"]),
        rules=[checks.before("f", "g"), Judge("Is it?", str, show_trace=True)],
    )
    assert repr(chain) == (
        "Chain(Checkpoint('a', succeeded('f', {'x': 1}, times=2), weight=1), "
        "Checkpoint('b', answer_has(re.compile('x', 256)), weight=2, after=['a']), "
        "rules=[before('f', 'g'), Judge('Is it?', str, show_trace=True)])"
    )


def test_each_check_is_named_for_its_function():
    made = [checks.called("f"), checks.never("f"), checks.exactly_once("f"), checks.max_calls(1)]
    made += [checks.max_retries(1, "f"), checks.no_duplicate_calls(), checks.state(len, {2, 1})]
    made += [checks.answer_lacks(1, tolerance=0.5), checks.answer_json("a", None)]
    assert repr(made) == (
        "[called('f'), never('f'), exactly_once('f'), max_calls(1), max_retries(1, tool='f'), "
        "no_duplicate_calls(), state(len, {1, 2}), answer_lacks(1, tolerance=0.5), "
        "answer_json('a', None)]"
    )


def test_a_chain_is_described_alike_in_every_process(tmp_path):
    def printed(name):
        (script := tmp_path / f"{name}.py").write_text("\n" * int(name) + PROGRAM)
        env = {**os.environ, "PYTHONHASHSEED": name}
        return subprocess.check_output([sys.executable, script], env=env, text=True, timeout=60)

    first = printed("1")
    assert first == printed("2")
    assert re.search(r"'who': object\}.*<lambda>#\w{8},.*ask#\w{8}\)", first)


def test_no_address_and_no_order_of_a_set_or_dict_enters_a_description():
    class Client:
        def ask(self, prompt): ...

    args = {"who": object(), "tags": set("edcba"), "note": "fault at 0x10"}
    assert repr(checks.called("f", args)) == (
        "called('f', {'note': 'fault at 0x10', 'tags': {'a', 'b', 'c', 'd', 'e'}, 'who': object})"
    )
    assert repr(Judge("Is it?", Client().ask)).startswith("Judge('Is it?', ask#")
    assert repr(Judge("Is it?", functools.partial(max, "a"))) == "Judge('Is it?', max('a'))"


def test_the_description_changes_with_a_functions_source_and_constants():
    def closing_over(gold):
        return lambda run: run.answer == gold

    def at_least(run, limit=0):
        return len(run.trace) >= limit

    variants = [
        lambda run: run.answer == 1,
        lambda run: run.answer == 2,
        *map(closing_over, [1, 2, checks.never("a"), checks.never("b")]),
        *(lambda run, gold=gold: run.answer == gold for gold in (1, 2)),
        *(lambda run, *, gold=gold: run.answer == gold for gold in (1, 2)),
        *(functools.partial(at_least, limit=limit) for limit in (1, 2)),
        *(functools.partial(at_least, limit) for limit in (1, 2)),
        *(functools.cache(closing_over(gold)) for gold in (3, 4)),
    ]
    assert len(set(map(described, variants))) == len(variants)


def test_what_a_check_collects_as_it_runs_does_not_change_its_description():
    @dataclass
    class Longer:
        than: int
        seen: list = field(repr=False)

        def __call__(self, run): ...

    seen = []
    chain = Chain(rules=[lambda run: bool(seen), Longer(3, seen)])
    before = repr(chain)
    seen.append(1)
    assert repr(chain) == before
    assert before.endswith(", Longer(than=3)])")


def test_functions_that_hold_themselves_or_have_no_source_are_described():
    def recursive(run):
        return recursive(run) and unbound

    assert described(recursive).startswith("Chain(rules=[recursive#")
    assert described(eval("lambda run: True")).startswith("Chain(rules=[<lambda>#")
    unbound = [1]
    unbound.append(unbound)
    assert repr(checks.state(len, [unbound, unbound])) == "state(len, [[1, ...], [1, ...]])"
