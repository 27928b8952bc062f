"""Record a scripted agent's tools, replay them, break them and score what it does.

python -m examples.league.demo
"""

import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from examples.league.agents import careful, careless
from examples.league.chains import FIFTIES, LONG_QUESTION, QUESTION, RECORD_HOLDER
from examples.league.suite import TRIALS, better, weaker
from examples.league.tools import LABELS, make_tools
from examples.league.world import NOW, ROOT, make_world
from sandbox import Sandbox, Step, faults
from sandbox.scoring import Chain
from sandbox.suite import compare, gate
from sandbox.worlds import MongoWorld

AGENTS = {"careful": careful, "careless": careless}
NO_DATABASE = make_tools(None)  # a real call to any of these would fail


def record_and_replay(cassette: Path, league: MongoWorld) -> None:
    heading("1. Record against a seeded Mongo database", QUESTION)
    with Sandbox(cassette, mode="record", world=league, now=NOW) as box:
        answer = careful(QUESTION, box.wrap(make_tools(league.db), labels=LABELS))
    show("careful", box, answer, RECORD_HOLDER)

    heading("2. Replay with no database")
    with Sandbox(cassette, mode="replay") as box:
        answer = careful(QUESTION, box.wrap(NO_DATABASE))
    show("careful", box, answer)


def break_the_first_call(cassette: Path, fault: faults.Fault) -> None:
    for name, agent in AGENTS.items():
        with Sandbox(cassette, mode="replay") as box:
            box.inject("highest_score", fault, calls=[1])
            answer = agent(QUESTION, box.wrap(NO_DATABASE))
        show(name, box, answer, RECORD_HOLDER)


def hold_to_a_budget(cassette: Path, league: MongoWorld) -> None:
    heading("5. Every result is cut to 6,000 characters", LONG_QUESTION)
    for name, budget in ("careless", None), ("careless", 6000), ("careful", 6000):
        # The careful agent takes a new path, and `extend` runs only those calls for real.
        with Sandbox(cassette, mode="extend", world=league, now=NOW) as box:
            if budget:
                box.inject("*", faults.truncate(chars=budget))
            answer = AGENTS[name](LONG_QUESTION, box.wrap(make_tools(league.db), labels=LABELS))
        show(
            name if budget else f"{name}, with no budget", box, answer, FIFTIES if budget else None
        )


def run_the_suites(results: Path) -> None:
    heading(f"6. Two agents, {len(better.cases)} cases, {TRIALS} trials each, all replayed")
    before = better.run(TRIALS, mode="replay", out=results / "better.jsonl", progress=False)
    after = weaker.run(TRIALS, mode="replay", out=results / "weaker.jsonl", progress=False)
    print(compare({"better": before, "weaker": after}))

    heading("7. Gate the weaker agent against the better one's baseline")
    print(gate(after, before))

    heading("8. Sweep the weaker agent: break each call of a passing run in turn")
    each = [faults.empty(), faults.truncate(chars=100)]
    print(weaker.sweep(each, ids="record-holder", out=results / "sweep.jsonl", progress=False))


def write_the_report(results: Path) -> None:
    heading("9. Every trial's trace, in one HTML page")
    sys.stdout.flush()
    files = [results / "weaker.jsonl", results / "sweep.jsonl"]
    options = ["--baseline", results / "better.jsonl", "--out", results / "report.html"]
    subprocess.run([sys.executable, "-m", "sandbox", "report", *files, *options], check=True)


def heading(title: str, question: str | None = None) -> None:
    print(f"\n{title}\n{'=' * len(title)}")
    if question:
        print(f'"{question}"')


def show(agent: str, box: Sandbox, answer: str, chain: Chain | None = None) -> None:
    sources = Counter(step.source for step in box.trace)
    print(f"\n{agent} (real calls: {sources['live']}, replayed: {sources['cassette']})")
    for number, step in enumerate(box.trace, 1):
        args = ", ".join(f"{key}={value!r}" for key, value in step.args.items() if value)
        print(f"  {number}  {f'{step.tool}({args})':48}{outcome(step)}")
    print(f'  "{answer}"')
    if chain:
        print("\n" + textwrap.indent(str(chain.score(box.trace, answer)), "  "))


def outcome(step: Step) -> str:
    if step.cut:
        return f"cut: {step.cut.unseen:,} of {step.cut.total:,} characters unseen"
    return f"{step.status} (injected)" if step.faults else step.status


def main(results: Path = ROOT / "results" / "league") -> None:
    print("The league is invented, and its agents are scripted: no model is called.")
    with TemporaryDirectory() as folder, make_world() as league:
        cassette = Path(folder, "record-holder.jsonl")
        record_and_replay(cassette, league)
        heading("3. The first result is empty")
        break_the_first_call(cassette, faults.empty())
        heading("4. The first call raises an error")
        break_the_first_call(cassette, faults.error())
        hold_to_a_budget(Path(folder, "fifties.jsonl"), league)
    run_the_suites(results)
    write_the_report(results)


if __name__ == "__main__":
    main()
