import pytest

from examples.league import generate, gold
from examples.league.agents import GIVE_UP, careful, careless
from examples.league.chains import QUESTION, RECORD_HOLDER
from examples.league.tools import make_tools
from examples.league.world import CASSETTES, SEED, make_world
from sandbox import Sandbox, faults


@pytest.fixture(scope="module")
def league():
    with make_world() as world:
        yield world


@pytest.fixture
def tools(league):
    return make_tools(league.db)


def test_the_script_writes_the_committed_seed(tmp_path):
    generate.write(tmp_path)
    written, committed = ({p.name: p.read_bytes() for p in d.iterdir()} for d in (tmp_path, SEED))
    assert written == committed


def test_the_records_are_152_and_2075():
    assert (gold.record_holder(), gold.best_innings()["runs"]) == ("A. Rao", 152)
    assert gold.total("batting", "runs", player=gold.leader("batting", "runs")) == 2075


@pytest.mark.parametrize("fault", [faults.empty(), faults.error()], ids=repr)
@pytest.mark.parametrize(("agent", "recovers"), [(careful, True), (careless, False)])
def test_only_the_careful_agent_recovers_from_a_broken_first_call(fault, agent, recovers):
    with Sandbox(CASSETTES / "record-holder.jsonl", mode="replay") as box:
        box.inject("highest_score", fault, calls=[1])
        answer = agent(QUESTION, box.wrap(make_tools(None)))
    score = RECORD_HOLDER.score(box.trace, answer)
    assert (score.faulted, score.retried, score.recovered) == (True, recovers, recovers)


def test_a_question_with_no_script_is_given_up():
    assert careless("Who umpired?", {}) == GIVE_UP


def test_the_tools_that_no_case_calls_agree_with_the_rest(tools):
    assert len(tools) == 16
    assert tools["team_squad"]("Alder Mill")[0] == {"player": "A. Rao", "role": "batter"}
    top = tools["standings"](2024)[0]
    results = tools["team_results"](top["team"], 2024)
    assert sum(match["winner"] == top["team"] for match in results) == top["won"]
    best = tools["highest_score"](2024)
    assert best["runs"] == gold.best_innings(season=2024)["runs"]
    card = tools["scorecard"](best["match_id"])
    assert best in card["batting"]
    assert sum(row["runs"] for row in card["batting"]) == sum(r["runs"] for r in card["bowling"])


def test_an_unknown_name_or_season_finds_nothing(tools):
    by_name = "player_profile", "career_runs", "career_wickets", "batting_innings", "team_squad"
    assert not any(tools[name]("Nobody") for name in by_name)
    assert not any(tools[name](1900) for name in ("highest_score", "best_bowling", "standings"))


@pytest.mark.parametrize(
    "query",
    [
        {"pipeline": [{"$out": "batting"}]},
        {"pipeline": [{"$match": {}}, {"$merge": "batting"}]},
        {"pipeline": [{"$facet": {"copy": [{"$out": "batting"}]}}]},
        {"filter": {"$or": [{"$where": "true"}]}},
    ],
)
def test_the_fallback_refuses_to_write_or_run_code(league, tools, query):
    with pytest.raises(PermissionError, match="only reads"):
        tools["query"]("teams", **query)
    assert league.fingerprint() == league.seed_hash()
