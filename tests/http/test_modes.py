import asyncio
import re
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError
from sandbox._core.call import Policy
from sandbox._core.sandbox import session_of
from sandbox._http.file import extend, prune, read
from sandbox.suite._running.control import TrialSandbox
from sandbox.worlds import DirectoryWorld
from tests.http.clients import ask, fetch, http_file, offline, record, replay
from tests.http.stub import Raw


@pytest.mark.parametrize("form", ["%s", "%Y%m%dT%H%M%SZ", "%a, %d %b %Y %H:%M:%S GMT"])
def test_a_signature_that_the_pinned_clock_spoils_names_now(stub, cassette, form):
    def signed():
        now = datetime.now(UTC)
        date = f"{now.timestamp():.0f}" if form == "%s" else now.strftime(form)
        return fetch(stub.url, {}, {"X-Signed-At": date, "X-Signature": "0f"})

    stub.answer = lambda request: Raw({}, 403)
    with pytest.raises(SandboxError, match="now="), offline(cassette, "record", now="2020-01-01"):
        signed()
    with pytest.raises(OSError, match="403"), offline(cassette, "record"):
        signed()


def test_recording_twice_gives_the_same_bytes_whatever_the_order_of_threads(stub, cassette):
    stub.answer = lambda request: request.json["messages"][0]["content"].upper()
    prompts, versions = [f"prompt {n}" for n in range(16)], []
    for order in prompts, prompts[::-1]:
        with offline(cassette, "record"), ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda prompt: ask(stub, prompt), order))
        versions.append(http_file(cassette).read_bytes())
    assert versions[0] == versions[1]
    assert replay(cassette, stub, *prompts) == [prompt.upper() for prompt in prompts]


def test_recording_again_drops_a_request_that_is_no_longer_made(stub, cassette):
    record(cassette, stub, "a", "b")
    record(cassette, stub, "a")
    with pytest.raises(CassetteMiss):
        replay(cassette, stub, "b")


def test_recording_a_run_that_makes_no_request_keeps_the_file(stub, cassette):
    record(cassette, stub, "a")
    record(cassette, stub)
    assert replay(cassette, stub, "a") == ["Rao made 152."]


def test_a_failed_recording_leaves_the_file_as_it_was(sampler, cassette):
    record(cassette, sampler, "a")
    with suppress(KeyError), offline(cassette, "record"):
        assert ask(sampler, "a") == "answer 2"
        raise KeyError
    assert replay(cassette, sampler, "a") == ["answer 1"]


def test_extend_sends_only_new_requests_and_keeps_them_if_the_run_fails(sampler, cassette):
    record(cassette, sampler, "a")
    with suppress(KeyError), offline(cassette, "extend"):
        assert [ask(sampler, "a"), ask(sampler, "b")] == ["answer 1", "answer 2"]
        raise KeyError
    assert replay(cassette, sampler, "b", "a") == ["answer 2", "answer 1"]


@pytest.mark.parametrize("status", [401, 429, 503])
def test_extend_does_not_keep_the_refusal_that_failed_a_run(status, stub, cassette):
    stub.answer = lambda request: Raw({"error": "not now"}, status)
    with pytest.raises(urllib.error.HTTPError):
        record(cassette, stub, "a", mode="extend")
    stub.answer = lambda request: "fine"
    assert record(cassette, stub, "a", mode="extend") == ["fine"]


def test_an_error_that_the_agent_handled_replays(stub, cassette):
    stub.answer = lambda request: Raw({"error": "slow down"}, 429, {"Retry-After": "3"})
    for mode in "record", "replay":
        with offline(cassette, mode), pytest.raises(urllib.error.HTTPError) as refusal:
            ask(stub, "a")
        assert (refusal.value.code, refusal.value.headers["retry-after"]) == (429, "3")
    assert len(stub.requests) == 1


def test_live_mode_neither_serves_nor_writes(sampler, cassette):
    record(cassette, sampler, "a")
    assert record(cassette, sampler, "a", mode="live") == ["answer 2"]
    assert replay(cassette, sampler, "a") == ["answer 1"]


def test_answers_that_vary_replay_in_order_and_then_miss(sampler, cassette):
    record(cassette, sampler, "a", "a", "b")
    assert replay(cassette, sampler, *"abab") == ["answer 1", "answer 3", "answer 2", "answer 3"]
    with pytest.raises(CassetteMiss, match=r"2 recorded answers .* used up"):
        replay(cassette, sampler, *"aaa")
    record(cassette, sampler, *"aaa", mode="extend")
    assert replay(cassette, sampler, *"aaa") == ["answer 1", "answer 2", "answer 4"]


