"""Every benchmark in turn, as the Markdown tables of docs/performance.md."""

import subprocess
import sys

for name in ("peers", "league", "mongo_world", "report_page"):
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
