from typing import ClassVar

from pydantic_ai import Agent, FunctionToolset, ToolOutput
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from tests.adapters.teams import script


def scripted(name):
    async def model(messages, info):
        parts = (part for part in messages[-1].parts if isinstance(part, ToolReturnPart))
        call = script.turn(name, {part.tool_call_id: part.content for part in parts}.get)
        return ModelResponse([ToolCallPart(*call) if call else TextPart("done")])

    return FunctionModel(model)


class Team:
    options: ClassVar = {"passthrough": ["ask"]}

    def __init__(self, stock, sell, echo):
        asked = Agent(scripted("asked"), toolsets=[FunctionToolset([echo])])
        last = Agent(scripted("next"))
        last.toolset(lambda ctx: FunctionToolset([]))
        last.tool_plain(sell)

        async def ask() -> str:
            return (await asked.run("go")).output

        async def hand_over() -> str:
            return (await last.run("go")).output

        outputs = [str, ToolOutput(hand_over, name="hand_over")]
        self.agent = Agent(scripted("front"), tools=[stock, ask], output_type=outputs)
        self.all = self.agent, asked, last

    def tools(self):
        return [([*map(id, agent.toolsets)], [*vars(agent)]) for agent in self.all]

    def add_other_tools(self):
        """Every toolset can be wrapped."""
        self.agent.toolset(lambda ctx: FunctionToolset([]))

    async def run(self, **calls):
        seen = script.begin(**calls, ask=("ask", {}), hand_over=("hand_over", {}))
        await self.agent.run("go")
        return seen

    async def run_a_copy(self, **calls):
        with self.agent.override(model=scripted("front")):
            return await self.run(**calls)
