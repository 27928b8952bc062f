"""What the pytest plugin costs a run that does not use it.

    python -m benchmarks.plugin

Each figure is the least CPU time of several pytest processes, taken in turn with and without the
plugin, with no other plugin loaded. Exits 1 if the plugin makes a run over 1.1 times as long.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS, MOST = 7, 1.1
TESTS = "import pytest\n@pytest.mark.parametrize('n', range({}))\ndef test_it(n): pass\n"


def spent() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds(folder: str, *arguments: str) -> float:
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
    command, before = [sys.executable, "-m", "pytest", "-q", *arguments], spent()
    subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
    return spent() - before


def main() -> int:
    ratios = []
    for count in 1, 1000:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_it.py").write_text(TESTS.format(count))
            pairs = [
                (seconds(folder), seconds(folder, "-p", "tool_sandbox")) for _ in range(ROUNDS)
            ]
        without, loaded = map(min, zip(*pairs, strict=True))
        ratios.append(loaded / without)
        print(f"{count:>5} tests: {without:.3f} s without, and {ratios[-1]:.2f} times that with")
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main())
