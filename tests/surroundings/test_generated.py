"""Generated apps, each compared with its own tools run bare.

Each app is put through one story. GENERATED_APPS=1000 tries that many, GENERATED_STORIES=8 puts
each through all of them, and GENERATED_SEED=7 gives other apps.
"""

import functools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from string import ascii_letters, digits

import pytest

from sandbox import Sandbox, SandboxError
from tests.surroundings import apps

pytestmark = pytest.mark.filterwarnings("ignore:An earlier run did not finish")

COUNT = int(os.environ.get("GENERATED_APPS", len(apps.HOLDERS)))
APPS = list(apps.generate(COUNT, int(os.environ.get("GENERATED_SEED", 0))))
SET_UPS = ["a world", "writes=", "neither"]

# A script is words. "put2" is the call put(2), and "Put2" is the test itself doing the same.
BOTH_WRITES = "read edit2 read put3 read order1"


def play(script, tools, wrapped, ledger=None):
    for word in script.split():
        name, number = word.rstrip(digits), word.lstrip(ascii_letters)
        args = [int(digit) for digit in number] + [ledger] * (name == "pay")
        yield (wrapped if name.islower() else tools)[name.lower()](*args)


@functools.cache
def bare(app, script, value=1):
    with app.started(value) as (tools, _):
        return list(play(script, tools, tools, os.devnull))


class Run:
    """One run's answers, as far as it came, and what stopped it."""

    def __init__(self, started, set_up, cassette, mode, script):
        tools, world = started
        world.reset()
        self.answers, self.stop = [], None
        writes = apps.NAMES[1:] if set_up == "writes=" else None
        try:
            with Sandbox(cassette, mode=mode, world=world if set_up == "a world" else None) as box:
                wrapped = box.wrap(tools, writes=writes, ignore=["ledger"])
                for answer in play(script, tools, wrapped, cassette.with_name("ledger.txt")):
                    self.answers.append(answer)
        except SandboxError as stop:
            self.stop = stop


class Trial:
    """An app under one set-up, with one cassette."""

    def __init__(self, app, set_up, cassette):
        self.app, self.set_up, self.cassette = app, set_up, cassette
        self.modes = ["replay", "refresh"] + ["extend"] * (set_up != "neither")
        # A write to a file is external.
        self.can_catch_up = set_up == "a world" and app.holder != "file"

    def run(self, mode, script, value=1):
        """In a new process. Whatever it answered is what the bare tools do."""
        with self.app.started(value) as started:
            run = Run(started, self.set_up, self.cassette, mode, script)
        expected = bare(self.app, script, value)[: len(run.answers)]
        assert run.answers == expected, f"a wrong answer in {mode}: {script}, from {value}"
        return run

    def goes_through(self, mode, script, value=1):
        stop = self.run(mode, script, value).stop
        assert stop is None, f"a false stop in {mode}: {script}, from {value}\n{stop}"

    def in_every_mode(self, script, value=1):
        """Each from the cassette as it is now. What a run adds is right for the next one too."""
        kept = self.cassette.read_bytes()
        for mode in self.modes:
            if not self.run(mode, script, value).stop and mode != "replay":
                self.goes_through("replay", script, value)
            self.cassette.write_bytes(kept)


def an_unchanged_app_never_stops(trial):
    trial.goes_through("record", BOTH_WRITES)
    recorded = trial.cassette.read_bytes()
    for mode in trial.modes:
        trial.goes_through(mode, BOTH_WRITES)
        assert trial.cassette.read_bytes() == recorded or trial.app.holder == "file"


def it_starts_with_another_value(trial):
    trial.goes_through("record", BOTH_WRITES)
    trial.in_every_mode(BOTH_WRITES, value=4)
    if "extend" in trial.modes:
        trial.goes_through("extend", "read", value=4)
        trial.goes_through("replay", BOTH_WRITES)


