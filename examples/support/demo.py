"""Record a real model, sweep it, replay it with its server stopped, and write the report.

With OPENAI_BASE_URL unset, a model is served on loopback. OPENAI_MODEL may name it.
"""

import argparse
import os
import subprocess
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from examples.support import model
from examples.support.agent import model_name
from examples.support.suite import suite_for
from sandbox import faults
from sandbox.suite import Results


def endpoint() -> AbstractContextManager[None]:
    if not os.environ.get("OPENAI_BASE_URL"):
        return model.served(model_name())
    if not os.environ.get("OPENAI_MODEL"):
        sys.exit("OPENAI_BASE_URL is set, so set OPENAI_MODEL to a model that it serves.")
    return nullcontext()


def seen(results: Results) -> dict[tuple[str, int], object]:
    """What each trial did and said, but for those that the provider failed."""
    return {
        (t.case, t.trial): (t.outcome, t.reply and t.reply.answer, [s.tool for s in t.trace])
        for t in results.trials
        if t.outcome != "broken"
    }


def main(folder: Path, trials: int, ids: list[str]) -> int:
    suite = suite_for(folder / "cassettes")
    files = folder / "results.jsonl", folder / "sweep.jsonl"
    with endpoint():
        print(f"Recording {model_name()}")
        live = suite.run(trials, mode="record", ids=ids, out=files[0])
        print(f"{live}\n\nBreaking each call of a passing run")
        tags = [] if ids else ["smoke"]
        print(suite.sweep([faults.timeout()], ids=ids, tags=tags, tries=trials, out=files[1]))

    print("\nReplaying, with no model")
    replayed = suite.run(trials, mode="replay", ids=ids)
    same = sum(seen(replayed).get(trial) == run for trial, run in seen(live).items())
    print(f"{same} of {len(seen(live))} recorded trials came out the same.", flush=True)
    report = [sys.executable, "-m", "sandbox", "report", *files, "--out", folder / "report.html"]
    subprocess.run(report, check=True)
    return 0 if same and same == len(seen(live)) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/support"))
    parser.add_argument("--trials", type=int, default=1)
    parser.add_argument("--case", action="append", default=[], help="only this case; repeatable")
    options = parser.parse_args()
    sys.exit(main(options.out, options.trials, options.case))
