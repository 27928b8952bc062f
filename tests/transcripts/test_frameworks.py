"""One run of a scripted model, as each framework logs it.

The files in logs/ were written by Strands 1.70, Google ADK 2.17, google-genai 3.12, Inspect 0.3 and
pydantic-ai 2.82, less their stack traces and local settings. The rest are made as the tests run.
"""

import json
from dataclasses import make_dataclass
from pathlib import Path

import pytest

from sandbox import Sandbox, Trace
from sandbox._transcripts import TranscriptError, read_messages, said
from sandbox._transcripts.pairing import Message
from tests.cli.command import as_json
from tests.transcripts.formats import ANSWER, anthropic, chat, responses, save

LOGS = Path(__file__).with_name("logs")
TURNS = [
    [("balance", {"account": "A"}), ("balance", {"account": "B"})],
    [("pay", {"account": "A", "amount": 30})],
    [("pay", {"account": "B", "amount": 30})],
]
CALLS = [call for turn in TURNS for call in turn]
SAID = [Message("user", "Pay 30.", 0), Message("assistant", ANSWER, 4)]


def balance(account: str) -> str:
    """Read a balance."""
    return {"A": "100", "B": "5"}[account]


def pay(account: str, amount: int) -> str:
    """Pay."""
    if account == "B":
        raise ValueError("too much")
    return "paid"


def assert_imports(path):
    (run,) = as_json("import", path, "--out", "out", "--writes", "pay")["runs"]
    trace = Trace.load(run["trace"])
    assert [(step.tool, step.args) for step in trace] == CALLS
    assert [step.result for step in trace[:3]] == ["100", "5", "paid"]
    assert "too much" in str(trace[3].error or trace[3].result["error"])
    assert Path(run["answer"]).read_text().strip().endswith(ANSWER)
    assert (run["recorded"], run["notes"]) == (4, [])
    with Sandbox(run["cassette"]) as box:
        assert box.wrap_dispatcher(lambda name, args: None)(*CALLS[1]) == "5"


@pytest.mark.parametrize("log", sorted({p.name for p in LOGS.iterdir() if "no-" not in p.name}))
def test_a_frameworks_own_log_is_imported(log):
    assert_imports(LOGS / log)


def test_spans_that_were_written_without_content_have_their_calls_and_no_others():
    (run,) = as_json("import", LOGS / "adk-spans-no-content.jsonl", "--out", "out")["runs"]
    assert [step.tool for step in Trace.load(run["trace"])] == [tool for tool, _ in CALLS]
    assert "has no logged arguments" in run["notes"][0]


@pytest.mark.parametrize("log", ["strands-messages.json", "adk-session.json"])
def test_a_conversation_has_what_was_said_its_turns_and_its_tokens(log):
    run = read_messages(json.loads((LOGS / log).read_text()))
    assert (run.messages, run.turns, run.tokens) == (SAID, 4, 60)


@pytest.mark.parametrize("write_as", [chat, responses, anthropic])
def test_a_message_knows_its_place_among_the_calls(write_as):
    run = read_messages(write_as())
    assert (run.messages[0], run.messages[-1].after, run.turns) == (SAID[0], 3, 4)
    assert (run.answer, run.tokens) == (ANSWER, None)


def test_tokens_count_once_though_each_piece_of_a_response_and_the_result_repeat_them():
    usage = {"input_tokens": 3, "output_tokens": 2}
    pieces = [{"role": "assistant", "id": "m1", "content": text, "usage": usage} for text in "ab"]
    stream = [{"type": "assistant", "message": piece} for piece in pieces]
    run = read_messages([*stream, {"type": "result", "result": "b", "usage": usage}])
    assert (run.turns, run.tokens) == (1, 5)


def test_objects_that_say_what_they_are_only_by_their_class_are_read():
    """With the names and fields of the Claude Agent SDK's dataclasses."""

    def make(cls, **fields):
        return make_dataclass(cls, fields)(**fields)

    use = make("ToolUseBlock", id="t", name="pay", input={"amount": 30})
    told = make("ToolResultBlock", tool_use_id="t", content="paid", is_error=None)
    asked = make("AssistantMessage", content=[make("TextBlock", text="Wait."), use])
    run = read_messages([asked, make("UserMessage", content=[told])])
    assert [(c.tool, c.args, c.outcome.result) for c in run.calls] == [("pay", use.input, "paid")]
    assert run.messages == [Message("assistant", "Wait.", 0)]


@pytest.fixture(scope="module")
def graph_state():
    pytest.importorskip("langgraph")
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    replies = []
    for n, turn in enumerate(TURNS):
        calls = [{"name": t, "args": a, "id": f"t{n}{i}"} for i, (t, a) in enumerate(turn)]
        blocks = [
            {"type": "tool_use", "name": c["name"], "id": c["id"], "input": {}} for c in calls
        ]
        replies.append(AIMessage(blocks, tool_calls=calls, usage_metadata=usage))
    last = [{"type": "thinking", "thinking": "42"}, {"type": "text", "text": ANSWER}]
    model = GenericFakeChatModel(messages=iter([*replies, AIMessage(last, usage_metadata=usage)]))
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([balance, pay], handle_tool_errors=True))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    return graph.compile().invoke({"messages": ["Pay 30."]})


