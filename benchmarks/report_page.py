"""How long the report takes to write, and to open in headless Chromium, at 5,000 trials.

    python benchmarks/report_page.py

The trials are invented: 1,000 cases of 5 trials, each with 8 calls and about 4 KB of results.
Exits 1 if the median time to open is 3 seconds or more.
"""

import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sandbox import Step, Trace
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Reply, Results, Trial

CASES, TRIALS, STEPS, REPEATS, LIMIT = 1000, 5, 8, 5, 3.0
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
CHAIN = Chain(
    *(Checkpoint(f"used {n}", checks.succeeded(f"tool_{n}")) for n in range(3)),
    Checkpoint("answer", checks.answer_has(42)),
)


def invent_trial(case: int, number: int) -> Trial:
    luck = random.Random(f"{case}/{number}")

    def rows() -> list[dict[str, object]]:
        return [{"id": luck.getrandbits(30), "name": f"{luck.getrandbits(99):x}"} for _ in range(9)]

    trace = Trace(Step(f"tool_{n}", {"query": f"case {case}"}, rows()) for n in range(STEPS))
    reply = Reply(f"It is {luck.choice([41, 42, 42, 42])}.", tokens=900, cost=0.002)
    score = CHAIN.score(trace, reply.answer)
    outcome = "correct" if score.passed else "wrong"
    details = {"category": f"kind {case % 5}", "score": score, "reply": reply, "trace": trace}
    return Trial(f"case-{case}", number, outcome, **details)


def time_in_browser(path: Path) -> tuple[list[float], list[float]]:
    """Seconds from navigation to the first paint after load, and from a click to its trace."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        sys.exit("This needs chromium on PATH.")
    opens, clicks = [], []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE)
        for _ in range(REPEATS):
            page = browser.new_page()
            started = time.perf_counter()
            page.goto(path.as_uri())
            page.evaluate(PAINTED)
            opens.append(time.perf_counter() - started)
            started = time.perf_counter()
            page.evaluate(f"document.querySelector('.cell.failed').click(), {PAINTED}")
            clicks.append(time.perf_counter() - started)
            assert page.evaluate("document.querySelector('.trace:target .step').checkVisibility()")
            assert page.evaluate("document.querySelectorAll('.trace').length") == CASES * TRIALS
            page.close()
    return opens, clicks


def main() -> int:
    trials = [invent_trial(case, number) for case in range(CASES) for number in range(TRIALS)]
    with tempfile.TemporaryDirectory() as folder:
        results, page = Path(folder, "results.jsonl"), Path(folder, "report.html")
        Results(trials, suite="benchmark").save(results)
        started = time.perf_counter()
        command = [sys.executable, "-m", "sandbox", "report", results, "--out", page]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        written, size = time.perf_counter() - started, page.stat().st_size
        opens, clicks = time_in_browser(page)
    print(f"{len(trials):,} trials: {size / 1e6:.1f} MB, written in {written:.1f} s")
    for name, times in ("open the page", opens), ("open a trace", clicks):
        print(f"{name}: median {statistics.median(times):.2f} s, max {max(times):.2f} s")
    return int(statistics.median(opens) >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
