"""How long `sandbox history` takes on 200 runs of 1,000 trials, and how often it is wrong.

    python -m benchmarks.history

The trials are invented: 200 cases of 5 trials, each with 8 calls and about 4 KB of results. Exits 1
if it takes 5 seconds of CPU or 300 MB, or does not name the run at which the planted case fell.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report_page import invent_trial
from sandbox.suite import Results, Trial
from sandbox.suite._results.history import read_histories

RUNS, CASES, TRIALS, FALL, HISTORIES = 200, 200, 5, 137, 100


def write_runs(folder: Path) -> None:
    """Each line is a copy of one trial's, which is much quicker than saving 200,000."""
    model = folder / "model"
    Results([invent_trial(0, 0)], suite="benchmark").save(model)
    header, line = map(json.loads, model.read_text().splitlines())
    model.unlink()
    rest = json.dumps({k: v for k, v in line.items() if k not in ("case", "trial", "outcome")})[1:]
    luck = random.Random(0)
    rates = {f"case-{n}": luck.choice([0.5, 0.9, 1]) for n in range(CASES)} | {"case-7": 0.9}
    for run in range(RUNS):
        rates["case-7"] = 0.9 if run < FALL else 0.1
        about = {"cases": dict.fromkeys(rates, "0"), "commit": f"{luck.getrandbits(160):040x}"}
        lines = [json.dumps(header | about | {"meta": {"prompt": run // 50}})]
        for case, rate in rates.items():
            for number in range(TRIALS):
                outcome = "correct" if luck.random() < rate else "wrong"
                lines.append(f'{{"case":"{case}","trial":{number},"outcome":"{outcome}",{rest}')
        (folder / f"run-{run:03}.jsonl").write_text("\n".join([*lines, ""]))
    (folder / "torn.jsonl").write_text("<<<<<<< ours\n")


def false_falls(folder: Path, runs: int, histories: int) -> float:
    """The share of histories of an unchanged agent, with 20 cases, that show a sure fall."""
    luck, wrong = random.Random(runs), 0
    rates = [0.5, 0.7, 0.9, 0.97] * 5
    model = folder / "0.jsonl"
    Results([Trial("a", 0, "correct")]).save(model)
    header = model.read_text().splitlines()[0]
    for _ in range(histories):
        for run in range(runs):
            rows = (
                {"case": str(c), "trial": n, "outcome": "correct" if luck.random() < p else "wrong"}
                for c, p in enumerate(rates)
                for n in range(TRIALS)
            )
            (folder / f"{run}.jsonl").write_text("\n".join([header, *map(json.dumps, rows)]))
        [history], _ = read_histories(folder)
        wrong += any(fall.sure for fall in history.falls)
    return wrong / histories


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        write_runs(folder := Path(name))
        size = sum(path.stat().st_size for path in folder.iterdir())
        command = [sys.executable, "-m", "sandbox", "history", name, "--json"]
        started = time.perf_counter()
        with subprocess.Popen(
            [*command, "--html", f"{name}/h.html"], stdout=subprocess.PIPE
        ) as run:
            found, usage = json.load(run.stdout), os.wait4(run.pid, 0)[2]
        seconds, memory = time.perf_counter() - started, usage.ru_maxrss / 1024
    falls = [(fall["case"], fall["file"]) for fall in found["suites"][0]["falls"]]
    busy = usage.ru_utime + usage.ru_stime
    print(
        f"{RUNS} files, {size / 1e6:.0f} MB: {seconds:.1f} s ({busy:.1f} of CPU), {memory:.0f} MB"
    )
    print(f"Fell: {falls}. Unreadable: {len(found['unreadable'])}.")
    for runs in (2, 10, 100):
        with tempfile.TemporaryDirectory() as name:
            share = false_falls(Path(name), runs, HISTORIES)
        print(f"An unchanged agent shows a fall in {share:.1%} of histories of {runs} runs.")
    return int(busy >= 5 or memory >= 300 or falls != [("case-7", f"run-{FALL}.jsonl")])


if __name__ == "__main__":
    sys.exit(main())
