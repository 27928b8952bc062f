"""The store's cases as a suite for each scripted agent, and the gate that a change must pass.

python -m examples.store.suite            # the careful agent passes the gate
python -m examples.store.suite hasty      # exits 1, and names the cases
"""

import argparse
from functools import partial

from examples.store.agents import AGENTS, GAVE_UP
from examples.store.cases import CASSETTES, CHAINS, NOW, REQUESTS, make_world
from examples.store.tools import make_tools
from sandbox import Sandbox
from sandbox.suite import Case, Reply, Suite, gate

CASES = [
    Case(id, request, CHAINS[id], category="payments", critical=True)
    if "invoice" in request
    else Case(id, request, CHAINS[id], category="stock")
    for id, request in REQUESTS.items()
]


def run(agent: str, case: Case, box: Sandbox) -> Reply:
    """One trial. An apology counts as giving up, which is better than a wrong answer."""
    answer = AGENTS[agent](case.input, box.wrap(make_tools(box.world.connection)))
    return Reply(answer, abstained=answer == GAVE_UP)


def suite_for(agent: str) -> Suite:
    """The agents share one cassette for each case."""
    return Suite(
        "store",
        partial(run, agent),
        CASES,
        world=make_world,
        cassettes=CASSETTES,
        meta={"agent": f"{agent} (scripted)"},
        now=NOW,
    )


suite = suite_for("careful")
retrying = suite_for("retrying")
hasty = suite_for("hasty")


def main(agent: str) -> int:
    """Gate an agent against the careful one, and give the exit status."""
    verdict = gate(suite_for(agent).run(trials=5), baseline=suite.run(trials=5), min_pass_rate=1)
    print(verdict)
    return 0 if verdict.passed else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Gate a scripted shop assistant.")
    parser.add_argument("agent", nargs="?", choices=AGENTS, default="careful")
    raise SystemExit(main(parser.parse_args().agent))