def the_test_changes_the_value(trial):
    trial.goes_through("record", "read read order1")
    trial.in_every_mode("read Edit2 read order1")
    trial.goes_through("record", "read Put2 read order1")
    trial.goes_through("replay", "read Put2 read order1")
    trial.run("replay", "read read order1")


def a_call_changes_the_value(trial):
    for write in "edit2", "put2":
        trial.goes_through("record", f"{write} read order1 read")
        trial.in_every_mode("read order1")
        trial.run("replay", f"{write} {write} read")
    if trial.can_catch_up:
        trial.goes_through("extend", "put2 order1 edit3 read order2")
        trial.goes_through("refresh", "put2 read")
        trial.goes_through("replay", "put2 order1 edit3 read order2")


def a_write_is_caught_up_with_the_value_that_it_had(trial):
    trial.goes_through("record", "order1 Put2 read")
    run = trial.goes_through if trial.can_catch_up else trial.run
    run("extend", "order1 Put2 read order2 Edit3 order3")
    run("extend", "order1 edit2 Put3 read")


def an_earlier_run_changed_the_value(trial):
    with trial.app.started() as started:
        Run(started, trial.set_up, trial.cassette.with_name("earlier.jsonl"), "record", "edit2")
        Run(started, trial.set_up, trial.cassette, "record", "read order1")
    trial.in_every_mode("read order1")


def it_records_and_then_replays_in_one_process(trial):
    if trial.app.holder == "file":  # a file that a call changed has changed
        return trial.goes_through("record", BOTH_WRITES)
    with trial.app.started() as started:
        runs = [
            Run(started, trial.set_up, trial.cassette, mode, BOTH_WRITES)
            for mode in ("record", "replay")
        ]
    assert [(run.stop, run.answers) for run in runs] == [(None, bare(trial.app, BOTH_WRITES))] * 2
    return None


def no_effect_happens_twice(trial):
    trial.goes_through("record", "edit2 pay1 read")
    for mode in trial.modes:
        trial.run(mode, "edit2 pay1 read order1 pay2")
        trial.run(mode, "edit2 pay1 read")
    paid = Counter(trial.cassette.with_name("ledger.txt").read_text().splitlines())
    assert set(paid.values()) == {1}


STORIES = [
    an_unchanged_app_never_stops,
    it_starts_with_another_value,
    the_test_changes_the_value,
    a_call_changes_the_value,
    a_write_is_caught_up_with_the_value_that_it_had,
    an_earlier_run_changed_the_value,
    it_records_and_then_replays_in_one_process,
    no_effect_happens_twice,
]


def trials():
    """The stories and the set-ups take turns."""
    each = int(os.environ.get("GENERATED_STORIES", 1))
    for number, app in enumerate(APPS):
        for turn in range(number * each, (number + 1) * each):
            story, set_up = STORIES[turn % len(STORIES)], SET_UPS[turn % len(SET_UPS)]
            yield pytest.param(story, app, set_up, id=f"{story.__name__}: {app}, {set_up}")


@pytest.mark.parametrize(("story", "app", "set_up"), list(trials()))
def test_each_answer_is_the_bare_tools_or_the_run_stops(story, app, set_up, cassette):
    story(Trial(app, set_up, cassette))


def run_all(folder, mode):
    for number, app in enumerate(APPS):
        trial = Trial(app, SET_UPS[number % len(SET_UPS)], Path(folder, f"{number}.jsonl"))
        print(app, file=sys.stderr)
        trial.goes_through(mode, BOTH_WRITES)


def test_another_interpreter_replays_every_app(tmp_path):
    run_all(tmp_path, "record")
    code = f"from tests.surroundings.test_generated import *; run_all({str(tmp_path)!r}, 'replay')"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=env, check=True)


def test_every_change_shows_in_the_bare_answers():
    """Or the comparison could not fail."""
    for app in APPS:
        first, _, edited, _, put, _ = bare(app, BOTH_WRITES)
        assert edited != first != put, app
        assert bare(app, "read", 4) != [first], app