def test_each_trial_has_its_own_answers(sampler, cassette):
    for trial in range(2):
        record(cassette, sampler, "a", mode="extend", trial=trial)
    assert replay(cassette, sampler, "a", trial=1) == ["answer 2"]
    with pytest.raises(CassetteMiss, match="trial 2 has none"):
        replay(cassette, sampler, "a", trial=2)


def test_tests_that_share_a_cassette_keep_their_own_answers(sampler, cassette):
    record(cassette, sampler, "a", "old", test="first")
    record(cassette, sampler, "a", test="second")
    record(cassette, sampler, "a", test="first")
    assert replay(cassette, sampler, "a", test="first") == ["answer 4"]
    assert replay(cassette, sampler, "a", test="second") == ["answer 3"]
    assert replay(cassette, sampler, "a", test="renamed") == ["answer 4"]
    assert "old" not in http_file(cassette).read_text()


def test_extend_merges_with_what_another_run_saved_meanwhile(sampler, cassette, tmp_path):
    other = tmp_path / "other.jsonl"
    record(other, sampler, "a", "b")
    with offline(cassette, "extend"):
        assert [ask(sampler, p) for p in "aac"] == ["answer 3", "answer 4", "answer 5"]
        extend(http_file(cassette), read(http_file(other)))
    assert replay(cassette, sampler, *"aabc") == ["answer 1", "answer 1", "answer 2", "answer 5"]


def test_a_miss_shows_how_the_same_turn_differs_and_the_fix(stub, cassette):
    with offline(cassette, "record"):
        ask(stub, "Who?")
        ask(stub, "Who?", "152 runs")
        ask(stub, "Who?", "152 runs", "Sure?")
    with pytest.raises(CassetteMiss) as miss, offline(cassette):
        ask(stub, "Who?", "no runs")
    _, _, difference, fix = str(miss.value).splitlines()
    assert difference.strip() == 'messages[1].content: recorded "152 runs", now "no runs"'
    assert "--sandbox-mode=extend" in fix


@pytest.mark.parametrize("library", ["httpx", "httpx2"])
def test_an_app_in_this_process_runs_on_replay_and_its_model_is_served(library, sampler, cassette):
    httpx, heard = pytest.importorskip(library), []

    def wsgi(environ, start_response):
        heard.append(ask(sampler, "wsgi"))
        start_response("200 OK", [])
        return [b""]

    async def asgi(scope, receive, send):
        heard.append(ask(sampler, "asgi"))
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    def mock(request):
        heard.append("mock")
        return httpx.Response(200)

    for mode in "record", "replay":
        with offline(cassette, mode):
            for transport in httpx.WSGITransport(wsgi), httpx.MockTransport(mock):
                httpx.Client(transport=transport).get(sampler.url)
            for transport in httpx.ASGITransport(asgi), httpx.MockTransport(mock):
                asyncio.run(httpx.AsyncClient(transport=transport).get(sampler.url))
    assert heard == ["answer 1", "mock", "answer 2", "mock"] * 2


def test_a_request_inside_a_tool_is_neither_recorded_nor_blocked(sampler, cassette):
    def search(query):
        return ask(sampler, query)

    with offline(cassette, "record") as box:
        box.wrap(search, writes=[])("a")
    assert not http_file(cassette).exists()

    class World:
        state = "seed"

        def reset(self):
            self.state = "seed"

        def fingerprint(self):
            return self.state

    def save():
        world.state = str(len(ask(sampler, "b")))

    world = World()
    for mode in "record", "replay":
        with offline(cassette, mode, world=world) as box:
            box.wrap(save, repeatable=["save"])()
            box.catch_up()
    assert len(sampler.requests) == 3


def test_a_passthrough_tool_that_asks_the_model_replays(sampler, cassette):
    for mode in "record", "replay":
        with offline(cassette, mode) as box:
            tools = box.wrap({"sub_agent": lambda: ask(sampler, "a")}, passthrough=["sub_agent"])
            assert tools["sub_agent"]() == "answer 1"


