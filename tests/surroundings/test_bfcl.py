"""The stateful tools of the Berkeley Function Calling Leaderboard (Apache 2.0), unedited.

It needs `pip install --no-deps bfcl-eval==2026.3.23 mpmath`. One scenario in 50 is tried, and
BFCL_EVERY=1 tries all 200.
"""

import ast
import copy
import functools
import importlib
import inspect
import json
import os
from importlib.resources import files

import pytest

from sandbox import Codec
from tests.surroundings.comparison import Call, Scenario, compare

mpmath = pytest.importorskip("mpmath")
backends = pytest.importorskip("bfcl_eval.constants.executable_backend_config")

TEST_DATA = ["password", "access_token", "refresh_token", "client_secret"]
MPF = Codec(mpmath.mpf, lambda number: number._mpf_, mpmath.mp.make_mpf)
OPTIONS = {"reveal": [*TEST_DATA, "card_verification_number"], "types": [MPF]}


def rows(*path):
    text = files("bfcl_eval").joinpath("data", *path, "BFCL_v4_multi_turn_base.json").read_text()
    return [json.loads(line) for line in text.splitlines()]


def parsed(text):
    call = ast.parse(text, mode="eval").body
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return Call(call.func.id, tuple(map(ast.literal_eval, call.args)), keywords)


def build(row):
    made = {}
    for name in row["involved_classes"]:
        module = importlib.import_module(backends.CLASS_FILE_PATH_MAPPING[name])
        made[name] = getattr(module, name)()
        if name not in backends.STATELESS_CLASSES:
            made[name]._load_scenario(copy.deepcopy(row["initial_config"].get(name, {})))
    return made


def tools(objects):
    members = (inspect.getmembers(each, inspect.ismethod) for each in objects.values())
    return {name: method for each in members for name, method in each if name[0] != "_"}


def scenario(row, answers):
    calls = [parsed(text) for turn in answers["ground_truth"] for text in turn]
    return Scenario(row["id"], functools.partial(build, row), tools, calls, OPTIONS)


ROWS = rows()
SCENARIOS = list(map(scenario, ROWS, rows("possible_answer")))


def with_other_data(number):
    """The next scenario of the same classes, if there is one."""
    ours = ROWS[number]
    for other in [*range(number + 1, len(ROWS)), *range(number)]:
        same_classes = {*ROWS[other]["involved_classes"]} == {*ours["involved_classes"]}
        if same_classes and ROWS[other]["initial_config"] != ours["initial_config"]:
            return SCENARIOS[other]
    return None


@pytest.mark.filterwarnings("ignore:An earlier run did not finish")
@pytest.mark.parametrize("with_world", [False, True], ids=["no world", "a world"])
@pytest.mark.parametrize("number", range(0, len(ROWS), int(os.environ.get("BFCL_EVERY", 50))))
def test_no_wrong_answer_no_false_stop_and_no_dead_end(number, with_world, cassette):
    runs = compare(SCENARIOS[number], with_other_data(number), cassette, with_world=with_world)
    assert [finding for finding in runs if finding] == []
