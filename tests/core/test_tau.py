"""Real agent runs: gpt-4o on tau-bench's airline tasks (sierra-research/tau-bench, MIT)."""

import json
from collections import Counter
from contextlib import suppress

from sandbox import CassetteMiss, Sandbox

WRITES = ["book_reservation", "cancel_reservation", "send_certificate", "update_reservation_*"]


def test_other_trials_get_many_answers_from_the_first_and_none_stale(shared_data, tmp_path):
    text = (shared_data / "tau-airline-calls.jsonl").read_text()
    runs = sorted(map(json.loads, text.splitlines()), key=lambda run: run["trial"])
    served = Counter()
    for run in runs:
        mode = "replay" if run["trial"] else "record"
        results = (call["result"] for call in run["calls"])
        with Sandbox(tmp_path / f"{run['task']}.jsonl", mode=mode) as box:
            tool = box.wrap_dispatcher(lambda name, args, *, _=results: next(_), writes=WRITES)
            for call in run["calls"]:
                with suppress(CassetteMiss):
                    result = tool(call["tool"], call["args"])
                    served[mode, result == call["result"]] += 1
            box.errors.clear()
    assert served["replay", True] >= 402
    assert served["replay", False] == 0
