import json
from typing import ClassVar

from tests.adapters.loops.openai_agents import CONFIG
from tests.adapters.teams import script

# isort: split
from agents import (
    Agent,
    FunctionTool,
    LocalShellTool,
    Model,
    ModelResponse,
    Runner,
    Usage,
    WebSearchTool,
    function_tool,
    handoff,
)
from agents.testing import assistant_message, function_call


class Scripted(Model):
    stream_response = None

    def __init__(self, name):
        self.name = name

    async def get_response(self, system_instructions, input, *more, **others):
        replies = {item["call_id"]: item["output"] for item in input if "output" in item}
        call = script.turn(self.name, replies.get)
        said = function_call(*call[:2], call_id=call[2]) if call else assistant_message("done")
        return ModelResponse([said], Usage(), None)


class Team:
    options: ClassVar = {}

    def __init__(self, stock, sell, echo):
        async def by_hand(context, arguments):
            return await echo(**json.loads(arguments))

        def agent(name, *tools, **more):
            return Agent(name, model=Scripted(name), tools=[*tools], **more)

        asked = agent("asked", FunctionTool("echo", "Say it again.", {}, by_hand))
        last = agent("next", function_tool(sell))
        ask = asked.as_tool("ask", "Ask.")
        self.agent = agent("front", function_tool(stock), ask, handoffs=[handoff(last)])
        last.handoffs.append(self.agent)
        self.all = self.agent, asked, last

    def tools(self):
        tools = [tool for agent in self.all for tool in agent.tools]
        return [(tool, tool.on_invoke_tool, {**vars(tool.on_invoke_tool)}) for tool in tools]

    def add_other_tools(self):
        self.agent.tools += [WebSearchTool(), LocalShellTool(executor=str)]
        return "LocalShellTool"

    async def run(self, agent=None, **calls):
        seen = script.begin(
            **calls, ask=("ask", {"input": "go"}), hand_over=("transfer_to_next", {})
        )
        await Runner.run(agent or self.agent, "go", run_config=CONFIG)
        return seen

    def run_a_copy(self, **calls):
        return self.run(self.agent.clone(model=Scripted("front")), **calls)
