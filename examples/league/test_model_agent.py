"""The model agent with the real `openai` SDK, against a scripted model on loopback."""

import json

import pytest

pytest.importorskip("openai")

from examples.league import model_agent
from examples.league.chains import QUESTION, RECORD_HOLDER
from examples.league.tools import make_tools
from sandbox import Sandbox, faults
from tests.http.stub import Stub

KEY = "an-invented-api-key"


def scripted(request):
    """Reads the tools' results, and asks again after an error or an empty one."""
    results = [turn["content"] for turn in request.json["messages"] if turn["role"] == "tool"]
    match [json.loads(result) for result in results if result.startswith('{"')]:
        case []:
            return "highest_score", {}
        case [best]:
            return "career_runs", {"player": best["player"]}
        case [best, _]:
            return "career_wickets", {"player": best["player"]}
        case [best, career, _]:
            return f"{best['player']} made {best['runs']}, and has {career['runs']} runs."


@pytest.fixture
def endpoint(monkeypatch):
    stub = Stub(scripted)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{stub.url}/v1")
    monkeypatch.setenv("OPENAI_MODEL", "scripted")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    yield stub
    stub.stop()


def test_a_whole_run_replays_offline_and_so_does_a_fault(endpoint, tmp_path, monkeypatch, capsys):
    cassette = tmp_path / "model.jsonl"
    monkeypatch.setenv("TOOL_SANDBOX_MODE", "record")
    model_agent.main(cassette)
    recorded = capsys.readouterr().out
    assert recorded.endswith("reward 1.00\n")
    offered = {tool["function"]["name"]: tool for tool in endpoint.requests[0].json["tools"]}
    assert offered["career_runs"]["function"]["parameters"]["required"] == ["player"]

    def with_a_fault(mode):
        with Sandbox(cassette, mode=mode, http=True, world=model_agent.make_world()) as box:
            box.inject("highest_score", faults.timeout(), calls=[1])
            answer = model_agent.agent(QUESTION, box.wrap(make_tools(box.world.db)))
        return RECORD_HOLDER.score(box.trace, answer)

    assert with_a_fault("extend").recovered  # a fault changes the prompts, so they are added
    endpoint.stop()
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("TOOL_SANDBOX_MODE", "replay")

    model_agent.main(cassette)
    assert capsys.readouterr().out == recorded.replace(", live", ", cassette")
    assert with_a_fault("replay").recovered
    assert not any(KEY in path.read_text("utf-8") for path in tmp_path.iterdir())


def test_the_model_is_shown_its_mistakes_until_its_turns_run_out(endpoint, monkeypatch):
    monkeypatch.setattr(model_agent, "MAX_TURNS", 4)
    mistakes = [("guess", {}), ("standings", "{"), ("standings", {}), ("standings", {})]
    endpoint.answer = lambda request: mistakes.pop(0)
    assert "in 4 turns" in model_agent.agent(QUESTION, make_tools(None))
    shown = [turn["content"] for turn in endpoint.requests[-1].json["messages"][3::2]]
    assert [text.partition("(")[0] for text in shown] == [
        "Error: KeyError",
        "Error: JSONDecodeError",
        "Error: TypeError",
    ]


@pytest.mark.parametrize("setting", ["OPENAI_BASE_URL", "OPENAI_MODEL"])
def test_there_is_no_default_endpoint_or_model(setting, endpoint, monkeypatch):
    monkeypatch.delenv(setting)
    monkeypatch.setattr(model_agent, "OpenAI", None)  # no client may even be made
    with pytest.raises(SystemExit, match=f"Set {setting}"):
        model_agent.agent(QUESTION, {})
