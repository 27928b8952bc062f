"""A suite whose agent asks a model over HTTP. The model is scripted."""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sandbox import faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Results, Suite
from tests.suite import bank

CASES = [Case("a", "What is left?", Chain(Checkpoint("answer", checks.answer_has(100))))]


class Model(HTTPServer):
    """It repeats the last message, or fails with `status`."""

    status = 200

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.asked = f"http://127.0.0.1:{self.server_port}/v1", []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        self.server.asked.append(messages)
        self.send_response(self.server.status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        message = {"role": "assistant", "content": messages[-1]["content"]}
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def model():
    with Model() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def agent(url, prompt="Be brief."):
    def ask(*texts):
        messages = [{"role": "user", "content": text} for text in texts]
        body = json.dumps({"model": "scripted", "messages": messages}).encode()
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(f"{url}/chat/completions", body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    def run(case, box):
        ask(prompt, case.input)
        return ask(prompt, case.input, str(bank.tools_of(box)["balance"]()))

    return run


@pytest.mark.parametrize("status", [401, 404, 429, 503])
@pytest.mark.parametrize("mode", ["record", "extend"])
def test_an_outage_breaks_its_trial_and_a_resume_asks_again(tmp_path, model, status, mode):
    suite = bank.suite(agent(model.url), CASES, cassettes=tmp_path / "c", http=True)
    model.status = status
    [trial] = suite.run(mode=mode, out=tmp_path / "out").trials
    assert (trial.outcome, f"answered with {status}" in trial.reason) == ("broken", True)
    model.status = 200
    assert suite.run(mode=mode, out=tmp_path / "out", resume=True).pass_rate == 1
    assert suite.run().pass_rate == 1


def test_an_outage_is_told_from_a_crash_where_no_request_is_watched(model):
    openai = pytest.importorskip("openai")

    def run(case, box):
        with openai.OpenAI(base_url=model.url, api_key="none", max_retries=0) as client:
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": ""}])

    for model.status, outcome in (429, "broken"), (400, "error"):
        assert Suite("s", run, CASES).run().trials[0].outcome == outcome


def test_a_new_prompt_is_sampled_while_the_tools_only_replay(tmp_path, model):
    def suite(prompt, http):
        return bank.suite(agent(model.url, prompt), CASES, cassettes=tmp_path / "c", http=http)

    suite("Old.", True).run(2, mode="record")
    calls = (tmp_path / "c" / "a.jsonl").read_bytes()
    assert suite("New.", True).run(2).requests == {"missed": 2}
    suite("New.", "record").run(2, mode="replay", out=tmp_path / "out")
    shown = str(Results.load(tmp_path / "out"))
    assert "Requests: 4 live, 0 replayed, 0 missed. Tools: 0 real calls." in shown
    replayed = suite("New.", True).run(2)
    assert (replayed.pass_rate, replayed.requests) == (1, {"replayed": 4})
    assert (tmp_path / "c" / "a.jsonl").read_bytes() == calls
    assert "Old." not in (tmp_path / "c" / "a.jsonl.http").read_text()


def test_a_sweep_pays_only_for_the_turns_after_the_fault_and_then_replays_offline(tmp_path, model):
    suite = bank.suite(agent(model.url), CASES, cassettes=tmp_path, http=True)
    suite.run(mode="record")
    before, chosen = bank.contents(tmp_path), [faults.empty(), faults.truncate(chars=50)]
    model.asked.clear()
    sweep = suite.sweep(chosen)
    assert [(cell.label, cell.controls) for cell in sweep.cells] == [
        ("wrong", (5, 5)),
        ("no effect", None),
    ]
    assert [len(messages) for messages in model.asked] == [3] * 10  # five trials and five controls
    assert suite.sweep(chosen) == suite.sweep(chosen, mode="replay") == sweep
    assert len(model.asked) == 10
    assert {name: (tmp_path / name).read_bytes() for name in before} == before
