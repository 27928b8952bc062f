"""How often a replay differs from the real tools in silence, beside the peers."""

import random
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import agenttape
import toolsnap

from sandbox import Sandbox
from sandbox.worlds import ObjectWorld

RUNS = 200

bank = ObjectWorld(lambda: {"ann": 100, "bob": 40})
settings = SimpleNamespace(user="ann", limit=50)


def balance() -> int:
    return bank.state[settings.user]


def can_pay(amount: int) -> bool:
    return amount <= min(settings.limit, bank.state[settings.user])


def pay(amount: int) -> str:
    if not can_pay(amount):
        return "declined"
    bank.state[settings.user] -= amount
    return "paid"


TOOLS = balance, can_pay, pay
CALLS = [("balance",), ("can_pay", 30), ("can_pay", 45), ("pay", 30), ("pay", 45)]


def ours(mode):
    @contextmanager
    def session(folder, recording):
        with Sandbox(
            folder / "calls.jsonl", mode="record" if recording else mode, world=bank
        ) as box:
            yield box.wrap(TOOLS)

    return session


@contextmanager
def with_agenttape(folder, recording):
    mode = "all" if recording else "none"
    with agenttape.use_cassette("calls", mode=mode, cassette_dir=folder, format="json"):
        yield [agenttape.tool(tool) for tool in TOOLS]


@contextmanager
def with_toolsnap(folder, recording):
    wrap = toolsnap.snap if recording else toolsnap.replay
    yield [wrap(str(folder / f"{tool.__name__}.jsonl"))(tool) for tool in TOOLS]


LIBRARIES = {
    "tool-sandbox, `extend`": ours("extend"),
    "tool-sandbox, `replay`": ours("replay"),
    "agenttape": with_agenttape,
    "toolsnap": with_toolsnap,
}


def varied(calls, chance):
    """The agent swaps two calls, repeats one or skips one."""
    calls, place = list(calls), chance.randrange(len(calls) - 1)
    first, second = calls[place : place + 2]
    calls[place : place + 2] = chance.choice([[second, first], [first, first, second], [second]])
    return calls


CHANGES = {
    "nothing": lambda calls, chance: calls,
    "the agent's calls": varied,
    "the user": lambda calls, chance: setattr(settings, "user", "bob") or calls,
    "a setting": lambda calls, chance: setattr(settings, "limit", 35) or calls,
}


def answers(tools, calls):
    named = {bare.__name__: tool for bare, tool in zip(TOOLS, tools, strict=True)}
    return (named[name](*args) for name, *args in calls)


def outcome(session, change, chance):
    calls = chance.choices(CALLS, k=6)
    vars(settings).update(user="ann", limit=50)
    bank.reset()
    with TemporaryDirectory() as folder:
        with session(Path(folder), True) as tools:
            list(answers(tools, calls))
        calls = change(calls, chance)
        bank.reset()
        expected = list(answers(TOOLS, calls))
        bank.reset()
        found = []
        try:
            with session(Path(folder), False) as tools:
                found.extend(answers(tools, calls))
        except Exception:
            pass
    return "wrong" if found != expected[: len(found)] else "right" if found == expected else "stop"


def main():
    print(f"| of {RUNS} runs: right, stopped, **wrong** | " + " | ".join(CHANGES) + " |")
    print("|---|" + "--:|" * len(CHANGES))
    for library, session in LIBRARIES.items():
        cells = []
        for change in CHANGES.values():
            found = Counter(outcome(session, change, random.Random(run)) for run in range(RUNS))
            cells.append(f"{found['right']}, {found['stop']}, **{found['wrong']}**")
        print(f"| {library} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
