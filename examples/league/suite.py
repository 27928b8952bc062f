"""The league's cases as two suites that share their cassettes: a weaker agent and a better one.

sandbox run examples/league/suite.py:better --trials 3   # replays cassettes/league
python -m examples.league.suite                          # records them again
"""

from functools import partial
from pathlib import Path

from examples.league.agents import GIVE_UP, Agent, answer, careful, careless
from examples.league.cases import CASES
from examples.league.desk import Desk
from examples.league.tools import LABELS, make_tools
from examples.league.world import CASSETTES, NOW, make_world
from sandbox import Sandbox
from sandbox.suite import Case, Reply, Suite

TRIALS = 3
AGENTS = {"weaker": careless, "better": careful}


def play(agent: Agent, case: Case, box: Sandbox) -> Reply:
    """One trial. The case and the trial's number seed the agent's luck."""
    tools = box.wrap(make_tools(box.world.db), labels=LABELS)
    said = agent(case.input, tools, luck=f"{case.id}/{box.trial}")
    return Reply(said, abstained=said == GIVE_UP, turns=len(box.trace) + 1)


def make_suite(agent: str, *, uri: str | None = None, cassettes: Path | None = CASSETTES) -> Suite:
    """The suite of the "weaker" or "better" agent. With `uri`, its world is on that server."""
    return Suite(
        "league",
        partial(play, AGENTS[agent]),
        CASES,
        world=partial(make_world, uri),
        cassettes=cassettes,
        meta={"agent": f"{agent} (scripted)"},
        now=NOW,
    )


def record(cassettes: Path = CASSETTES) -> None:
    """Record every path that luck can lead to, so that any number of trials replays."""
    paths = [(slips, wanders) for slips in (False, True) for wanders in (False, True)]

    def walk(case: Case, box: Sandbox) -> str:
        return answer(case.input, Desk(box.wrap(make_tools(box.world.db)), True, *paths[box.trial]))

    recorder = Suite("league", walk, CASES, world=make_world, cassettes=cassettes, now=NOW)
    recorder.run(len(paths), mode="record")


weaker = make_suite("weaker")
better = make_suite("better")

if __name__ == "__main__":
    record()
