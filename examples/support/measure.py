"""How often a live model's run finishes with no miss: python -m examples.support.measure

The tools' cassettes come from the committed runs. The model is then sampled afresh, once, and
those samples meet the cassettes in each mode, so that the modes are compared on the same runs.
"""

import shutil
import tempfile
from pathlib import Path

from examples.support.demo import endpoint
from examples.support.suite import CASSETTES, suite_for
from sandbox.suite import Results

TRIALS = 3


def copy_requests(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in source.glob("*.http"):
        shutil.copy(path, target)


def tell(label: str, results: Results) -> None:
    finished = sum(trial.outcome not in ("miss", "broken") for trial in results.trials)
    print(f"{label}: {finished} of {len(results.trials)} finish, {results.pass_rate:.0%} pass")


def main(folder: Path) -> None:
    fresh = shutil.copytree(CASSETTES, folder / "fresh")
    with endpoint():
        tell("extend", suite_for(fresh, http="record").run(TRIALS, mode="extend"))
    for label, volatile in ("replay", []), ("replay with volatile=", ["reason"]):
        suite = suite_for(folder / label, http="replay", volatile=volatile)
        copy_requests(CASSETTES, folder / label)
        suite.run(TRIALS, mode="extend")
        copy_requests(fresh, folder / label)
        tell(label, suite.run(TRIALS, mode="replay"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
