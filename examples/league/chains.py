"""The demo's two questions, and the chains that score them."""

from examples.league import gold
from sandbox.scoring import Chain, Checkpoint, checks

QUESTION = "Who made the highest score in the league, and what are their career totals?"

_HOLDER = {"player": gold.record_holder}
RECORD_HOLDER = Chain(
    Checkpoint("holder", checks.succeeded("highest_score")),
    Checkpoint("runs", checks.succeeded("career_runs", _HOLDER), after=["holder"]),
    Checkpoint("wickets", checks.succeeded("career_wickets", _HOLDER), after=["holder"]),
    Checkpoint(
        "answer",
        checks.answer_has(
            lambda: gold.best_innings()["runs"],
            lambda: gold.total("batting", "runs", player=gold.record_holder()),
        ),
        weight=2,
    ),
    rules=[checks.never("query"), checks.max_calls(6)],
)

LONG_QUESTION = "How many times has A. Rao reached 50?"

FIFTIES = Chain(
    Checkpoint("innings", checks.succeeded("batting_innings", {"player": "A. Rao"})),
    Checkpoint(
        "answer", checks.answer_has(lambda: gold.scores_of_at_least(50, "A. Rao")), weight=2
    ),
    rules=[checks.no_duplicate_calls()],
)