@pytest.mark.parametrize("form", ["model_dump", "messages_to_dict", "dumpd", "openai", "pair"])
def test_langchain_messages_that_hold_a_providers_blocks_are_imported(graph_state, form):
    from langchain_core.load import dumpd
    from langchain_core.messages import convert_to_openai_messages, messages_to_dict

    messages = graph_state["messages"]
    forms = {
        "model_dump": [message.model_dump() for message in messages],
        "messages_to_dict": messages_to_dict(messages),
        "dumpd": dumpd(messages),
        "pair": {"inputs": {"messages": [dumpd(messages[:1])]}, "outputs": dumpd(graph_state)},
    }
    if form == "openai":  # which keeps no sign that a call failed
        run = read_messages(convert_to_openai_messages(messages))
        assert [(call.tool, call.args) for call in run.calls] == CALLS
    else:
        assert_imports(save(forms[form]))


def test_langchain_objects_are_a_conversation(graph_state):
    for given in graph_state, graph_state["messages"]:
        run = read_messages(given)
        assert (run.messages, run.turns, run.tokens) == (SAID, 4, 60)
    assert said(graph_state["messages"][-1]) == ANSWER


def test_a_pydantic_ai_run_is_a_conversation_and_is_imported():
    pytest.importorskip("pydantic_ai")
    import asyncio

    from pydantic_ai import Agent, ModelRetry, Tool
    from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def retrying(account: str, amount: int):
        try:
            return pay(account, amount)
        except ValueError as error:
            raise ModelRetry(str(error)) from None

    calls = [[ToolCallPart(*call) for call in turn] for turn in TURNS]
    replies = iter([*calls, [ThinkingPart("42"), TextPart(ANSWER)]])
    model = FunctionModel(lambda messages, info: ModelResponse(next(replies)))
    result = asyncio.run(Agent(model, tools=[balance, Tool(retrying, name="pay")]).run("Pay 30."))
    run = read_messages(result)
    assert (run.messages, run.turns, run.tokens) == (SAID, 4, result.usage.total_tokens)
    assert_imports(save(result.all_messages_json().decode()))


def test_openai_agents_tools_keep_their_namespaces():
    pytest.importorskip("agents.testing")
    import asyncio

    from agents import Agent, RunConfig, Runner, function_tool, tool_namespace
    from agents.testing import ScriptedModel, assistant_message, function_call

    spaces = {"bank": "A", "shop": "B"}
    tools = [
        tool
        for name in spaces
        for tool in tool_namespace(name=name, description=name, tools=[function_tool(balance)])
    ]
    calls = [
        function_call("balance", {"account": account}, call_id=name, namespace=name)
        for name, account in spaces.items()
    ]
    agent = Agent("clerk", model=ScriptedModel([calls, [assistant_message(ANSWER)]]), tools=tools)
    result = asyncio.run(Runner.run(agent, "Pay 30.", run_config=RunConfig(tracing_disabled=True)))
    for given in result, result.new_items:
        run = read_messages(given)
        assert [(call.tool, call.outcome.result) for call in run.calls] == [
            ("bank.balance", "100"),
            ("shop.balance", "5"),
        ]
        assert (run.answer, run.turns) == (ANSWER, 2)

    (imported,) = as_json("import", save(result.to_input_list()), "--out=out", "--writes=")["runs"]
    with Sandbox(imported["cassette"]) as box:
        agent = Agent("clerk", model=ScriptedModel([calls, [assistant_message("")]]))
        agent.tools = box.wrap(tools)
        asyncio.run(Runner.run(agent, "Pay 30.", run_config=RunConfig(tracing_disabled=True)))
    assert [step.source for step in box.trace] == ["cassette"] * 2


def test_an_sdks_response_gives_what_was_said_and_its_tokens():
    openai, claude = pytest.importorskip("openai"), pytest.importorskip("anthropic")
    choice = {"message": {"role": "assistant", "content": "It is 7.", "reasoning": "42"}}
    text = {"type": "output_text", "text": "It is 7."}
    output = [{"type": "reasoning"}, {"type": "message", "role": "assistant", "content": [text]}]
    blocks = [{"type": "thinking", "thinking": "42"}, {"type": "text", "text": "It is 7."}]
    usage = {"input_tokens": 30, "cache_read_input_tokens": 10, "output_tokens": 2}
    message = claude.types.Message.construct(role="assistant", content=blocks, usage=usage)
    for response in (
        openai.types.chat.ChatCompletion.construct(choices=[choice], usage={"total_tokens": 42}),
        openai.types.responses.Response.construct(output=output, usage={"total_tokens": 42}),
        message,
    ):
        assert (said(response), read_messages(response).tokens) == ("It is 7.", 42)
    assert said(message.content) == "It is 7."


@pytest.mark.parametrize("data", [7, "text", [], [1], {"role": "user", "name": "Ann"}, {"a": {}}])
def test_plain_data_is_no_message(data):
    assert said(data) is None


@pytest.mark.parametrize(("given", "found"), [("hi", "in a str"), ([chat(), chat()], "2 runs")])
def test_what_is_not_one_conversation_is_refused(given, found):
    with pytest.raises(TranscriptError, match=found):
        read_messages(given)