def test_http_takes_a_mode_of_its_own_so_a_new_prompt_runs_no_tool(sampler, cassette, monkeypatch):
    ran = []

    def run(prompt, mode="replay", http=True):
        with Sandbox(cassette, mode=mode, http=http) as box:
            score = box.wrap({"score": lambda: ran.append(1) or 152}, writes=[])["score"]()
            return ask(sampler, f"{prompt} {score}"), session_of(box).requests()

    assert run("Old", "record") == ("answer 1", {"live": 1})
    assert run("New", http="record") == ("answer 2", {"live": 1})
    assert run("New") == ("answer 2", {"replayed": 1})
    monkeypatch.setenv("TOOL_SANDBOX_HTTP", "extend")
    assert run("Newer") == ("answer 3", {"live": 1})
    assert run("New", "live", "replay") == ("answer 2", {"replayed": 1})
    assert len(ran) == 2


def test_a_wrong_http_mode_is_named(cassette):
    with pytest.raises(SandboxError, match="http='recrod' is not a mode"):
        Sandbox(cassette, http="recrod")
    with pytest.raises(SandboxError, match="http='record' needs a cassette"):
        Sandbox(http="record")


def test_an_outage_is_told_unless_a_fallback_got_past_it(stub, cassette):
    stub.answer = lambda request: Raw({}, 503 if request.json["model"] == "large" else 200)
    for models, outage in (
        (["large"], f"POST {stub.url}/chat was answered with 503"),
        (["large", "small"], None),
    ):
        with offline(cassette, "record") as box:
            for model in models:
                with suppress(urllib.error.HTTPError):
                    fetch(f"{stub.url}/chat", {"model": model, "messages": ["Hi"]})
        assert session_of(box).outage == outage


def test_each_branch_is_a_fresh_sample_from_where_it_forks(sampler, cassette):
    def run(mode, name):
        said = []
        policy = Policy(branch=lambda: name if name and said else "")
        with TrialSandbox(policy, cassette, mode=mode, http=True):
            for prompt in "ab":
                said.append(ask(sampler, prompt)[-1])
        return "".join(said)

    for mode in "extend", "replay":
        assert [run(mode, name) for name in (None, "first", "second")] == ["12", "13", "14"]


def test_a_prune_keeps_what_a_run_used(sampler, cassette):
    record(cassette, sampler, "a", "b")
    with offline(cassette) as box:
        ask(sampler, "b")
    assert prune(http_file(cassette), session_of(box).traffic.recorder.used) == 1
    assert replay(cassette, sampler, "b") == ["answer 2"]


def test_a_miss_shows_no_recorded_value_until_the_run_has_ended(stub, cassette):
    record(cassette, stub, "the recorded prompt")
    told = []

    def retry():
        with offline(cassette) as box:
            for _ in range(2):
                try:
                    ask(stub, "a new prompt")
                except CassetteMiss as miss:
                    told.append(str(miss))
            assert session_of(box).requests() == {"missed": 1}

    with pytest.raises(CassetteMiss, match="the recorded prompt"):
        retry()
    assert ["the recorded prompt" in text for text in told] == [False, False]


@pytest.mark.parametrize("stream", [False, True])
def test_a_worlds_folder_replays_as_this_runs(stream, stub, cassette):
    stub.answer = lambda request: request.json["messages"][0]["content"]
    for mode in "record", "replay":
        with DirectoryWorld({"a.txt": ""}) as world, offline(cassette, mode, world=world):
            body = {"messages": [{"content": f"Edit {world.path}/a.txt"}], "stream": stream}
            reply = fetch(f"{stub.url}/v1/chat/completions", body).decode()
            said = "".join(re.findall(r'"content": ?"(.*?)"', reply))
            assert said == f"Edit {world.path}/a.txt"
    assert len(stub.requests) == 1


def test_a_refresh_asks_the_model_only_where_an_answer_changed(sampler, cassette):
    def run(mode, runs):
        with offline(cassette, mode) as box:
            score = box.wrap({"score": lambda: runs[0]}, writes=[])["score"]
            return [ask(sampler, "Who?"), ask(sampler, f"{score()} runs")]

    assert run("record", [152]) == run("refresh", [152]) == ["answer 1", "answer 2"]
    assert run("refresh", [153]) == run("replay", [153]) == ["answer 1", "answer 3"]


def test_a_thread_that_a_tool_starts_is_inside_it(sampler, cassette):
    def search():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(ask, sampler, "a").result()

    with offline(cassette, "record") as box:
        assert box.wrap(search, writes=[])() == "answer 1"
    assert not http_file(cassette).exists()
