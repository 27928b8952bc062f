"""Run each case many times, find where it breaks, and stop a bad change in CI."""

from sandbox.suite._case import Case, Reply
from sandbox.suite._case_files import load_cases
from sandbox.suite._compare import Comparison, compare
from sandbox.suite._gate import GateResult, gate
from sandbox.suite._progress import Progress
from sandbox.suite._results import Results
from sandbox.suite._suite import Suite
from sandbox.suite._summary import Summary
from sandbox.suite._sweep import Cell, Sweep, Threshold
from sandbox.suite._trial import Trial

__all__ = [
    "Case",
    "Cell",
    "Comparison",
    "GateResult",
    "Progress",
    "Reply",
    "Results",
    "Suite",
    "Summary",
    "Sweep",
    "Threshold",
    "Trial",
    "compare",
    "gate",
    "load_cases",
]
