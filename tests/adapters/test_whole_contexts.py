"""Each place in a framework's context holds a name. Whichever a tool reads, another name misses.

Every run has fresh ids and times, so the replay of the same name shows that those don't count.
"""

import asyncio
import dataclasses
import importlib.util
import re
import uuid
from typing import Annotated

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError
from sandbox.worlds import ObjectWorld
from tests.adapters.loops import langgraph, openai_agents, pydantic_ai, pydantic_ai_toolset

# isort: split
from agents import ModelSettings, Runner
from langchain_core.messages import AnyMessage, HumanMessage
from langchain_core.runnables import AddableDict
from langgraph.graph import MessagesState, add_messages
from langgraph.prebuilt import InjectedState
from langgraph.store.memory import InMemoryStore
from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, RunContext, Tool
from pydantic_ai.messages import UserPromptPart
from pydantic_ai.models.test import TestModel
from starlette.authentication import AuthCredentials, SimpleUser


def only_the_same_name_is_served(ask):
    assert ask("record", "ann") == ask("replay", "ann") == "ann"
    with pytest.raises(CassetteMiss):
        ask("replay", "bob")


def only_where_read(code, name):
    """Gives each place its name: `name` only where the code reads, so no other gives it away."""
    return lambda place: name if re.search(place, code) else "ann"


IMPORTS = """
import dataclasses
from typing import Annotated

from agents import RunContextWrapper
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.config import get_config, get_store
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.runtime import get_runtime
from pydantic_ai import ModelRequest, RunContext
"""


