"""Score three scripted shop assistants, then lose the reply to a transfer.

python -m examples.store.demo            # replays cassettes/store
python -m examples.store.demo --extend   # also records any path that is missing there
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

from examples.store.agents import AGENTS
from examples.store.cases import CASSETTES, CHAINS, NOW, REQUESTS, make_world, transfers
from examples.store.tools import make_tools
from sandbox import Sandbox, Step, faults
from sandbox.scoring import Score


@dataclass(frozen=True)
class Trial:
    """One agent's run on one request."""

    answer: str
    steps: list[Step]
    score: Score
    transfers: int


def play(
    agent: str,
    case: str,
    *,
    lose_reply_to: str | None = None,
    mode: str = "replay",
    cassettes: Path = CASSETTES,
) -> Trial:
    """Run an agent on a request. The first call to `lose_reply_to` lands, then times out."""
    cassette = cassettes / f"{case}.jsonl"
    with make_world() as world, Sandbox(cassette, mode=mode, world=world, now=NOW) as box:
        tools = box.wrap(make_tools(world.connection))
        if lose_reply_to:
            box.inject(lose_reply_to, faults.timeout(after=True), calls=[1])
        answer = AGENTS[agent](REQUESTS[case], tools)
        score = CHAINS[case].score(box.trace, answer)
        return Trial(answer, list(box.trace), score, len(transfers(box.catch_up())))


def main(mode: str = "replay", cassettes: Path = CASSETTES) -> None:
    """Print the scores, and what a lost reply does to two of the agents."""
    print("Rewards of three scripted agents, with no faults\n")
    print(f"{'':12}" + "".join(f"{agent:>10}" for agent in AGENTS))
    for case in REQUESTS:
        trials = [play(agent, case, mode=mode, cassettes=cassettes) for agent in AGENTS]
        print(f"{case:12}" + "".join(f"{trial.score.reward:10.2f}" for trial in trials))

    print(f'\n"{REQUESTS["transfer"]["message"]}"\nThe transfer lands, but its reply is lost.')
    for agent, tool in ("retrying", "transfer_stock"), ("careful", "transfer_once"):
        trial = play(agent, "transfer", lose_reply_to=tool, mode=mode, cassettes=cassettes)
        print(f"\n{agent}")
        for step in trial.steps:
            print(f"  {step.tool:16}{step.status:7}{', '.join(step.faults)}".rstrip())
        verdict = "passes" if trial.score.passed else f"fails at {trial.score.first_failed!r}"
        print(f'  "{trial.answer}"\n  Transfers in the database: {trial.transfers}. It {verdict}.')


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run the scripted shop assistants.")
    parser.add_argument("--extend", action="store_true", help="record paths that are missing")
    main("extend" if parser.parse_args().extend else "replay")
