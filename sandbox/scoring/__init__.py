"""Score a run with a chain of weighted checkpoints, and sum up many runs."""

from sandbox.scoring import checks
from sandbox.scoring._chain import Chain, Checkpoint, Score
from sandbox.scoring._judge import Judge, Judgement
from sandbox.scoring._run import Message, Run, Verdict
from sandbox.scoring._statistics import (
    Agreement,
    agreement,
    cohen_kappa,
    pass_at_k,
    pass_hat_k,
    wilson,
)

__all__ = [
    "Agreement",
    "Chain",
    "Checkpoint",
    "Judge",
    "Judgement",
    "Message",
    "Run",
    "Score",
    "Verdict",
    "agreement",
    "checks",
    "cohen_kappa",
    "pass_at_k",
    "pass_hat_k",
    "wilson",
]