def reading(path, parameter, expression):
    """A tool that returns `expression`, with a source file as an app's has."""
    source = f'def read({parameter}) -> str:\n    """Read."""\n    return {expression}\n'
    (file := path.with_name("reading.py")).write_text(IMPORTS + source)
    spec = importlib.util.spec_from_file_location("reading", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.read


class State(MessagesState):
    names: list[str]


class StateModel(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages]
    names: list[str]


RUNTIME, CONFIG = "runtime: ToolRuntime", "config: RunnableConfig"
STATE = "state: Annotated[dict, InjectedState]"


@pytest.mark.parametrize(
    ("parameter", "expression"),
    [
        (CONFIG, "config['configurable']['langgraph_auth_user'].username"),
        (CONFIG, "config['configurable']['langgraph_auth_user_id']"),
        (CONFIG, "config['configurable']['langgraph_auth_permissions'].scopes[0]"),
        (CONFIG, "config['configurable']['langgraph_auth_claims']['name']"),
        (CONFIG, "config['configurable']['names'][0]"),
        (CONFIG, "config['metadata']['tenant']"),
        (CONFIG, "min(config['tags'])"),
        (CONFIG, "RunnableLambda(lambda _, config: min(config['tags'])).invoke(0, config)"),
        (RUNTIME, "runtime.server_info.user.identity"),
        (RUNTIME, "runtime.context['names'][0]"),
        (RUNTIME, "runtime.store.get(('users',), 'me').value['name']"),
        (RUNTIME, "runtime.store.search(('users',))[0].value['name']"),
        (RUNTIME, "runtime.state['messages'][0].content"),
        (RUNTIME, "dataclasses.replace(runtime).state['names'][0]"),
        ("", "get_store().get(('users',), 'me').value['name']"),
        ("", "get_runtime().context['names'][0]"),
        ("", "get_config()['configurable']['langgraph_auth_user'].identity"),
        ("store: Annotated[object, InjectedStore]", "store.get(('users',), 'me').value['name']"),
        (STATE, "''.join(state['names'])"),
        (STATE, "state['messages'][0].text"),
        (STATE, "state['messages'][0].model_dump()['content']"),
        (RUNTIME, "[space[-1] for space in runtime.store.list_namespaces(prefix=('of',))][0]"),
        (STATE, "''.join(m.content for m in state['messages'] if isinstance(m, HumanMessage))"),
        ("names: Annotated[list, InjectedState('names')]", "names[0]"),
        (
            "messages: Annotated[list, InjectedState('messages')]",
            "''.join(m.text for m in messages)",
        ),
    ],
)
def test_langgraph(cassette, parameter, expression):
    def ask(mode, name):
        at = only_where_read(parameter + expression, name)
        (store := InMemoryStore()).put(("users",), "me", {"name": at("'users'")})
        store.put(("of", at("'of'")), "note", {})
        settings = {
            "thread_id": uuid.uuid4().hex[:6],
            "names": [at(r"configurable'..'names")],
            "langgraph_auth_user": SimpleUser(at("user'|server_info")),
            "langgraph_auth_user_id": at("user_id"),
            "langgraph_auth_permissions": AuthCredentials([at("permissions")]),
            "langgraph_auth_claims": AddableDict(name=at("claims")),
        }
        config = {
            "configurable": settings,
            "metadata": {"tenant": at("tenant")},
            "tags": [at("tags")],
        }
        state = {"messages": [at("messages")], "names": [at("(?i)state.'names")]}
        with Sandbox(cassette, mode=mode) as box:
            graph = langgraph.build(box.wrap([tool]), [("read", {})], state=State, store=store)
            ended = graph.invoke(state, config, context={"names": [at("context")]})
        return ended["messages"][-2].text

    tool = langgraph.make(reading(cassette, parameter, expression))
    only_the_same_name_is_served(ask)


def test_the_messages_in_a_state_that_is_a_model(cassette):
    @langgraph.make
    def read(state: Annotated[StateModel, InjectedState]) -> str:
        """Read."""
        return "".join(message.text for message in state.messages)

    def ask(mode, name):
        call = {"type": "tool_call", "name": "read", "id": str(uuid.uuid4())}
        state = StateModel(messages=[HumanMessage(name, id=str(uuid.uuid4()))], names=[])
        with Sandbox(cassette, mode=mode) as box:
            return box.wrap(read).invoke(call | {"args": {"state": state}}).text

    only_the_same_name_is_served(ask)


@pytest.mark.parametrize("make", [Tool, pydantic_ai_toolset.make], ids=["tool", "toolset"])
@pytest.mark.parametrize(
    "expression",
    [
        "ctx.metadata['names'][0]",
        "ctx.deps['names'][0]",
        "ctx.agent.name",
        "ctx.agent.description",
        "ctx.agent.model_settings['user']",
        "ctx.model_settings['stop_sequences'][0]",
        "ctx.messages[0].parts[0].content",
        "''.join(getattr(p, 'content', '') for m in ctx.messages for p in m.parts)",
        "dataclasses.replace(ctx).metadata['names'][0]",
    ],
)
def test_pydantic_ai(cassette, make, expression):
    def ask(mode, name):
        at = only_where_read(expression, name)
        about = {"name": at(r"agent\.name"), "description": at("description")}
        about["model_settings"] = {"user": at("'user'")}
        given = {"deps": {"names": [at("deps")]}, "metadata": {"names": [at("metadata")]}}
        given["model_settings"] = {"stop_sequences": [at("stop_sequences")]}
        with Sandbox(cassette, mode=mode) as box:
            agent, seen = pydantic_ai.build(box.wrap([tool]), [("read", {})], **about)
            asyncio.run(agent.run(at("messages"), **given))
        return seen.texts[0]

    tool = make(reading(cassette, "ctx: RunContext", expression))
    only_the_same_name_is_served(ask)


def test_what_an_approver_gives_pydantic_ai(cassette):
    def read(ctx: RunContext) -> str:
        return ctx.tool_call_metadata["approver"]

    async def ask(mode, name):
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap([Tool(read, requires_approval=True)])
            outputs = [str, DeferredToolRequests]
            agent, seen = pydantic_ai.build(tools, [("read", {})], output_type=outputs)
            paused = await agent.run("go")
            [call] = paused.output.approvals
            results = paused.output.build_results(
                approve_all=True, metadata={call.tool_call_id: {"approver": name}}
            )
            await agent.run(message_history=paused.all_messages(), deferred_tool_results=results)
        return seen.texts[0]

    only_the_same_name_is_served(lambda mode, name: asyncio.run(ask(mode, name)))


@pytest.mark.parametrize(
    "expression",
    [
        "ctx.agent.name",
        "ctx.agent.instructions",
        "ctx.agent.model_settings.metadata['for']",
        "ctx.agent.handoffs[0].handoff_description",
        "ctx.context['names'][0]",
        "ctx.turn_input[0]['content']",
        "''.join(item.get('content', '') for item in ctx.turn_input)",
        "ctx.run_config.workflow_name",
        "vars(ctx)['agent'].name",
    ],
)
def test_the_openai_sdk(cassette, expression):
    def ask(mode, name):
        at = only_where_read(expression, name)
        config = dataclasses.replace(openai_agents.CONFIG, workflow_name=at("workflow"))
        context = {"names": [at("context")]}
        with Sandbox(cassette, mode=mode) as box:
            agent = openai_agents.build(box.wrap([tool]), [("read", {})])
            agent.name, agent.instructions = at(r"\.name"), at("instructions")
            agent.model_settings = ModelSettings(metadata={"for": at("model_settings")})
            other = agent.clone(name="other", handoff_description=at("handoffs"), handoffs=[agent])
            agent.handoffs = [other]
            asyncio.run(Runner.run(agent, at("turn_input"), context=context, run_config=config))
        return openai_agents.seen_by(agent).texts[0]

    tool = openai_agents.make(reading(cassette, "ctx: RunContextWrapper", expression))
    only_the_same_name_is_served(ask)


def test_progress_counts_where_it_is_named_and_not_where_it_is_handed_on(cassette):
    async def delegate(ctx: RunContext) -> str:
        return (await Agent(TestModel(custom_output_text="hi")).run("go", usage=ctx.usage)).output

    def requests(ctx: RunContext) -> int:
        return ctx.usage.requests

    def ask(mode, *names):
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap([Tool(delegate), Tool(requests)], writes=[])
            return pydantic_ai.run(tools, [(name, {}) for name in names]).texts

    assert ask("record", "requests", "delegate") == ["1", "hi"]
    assert ask("replay", "delegate", "delegate") == ["hi", "hi"]
    with pytest.raises(CassetteMiss, match=r"usage\.requests"):
        ask("replay", "delegate", "requests")


@pytest.mark.parametrize(
    "make",
    [Tool, lambda function: pydantic_ai_toolset.make(function).renamed({})],
    ids=["tool", "toolset"],
)
def test_a_message_that_a_tool_enqueues_is_sent_once_in_every_mode(cassette, make):
    world = ObjectWorld(list)

    def order(ctx: RunContext, item: str) -> str:
        world.state.append(item)
        ctx.enqueue(f"The {item} is on its way.", priority="asap")
        return "ordered"

    def prompts(mode, *items):
        with Sandbox(cassette, mode=mode, world=world) as box:
            calls = [("order", {"item": item}) for item in items]
            agent, _ = pydantic_ai.build(box.wrap([make(order)]), calls)
            messages = asyncio.run(agent.run("go")).all_messages()
        parts = [part for message in messages for part in message.parts]
        return [part.content for part in parts if isinstance(part, UserPromptPart)]

    assert prompts("record", "bat") == prompts("replay", "bat") == ["go", "The bat is on its way."]
    for mode in "extend", "replay":
        assert prompts(mode, "bat", "cap")[1:] == [
            "The bat is on its way.",
            "The cap is on its way.",
        ]


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        ("ctx.dequeue('none')", "dequeue"),
        ("ctx.messages.insert(0, ModelRequest.user_text_prompt('Hi.'))", "history"),
    ],
)
def test_what_a_replay_would_lose_stops_the_recording(cassette, expression, named):
    tools = [Tool(reading(cassette, "ctx: RunContext", f"str({expression})"))]
    with Sandbox() as box:
        assert len(pydantic_ai.run(box.wrap(tools), [("read", {})]).texts) == 1
    with pytest.raises(SandboxError, match=named), Sandbox(cassette, mode="record") as box:
        pydantic_ai.run(box.wrap(tools), [("read", {})])
